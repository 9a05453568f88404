"""Folds down columns: in float32 pairs where they can be, and in one launch with the sum of their parts."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from graphc.backends.codegen import Generator
from graphc.backends.gpu.vectors import Vectors
from graphc.backends.script import Launch
from graphc.graph.sizes import ceil_div
from graphc.graph.types import itemsize
from graphc.plan.expr import Call, Expr, Literal, Load, call, cast, neutral
from graphc.plan.index import Axis, Index, unflatten
from graphc.plan.kernels import Columns, Kernel, Map, Native
from graphc.plan.substitution import substituted

_DEPTH = 16  # threads down each column, at most. It sets the order of the sum.


@dataclass(frozen=True)
class ColumnFolds(Native):
    """See columns.cu.j2."""

    parts: Columns
    whole: Columns | None = None  # which combines their results

    def launches(self, generator: Generator) -> Iterator[Launch]:
        k, terms = self.parts, [total.term for total in self.parts.totals]
        vectors = Vectors.of(k.kept.inner, k.alongside, terms, k.reduced.axes)
        width, target = 4 if vectors else 1, generator.target
        row_bytes = 33 * sum(itemsize(term.dtype) for term in terms)
        depth = min(_DEPTH, target.block_threads * width // 32, target.shared_bytes // row_bytes)
        yield generator.emit(
            "columns",
            k,
            ceil_div(k.kept.size, 32) * k.split_k.axis.extent,
            (32 // width, depth),
            rereads=bool(self.whole),
            whole=self.whole,
            vectors=vectors,
            narrow=float32_factors(terms, k.reduced.axes) if k.combine == "add" else None,
            width=width,
            DEPTH=depth,
        )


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


def joined(kernels: Sequence[Kernel], may_combine: bool) -> list[Kernel]:
    """With `may_combine`, the last block of a launch may read what the others have stored."""
    done: list[Kernel] = []
    for k in kernels:
        if not isinstance(k, Columns):
            done.append(k)
        elif may_combine and done and isinstance(last := done[-1], ColumnFolds) and _combines(k, last.parts):
            done[-1] = ColumnFolds(last.parts, k)
        else:
            done.append(_written_out(k) or ColumnFolds(k))
    return done


def _combines(whole: Columns, parts: Columns) -> bool:
    loaded = [total.term.buffer if isinstance(total.term, Load) else None for total in whole.totals]
    return whole.kept is parts.kept and loaded == [store.buffer for store in parts.stores]


def _written_out(k: Columns) -> Map | None:
    """A sum of a few parts needs no thread for each. The order is the same."""
    length, is_plain = k.reduced.size, all(isinstance(total.term, Load) for total in k.totals)
    if (
        not (isinstance(length, int) and length <= _DEPTH and is_plain and k.split_k.axis.extent == 1)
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
