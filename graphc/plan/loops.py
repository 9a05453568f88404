"""Choosing loops: which axes run innermost, which merge, and where a long sum is cut up."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from graphc.graph.sizes import (
    Shape,
    Size,
    atomic,
    ceil_div,
    equal,
    maximum,
    minimum,
    product,
)
from graphc.plan.expr import (
    Buffer,
    Expr,
    Fold,
    Load,
    Named,
    NotNegative,
    Read,
    Span,
    Store,
    Write,
    as_index,
    flat_axis,
    integer,
    walk,
)
from graphc.plan.index import Axis, Division, Index, Position, as_if_fixed, probed, row_major
from graphc.plan.kernels import Columns, Kernel, LoopKernel, Map, Rows, SplitK

Finish = Callable[[Expr], Sequence[Store]]
_FAR = 64  # elements between neighbouring loads, from which a loop is worth blocking


@dataclass(frozen=True)
class Parallelism:
    """How much independent work keeps a device busy. It alone sets the order of long sums."""

    tasks: int
    elements: int  # the fewest worth a task of their own
    columns: int  # that one task folds side by side
    tiles: int  # tasks, for a contraction
    tile: int  # about the side of a contraction's output tile
    depth: int  # the least worth a tile of its own
    pieces: int = 1  # the most launches that one map is worth cutting into


def cut(length: Size, tasks: Size, wanted: int, grain: int) -> SplitK:
    """The same cuts whether the sizes are fixed or vary; a single part, fixed, if no call could need more."""
    too_short = isinstance(length, int) and length < 2 * grain
    busy = isinstance(tasks, int) and 2 * tasks > wanted
    count = 1 if too_short or busy else maximum(1, minimum(length // grain, wanted // maximum(tasks, 1)))
    return SplitK(Axis("part", count), ceil_div(length, count))


def single(length: Size) -> SplitK:
    return SplitK(Axis("part", 1), length)


class Probe:
    """An expression built once with a loop per axis, to see how it walks through memory."""

    def __init__(
        self, shape: Shape, build: Callable[[Position], Sequence[Expr | Store]], fixed: bool = False
    ) -> None:
        """With `fixed`, it answers as it would if this call's sizes were all compiled in."""
        self.shape, self._same = shape, equal if fixed else operator.eq
        self._axes, at = probed(shape)
        with as_if_fixed() if fixed else nullcontext():
            self._items = walk(build(at))
        # Whether a range has to be tested depends on what is known of the sizes.
        counted = (item for item in self._items if not (fixed and isinstance(item, NotNegative)))
        self._indices = {part for item in counted for index in item.indices() for part in index.nested()}
        divided = (t.axes for index in self._indices for t in index.terms if isinstance(t, Division))
        self._divided: frozenset[Axis] = frozenset().union(*divided)

    def order(self, default: Sequence[int], kind: type[Load | Store] = Load) -> list[int]:
        """The axes, from the longest stride to the shortest, in the first access that spans them all."""
        moving = [axis for axis in default if self.shape[axis] != 1]
        for item in self._items:
            if isinstance(item, kind) and all(self._axes[axis] in item.address.terms for axis in moving):
                factors = item.address.terms
                return sorted(moving, key=lambda axis: -abs(factors[self._axes[axis]]))
        return moving

    def span(self, name: str, axes: Sequence[int]) -> tuple[Span, dict[int, Index]]:
        """A loop over `axes`, outermost first, and where it is along each."""
        axes = [axis for axis in axes if self.shape[axis] != 1]
        split = max(len(axes) - 1, 0)
        while split and self._one_run(self._axes[axes[split - 1]], self._axes[axes[split]]):
            split -= 1
        outer, outer_position = flat_axis(f"{name}_outer", [self.shape[axis] for axis in axes[:split]])
        inner, inner_position = flat_axis(name, [self.shape[axis] for axis in axes[split:]])
        along = dict(zip(axes, outer_position + inner_position, strict=True))
        return Span((outer,) if split else (), inner), along

    def _one_run(self, outer: Axis, inner: Axis) -> bool:
        if outer in self._divided or inner in self._divided:
            return False
        extent = atomic(inner.extent)
        return all(self._same(i.terms.get(outer, 0), i.terms.get(inner, 0) * extent) for i in self._indices)

    def edges(self) -> tuple[int, list[int]]:
        """The axis along which the guards of loads change most often, and the places where they do."""
        guards = walk(x.guard for x in self._items if isinstance(x, Load) and x.guard)
        tests = [x.index for x in guards if isinstance(x, NotNegative) and isinstance(x.index.offset, int)]

        def along(axis: Axis) -> list[int]:
            places = {-int(i.offset) for i in tests if i.terms == {axis: 1}}
            places |= {int(i.offset) + 1 for i in tests if i.terms == {axis: -1}}
            return sorted(n for n in places if isinstance(axis.extent, int) and 0 < n < axis.extent)

        return max(enumerate(map(along, self._axes)), key=lambda found: len(found[1]), default=(0, []))

    def position(self, along: dict[int, Index]) -> Position:
        return tuple(along.get(axis, Index()) for axis in range(len(self.shape)))


def map_kernel(shape: Shape, order: Sequence[int], stores: Callable[[Position], Sequence[Store]]) -> Map:
    probe = Probe(shape, stores)
    span, along = probe.span("i", order)
    made = stores(probe.position(along))
    steps = (x.address.terms.get(span.inner, 0) for x in walk(made) if isinstance(x, Load))
    far = any(not isinstance(step, int) or abs(step) >= _FAR for step in steps)
    return Map(span, made, blocked=far and bool(span.outer))


def piecewise(
    shape: Shape, order: Sequence[int], stores: Callable[[Position], Sequence[Store]], most: int
) -> list[Map]:
    """A map for each stretch of one axis between the edges of slices, with only its own slice's work."""
    axis, edges = Probe(shape, stores).edges()
    if not 0 < len(edges) < most:
        return [map_kernel(shape, order, stores)]

    def piece(start: Size, stop: Size) -> Map:
        return map_kernel(
            (*shape[:axis], stop - start, *shape[axis + 1 :]),
            order,
            lambda at: stores((*at[:axis], at[axis] + start, *at[axis + 1 :])),
        )

    return list(map(piece, [0, *edges], [*edges, shape[axis]]))


def once(*stores: Store) -> Map:
    return Map(Span((), Axis("i", 1)), stores)


class Turns:
    """A loop around kernels, which learn the turn from a counter in memory."""

    def __init__(self, count: Size) -> None:
        self.count, self._counter = count, Buffer("int64", 1)
        self.index = Index() if count == 1 else as_index(Load("int64", self._counter, Index()), count)

    def of(self, *kernels: Kernel) -> list[Kernel]:
        if self.count == 1:
            return list(kernels)
        start, advance = (once(Store(self._counter, Index(), integer(n))) for n in (Index(), self.index + 1))
        return [start, LoopKernel(Axis("step", self.count), [], [*kernels, advance], None)]


def reduction_kernels(
    shape: Shape,
    order: Sequence[int],
    read: Read,
    axes: Sequence[int],
    combine: str,
    store: Write,
    device: Parallelism,
    order_matters: bool = False,
) -> list[Kernel]:
    """Fold a tensor over `axes`, in the order that it lies in memory or else in `order`.

    Where the order changes the bits, the loops are the same whichever sizes have been seen to vary.
    """
    others = [axis for axis in range(len(shape)) if axis not in axes]
    probe = Probe(shape, lambda at: [read(at)], order_matters)
    order = probe.order(order)
    kept, kept_at = probe.span("i", [axis for axis in order if axis in others])
    reduced, reduced_at = probe.span("r", [axis for axis in order if axis in axes])
    at = probe.position(kept_at | reduced_at)
    return fold_kernels(
        kept,
        reduced,
        combine,
        read(at),
        lambda total: store(tuple(at[axis] for axis in others), total),
        along_rows=not order or order[-1] in axes,
        device=device,
    )


def fold_kernels(
    kept: Span, reduced: Span, combine: str, body: Expr, finish: Finish, along_rows: bool, device: Parallelism
) -> list[Kernel]:
    """Fold `body` over `reduced` at each point of `kept`, and hand each total to `finish`."""
    if along_rows:
        split_k = cut(reduced.size, kept.size, device.tasks, device.elements)
    else:
        blocks = product(axis.extent for axis in kept.outer) * ceil_div(kept.inner.extent, device.columns)
        split_k = cut(reduced.size, blocks, device.tasks, device.elements // device.columns)
    return with_split_k(
        lambda each: _fold_kernel(kept, reduced, split_k, combine, body, each, along_rows),
        kept,
        split_k,
        combine,
        body.dtype,
        finish,
        along_rows,
    )


def with_split_k(
    kernel: Callable[[Finish], Kernel],
    kept: Span,
    split_k: SplitK,
    combine: str,
    dtype: str,
    finish: Finish,
    along_rows: bool = False,
) -> list[Kernel]:
    """`kernel`; and if it works in parts, a second one that combines them before `finish`."""
    if split_k.axis.extent == 1:
        return [kernel(finish)]
    partial = Buffer(dtype, kept.size * split_k.axis.extent)

    def address(part: Axis) -> Index:
        return row_major((*kept.axes, part) if along_rows else (part, *kept.axes))

    again = Axis("r", split_k.axis.extent)
    load = Load(dtype, partial, address(again))
    return [
        kernel(lambda total: [Store(partial, address(split_k.axis), total)]),
        _fold_kernel(kept, Span((), again), single(again.extent), combine, load, finish, along_rows),
    ]


def _fold_kernel(
    kept: Span, reduced: Span, split_k: SplitK, combine: str, body: Expr, finish: Finish, along_rows: bool
) -> Kernel:
    if not along_rows:
        total = Named(body.dtype)
        return Columns(kept, reduced, split_k, combine, body, total, finish(total))
    start, stop = split_k.bounds(reduced.size)
    axes = (*kept.axes, split_k.axis)
    return Rows(axes, split_k.length, finish(Fold(body.dtype, combine, body, reduced, start, stop, axes)))
