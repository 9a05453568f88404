"""Lowering the groups that joints.py made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np

from graphc.graph.sizes import Size, equal, maximum, product
from graphc.graph.variable import Apply, Variable
from graphc.plan.expr import Buffer, Expr, Store, Tally, cast, fold
from graphc.plan.groups import Group
from graphc.plan.index import Axis, Index, Position
from graphc.plan.joints import pooling_windows, summed_place
from graphc.plan.kernels import Kernel, Rows, Sweep
from graphc.plan.loops import Probe, refined
from graphc.plan.lowering import FoldRule, fold_of
from graphc.plan.methods.folds import row_kernels
from graphc.plan.operands import Epilogue, Pooling, Sums
from graphc.plan.problems import ReductionProblem, choose
from graphc.plan.reading import Reader
from graphc.plan.tracing import kept_axes, looped

if TYPE_CHECKING:
    from graphc.plan.steps import StepBuilder


def _rule(node: Apply) -> FoldRule:
    rule = fold_of(node.op)
    assert rule
    return rule


def _term(reader: Reader, node: Apply, at: Position) -> Expr:
    return _rule(node).term(node.op, at, *reader.operands(node))


def _result(reader: Reader, node: Apply, total: Expr) -> Expr:
    return _rule(node).result(node.op, total, *reader.operands(node))


class RowJoint:
    """One kernel goes through the rows. Each reduction is a fold in it, and what lies between is inlined."""

    def __init__(self, builder: StepBuilder, group: Group) -> None:
        self._builder, self._group, first = builder, group, group.parts[0]
        self._rows = [Axis("row", builder.shapes.of[looped(first)][axis]) for axis in first.rows]
        self._lengths: list[Size] = []
        self._across: Axis | None = None
        self._totals: dict[Variable, Expr] = {}
        for part in group.parts:
            if fold_of(part.head.op):
                self._totals[part.head.out] = self._folded(part)

    def kernels(self) -> list[Kernel]:
        stores: list[Store] = []
        sweeps = []
        for part in self._group.parts:
            if part.writes.keys().isdisjoint(self._group.writes):
                continue
            if part.head.out in self._totals:
                at = tuple(self._at(part, {})[axis] for axis in kept_axes(part.head))
                stores += self._reader().stores(part, part.head.out, at, self._totals[part.head.out])
            elif (sweep := self._sweep(part)).span.size == 1:
                stores += sweep.stores
            elif not equal(sweep.span.size, 0):
                sweeps.append(sweep)
        if not (stores or sweeps):
            return []
        k = Rows(self._rows, reduce(maximum, self._lengths), stores, sweeps)
        return row_kernels(k, self._across, self._builder.backend.parallelism)

    def _reader(self) -> Reader:
        return Reader(self._builder, self._group, lambda x, at: self._totals.get(x))

    def _at(self, part: Group, columns: dict[int, Index]) -> Position:
        along = columns | {axis: row.index for axis, row in zip(part.rows, self._rows, strict=True)}
        return tuple(along.get(axis, Index()) for axis in range(looped(part).ndim))

    def _folded(self, part: Group) -> Expr:
        node, x, reader = part.head, looped(part), self._reader()
        probe = Probe(self._builder.shapes.of[x], lambda at: [_term(self._reader(), node, at)], fixed=True)
        order = probe.order(self._builder.layout.preferred(x))
        if part is self._group.parts[0] and order and order[-1] in part.rows:
            self._across = self._rows[part.rows.index(order[-1])]
        span, columns = probe.span("r", [axis for axis in order if axis not in part.rows])
        self._lengths.append(span.size)
        total = fold(
            _rule(node).combine(node.op), _term(reader, node, self._at(part, columns)), span, self._rows
        )
        return cast(_result(reader, node, total), node.out.dtype)

    def _sweep(self, part: Group) -> Sweep:
        x, shape = part.head.out, self._builder.shapes.of[part.head.out]
        axes = [axis for axis in self._builder.layout.preferred(x) if axis not in part.rows]

        def stores(at: Position) -> list[Store]:
            return self._reader().stores(part, x, self._at(part, dict(zip(axes, at, strict=True))))

        fine, whole = refined(tuple(shape[axis] for axis in axes), stores)
        probe = Probe(fine, lambda at: stores(whole(at)))
        span, along = probe.span("i", range(len(fine)))
        return Sweep(span, stores(whole(probe.position(along))))


def totals_problem(builder: StepBuilder, group: Group) -> ReductionProblem:
    """Sums over the same axes of tensors of one shape."""
    first, nodes = group.parts[0], [part.head for part in group.parts]

    def terms(at: Position) -> list[Expr]:
        return list(map(partial(_term, Reader(builder, group), at=at), nodes))

    def finish(at: Position, *totals: Expr) -> list[Store]:
        reader = Reader(builder, group)
        return [
            store
            for part, total in zip(group.parts, totals, strict=True)
            for store in reader.stores(part, part.head.out, at, _result(reader, part.head, total))
        ]

    return ReductionProblem(
        terms=terms,
        extents=builder.shapes.of[looped(first)],
        order=builder.layout.preferred(looped(first)),
        axes=first.head.op.axes,  # type: ignore[attr-defined]
        combine="add",
        epilogue=Epilogue.of(finish, builder.shapes.of[first.head.out], (0,), *["float64"] * len(nodes)),
        parallelism=builder.backend.parallelism,
    )


def sums_sequel(builder: StepBuilder, producer: Group, totals: Group) -> Sums:
    problem, place = totals_problem(builder, totals), summed_place(producer, totals.parts[0])
    buffers, (column,) = [Buffer("float64", problem.shape[0]) for _ in totals.parts], kept_axes(totals.head)
    assert place

    def tallies(made: Mapping[Variable, Expr], at: Position) -> Sequence[Store]:
        reader = Reader(builder, totals, lambda x, _: made[x] if x in producer.writes else None)
        at = reader.follow(place, at)
        return [
            Tally(buffer, at[column], _term(reader, part.head, at))
            for buffer, part in zip(buffers, totals.parts, strict=True)
        ]

    return Sums(
        buffers,
        tallies,
        lambda column, *each: problem.epilogue.stores((column,), *each),
        lambda: choose(builder.backend.methods(problem)),
    )


def pooling_sequel(builder: StepBuilder, conv: Group, pool: Group) -> Pooling | None:
    """None if windows hang over the edge, or if there are none."""
    windows, maps, shape = pooling_windows(conv, pool), *(builder.shapes.of[g.head.out] for g in (conv, pool))
    assert windows
    window = (1,) * (len(maps) - windows.rank) + windows.size
    is_whole = windows.ignore_border or all(
        isinstance(n, int) and n % size == 0 for n, size in zip(maps, window, strict=True)
    )
    if not is_whole or equal(product(shape), 0):
        return None

    def stores(at: Position, *totals: Expr) -> list[Store]:
        cells = {}
        for offsets, total in zip(np.ndindex(*window), totals, strict=True):
            cell = tuple(i * size + offset for i, size, offset in zip(at, window, offsets, strict=True))
            cells[cell] = Reader(builder, conv)
            cells[cell].stores(conv, conv.head.out, cell, total)
        reader = Reader(builder, pool, lambda x, cell: cells[cell].computed[x] if x in conv.writes else None)
        return reader.stores(pool, pool.head.out, at)

    dtypes = [conv.head.out.dtype] * int(product(window))
    epilogue = Epilogue.of(stores, shape, builder.layout.preferred(pool.head.out), *dtypes)
    return Pooling(window[2:], epilogue, lambda: builder.kernels(pool))
