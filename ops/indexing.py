"""Reading and writing by slices and by integer tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from graphc.graph.errors import IndexRangeError, ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import (
    Shape,
    Size,
    ceil_div,
    differ,
    is_concrete,
    less,
    maximum,
    minimum,
    settled,
    simplest,
)
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.shape import filled_like

Bound: TypeAlias = int | Literal["?"] | None  # "?" stands for the op's next scalar input

MOST_NARROW_TERMS = 2**16


class Range(NamedTuple):
    start: Bound = None
    stop: Bound = None
    step: Bound = None

    def fixed(self) -> slice:
        """As a Python slice, given that no bound is symbolic."""
        return slice(self.start, self.stop, self.step)

    def __str__(self) -> str:
        return ":".join("" if bound is None else str(bound) for bound in self).removesuffix(":")


Key: TypeAlias = tuple[int | Range, ...]  # one entry per axis; an int removes its axis


def fill_in(key: Key, bounds: Sequence[Any]) -> tuple[Any, ...]:
    """`key` as ints and Python slices, with `bounds` in the place of each "?"."""
    given = iter(bounds)
    return tuple(
        k if isinstance(k, int) else slice(*(next(given) if b == "?" else b for b in k)) for k in key
    )


def resolve(part: slice, size: Size) -> tuple[Size, Size]:
    """The first position and the length of a slice of an axis, by Python's rules."""
    step = 1 if part.step is None else settled(part.step)
    if step == 0:
        raise ShapeError("the step of a slice cannot be zero")
    backwards = less(step, 0)
    low, high = (-1, size - 1) if backwards else (0, size)

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        return maximum(bound + size, low) if less(bound, 0) else minimum(bound, high)

    first = position(part.start, high if backwards else low)
    stop = position(part.stop, low if backwards else high)
    return first, maximum(0, ceil_div(first - stop, -step) if backwards else ceil_div(stop - first, step))


def _out_of_range(index: int, axis: int, x: Known, where: str = "") -> IndexRangeError:
    return IndexRangeError(
        f"index {index}{where} is out of range for axis {axis} of {x}, of length {x.shape[axis]}"
    )


class Slice(Op):
    """Basic indexing: `x[key]`."""

    key: Key
    is_view = True

    def infer(self, x: TensorType, *bounds: TensorType) -> TensorType:
        ranges = [
            (k, flag) for k, flag in zip(self.key, x.broadcastable, strict=True) if isinstance(k, Range)
        ]
        return x.clone(
            broadcastable=[flag and "?" not in k and len([0][k.fixed()]) == 1 for k, flag in ranges]
        )

    def shape(self, x: Known, *bounds: Known) -> Shape:
        key = fill_in(self.key, [bound.number for bound in bounds])
        for axis, (k, size) in enumerate(zip(key, x.shape, strict=True)):
            if x.runs and isinstance(k, int) and (less(size, k + 1) or less(size, -k)):
                raise _out_of_range(k, axis, x)
        return tuple(
            resolve(k, size)[1] for k, size in zip(key, x.shape, strict=True) if isinstance(k, slice)
        )

    def reference(self, x: Array, *bounds: Array) -> Any:
        return x[fill_in(self.key, [int(bound) for bound in bounds])]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, *bounds = node.inputs
        return [SetSlice(self.key, add=False)(filled_like(x, 0, g.dtype), g, *bounds)]

    def __str__(self) -> str:
        return f"Slice[{', '.join(map(str, self.key))}]"


class _Write(Op):
    """An op of (x, y, *where) that returns a changed copy of x. y has the shape of the part it changes."""

    @property
    def takes_half(self) -> bool:
        return not vars(self)["add"]

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:2]


class SetSlice(_Write):
    key: Key
    add: bool

    def shape(self, x: Known, y: Known, *bounds: Known) -> Shape:
        """If y is a single element, no `Slice` in the graph checks the key."""
        if all(y.variable.broadcastable) and not bounds:
            Slice(self.key).shape(x)
        return x.shape

    def reference(self, x: Array, y: Array, *bounds: Array) -> Array:
        key = fill_in(self.key, [int(bound) for bound in bounds])
        result = x.copy()
        result[key] = result[key] + y if self.add else y
        return result

    def grad(self, node: Apply, g: Variable) -> Gradients:
        _, y, *bounds = node.inputs
        return [g if self.add else self(g, filled_like(y, 0, g.dtype), *bounds), Slice(self.key)(g, *bounds)]

    def __str__(self) -> str:
        return f"{'IncSlice' if self.add else 'SetSlice'}[{', '.join(map(str, self.key))}]"


def outside(values: Array, low: int, high: Size) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each value that is not in [low, high), with its position."""
    for position in np.argwhere((values < low) | (values >= int(high))):
        yield int(values[tuple(position)]), tuple(position.tolist())


def _check_indices(x: Known, indices: Sequence[Known]) -> None:
    for axis, index in enumerate(indices):
        for value, position in outside(index.value, -int(x.shape[axis]), x.shape[axis]):
            raise _out_of_range(value, axis, x, f", at {list(position)} in {index}," if position else "")


def _common_length(*lengths: Size) -> Size:
    longer = [n for n in lengths if not is_concrete(n) or differ(n, 1)]
    return reduce(simplest, longer or [n for n in lengths if n != 1] or [1])


class Mask(Op):
    """(mask, x) -> the mask, which must have the shape of the axes of x from `axis` on."""

    axis: int
    is_view = True

    def infer(self, mask: TensorType, x: TensorType) -> TensorType:
        return mask

    def shape(self, mask: Known, x: Known) -> Shape:
        covered = x.shape[self.axis :][: len(mask.shape)]
        if any(map(differ, mask.shape, covered)):
            raise IndexRangeError(
                f"the mask has shape {mask.shape}, but covers axes of {x} of shape {covered}"
            )
        return mask.shape

    def reference(self, mask: Array, x: Array) -> Array:
        return mask

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]


class Gather(Op):
    """`x[i, j, ...]` on the leading axes. The indices have one rank, and broadcast as in NumPy."""

    selects = True

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        flags = map(all, zip(*(index.broadcastable for index in indices), strict=True))
        return x.clone(broadcastable=(*flags, *x.broadcastable[len(indices) :]))

    def shape(self, x: Known, *indices: Known) -> Shape:
        shape = tuple(map(_common_length, *(index.shape for index in indices)))
        if any(differ(n, 1) and differ(n, m) for i in indices for n, m in zip(i.shape, shape, strict=True)):
            shapes = " and ".join(str(index.shape) for index in indices)
            raise IndexRangeError(f"the indices into {x} have shapes {shapes}, which do not broadcast")
        if x.runs and 0 in x.shape[: len(indices)] and all(differ(size, 0) for size in shape):
            raise IndexRangeError(f"axis {x.shape.index(0)} of {x} is empty, so no index is in range")
        return shape + x.shape[len(indices) :]

    def check(self, x: Known, *indices: Known) -> None:
        if 0 not in self.shape(x, *indices):
            _check_indices(x, indices)

    def reference(self, x: Array, *indices: Array) -> Any:
        shape = np.broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]
        return np.empty(shape, x.dtype) if 0 in shape else x[indices]

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, *indices = node.inputs
        return [Scatter(add=True)(filled_like(x, 0, g.dtype), g, *indices)]


class Scatter(_Write):
    """The write that matches `Gather`. Repeated indices act in order: they add up, or the last one stays."""

    add: bool

    def shape(self, x: Known, y: Known, *indices: Known) -> Shape:
        Gather().shape(x, *indices)
        return x.shape

    def check(self, x: Known, y: Known, *indices: Known) -> None:
        if 0 not in y.shape:
            _check_indices(x, indices)

    def wide_dtype(self, dtype: str) -> str:
        """A float32 sum drifts, and stalls at 2^24 terms. A few are not worth a wide copy of the target."""
        return "float64" if self.add and dtype == "float32" else dtype

    def reference(self, x: Array, y: Array, *indices: Array) -> Array:
        if not y.size:
            return x.copy()
        # NumPy visits the indices in the order of their memory, so they are laid out flat.
        flat = tuple(index.flatten() for index in np.broadcast_arrays(*indices))
        dtype = self.wide_dtype(x.dtype.name) if len(flat[0]) > MOST_NARROW_TERMS else x.dtype.name
        result, y = x.astype(dtype, "C"), y.reshape(-1, *x.shape[len(indices) :]).astype(dtype, "C")
        if self.add:
            np.add.at(result, flat, y)
        else:
            result[flat] = y
        return result

    def grad(self, node: Apply, g: Variable) -> Gradients:
        _, y, *indices = node.inputs
        return [g if self.add else self(g, filled_like(y, 0, g.dtype), *indices), Gather()(g, *indices)]
