"""Ops that measure, rearrange, repeat and join tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.patterns import uniform_value
from graphc.graph.sizes import (
    Shape,
    Size,
    ceil_div,
    differ,
    is_concrete,
    less,
    maximum,
    product,
    scaled,
    settled,
    simplest,
)
from graphc.graph.types import FLOATS, INTEGERS, Array, TensorType
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.constants import as_variable, constant


class SizeOf(Op):
    """The length of one axis. It never needs the tensor's data."""

    axis: int
    takes_half = True

    def infer(self, x: TensorType) -> TensorType:
        return TensorType("int64", ())

    def shape(self, x: Known) -> Shape:
        return ()

    def reference(self, x: Array) -> int:
        return int(x.shape[self.axis])

    def reads(self, node: Apply) -> Sequence[Variable]:
        return ()

    def size_rule(self, node: Apply) -> Callable[..., Size]:
        return lambda x: x.shape[self.axis]


class AsSize(Op):
    """An integer scalar, read before planning so that it counts as a size from here on."""

    makes_size = True

    def infer(self, n: TensorType) -> TensorType:
        return n

    def reference(self, n: Array) -> Array:
        return n

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs

    def size_rule(self, node: Apply) -> Callable[..., Size]:
        return lambda n: n.size


class DimShuffle(Op):
    """Output axis i is input axis `order[i]`, or a new broadcastable axis where that is "x"."""

    order: tuple[int | str, ...]
    is_view = True

    @property
    def kept(self) -> list[int]:
        return [axis for axis in self.order if isinstance(axis, int)]

    def infer(self, x: TensorType) -> TensorType:
        kept = self.kept
        if len(set(kept)) < len(kept) or any(a != "x" and a not in range(x.ndim) for a in self.order):
            raise ShapeError(f"dimshuffle{self.order} must name each of {x.ndim} axes at most once, or 'x'")
        for axis, flag in enumerate(x.broadcastable):
            if not flag and axis not in kept:
                raise ShapeError(f"dimshuffle{self.order} drops axis {axis}, which is not broadcastable")
        return x.clone(broadcastable=[not isinstance(a, int) or x.broadcastable[a] for a in self.order])

    def shape(self, x: Known) -> Shape:
        return tuple(x.shape[axis] if isinstance(axis, int) else 1 for axis in self.order)

    def reference(self, x: Array) -> Array:
        dropped = [axis for axis in range(x.ndim) if axis not in self.order]
        return x.transpose(self.kept + dropped).reshape(
            [1 if a == "x" else x.shape[int(a)] for a in self.order]
        )

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [self.undone(g, node.inputs[0])]

    def undone(self, y: Variable, x: Variable) -> Variable:
        """`y`, which has the output's axes, with those of the input `x`."""
        return dimshuffle(y, [self.order.index(a) if a in self.order else "x" for a in range(x.ndim)])


class Rebroadcast(Op):
    """The same values under other broadcast flags."""

    pattern: tuple[bool, ...]
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        if len(self.pattern) != x.ndim:
            raise ShapeError(f"the broadcast pattern {self.pattern} does not suit {x.ndim} dimensions")
        return x.clone(broadcastable=self.pattern)

    def shape(self, x: Known) -> Shape:
        for axis, (flag, size) in enumerate(zip(self.pattern, x.shape, strict=True)):
            if flag and differ(size, 1):
                raise ShapeError(f"axis {axis} of {x} is declared broadcastable, but has length {size}")
        return tuple(1 if flag else size for flag, size in zip(self.pattern, x.shape, strict=True))

    def reference(self, x: Array) -> Array:
        return x

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g]


class _ToShape(Op):
    """An op of a tensor and one integer scalar per output axis."""

    pattern: tuple[bool, ...] = field(repr=False)
    is_view = True

    def infer(self, x: TensorType, *sizes: TensorType) -> TensorType:
        if bad := [size for size in sizes if size.ndim or size.dtype not in INTEGERS]:
            raise GraphTypeError(f"{self.name}: a shape is made of integer scalars, got {bad[0]}")
        return x.clone(broadcastable=self.pattern)

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]


class Reshape(_ToShape):
    """The same elements in row-major order. One size may be -1, for whatever is left."""

    def shape(self, x: Known, *sizes: Known) -> Shape:
        wanted = tuple(settled(size.number) for size in sizes)
        open_axes = [axis for axis, size in enumerate(wanted) if less(size, 0)]
        if len(open_axes) > 1 or any(less(size, -1) for size in wanted):
            raise ShapeError(f"the shape {wanted} may have one -1 and no other negative size")
        shape = list(wanted)
        for axis in open_axes:
            shape[axis] = _left_over(x.shape, wanted[:axis] + wanted[axis + 1 :])
        if differ(product(shape), product(x.shape)):
            raise ShapeError(f"{x} has {product(x.shape)} elements, which do not make the shape {wanted}")
        return tuple(shape)

    def reference(self, x: Array, *sizes: Array) -> Array:
        others = tuple(int(size) for size in sizes if size >= 0)
        return x.reshape([int(size if size >= 0 else _left_over(x.shape, others)) for size in sizes])

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [reshape(g, sizes_of(node.inputs[0]))]


def _left_over(shape: Shape, others: Shape) -> Size:
    """What -1 stands for. Empty axes cancel in pairs, so `(batch, -1)` also suits an empty batch."""
    above, below = list(shape), list(others)
    while 0 in above and 0 in below:
        above.remove(0)
        below.remove(0)
    return 0 if 0 in below else product(above) // product(below)


def _filled(x: Known, sizes: Sequence[Known], repeats: Sequence[bool]) -> Shape:
    shape = tuple(size.number for size in sizes)
    if any(less(size, 0) for size in shape):
        raise ShapeError(f"the shape {shape} has a negative size")
    if any(not repeat and differ(*pair) for repeat, *pair in zip(repeats, x.shape, shape, strict=True)):
        raise ShapeError(f"{x} has shape {x.shape}, and cannot fill the shape {shape}")
    return shape


class Alloc(_ToShape):
    """Repeats a tensor of the output's rank along its broadcastable axes."""

    def shape(self, x: Known, *sizes: Known) -> Shape:
        return _filled(x, sizes, x.variable.broadcastable)

    def reference(self, x: Array, *sizes: Array) -> Array:
        return np.broadcast_to(x, tuple(map(int, sizes)))

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [sum_to(g, node.inputs[0])]


class Stretch(_ToShape):
    """`Alloc` as users get it: an axis that turns out to have length 1 is repeated too."""

    def shape(self, x: Known, *sizes: Known) -> Shape:
        return _filled(x, sizes, [not differ(size, 1) for size in x.shape])

    def reference(self, x: Array, *sizes: Array) -> Array:
        return np.broadcast_to(x, tuple(map(int, sizes)))

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x = node.inputs[0]
        return [Unstretch(x.broadcastable)(sum_to(g, x), *sizes_of(x))]


class Unstretch(_ToShape):
    """The transpose of `Stretch`: sums over each axis that is to have length 1. Most often there is none."""

    is_view = False

    def shape(self, g: Known, *sizes: Known) -> Shape:
        return tuple(size.number for size in sizes)

    def reference(self, g: Array, *sizes: Array) -> Any:
        axes = tuple(axis for axis, size in enumerate(sizes) if size != g.shape[axis])
        return g.sum(axes, "float64", keepdims=True)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [stretch(g, sizes_of(node.inputs[0]))]


class Join(Op):
    """Concatenation of tensors of one dtype and rank."""

    axis: int
    takes_half = True

    def infer(self, *parts: TensorType) -> TensorType:
        if len({part.ndim for part in parts}) > 1:
            raise GraphTypeError(f"cannot join tensors of different ranks: {', '.join(map(str, parts))}")
        flags = [any(column) for column in zip(*(part.broadcastable for part in parts), strict=True)]
        flags[self.axis] &= len(parts) == 1
        return parts[0].clone(broadcastable=flags)

    def shape(self, *parts: Known) -> Shape:
        shape = list(parts[0].shape)
        for part in parts[1:]:
            for axis, size in enumerate(part.shape):
                if axis != self.axis and differ(shape[axis], size):
                    raise ShapeError(
                        f"axis {axis} has length {shape[axis]} in {parts[0]}, but {size} in {part}",
                        f"only axis {self.axis}, along which they are joined, may differ.",
                    )
                shape[axis] = shape[axis] + size if axis == self.axis else simplest(shape[axis], size)
        return tuple(shape)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        before = (slice(None),) * self.axis
        start: Variable = constant(0, dtype="int64")
        pieces = []
        for part in node.inputs:
            stop = start + size_of(part, self.axis)
            pieces.append(reshape(g[(*before, slice(start, stop))], sizes_of(part)))
            start = stop
        return pieces


class Arange(Op):
    """start, start + step, ... up to but without stop."""

    dtype: str

    def infer(self, *bounds: TensorType) -> TensorType:
        if any(bound.ndim for bound in bounds):
            raise GraphTypeError(f"arange needs scalars, got {', '.join(map(str, bounds))}")
        return TensorType(self.dtype, (False,))

    def shape(self, *bounds: Known) -> Shape:
        return (_range_length(*(bound.number for bound in bounds)),)

    def reference(self, start: Array, stop: Array, step: Array) -> Array:
        wide = "float64" if start.dtype.kind == "f" or step.dtype.kind == "f" else "int64"
        count = int(_range_length(start.item(), stop.item(), step.item()))
        values: Array = start.astype(wide) + np.arange(count, dtype=wide) * step.astype(wide)
        return values

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[::2]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs

    def grad(self, node: Apply, g: Variable) -> Gradients:
        steps = Arange(g.dtype)(constant(0), size_of(g, 0), constant(1))
        return [g.sum(), None, (g * steps).sum()]


def _range_length(start: Any, stop: Any, step: Any) -> Size:
    if settled(step) == 0:
        raise ShapeError("the step of a range cannot be zero")
    if any(isinstance(bound, float) for bound in (start, stop, step)):
        start, stop, step = (b if isinstance(b, float) else int(b) for b in (start, stop, step))
        if not math.isfinite(steps := (stop - start) / step):
            raise ShapeError(f"the range from {start} to {stop} by {step} has no finite length")
        return max(0, math.ceil(steps))
    return maximum(0, ceil_div(start - stop, -step) if less(step, 0) else ceil_div(stop - start, step))


BROADCAST_HINT = "an axis of length 1 broadcasts only if its type says so: see addbroadcast and dimshuffle."


class ScaledSize(Op):
    """A size times `factor` in float64, rounded down, as PyTorch resizes. So 100 by 1.15 is 114."""

    factor: float

    def infer(self, size: TensorType) -> TensorType:
        return size

    def reference(self, size: Array) -> Any:
        return scaled(int(size), self.factor)

    def size_rule(self, node: Apply) -> Callable[..., Size]:
        return lambda x: scaled(x.size, self.factor) if is_concrete(x.size) else x.size * self.factor // 1


def size_of(x: Variable, axis: int) -> Variable:
    return constant(1, dtype="int64") if x.broadcastable[axis] else SizeOf(axis)(x)


def is_marked_size(n: Variable) -> bool:
    return n.owner is not None and n.owner.op.makes_size


def as_size(n: Variable) -> Variable:
    return n if isinstance(n, Constant) or is_marked_size(n) else AsSize()(n)


def size_like(parameter: Variable, argument: Variable) -> Variable:
    """`parameter`, marked as a size if `argument` is. A loop that took the argument relies on that."""
    return AsSize()(parameter) if is_marked_size(argument) else parameter


def sizes_of(x: Variable) -> list[Variable]:
    return [size_of(x, axis) for axis in range(x.ndim)]


def dimshuffle(x: Variable, order: Sequence[int | str]) -> Variable:
    return x if list(order) == list(range(x.ndim)) else DimShuffle(tuple(order))(x)


def pad_left(x: Variable, ndim: int) -> Variable:
    """`x` with enough leading broadcastable axes to have rank `ndim`."""
    if x.ndim > ndim:
        raise GraphTypeError(f"`{x}` has {x.ndim} dimensions, where at most {ndim} fit")
    return dimshuffle(x, ["x"] * (ndim - x.ndim) + list(range(x.ndim)))


def restore_axes(x: Variable, axes: Sequence[int]) -> Variable:
    """Put back, with length 1, the axes that a reduction took out."""
    kept = iter(range(x.ndim))
    return dimshuffle(x, ["x" if axis in axes else next(kept) for axis in range(x.ndim + len(axes))])


def rebroadcast(x: Variable, pattern: Sequence[bool]) -> Variable:
    return x if tuple(pattern) == x.broadcastable else Rebroadcast(tuple(pattern))(x)


def _unit_flags(sizes: Sequence[Variable]) -> tuple[bool, ...]:
    return tuple(uniform_value(size) == 1 for size in sizes)


def reshape(x: Variable, sizes: Sequence[Variable]) -> Variable:
    return Reshape(_unit_flags(sizes))(x, *sizes)


def alloc(x: Variable, sizes: Sequence[Variable]) -> Variable:
    return Alloc(_unit_flags(sizes))(pad_left(x, len(sizes)), *sizes) if sizes or x.ndim else x


def stretch(x: Variable, sizes: Sequence[Variable]) -> Variable:
    if all(x.broadcastable):
        return alloc(x, sizes)
    return Stretch(_unit_flags(sizes))(pad_left(x, len(sizes)), *sizes)


def filled_like(model: Variable, value: float, dtype: str | None = None) -> Variable:
    return alloc(constant(value, dtype=dtype or model.dtype), sizes_of(model))


def sum_to(g: Variable, model: Variable) -> Variable:
    """Undo broadcasting in a gradient: sum over the axes that `model` was repeated along."""
    axes = [axis for axis, flag in enumerate(model.broadcastable) if flag and not g.broadcastable[axis]]
    return g.sum(axes, keepdims=True) if axes else g


def vector_of(scalars: Sequence[Variable]) -> Variable:
    """A vector of scalars of one dtype, which `entries` can take apart again."""
    return Join(0)(*(dimshuffle(s, ["x"]) for s in scalars)) if scalars else Constant(np.zeros(0, "int64"))


def entries(x: Variable) -> list[Variable] | None:
    """The rows of `x`, if it is already known how many there are."""
    if not x.ndim:
        return None
    if isinstance(x, Constant):
        return [as_variable(row) for row in x.data]
    node = x.owner
    if node and node.op == Join(0) and all(part.broadcastable[0] for part in node.inputs):
        return [_only_row(part) for part in node.inputs]
    return [_only_row(x)] if x.broadcastable[0] else None


def _only_row(x: Variable) -> Variable:
    if x.owner and x.owner.op == DimShuffle(("x", *range(x.ndim - 1))) and x.owner.inputs[0].ndim < x.ndim:
        return x.owner.inputs[0]
    return dimshuffle(x, range(1, x.ndim))


def require_float(op: Op, *types: TensorType) -> None:
    if len({t.dtype for t in types}) > 1 or types[0].dtype not in FLOATS:
        raise GraphTypeError(f"{op.name} needs one float dtype, got {', '.join(t.dtype for t in types)}")
