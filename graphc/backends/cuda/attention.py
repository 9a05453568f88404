"""Attention on the tensor cores, a tile of scores at a time. See attention.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from graphc.backends.codegen import Generator
from graphc.backends.cuda.product import precision_for
from graphc.backends.gpu.staging import Stager
from graphc.backends.gpu.vectors import bare_load, vector_width
from graphc.backends.script import Launch
from graphc.graph.sizes import ceil_div, is_below
from graphc.plan.expr import Expr, Load, Named, Store, call, flat_axis
from graphc.plan.index import Axis, Index, Position
from graphc.plan.kernels import Kernel, Native
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import AttentionGradProblem, AttentionProblem, Method
from graphc.plan.target import Target

_OWN_ROWS, _THREADS = 64, 128  # of a block
_WIDTHS = (32, 64, 128)  # of a stage, which holds a whole head
_FEWEST_QUERIES = 16  # a warp's rows


class Heads(NamedTuple):
    """An operand with a row for each query or key, in chunks along its features."""

    row: Axis
    feature: Axis
    load: Load

    @property
    def width(self) -> int:
        return next(width for width in _WIDTHS if self.feature.extent <= width)


class Pair(NamedTuple):
    """`own @ other.T`."""

    own: Heads
    other: Heads
    product: Named


class Mix(NamedTuple):
    """`factor @ other`."""

    factor: Expr
    other: Heads
    feature: Axis
    result: Named
    stores: Sequence[Store]


class Given(NamedTuple):
    """Of each query, from the forward pass: its greatest score, and one over its sum."""

    top: Expr
    inverse: Expr


@dataclass(frozen=True)
class AttentionPass(Native):
    precision: str
    batch: Axis
    own: Axis
    other: Axis
    pairs: Sequence[Pair]
    score: Expr  # of the first pair's product
    ceiling: Expr | None
    chance: Named
    mixes: Sequence[Mix]
    drops_weights: bool = False
    statistics: Sequence[tuple[Named, Sequence[Store]]] = ()  # the forward pass stores them
    given: Given | None = None

    @property
    def axes(self) -> Sequence[Axis]:
        return self.batch, self.own

    @property
    def others(self) -> int:
        """Rows in a tile of the other side: as many as the registers and shared memory hold with ease."""
        widths = [pair.own.width for pair in self.pairs] + [mix.other.width for mix in self.mixes]
        return 64 if self.precision != "tf32" and sum(widths) <= 256 else 32

    @property
    def shared_bytes(self) -> int:
        elements = sum((_OWN_ROWS + self.others) * pair.own.width for pair in self.pairs)
        elements += sum((_OWN_ROWS + mix.other.width) * self.others for mix in self.mixes)
        drained = max(_OWN_ROWS * (mix.other.width + 8) * 4 for mix in self.mixes)
        return max(elements * 16 // vector_width(self.precision), drained)

    def launches(self, generator: Generator) -> Iterator[Launch]:
        blocks = self.batch.extent * ceil_div(self.own.extent, _OWN_ROWS)
        launch = generator.emit("attention", self, blocks, (_THREADS, 1))
        yield replace(launch, method=f"{self.precision} tiles of scores", shared_bytes=self.shared_bytes)


def in_tiles(problem: AttentionProblem, target: Target) -> Method:
    precision = precision_for([problem.q, problem.k, problem.v], target)
    fits = problem.dtype == "float32" != precision and problem.k.shape[-2] > 0
    fits = fits and all(0 < x.shape[-1] <= _WIDTHS[-1] for x in (problem.k, problem.v))
    suits = int(fits) * is_below(_FEWEST_QUERIES - 1, problem.q.shape[-2])
    return Method("tiles", partial(_kernels, problem, precision, target), suits)


def _kernels(problem: AttentionProblem, precision: str, target: Target) -> list[Kernel] | None:
    stager, (batch, which) = Stager({}), flat_axis("batch", problem.q.shape[:-2])
    query, key = Axis("query", problem.q.shape[-2]), Axis("key", problem.k.shape[-2])
    is_gradient = isinstance(problem, AttentionGradProblem)
    at: Position = (*which, query.index, key.index)

    def heads(x: Operand, row: Axis) -> Heads:
        x = stager.in_vectors(
            replace(x, shape=(*x.shape[:-1], int(x.shape[-1]))), range(len(x.shape)), precision
        )
        load = bare_load(x.at((*which, row.index, (feature := Axis("feature", x.shape[-1])).index)))
        assert load
        return Heads(row, feature, load)

    def mixes(factor: Expr, other: Heads, row: Axis, epilogue: Epilogue) -> list[Mix]:
        """None for a gradient that nothing reads."""
        feature, result = Axis("feature", int(epilogue.shape[-1])), Named("float32")
        stores = epilogue.stores((*which, row.index, feature.index), result)
        return [Mix(factor, other, feature, result, stores)] if stores or not is_gradient else []

    q, k, v = heads(problem.q, query), heads(problem.k, key), heads(problem.v, key)
    product, chance = Named("float32"), Named("float32")
    weight, scores = problem.weights.value(at, chance), Pair(q, k, product)
    score, ceiling = problem.scores.value(at, product), problem.ceiling(at)
    first = AttentionPass(precision, batch, query, key, [scores], score, ceiling, chance, [])
    if isinstance(problem, AttentionGradProblem):
        g, by_weight = heads(problem.g, query), Named("float32")
        slope = problem.scores.slope(
            at, chance * (problem.weights.slope(at, by_weight) - problem.mean_slope.at(at))
        )
        first = replace(first, given=Given(problem.top.at(at), call("inv", problem.total.at(at))))
        by_queries = mixes(slope, k, query, problem.epilogue)
        by_keys, by_values = mixes(slope, q, key, problem.others[0]), mixes(weight, g, key, problem.others[1])
        turned = [Pair(k, q, product), *[Pair(v, g, by_weight)] * bool(by_keys)]
        passes = [
            replace(first, pairs=[scores, Pair(g, v, by_weight)], mixes=by_queries),
            replace(first, own=key, other=query, pairs=turned, mixes=by_keys + by_values),
        ]
    else:
        statistics = [
            (own := Named("float32"), epilogue.stores((*at[:-1], Index()), own))
            for epilogue in problem.others
        ]
        mixed = mixes(weight, v, query, problem.epilogue)
        passes = [replace(first, mixes=mixed, drops_weights=problem.weights.may_mask, statistics=statistics)]
    passes = [each for each in passes if each.mixes]
    return (
        [*stager.commit(), *passes]
        if all(each.shared_bytes <= target.shared_bytes for each in passes)
        else None
    )
