"""Many indexed writes: a stable sort by target, and then a sum over each target's segment, or its last entry.

The work is shared out by place in the sorted list, so it is as even when all entries have one target as when
none do. Each target is written once, and nothing but a copy of the table has the table's size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from graphc.backends.cuda.block_scan import BlockScan, in_tiles
from graphc.backends.cuda.radix_sort import Keyed, radix_sorted
from graphc.graph.sizes import Size, ceil_div, equal, is_below, maximum, product
from graphc.graph.types import FLOATS
from graphc.plan.expr import (
    Buffer,
    Expr,
    Literal,
    Load,
    Named,
    Span,
    Store,
    as_index,
    call,
    cast,
    flat_axis,
    in_range,
    integer,
    nearest,
    where,
)
from graphc.plan.index import Axis, Index, flatten, unflatten
from graphc.plan.kernels import Kernel, Map, Running, SplitK
from graphc.plan.loops import map_kernel
from graphc.plan.problems import Method, ScatterProblem, choose

_FEW_ENTRIES = 1024  # up to here, one launch in which each warp looks at them all costs less than a sort
_NARROW = 8  # columns, under which a row does not fill a sector
_PART = 32  # entries that one thread adds up, in a column of wider rows


def by_sorting(problem: ScatterProblem) -> Method:
    return Method("sorting", partial(_kernels, problem), is_below(_FEW_ENTRIES, product(problem.entries)))


def _kernels(problem: ScatterProblem) -> list[Kernel] | None:
    if equal(product(problem.values.shape), 0):
        return None
    place, _ = flat_axis("place", problem.entries)

    def key(entry: Index) -> Expr:
        return integer(flatten(problem.target(unflatten(entry, problem.entries)), problem.targets))

    kernels, keyed = radix_sorted(key, place.extent, product(problem.targets), problem.parallelism)
    if not problem.in_place:
        order, result = problem.epilogue.order, problem.epilogue.stores
        kernels.append(map_kernel(problem.shape, order, lambda at: result(at, problem.table.at(at))))
    segments = _Segments(problem, place, keyed)
    if not problem.add:
        return [*kernels, segments.last_entries()]
    narrow = Method("narrow rows", segments.narrow_sums, is_below(segments.column.extent, _NARROW))
    return [*kernels, *choose([narrow, Method("wide rows", segments.wide_sums)])]


class _Keys(NamedTuple):
    """A list of targets. A place beyond either end has none."""

    read: Callable[[Index], Expr]
    length: Size

    @classmethod
    def held_in(cls, buffer: Buffer) -> _Keys:
        return cls(partial(Load, buffer.dtype, buffer), buffer.count)

    def at(self, place: Index) -> Expr:
        inside = in_range(place, self.length)
        key = self.read(nearest(place, self.length, inside))
        return where(inside, key, Literal(key.dtype, -1))

    def differ(self, a: Index, b: Index) -> Expr:
        return call("neq", self.at(a), self.at(b))


class _Segments:
    """The sorted entries, in which those of one target lie together."""

    def __init__(self, problem: ScatterProblem, place: Axis, keyed: Keyed) -> None:
        self._problem, self._place, self._entry = problem, place, keyed.entry
        self.column, self._in_row = flat_axis("column", problem.columns)
        self._lines, self._keys = Span((), self.column), _Keys(keyed.key, place.extent)
        self._wide = "float64" if problem.dtype in FLOATS else "int64"
        at = place.index
        self._key = keyed.key(at)
        self._begins, self._ends = self._keys.differ(at - 1, at), self._keys.differ(at, at + 1)

    def last_entries(self) -> Kernel:
        store = self._set(self._key, self._value(self._ends), self._ends)
        return Map(Span((self._place,), self.column), [store])

    def narrow_sums(self) -> list[Kernel]:
        """A segmented scan down each column, whose totals count where a segment ends."""
        term, total = cast(self._value(), self._wide), Named(self._wide)
        return [self._scan(self._place, term, self._begins, total, self._add(self._key, total, self._ends))]

    def wide_sums(self) -> list[Kernel]:
        """Neighbouring threads take neighbouring columns down a part, and finish the segments within it.

        They set aside its *head*, which ends a segment from an earlier part, and its *tail*, the sum that is
        open at its end. A segmented scan of the tails then finishes the segments that span parts.
        """
        at, total, keys = self._place.index, Named(self._wide), self._keys
        part = Axis("part", ceil_div(self._place.extent, _PART))
        heads, tails = (Buffer(self._wide, part.extent * self.column.extent) for _ in range(2))
        first_keys, last_keys = (Buffer(self._key.dtype, part.extent) for _ in range(2))
        first, last = part.index * _PART, part.index * _PART + (_PART - 1)
        own, began_here = self._address(part.index), keys.differ(first - 1, at)
        once = in_range(self.column.index, 1)
        stores = [
            self._add(self._key, total, call("and", self._ends, began_here)),
            Store(heads, own, total, call("and", self._ends, call("invert", began_here))),
            Store(tails, own, total, in_range(at - last, 1, high=False)),
            Store(first_keys, part.index, keys.at(first), once),
            Store(last_keys, part.index, keys.at(last), once),
        ]
        zero = Literal(self._wide, 0)
        update = where(self._begins, zero, total) + cast(self._value(), self._wide)
        return [
            Running(self._lines, self._place, SplitK(part, _PART), zero, update, total, stores),
            self._across_parts(heads, tails, _Keys.held_in(first_keys), _Keys.held_in(last_keys)),
        ]

    def _across_parts(self, heads: Buffer, tails: Buffer, first_keys: _Keys, last_keys: _Keys) -> Kernel:
        """The last part has no tail."""
        part, total = Axis("part", maximum(1, first_keys.length - 1)), Named(self._wide)
        at, key = part.index, last_keys.read(part.index)
        goes_on, stops = call("eq", key, first_keys.at(at + 1)), call("neq", key, first_keys.at(at + 2))
        ends_in_next = call("and", goes_on, stops)
        head = Load(self._wide, heads, self._address(at + 1), ends_in_next)
        tail, store = Load(self._wide, tails, self._address(at)), self._add(key, total + head, ends_in_next)
        return self._scan(part, tail, last_keys.differ(at - 1, at), total, store)

    def _scan(self, along: Axis, term: Expr, begins: Expr, total: Named, store: Store) -> Kernel:
        split_k = in_tiles(self._lines, along, self._problem.parallelism)
        return BlockScan(self._lines, along, split_k, "add", term, total, [store], begins)

    def _address(self, part: Index) -> Index:
        return part * self.column.extent + self.column.index

    def _value(self, when: Expr | None = None) -> Expr:
        entry = as_index(self._entry(self._place.index), self._place.extent)
        return self._problem.values.at(unflatten(entry, self._problem.entries) + self._in_row, when)

    def _set(self, key: Expr, value: Expr, when: Expr) -> Store:
        targets = self._problem.targets
        target = unflatten(as_index(key, product(targets)), targets)
        (store,) = self._problem.epilogue.stores(target + self._in_row, value)
        return replace(store, when=when)

    def _add(self, key: Expr, total: Expr, when: Expr) -> Store:
        store = self._set(key, total, when)
        old = Load(store.buffer.dtype, store.buffer, store.address, when)
        return replace(store, value=cast(cast(old, self._wide) + total, old.dtype))
