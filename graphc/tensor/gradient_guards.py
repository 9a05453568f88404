"""Keeping the gradient of an `ifelse` as lazy as its value.

A gradient that enters one side carries that condition with it, as its *guard*. It becomes an `ifelse` itself
only at a variable that is computed anyway. Each variable ends up with one guard, so the work is linear.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.ops.branch import IfElse
from graphc.ops.constants import constant
from graphc.ops.elemwise import cast
from graphc.ops.scalar import invert, or_
from graphc.ops.shape import filled_like
from graphc.tensor.gradient_masks import GradientMask, Term, total


class Guard:
    """`condition` has `value`, and the parent holds. The root, which has no parent, always holds."""

    def __init__(self, parent: Guard | None = None, condition: Variable | None = None, value: bool = True):
        self.parent, self.value = parent, value
        self.condition = constant(True) if condition is None else condition
        self.depth: int = parent.depth + 1 if parent else 0
        # A bool scalar that may be computed anywhere. The condition may not, unless the parent holds.
        self.holds: Variable = self.condition if value else invert(self.condition)
        if parent and parent.parent:
            self.holds = IfElse()(parent.holds, self.holds, constant(False))
        self._sides: dict[tuple[Variable, bool], Guard] = {}
        self._unions: dict[frozenset[Guard], Guard] = {}

    def side(self, condition: Variable, value: bool) -> Guard | None:
        """The guard inside one side of an `ifelse`; None if that side cannot be taken from here."""
        if (condition, value) not in self._sides:
            for outer in (self, *self.ancestors()):
                if outer.condition is condition:
                    return self if outer.value == value else None
            self._sides[condition, value] = Guard(self, condition, value)
        return self._sides[condition, value]

    @property
    def other_side(self) -> Guard | None:
        return self.parent._sides.get((self.condition, not self.value)) if self.parent else None

    def ancestors(self) -> Iterator[Guard]:
        outer = self.parent
        while outer:
            yield outer
            outer = outer.parent

    @staticmethod
    def union(guards: Sequence[Guard]) -> Guard:
        """One that holds where any of these does. None of them is inside another."""
        around = [set(guard.ancestors()) for guard in guards[1:]]
        parent = next(outer for outer in guards[0].ancestors() if all(outer in own for own in around))
        if (key := frozenset(guards)) not in parent._unions:
            parent._unions[key] = Guard(parent, reduce(or_, (guard.holds for guard in guards)))
        return parent._unions[key]


def joined(
    x: Variable, terms: Sequence[tuple[Guard, Term]], wanted: Guard | None = None
) -> tuple[Guard, Term]:
    """The sum of the terms of `x`, under `wanted` or else under the union of their guards."""
    parts: dict[Guard, list[Term]] = defaultdict(list, {wanted: []} if wanted else {})
    for guard, term in terms:
        parts[guard].append(term)

    def choice(condition: Variable, *sides: Guard | None) -> Term:
        sums = [total(parts.pop(side)) if side else None for side in sides]
        dtype = upcast(*(term.value.dtype for term in sums if term))
        a, b = (cast(term.value, dtype) if term else filled_like(x, 0, dtype) for term in sums)
        # A mask that only one side has may depend on what only that side computes.
        masks = {term.mask if term else GradientMask() for term in sums}
        return Term(IfElse()(condition, a, b), masks.pop() if len(masks) == 1 else GradientMask())

    def move(guard: Guard, outer: Guard) -> None:
        if guard.parent is not outer:
            parts[outer].append(choice(guard.holds, guard, None))
        else:
            parts[outer].append(choice(guard.condition, *((guard, None) if guard.value else (None, guard))))

    waiting = sorted(parts, key=lambda guard: guard.depth)
    while waiting and len(parts) > 1:
        guard = waiting.pop()
        if guard in parts and guard.parent and (other := guard.other_side) in parts:
            sides = (guard, other) if guard.value else (other, guard)
            waiting += [] if guard.parent in parts else [guard.parent]
            parts[guard.parent].append(choice(guard.condition, *sides))
    for guard in sorted(parts, key=lambda guard: -guard.depth) if len(parts) > 1 else ():
        if outer := next((outer for outer in guard.ancestors() if outer in parts), None):
            move(guard, outer)
    if len(apart := list(parts)) > 1:
        union = Guard.union(apart)
        parts = {union: [choice(guard.holds, guard, None) for guard in apart]}
    ((guard, own),) = parts.items()
    return guard, total(own)
