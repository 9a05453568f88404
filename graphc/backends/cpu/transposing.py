"""Loops that do not follow memory as they stand, such as those that change a layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from graphc.graph.sizes import ceil_div, typical
from graphc.plan.expr import Expr, Load, Named, Span, Store, walk
from graphc.plan.index import Axis, Division, Index
from graphc.plan.kernels import Columns, Map, Total
from graphc.plan.substitution import substituted

_SHORTEST, _MOST_LOADS = 8, 8


class Runs(NamedTuple):
    """An axis, taken apart into runs that lie along memory, such as the pixels of each image."""

    outer: Axis
    inner: Axis
    position: dict[Axis, Index]  # of the axis that they make up


def runs_of(axis: Axis, accesses: Sequence[Load | Store]) -> Runs | None:
    """Those that all of `accesses` have."""
    steps = {term for access in accesses for term, factor in access.address.terms.items() if factor == 1}
    if len(steps) != 1 or axis not in (step := steps.pop()).axes:
        return None
    if step is axis:
        return Runs(Axis("outer", 1), axis, {})
    if not (isinstance(step, Division) and step.remainder and step.of == axis.index):
        return None
    outer, inner = Axis("outer", ceil_div(axis.extent, step.by)), Axis("inner", step.by)
    return Runs(outer, inner, {axis: outer.index * step.by + inner.index})


def _whole_runs(axis: Axis, loads: Sequence[Load]) -> Runs | None:
    runs = runs_of(axis, loads)
    is_whole = runs and runs.outer.extent * runs.inner.extent == axis.extent
    return runs if runs and is_whole and typical(runs.inner.extent) >= _SHORTEST else None


def by_runs(k: Columns) -> Columns:
    """The same sums, where only runs of the columns lie together, as the heads of attention do."""
    terms = [total.term for total in k.totals]
    loads = [x for x in walk(terms) if isinstance(x, Load) and k.kept.inner in x.address.axes]
    if not (runs := _whole_runs(k.kept.inner, loads)) or not runs.position:
        return k
    return replace(
        k,
        kept=Span((*k.kept.outer, runs.outer), runs.inner),
        totals=[
            Total(x, own.named)
            for x, own in zip(substituted(terms, runs.position, {}), k.totals, strict=True)
        ],
        stores=substituted(k.stores, runs.position, {}),
        alongside=substituted(k.alongside, runs.position, {}),
    )


def with_turned_loads(k: Map) -> tuple[Map, list[tuple[Load, Named]]] | None:
    """The map with a name in the place of each load that runs along its last outer axis."""
    (*before, last), column = k.span.outer, k.span.inner

    def crossing(stores: Sequence[Store], axes: Sequence[Axis]) -> list[Load]:
        loads = (x for x in walk(stores) if isinstance(x, Load) and x.axes <= {*axes, column})
        return [x for x in loads if x.address.terms.get(column, 1) != 1 and axes[-1] in x.address.axes]

    if not (runs := _whole_runs(last, crossing(k.stores, k.span.outer))):
        return None
    axes, stores = (*before, runs.outer, runs.inner), substituted(k.stores, runs.position, {})
    names: dict[Load, Named] = {x: Named(x.dtype) for x in crossing(stores, axes)}
    if len(names) > _MOST_LOADS or typical(column.extent) < _SHORTEST:
        return None
    stores = substituted(stores, {}, dict[Expr, Expr](names.items()))
    return Map(Span(axes, column), stores), list(names.items())
