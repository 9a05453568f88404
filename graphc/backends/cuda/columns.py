"""Folds down columns: in float32 pairs where they can be, and in one launch with the sum of their parts."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from graphc.backends.cuda.vectors import Vectors
from graphc.plan.expr import Call, Expr, Literal, Load, call, cast, neutral
from graphc.plan.index import Axis, Index, unflatten
from graphc.plan.kernels import Columns, Kernel, Map, Native
from graphc.plan.substitution import substituted

DEPTH = 16  # threads down each column. It sets the order of the sum.


@dataclass(frozen=True)
class ColumnsInParts(Native):
    parts: Columns
    whole: Columns  # which combines their results


def float32_factors(terms: Sequence[Expr], down: Collection[Axis]) -> list[list[Expr]] | None:
    """For each float64 term, the one or two float32 values whose product it is; if all are so."""

    def factors(term: Expr) -> list[Expr] | None:
        match term:
            case Call("float64", "cast", [x]) if x.dtype == "float32":
                return [x]
            case Call(_, "moment", [a, b, centre]) if a.dtype == b.dtype == "float32":
                if isinstance(centre, Literal) and centre.value == 0:
                    return [a, b]
                if centre.axes.isdisjoint(down):
                    high = cast(centre, "float32")
                    return [a, b - high - cast(centre - cast(high, "float64"), "float32")]
        return None

    found = list(filter(None, map(factors, terms)))
    return found if len(found) == len(terms) else None


def narrow_terms(k: Columns) -> list[list[Expr]] | None:
    return float32_factors([total.term for total in k.totals], k.reduced.axes) if k.combine == "add" else None


def vectors_of(k: Columns) -> Vectors | None:
    return Vectors.of(k.kept.inner, k.alongside, [total.term for total in k.totals], k.reduced.axes)


def joined(kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    rest = list(kernels[::-1])
    while rest:
        k = rest.pop()
        if isinstance(k, Columns) and rest and isinstance(rest[-1], Columns) and _combines(rest[-1], k):
            yield ColumnsInParts(k, rest.pop())  # type: ignore[arg-type]
        else:
            yield (_written_out(k) if isinstance(k, Columns) else None) or k


def _combines(whole: Columns, parts: Columns) -> bool:
    loaded = [total.term.buffer if isinstance(total.term, Load) else None for total in whole.totals]
    return whole.kept is parts.kept and loaded == [store.buffer for store in parts.stores]


def _written_out(k: Columns) -> Map | None:
    """A sum of a few parts needs no thread for each. The order is the same."""
    length, is_plain = k.reduced.size, all(isinstance(total.term, Load) for total in k.totals)
    if (
        not (isinstance(length, int) and length <= DEPTH and is_plain and k.split_k.axis.extent == 1)
        or k.alongside
    ):
        return None

    def at(term: Expr, step: int) -> Expr:
        place = unflatten(Index(offset=step), [axis.extent for axis in k.reduced.axes])
        return substituted([term], dict(zip(k.reduced.axes, place, strict=True)), {})[0]

    def total(term: Expr) -> Expr:
        start: Expr = neutral(k.combine, term.dtype)
        return reduce(lambda a, b: call(k.combine, a, b), (at(term, step) for step in range(length)), start)

    return Map(k.kept, substituted(k.stores, {}, {named: total(term) for term, named in k.totals}))
