"""Moving expressions to another position: axes and named values are replaced, and indices simplified."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from graphc.plan.expr import Expr, Named, Store, walk
from graphc.plan.index import Axis, Computed, Index, Term, recombined


def substituted(
    stores: Sequence[Store], axes: Mapping[Axis, Index], values: Mapping[Named, Expr]
) -> list[Store]:
    """Each index must stay within the extent of the axis that it replaces."""
    moving = {*axes, *(named.axis for named in values)}
    new: dict[Any, Any] = {**values}

    def term(old: Term) -> Index:
        if moving.isdisjoint(old.axes):
            return Index({old: 1})
        if isinstance(old, Axis):
            return axes[old]
        if isinstance(old, Computed):
            return Index({Computed(new[old.value], old.bounds): 1})
        return divmod(moved(old.of), old.by)[old.remainder]  # type: ignore[no-any-return]

    def moved(part: Any) -> Any:
        if isinstance(part, Index):
            if part not in new:
                terms = (term(old) * factor for old, factor in part.terms.items())
                new[part] = recombined(sum(terms, Index(offset=part.offset)))
            return new[part]
        if isinstance(part, list):
            return list(map(moved, part))
        return new.get(part, part) if isinstance(part, Expr) else part

    for item in walk(stores):
        if isinstance(item, Store) or not (item in new or moving.isdisjoint(item.axes)):
            new[item] = replace(
                item, **{f.name: moved(getattr(item, f.name)) for f in fields(item) if f.init}
            )
    return [new[store] for store in stores]
