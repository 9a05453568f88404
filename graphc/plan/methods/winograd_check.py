"""Deciding at each call, from the data, whether Winograd is exact enough. If not, the direct kernels run.

A transform mixes all the cells of a tile, so each result is rounded at the size of the tile's largest cell,
and not of its own window's. That matters in three cases:

- A cell is far larger than a neighbouring window, as a no-data mark is, or it is not finite.
- A window holds only zeros. Such results are simply set to zero.
- All the terms of a sum have one sign, so that a user may take its root or its logarithm.

The checks read each operand once, and then work on one magnitude for each pixel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from graphc.graph.sizes import Shape, Size, atomic, ceil_div, minimum, product
from graphc.plan.expr import (
    Buffer,
    Call,
    Expr,
    Fold,
    Literal,
    Load,
    Read,
    Span,
    Store,
    as_index,
    both,
    call,
    cast,
    flat_axis,
    fold,
    in_range,
    integer,
    nearest,
    where,
)
from graphc.plan.index import Axis, Index, Position, flatten
from graphc.plan.kernels import Kernel, LoopKernel, Map, Prepared, Rows
from graphc.plan.layout import channels_last
from graphc.plan.loops import Parallelism, Probe, once
from graphc.plan.methods.folds import in_memory_order
from graphc.plan.operands import Epilogue
from graphc.plan.problems import ReductionProblem

_DTYPE, _BITS = "float32", "int32"
_MOST_SPREAD = 32  # of a tile's magnitude over a window's. It keeps the error under 1e-3 of the window's sum.
_HEADROOM = 2.0**14  # on each factor, so that a magnitude overflows before a transform could
_SAMPLE = 256  # elements, which nearly always show both signs


@dataclass
class Maps:
    """Feature maps that are read in tiles, with `low` zeros before each spatial axis."""

    read: Read
    shape: Shape
    low: Sequence[Size] = (0, 0)


@dataclass
class Filters:
    """The weights as they are stored, with the axis that a convolution sums over."""

    read: Read
    shape: Shape
    channel_axis: int


def _number(value: float, dtype: str = _DTYPE) -> Expr:
    return Literal(dtype, value)


def _greatest(values: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: call("maximum", a, b), values)


def _magnitude(value: Expr) -> Expr:
    """The bits of `abs(value)`. As integers they keep their order, with NaN last, and need no branch."""
    return Call(_BITS, "magnitude_bits", [value])


def _float(magnitude: Expr) -> Expr:
    return Call(_DTYPE, "from_bits", [magnitude])


class _Flag:
    """A bool in memory that starts false, with its negation, since a `LoopKernel` can only be stopped."""

    def __init__(self) -> None:
        self._true, self._false = Buffer("bool", 1), Buffer("bool", 1)

    def stores(self, value: bool, when: Expr | None = None) -> list[Store]:
        pairs = (self._true, value), (self._false, not value)
        return [Store(buffer, Index(), Literal("bool", own), when) for buffer, own in pairs]

    def if_set(self, kernels: Sequence[Kernel]) -> Kernel:
        return LoopKernel(Axis("step", 1), [], kernels, self._false, is_rare=True)

    def unless_set(self, kernels: Sequence[Kernel]) -> Kernel:
        return LoopKernel(Axis("step", 1), [], kernels, self._true)


class AccuracyCheck:
    """For a convolution whose output has the shape `maps`, in tiles of `step` x `step` results."""

    def __init__(self, maps: Shape, step: int, taps: int, device: Parallelism) -> None:
        self._maps, self._step, self._taps, self._device = maps, step, taps, device
        self._grid = (maps[0], *(atomic(ceil_div(size, step)) for size in maps[2:]))
        self._tile, self._corner = flat_axis("tile", self._grid)
        self._unsafe, self._one_signed = _Flag(), _Flag()
        self._kernels: list[Kernel] = [once(*self._unsafe.stores(False), *self._one_signed.stores(False))]

    def either(self, winograd: Sequence[Kernel], direct: Sequence[Kernel]) -> list[Kernel]:
        return [*self._kernels, self._unsafe.unless_set(winograd), self._unsafe.if_set(direct)]

    def of_convolution(self, x: Maps, w: Filters, are_kept: bool) -> Callable[[Position, int, int], Expr]:
        """Returns a factor for each result of each tile: 0 if its window holds only zeros, or else 1."""
        start, weight = len(self._kernels), self._channel_magnitudes(w)
        if are_kept:
            self._kernels[start:] = map(Prepared, self._kernels[start:])
        cells = self._cells(x, self._pixel_magnitudes(x, weight), self._step + self._taps - 1)
        whole, step, taps = _float(_greatest([cell for row in cells for cell in row])), self._step, self._taps
        across = [[_greatest(row[j : j + taps]) for j in range(step)] for row in cells]
        factors, shape = Buffer(_DTYPE, self._tile.extent * step * step), (*self._grid, step, step)
        stores, fine = [], call("lt", whole, _number(math.inf))
        for i, j in ((i, j) for i in range(step) for j in range(step)):
            window = _float(_greatest([row[j] for row in across[i : i + taps]]))
            exists = both(*(self._line(axis, n, self._maps[2 + axis], 0)[1] for axis, n in enumerate((i, j))))
            counts = where(exists, call("gt", window, _number(0)))
            close = call("le", whole, window * _number(_MOST_SPREAD))
            fine = call("and", fine, call("or", close, call("invert", counts)))
            at = flatten((*self._corner, Index(offset=i), Index(offset=j)), shape)
            stores.append(Store(factors, at, cast(counts, _DTYPE)))
        stores += self._unsafe.stores(True, call("invert", fine))
        self._kernels.append(Map(Span((), self._tile), stores))
        self._find_one_sign(w.read, w.shape, 1 - w.channel_axis, x, 0)
        return lambda tile, i, j: Load(
            _DTYPE, factors, flatten((*tile, Index(offset=i), Index(offset=j)), shape)
        )

    def of_weight_gradient(self, x: Maps, g: Maps) -> None:
        """Each result sums over all tiles. So their errors, in all, are held against each tap's terms."""
        step, taps = self._step, self._taps
        cells = self._cells(x, self._pixel_magnitudes(x), step + taps - 1)
        slopes = self._cells(g, self._pixel_magnitudes(g), step)
        places = [(i, j) for i in range(step) for j in range(step)]
        whole = _float(_greatest([c for row in cells for c in row]))
        whole *= _float(_greatest([s for row in slopes for s in row]))
        by_tap = (
            _greatest([_magnitude(_float(slopes[i][j]) * _float(cells[i + a][j + b])) for i, j in places])
            for a in range(taps)
            for b in range(taps)
        )
        least = _float(reduce(lambda a, b: call("minimum", a, b), by_tap))
        buffers = [Buffer(_DTYPE, self._tile.extent) for _ in range(2)]
        stores = [Store(b, self._tile.index, value) for b, value in zip(buffers, (whole, least), strict=True)]
        row, tiles = Axis("row", 1), Span((), self._tile)
        errors, terms = (
            fold("add", call("sqr", cast(Load(_DTYPE, buffer, self._tile.index), "float64")), tiles, [row])
            for buffer in buffers
        )
        fine = both(
            call("lt", errors, _number(math.inf, "float64")),
            call("le", errors, terms * _number(_MOST_SPREAD**2, "float64")),
        )
        assert fine
        verdict = Rows([row], self._tile.extent, self._unsafe.stores(True, call("invert", fine)))
        self._kernels += [Map(tiles, stores), verdict]
        self._find_one_sign(g.read, g.shape, None, x, None)

    def _folded(self, read: Read, shape: Shape, axes: Sequence[int]) -> Read:
        """The greatest magnitude along `axes`, at a position on the others."""
        kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        buffer = Buffer(_BITS, product(kept))

        def store(at: Position, value: Expr) -> list[Store]:
            return [Store(buffer, flatten(at, kept), value)]

        greatest = ReductionProblem(
            terms=lambda at: [read(at)],
            extents=shape,
            order=range(len(shape)),
            axes=axes,
            combine="maximum",
            epilogue=Epilogue.of(store, kept, range(len(kept)), _BITS),
            parallelism=self._device,
        )
        self._kernels += in_memory_order(greatest)
        return lambda at: Load(_BITS, buffer, flatten(at, kept))

    def _channel_magnitudes(self, w: Filters) -> Read:
        def read(at: Position) -> Expr:
            return _magnitude(w.read(at) * _number(_HEADROOM))

        if w.channel_axis == 0:
            return self._folded(read, w.shape, (1, 2, 3))
        return self._folded(self._folded(read, w.shape, (0,)), w.shape[1:], (1, 2))  # along memory's order

    def _pixel_magnitudes(self, x: Maps, weight: Read | None = None) -> Read:
        def read(at: Position) -> Expr:
            value = x.read(at) * _number(_HEADROOM)
            return _magnitude(value * _float(weight(at[1:2])) if weight else value)

        return self._folded(read, x.shape, (1,))

    def _line(self, axis: int, offset: int, length: Size, low: Size) -> tuple[Index, Expr | None]:
        index = self._corner[1 + axis] * self._step + offset - low
        return nearest(index, length, inside := in_range(index, length)), inside

    def _cells(self, x: Maps, magnitude: Read, side: int) -> list[list[Expr]]:
        rows, columns = ([self._line(a, n, x.shape[2 + a], x.low[a]) for n in range(side)] for a in (0, 1))
        return [
            [
                where(both(in_rows, in_columns), magnitude((self._corner[0], i, j)))
                for j, in_columns in columns
            ]
            for i, in_rows in rows
        ]

    def _find_one_sign(self, read: Read, shape: Shape, axis: int | None, x: Maps, x_axis: int | None) -> None:
        """Unsafe if both operands have one sign: as a whole, or in some slice along the given axis."""
        order = channels_last(4) if axis is None else range(4)
        self._kernels += [
            _sign_test(read, shape, order, axis, self._one_signed),
            self._one_signed.if_set([_sign_test(x.read, x.shape, channels_last(4), x_axis, self._unsafe)]),
        ]


def _sign_test(read: Read, shape: Shape, order: Sequence[int], axis: int | None, found: _Flag) -> Kernel:
    """Sets `found` if a slice along `axis` has exactly one sign. Most are settled by their first elements."""
    probe = Probe(shape, lambda at: [read(at)])
    span, along = probe.span("r", [own for own in probe.order(order) if own != axis])
    row = Axis("row", 1 if axis is None else shape[axis])
    value = read(probe.position(along if axis is None else along | {axis: row.index}))
    positive, negative = (cast(call(test, value, _number(0)), "int32") for test in ("gt", "lt"))
    signs, mixed = positive + negative * _number(2, "int32"), _number(3, "int32")
    sample = Fold("int32", "or", signs, span, Index(), Index(offset=minimum(span.size, _SAMPLE)), [row])
    stop = as_index(where(call("neq", sample, mixed), integer(span.size)))
    seen = call("or", sample, Fold("int32", "or", signs, span, Index(), stop, [row]))
    is_one = both(call("neq", seen, mixed), call("neq", seen, _number(0, "int32")))
    return Rows([row], _SAMPLE, found.stores(True, is_one))
