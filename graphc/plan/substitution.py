"""Moving expressions to another position: axes and values are replaced, and indices simplified."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from graphc.plan.expr import Expr, Store, walk
from graphc.plan.index import Axis, Computed, Index, Term, recombined

_Item = TypeVar("_Item", bound=Expr | Store)


def substituted(
    items: Sequence[_Item], axes: Mapping[Axis, Index], values: Mapping[Any, Expr]
) -> list[_Item]:
    """Each index must stay within the extent of the axis that it replaces. What does not change is shared."""
    new: dict[Any, Any] = {**values}

    def term(old: Term) -> Index:
        if isinstance(old, Axis):
            return axes.get(old, Index({old: 1}))
        if isinstance(old, Computed):
            return Index({Computed(moved(old.value), old.bounds): 1})
        of = moved(old.of)
        return Index({old: 1}) if of is old.of else divmod(of, old.by)[old.remainder]

    def moved(part: Any) -> Any:
        if isinstance(part, Index):
            terms = (term(old) * factor for old, factor in part.terms.items())
            index = sum(terms, Index(offset=part.offset))
            return part if index == part else recombined(index)
        if isinstance(part, list):
            parts = list(map(moved, part))
            return part if parts == part else parts
        return new.get(part, part) if isinstance(part, Expr) else part

    for item in walk(items):
        own = {} if item in new else {f.name: getattr(item, f.name) for f in fields(item) if f.init}
        if changes := {name: part for name, old in own.items() if (part := moved(old)) is not old}:
            new[item] = replace(item, **changes)
    return [new.get(item, item) for item in items]
