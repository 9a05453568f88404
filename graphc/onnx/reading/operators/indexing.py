"""Reading and writing by tensors of indices, and finding indices."""

from __future__ import annotations

from typing import Any

import graphc.tensor as T
from graphc.graph.types import FLOATS
from graphc.graph.variable import Variable
from graphc.onnx.errors import UnsupportedError
from graphc.onnx.reading.context import Context, Setting, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.ops.half import widened
from graphc.ops.shape import alloc, reshape, restore_axes
from graphc.tensor.arguments import index_along, one_axis
from graphc.tensor.extra_ops import unique
from graphc.tensor.scan import run_loop


def positions(c: Context, x: Variable, axis: int) -> Variable:
    """Each element's position along `axis`, broadcastable along the others."""
    steps = c.facts.settled(T.arange(c.sizes(x)[axis]))
    return restore_axes(steps, [other for other in range(x.ndim) if other != axis % x.ndim])


@converts("Gather")
def gather(c: Context, x: Variable, indices: Variable, *, axis: int) -> Variable:
    return index_along(x, one_axis(axis, x.ndim), indices)


def _elements(c: Context, indices: Variable, axis: int) -> tuple[Variable, ...]:
    along = one_axis(axis, indices.ndim)
    return tuple(indices if own == along else positions(c, indices, own) for own in range(indices.ndim))


@converts("GatherElements")
def gather_elements(c: Context, x: Variable, indices: Variable, *, axis: int) -> Variable:
    return c.facts.declare(x[_elements(c, indices, axis)], c.facts.shape(indices))


def _tuples(c: Context, indices: Variable) -> list[Variable]:
    return [indices[..., n] for n in range(c.length(indices, -1, "the length of an index"))]


@converts("GatherND")
def gather_tuples(c: Context, x: Variable, indices: Variable, *, batch_dims: int = 0) -> Variable:
    if not (key := _tuples(c, indices)):
        kept = restore_axes(x, range(batch_dims, indices.ndim - 1))
        return alloc(kept, [*c.sizes(indices)[:-1], *c.sizes(x)[batch_dims:]])
    return x[(*(positions(c, key[0], axis) for axis in range(batch_dims)), *key)]


def _scattered(
    c: Context, x: Variable, key: tuple[Variable, ...], updates: Variable, reduction: str
) -> Variable:
    if reduction in ("none", "add"):
        return (T.set_subtensor if reduction == "none" else T.inc_subtensor)(x[key], updates)
    if reduction == "mean":
        wide = T.cast(x, "float64" if x.dtype in FLOATS else "int64")
        total, count = T.inc_subtensor(wide[key], updates), T.inc_subtensor(T.ones_like(wide)[key], 1)
        return total / count if x.dtype in FLOATS else total // count
    combine: Any = {"mul": T.mul, "max": T.maximum, "min": T.minimum}.get(reduction)
    if not combine:
        raise UnsupportedError(f"graphc does not have the reduction {reduction}")

    def step(update: Variable, *rest: Variable) -> Variable:
        part = rest[-1][tuple(rest[:-1])]
        return T.set_subtensor(part, combine(part, update))

    rank = key[0].ndim
    flat = [alloc(index, c.sizes(updates)[:rank]).flatten() for index in key]
    rows = reshape(updates, [flat[0].shape[0], *c.sizes(updates)[rank:]])
    return c.facts.declare(run_loop(step, [rows, *flat], [x]).last[0], c.facts.shape(x))


@converts("Scatter", "ScatterElements")
def scatter_elements(
    c: Context, x: Variable, indices: Variable, updates: Variable, *, axis: int, reduction: str = "none"
) -> Variable:
    return _scattered(c, x, _elements(c, indices, axis), updates, reduction)


@converts("ScatterND")
def scatter_tuples(
    c: Context, x: Variable, indices: Variable, updates: Variable, *, reduction: str = "none"
) -> Variable:
    if not (key := _tuples(c, indices)):  # each update is for the whole of x
        first = alloc(fixed_size(0), c.sizes(indices)[:-1])
        return _scattered(c, x[None], (first,), updates, reduction)[0]
    return _scattered(c, x, tuple(key), updates, reduction)


@converts("TensorScatter")
def write_to_cache(
    c: Context, cache: Variable, update: Variable, starts: Variable | None = None, *, axis: int, mode: str
) -> Variable:
    axis = one_axis(axis, cache.ndim)
    places = positions(c, update, axis) + (0 if starts is None else T.shape_padright(starts, update.ndim - 1))
    places = places % c.sizes(cache)[axis] if mode == "circular" else places
    key = [*(positions(c, update, own) for own in range(axis)), places]
    return T.set_subtensor(cache[tuple(index.dimshuffle(*range(axis + 1)) for index in key)], update)


@converts("OneHot")
def one_hot(c: Context, indices: Variable, depth: Variable, values: Variable, *, axis: int) -> Variable:
    count = c.facts.settled(T.cast(c.scalar(depth), "int64"))
    axis, index = one_axis(axis, indices.ndim + 1), T.cast(indices, "int64")
    classes = restore_axes(T.arange(count), [own for own in range(indices.ndim + 1) if own != axis])
    index = restore_axes(T.switch(index < 0, index + count, index), [axis])
    return T.switch(T.eq(index, classes), values[1], values[0])


@converts("Compress")
def compress(c: Context, x: Variable, condition: Variable, *, axis: int | None = None) -> Variable:
    return T.take(x, T.flatnonzero(condition), axis)


@converts("NonZero")
def nonzero(c: Context, x: Variable) -> Variable:
    if not x.ndim:
        return T.zeros([0, T.cast(T.neq(x, 0), "int64")], "int64")
    return T.stack(list(T.nonzero(x)))


@converts("ReverseSequence")
def reverse(c: Context, x: Variable, lengths: Variable, *, batch_axis: int, time_axis: int) -> Variable:
    step = positions(c, x, time_axis)
    ends = restore_axes(lengths, [axis for axis in range(x.ndim) if axis != batch_axis])
    return T.take_along_axis(x, T.switch(step < ends, ends - 1 - step, step), time_axis)


@converts("TopK")
def top(c: Context, x: Variable, k: Setting, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    count = c.entries(k if isinstance(k, Variable) else [k])[0]
    axis = one_axis(axis, x.ndim)
    some = T.maximum(count, 1)  # graphc's own refuses 0
    order = index_along(T.argtopk(x, c.facts.settled(some if largest else -some), axis), axis, slice(count))
    order = alloc(
        T.unbroadcast(order, axis), [count if own == axis else size for own, size in enumerate(c.sizes(x))]
    )
    return T.take_along_axis(x, order, axis), order


@converts("Unique")
def distinct(c: Context, x: Variable, *, sorted: int, axis: int | None = None) -> Any:
    values, first, inverse, counts = unique(widened(x), True, True, True, axis)
    if sorted:
        return values, first, inverse.flatten(), counts
    order = T.argsort(first)
    return T.take(values, order, axis or 0), first[order], T.argsort(order)[inverse.flatten()], counts[order]
