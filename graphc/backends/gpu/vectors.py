"""Which accesses can be 16 bytes wide: those that step through memory by one, from an aligned start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.graph.sizes import is_multiple
from graphc.graph.types import HALVES, itemsize
from graphc.plan.expr import Call, Expr, Fold, Literal, Load, Store, walk
from graphc.plan.index import Axis, Division, Index, Term

_LONGEST = 150  # operations. A longer formula is not bound by memory, and would be compiled four times.


def operand_dtype(precision: str) -> str:
    return precision if precision in HALVES else "float32"


def vector_width(precision: str) -> int:
    return 16 // itemsize(operand_dtype(precision))


def _step(index: Index, axis: Axis, width: int) -> int | None:
    """Within each aligned group of `width` along `axis`: 0 if the index stays, 1 if it counts through an
    aligned group too, and None otherwise."""
    moving = {term: step for term in index.terms if (step := _term_step(term, axis, width)) != 0}
    if not moving:
        return 0
    others = [factor for term, factor in index.terms.items() if term not in moving]
    counts = [(step, index.terms[term]) for term, step in moving.items()] == [(1, 1)]
    return 1 if counts and all(is_multiple(size, width) for size in (*others, index.offset)) else None


def _term_step(term: Term, axis: Axis, width: int) -> int | None:
    if axis not in term.axes:
        return 0
    if isinstance(term, Axis):
        return 1
    if not isinstance(term, Division):
        return 0 if _stays(term.value, axis, width) else None
    step = _step(term.of, axis, width)
    if step == 1:
        return int(term.remainder) if is_multiple(term.by, width) else None
    return step


def _stays(expr: Expr, axis: Axis, width: int) -> bool:
    return all(_step(index, axis, width) == 0 for item in walk([expr]) for index in item.indices())


def is_wide(access: Load | Store, axis: Axis, width: int) -> bool:
    if isinstance(access, Store) and (access.when or access.adds):
        return False
    if isinstance(access, Load) and access.guard and not _stays(access.guard, axis, width):
        return False
    return access.buffer.aligned and _step(access.address, axis, width) == 1


def bare_load(expr: Expr) -> Load | None:
    """The load that `expr` amounts to, if a copy of its bytes, or of zeros, can stand for it."""
    conditions = []
    while isinstance(expr, Call):
        match expr.function, expr.arguments:
            case "switch", [condition, value, Literal(value=0)]:
                conditions.append(condition)
                expr = value
            case "cast", [value] if value.dtype in HALVES:
                expr = value
            case _:
                return None
    if not isinstance(expr, Load) or sum(isinstance(item, Load) for item in walk([expr])) > 1:
        return None
    return expr if set(conditions) <= _conjuncts(expr.guard) else None


def _conjuncts(condition: Expr | None) -> set[Expr]:
    parts = condition.arguments if isinstance(condition, Call) and condition.function == "and" else ()
    return {condition}.union(*map(_conjuncts, parts)) if condition else set()


@dataclass(frozen=True)
class Vectors:
    """Stores that can be done at four points of `axis` at once, and their loads that move along it."""

    axis: Axis
    loads: Sequence[Load]
    stores: Sequence[Store]

    @classmethod
    def of(
        cls, axis: Axis, stores: Sequence[Store], values: Sequence[Expr] = (), loop: Sequence[Axis] = ()
    ) -> Vectors | None:
        """`values` are wanted too. What stays the same through a `loop` is left to be read singly."""
        items = walk([*stores, *values])
        if not is_multiple(axis.extent, 4) or len(items) > _LONGEST:
            return None
        loads = [x for x in items if isinstance(x, Load) and _step(x.address, axis, 4) != 0]
        loads = [x for x in loads if not (loop and x.axes.isdisjoint(loop))]
        accesses: list[Load | Store] = [*loads, *stores]
        if any(isinstance(x, Fold) for x in items) or any(itemsize(x.buffer.dtype) > 4 for x in accesses):
            return None
        return cls(axis, loads, stores) if all(is_wide(x, axis, 4) for x in accesses) else None
