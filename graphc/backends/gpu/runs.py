"""What lets a processor take 16 neighbouring elements of a tile as one vector (contraction.cu.j2)."""

from __future__ import annotations

from collections.abc import Iterable

from graphc.graph.sizes import Size, typical
from graphc.plan.expr import Expr, Load, Store, walk
from graphc.plan.index import Axis, Division, Index, Term

_RARE = 48  # elements between jumps; a run with one in it is taken element by element


def guarded_counts(items: Iterable[Expr | Store]) -> list[Size]:
    """The elements of each buffer that is loaded under a guard."""
    return [*dict.fromkeys(x.buffer.count for x in walk(items) if isinstance(x, Load) and x.guard)]


def consecutive(items: Iterable[Expr | Store], axis: Axis) -> list[Load | Store]:
    """The accesses that move by one along `axis`, but for rare jumps of one size, as from image to image.

    So a run's two ends tell whether there is a jump in it.
    """

    def is_consecutive(address: Index) -> bool:
        moving = {term: n for term, n in _without_remainders(address).terms.items() if axis in term.axes}
        return moving.pop(axis, 0) == 1 and len(moving) <= 1 and all(_period(t) >= _RARE for t in moving)

    accesses = (x for x in walk(items) if isinstance(x, Load | Store))
    return [x for x in accesses if _needs_no_data(x.address) and is_consecutive(x.address)]


def _without_remainders(index: Index) -> Index:
    total = Index(offset=index.offset)
    for term, factor in index.terms.items():
        if isinstance(term, Division) and term.remainder:
            quotient = Division(term.of, term.by, remainder=False)
            total += (_without_remainders(term.of) + Index({quotient: -term.by})) * factor
        else:
            total += Index({term: factor})
    return total


def _period(term: Term) -> int:
    """For how long a quotient of one axis stays the same. It is 0 for any other term."""
    if isinstance(term, Division) and not term.remainder and [*term.of.terms.values()] == [1]:
        return typical(term.by) * _period(*term.of.terms)
    return int(isinstance(term, Axis))


def _needs_no_data(index: Index) -> bool:
    return all(isinstance(t, Axis) or (isinstance(t, Division) and _needs_no_data(t.of)) for t in index.terms)
