"""Loops whose loads and stores run along different axes, such as those that change a layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.graph.sizes import ceil_div, typical
from graphc.plan.expr import Expr, Load, Named, Span, Store, walk
from graphc.plan.index import Axis, Division
from graphc.plan.kernels import Map
from graphc.plan.substitution import substituted

_SHORTEST, _MOST_LOADS = 8, 8


class Runs(NamedTuple):
    """An axis, taken apart into runs that lie along memory, such as the pixels of each image."""

    outer: Axis
    inner: Axis
    stores: Sequence[Store]


def runs_of(axis: Axis, accesses: Sequence[Load | Store], stores: Sequence[Store]) -> Runs | None:
    """`stores` in terms of the runs, if all of `accesses` have the same."""
    steps = {term for access in accesses for term, factor in access.address.terms.items() if factor == 1}
    if len(steps) != 1 or axis not in (step := steps.pop()).axes:
        return None
    if step is axis:
        return Runs(Axis("outer", 1), axis, stores)
    if not (isinstance(step, Division) and step.remainder and step.of == axis.index):
        return None
    outer, inner = Axis("outer", ceil_div(axis.extent, step.by)), Axis("inner", step.by)
    return Runs(outer, inner, substituted(stores, {axis: outer.index * step.by + inner.index}, {}))


def with_turned_loads(k: Map) -> tuple[Map, list[tuple[Load, Named]]] | None:
    """The map with a name in the place of each load that runs along its last outer axis."""
    (*before, last), column = k.span.outer, k.span.inner

    def crossing(stores: Sequence[Store], axes: Sequence[Axis]) -> list[Load]:
        loads = (x for x in walk(stores) if isinstance(x, Load) and x.axes <= {*axes, column})
        return [x for x in loads if x.address.terms.get(column, 1) != 1 and axes[-1] in x.address.axes]

    runs = runs_of(last, crossing(k.stores, k.span.outer), k.stores)
    if not runs or runs.outer.extent * runs.inner.extent != last.extent:
        return None
    axes = (*before, runs.outer, runs.inner)
    names: dict[Load, Named] = {x: Named(x.dtype) for x in crossing(runs.stores, axes)}
    if len(names) > _MOST_LOADS or min(typical(runs.inner.extent), typical(column.extent)) < _SHORTEST:
        return None
    stores = substituted(runs.stores, {}, dict[Expr, Expr](names.items()))
    return Map(Span(axes, column), stores), list(names.items())
