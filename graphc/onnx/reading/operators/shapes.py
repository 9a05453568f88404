"""Ops that make, measure, rearrange, cut and join tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.patterns import uniform_value
from graphc.graph.types import FLOATS, Array
from graphc.graph.variable import Constant, Variable
from graphc.onnx.errors import FormatError
from graphc.onnx.reading.context import Context, Setting, Value, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.onnx.reading.protos import dtype_of
from graphc.ops import scalar
from graphc.ops.constants import like
from graphc.ops.half import widened
from graphc.ops.shape import alloc, reshape, restore_axes, vector_of
from graphc.tensor.arguments import axes_of, index_along, one_axis

_FAR = 2**31 - 1  # exporters write this, or more, for "to the end"


@converts("Constant")
def fixed(
    c: Context,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Variable:
    forms = [(value, None), (sparse_value, None), (value_float, "float32"), (value_floats, "float32")]
    forms += [(value_int, "int64"), (value_ints, "int64")]
    (data,) = (np.array(given, dtype) for given, dtype in forms if given is not None)
    return Constant(data)


@converts("ConstantOfShape")
def filled(c: Context, shape: Variable, *, value: Array | None = None) -> Variable:
    return alloc(Constant(np.zeros((), "float32") if value is None else value.reshape(())), c.entries(shape))


@converts("EyeLike")
def eye(c: Context, x: Variable, *, k: int, dtype: int = 0) -> Variable:
    rows, columns = c.sizes(x)
    return T.eye(rows, columns, k, dtype=dtype_of(dtype) if dtype else x.dtype)


@converts("Range")
def steps(c: Context, start: Variable, limit: Variable, delta: Variable, *, stash_type: int = 1) -> Variable:
    bounds = [widened(c.scalar(x)) if x.dtype in FLOATS else c.entries(x)[0] for x in (start, limit, delta)]
    return T.arange(*bounds)


@converts("Identity")
def identity(c: Context, x: Value) -> Value:
    return x


@converts("Shape")
def shape_of(c: Context, x: Variable, *, start: int = 0, end: int | None = None) -> Variable:
    return vector_of(c.sizes(x)[start:end])


@converts("Size")
def count(c: Context, x: Variable) -> Variable:
    return product(c, c.sizes(x))


def product(c: Context, sizes: Sequence[Variable]) -> Variable:
    return c.facts.settled(reduce(scalar.mul, sizes or [fixed_size(1)]))


@converts("Reshape")
def reshaped(c: Context, x: Variable, shape: Variable, *, allowzero: int = 0) -> Variable:
    """A 0 copies the input's size. One that comes from another tensor's shape is taken to be meant."""
    sizes = c.entries(shape)
    for axis, (size, own) in enumerate(zip(sizes, [] if allowzero else c.sizes(x), strict=False)):
        known = c.facts.size(size)
        sizes[axis] = T.switch(T.eq(size, 0), own, size) if known is None else own if known == 0 else size
    return reshape(x, sizes)


@converts("Flatten")
def flatten(c: Context, x: Variable, *, axis: int) -> Variable:
    return reshape(x, [product(c, c.sizes(x)[:axis]), product(c, c.sizes(x)[axis:])])


@converts("Squeeze")
def squeeze(c: Context, x: Variable, axes: Setting = None) -> Variable:
    """Without axes, it drops those that are known to have length 1."""
    return T.squeeze(x, None if axes is None else c.axes(axes))


@converts("Unsqueeze")
def unsqueeze(c: Context, x: Variable, axes: Setting) -> Variable:
    new = c.axes(axes)
    return restore_axes(x, axes_of(new, x.ndim + len(new)))


@converts("Transpose")
def transpose(c: Context, x: Variable, *, perm: list[int] | None = None) -> Variable:
    return T.transpose(x, perm)


@converts("Expand")
def expand(c: Context, x: Variable, shape: Variable) -> Variable:
    return c.broadcasting.expanded(x, c.entries(shape))


@converts("Tile")
def tile(c: Context, x: Variable, repeats: Variable) -> Variable:
    return T.tile(x, c.entries(repeats))


@converts("Concat")
def concatenate(c: Context, *parts: Variable, axis: int) -> Variable:
    """PyTorch joins an empty vector to tensors of any rank."""
    return T.concatenate([x for x in parts if c.facts.shape(x) != (0,)] or parts[:1], axis)


def _bound(c: Context, x: Variable) -> Variable | int:
    return x if (value := c.known(x)) is None else int(value)


@converts("Slice")
def sliced(
    c: Context, x: Variable, starts: Setting, ends: Setting, axes: Setting = None, steps: Setting = None
) -> Variable:
    firsts, lasts = c.entries(starts), c.entries(ends)
    chosen = range(len(firsts)) if axes is None else c.axes(axes)
    strides = c.entries([1] * len(firsts) if steps is None else steps)
    key = [slice(None)] * x.ndim
    for axis, *bounds in zip(chosen, firsts, lasts, strides, strict=True):
        start, stop, step = (_bound(c, bound) for bound in bounds)
        is_forward = isinstance(step, int) and step > 0
        if not is_forward:  # where Python's slice would be empty, ONNX starts at the first cell
            start = _bound(c, T.maximum(bounds[0], -c.sizes(x)[axis])) if start not in (0, -1) else start
        to_end = isinstance(stop, int) and isinstance(step, int) and stop * (1 if is_forward else -1) >= _FAR
        key[axis] = slice(
            None if is_forward and start == 0 else start,
            None if to_end else stop,
            None if step == 1 else step,
        )
    return _part(x, key)


def _part(x: Variable, key: Sequence[slice]) -> Variable:
    return x if all(part.start is part.stop is part.step is None for part in key) else x[tuple(key)]


def pieces(c: Context, x: Variable, axis: int, lengths: Sequence[Variable]) -> list[Variable]:
    edges = [c.facts.settled(edge) for edge in itertools.accumulate(lengths, initial=fixed_size(0))]
    if c.facts.size(edges[-1]) != c.facts.shape(x)[axis]:
        return T.split(x, list(lengths), len(lengths), axis)  # which checks that they add up
    return [index_along(x, one_axis(axis, x.ndim), slice(*pair)) for pair in itertools.pairwise(edges)]


@converts("Split")
def split(c: Context, x: Variable, split: Setting = None, *, axis: int, num_outputs: int = 0) -> Any:
    if split is not None:
        return tuple(pieces(c, x, axis, c.entries(split)))
    parts, size = num_outputs or len(c.node.output), c.sizes(x)[axis]
    each = (size + (parts - 1)) // parts
    return tuple(pieces(c, x, axis, [*[each] * (parts - 1), T.maximum(size - each * (parts - 1), 0)]))


@converts("Pad")
def pad(
    c: Context, x: Variable, pads: Setting, value: Setting = None, axes: Setting = None, *, mode: str
) -> Variable:
    """A negative width cuts."""
    chosen, widths = range(x.ndim) if axes is None else c.axes(axes), c.entries(pads)
    if len(widths) != 2 * len(chosen):
        raise FormatError(f"it has {len(widths)} pads for {len(chosen)} axes")
    added: list[Any] = [(0, 0)] * x.ndim
    kept = [slice(None)] * x.ndim
    for axis, *pair in zip(chosen, widths, widths[len(chosen) :], strict=False):
        added[axis] = [c.facts.settled(T.maximum(width, 0)) for width in pair]
        before, after = (c.facts.settled(T.maximum(-width, 0)) for width in pair)
        if uniform_value(before) != 0 or uniform_value(after) != 0:
            kept[axis] = slice(
                before, c.sizes(x)[axis] - after + (T.add(*added[axis]) if mode == "constant" else 0)
            )
    if mode != "constant":  # what was cut is not copied
        return T.pad(_part(x, kept), added, mode)
    return _part(T.pad(x, added, mode, c.scalar(value) if isinstance(value, Variable) else value or 0), kept)


@converts("Trilu")
def triangle(c: Context, x: Variable, k: Variable | None = None, *, upper: int) -> Variable:
    rows, columns = (T.arange(size) for size in c.sizes(x)[-2:])
    diagonal, first = columns - rows[:, None], 0 if k is None else c.scalar(k)
    return T.switch(diagonal >= first if upper else diagonal <= first, x, like(0, x))


@converts("DepthToSpace")
def depth_to_space(c: Context, x: Variable, *, blocksize: int, mode: str = "DCR") -> Variable:
    (batch, channels, rows, columns), side = c.sizes(x), fixed_size(blocksize)
    depth = channels // (side * side)
    if mode == "DCR":
        blocks = reshape(x, [batch, side, side, depth, rows, columns]).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = reshape(x, [batch, depth, side, side, rows, columns]).transpose(0, 1, 4, 2, 5, 3)
    return reshape(blocks, [batch, depth, rows * side, columns * side])


@converts("SpaceToDepth")
def space_to_depth(c: Context, x: Variable, *, blocksize: int, mode: str = "DCR") -> Variable:
    (batch, channels, height, width), side = c.sizes(x), fixed_size(blocksize)
    rows, columns = height // side, width // side
    blocks = reshape(x, [batch, channels, rows, side, columns, side])
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(blocks.transpose(*order), [batch, channels * side * side, rows, columns])
