"""Choosing loops: which axes run innermost, which merge, and where a long sum is cut up."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice

from graphc.graph.sizes import (
    Shape,
    Size,
    atomic,
    ceil_div,
    divide_exactly,
    equal,
    maximum,
    minimum,
)
from graphc.plan.expr import (
    Buffer,
    Expr,
    Load,
    NotNegative,
    Span,
    Store,
    Tally,
    as_index,
    flat_axis,
    integer,
    walk,
)
from graphc.plan.index import Axis, Division, Index, Position, as_if_fixed, flatten, probed
from graphc.plan.kernels import Kernel, LoopKernel, Map, SplitK

_SHORT = 8  # elements, under which an inner loop costs more than a division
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
    tally_rows: int  # of a contraction, that one worker sums down for its epilogue
    windows: Container[int]  # the counts of a contraction's rows that its epilogue can see together
    vector_bytes: int = 0  # of a contraction that has a group in each lane, if there is such a kernel
    pieces: int = 1  # the most launches that one map is worth cutting into
    joins_phases: bool = False  # those of a strided convolution's gradient run side by side


def cut(length: Size, tasks: Size, wanted: int, grain: int) -> SplitK:
    """The same cuts whether the sizes are fixed or vary; a single part, fixed, if no call could need more."""
    too_short = isinstance(length, int) and length < 2 * grain
    busy = isinstance(tasks, int) and 2 * tasks > wanted
    count = 1 if too_short or busy else maximum(1, minimum(length // grain, wanted // maximum(tasks, 1)))
    return SplitK(Axis("part", count), ceil_div(length, count))


def single(length: Size) -> SplitK:
    return SplitK(Axis("part", 1), length)


def by_stride(axes: Sequence[Axis], accesses: Sequence[Load | Store], default: Sequence[int]) -> list[int]:
    """The axes that move, from the longest stride to the shortest, in the first access that spans all."""
    moving = [axis for axis in default if axes[axis].extent != 1]
    for access in accesses:
        if all(axes[axis] in (factors := access.address.terms) for axis in moving):
            return sorted(moving, key=lambda axis: -abs(factors[axes[axis]]))
    return moving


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
        return by_stride(self._axes, [item for item in self._items if isinstance(item, kind)], default)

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

    def divides(self, axes: Sequence[int]) -> bool:
        """Whether an address takes one of them apart. Never with tallies, whose order would change."""
        is_divided = any(self._axes[axis] in self._divided for axis in axes)
        return is_divided and not any(isinstance(item, Tally) for item in self._items)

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


def refined(
    shape: Shape, stores: Callable[[Position], Sequence[Store]], least: int = 2
) -> tuple[Shape, Callable[[Position], Position]]:
    """Axes that a reshape merged are taken apart again: the finer shape, and the way back from it."""
    pieces: list[list[Size]] = [[size] for size in shape]

    def whole(at: Position) -> Position:
        rest = iter(at)
        return tuple(flatten(list(islice(rest, len(sizes))), tuple(sizes)) for sizes in pieces)

    while True:
        places = {Axis("piece", size): (sizes, i) for sizes in pieces for i, size in enumerate(sizes)}
        items = walk(stores(whole(tuple(axis.index for axis in places))))
        terms = (
            term
            for item in items
            for index in item.indices()
            for part in index.nested()
            for term in part.terms
        )
        splits = (
            (places[axis], outer, term.by)
            for term in terms
            if isinstance(term, Division) and not (isinstance(term.by, int) and term.by < least)
            for axis in places
            if term.of == axis.index and (outer := divide_exactly(axis.extent, term.by)) not in (None, 1)
        )
        if not (split := next(splits, None)):
            return tuple(axis.extent for axis in places), whole
        (sizes, i), outer, inner = split
        sizes[i : i + 1] = [outer or 0, inner]


def map_kernel(shape: Shape, order: Sequence[int], stores: Callable[[Position], Sequence[Store]]) -> Map:
    probe = Probe(shape, stores)
    if probe.divides([axis for axis in order if shape[axis] != 1][-1:]):
        back, given = list(map(list(order).index, range(len(shape)))), stores
        fine, whole = refined(
            tuple(shape[a] for a in order), lambda at: given(tuple(at[a] for a in back)), _SHORT
        )

        def stores(at: Position) -> Sequence[Store]:
            return given(tuple(map(whole(at).__getitem__, back)))

        probe, order = Probe(fine, stores), range(len(fine))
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
