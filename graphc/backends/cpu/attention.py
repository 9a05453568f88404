"""Attention on the CPU, a tile of scores at a time (Dao et al. 2022), with a running softmax.

Queries run along the vectors. So a softmax needs no sum across lanes, and a tile of weights is a packed
panel as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphc.backends.cpu.contraction import RegisterTile
from graphc.graph.sizes import Shape, Size, atomic, ceil_div, is_below, maximum, minimum, product
from graphc.graph.types import itemsize
from graphc.plan.expr import Buffer, Expr, Load, Named, Span, Store, flat_axis, fold
from graphc.plan.index import Axis, Index, Position, flatten
from graphc.plan.kernels import Kernel, Native
from graphc.plan.loops import map_kernel
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import AttentionGradProblem, AttentionProblem, Method
from graphc.plan.target import Target

_WIDEST = 256  # head, so that a task's panels fit its scratch
_TILE_ROWS = 6
_TASKS = 16  # of the gradient. Each beyond one for a head needs sums of its own.


@dataclass(frozen=True)
class Side:
    """What has to do with the keys, or with the values."""

    feature: Axis
    rows: Buffer  # a dense copy of them
    by_query: Expr | None  # what they meet in a product: the query, or the gradient
    # Of the gradient:
    tile: RegisterTile  # whose vectors run along the features
    sums: Buffer | None = None  # (part, batch, key and some more, feature up to whole panels)

    @property
    def pitch(self) -> int:
        return -(-int(self.feature.extent) // self.tile.columns) * self.tile.columns


@dataclass(frozen=True)
class TiledAttention(Native):
    """Both passes. `product` stands for an element of q @ k.T. Formulas are of batch, query and key."""

    batch: Axis
    query: Axis
    key: Axis
    keys: Side
    values: Side
    tile: RegisterTile
    product: Named
    score: Expr
    ceiling: Expr | None  # no score is above it, if it is not NaN
    chance: Named
    weight: Expr
    drops_weights: bool  # a weight may be zero whatever its chance
    result: Named
    stores: Sequence[Store]  # for a query and a feature: of the mixed values, or of the query's gradient
    statistics: Sequence[tuple[Named, Sequence[Store]]] = ()  # the forward pass stores them
    # Of the gradient:
    given: Sequence[Expr] = ()  # each query's greatest score, sum, and mean slope
    by_weight: Named | None = None
    mean_slope: Named | None = None
    slope: Expr | None = None  # of the product
    parts: Size = 1  # among which a head's queries are shared

    @property
    def axes(self) -> Sequence[Axis]:
        return self.batch, self.query


def _tile(dtype: str, target: Target, width: int = _WIDEST) -> RegisterTile:
    lanes, most = target.vector_bytes // itemsize(dtype), 4 if target.vector_registers >= 32 else 2
    vectors = -(-width // lanes)
    return RegisterTile(dtype, _TILE_ROWS, -(-vectors // -(-vectors // most)), lanes)


def in_tiles(problem: AttentionProblem, target: Target) -> Method:
    queries, tile = problem.q.shape[-2], _tile(problem.dtype, target)
    fits = all(0 < x.shape[-1] <= _WIDEST for x in (problem.k, problem.v)) and problem.k.shape[-2] > 0
    return Method("tiles", lambda: _kernels(problem, target), int(fits) * is_below(tile.columns - 1, queries))


def _kernels(problem: AttentionProblem, target: Target) -> list[Kernel]:
    dtype, (batch, which) = problem.dtype, flat_axis("batch", problem.q.shape[:-2])
    query, key = Axis("query", problem.q.shape[-2]), Axis("key", problem.k.shape[-2])
    at, copies = (*which, query.index, key.index), list[Kernel]()
    backward = problem if isinstance(problem, AttentionGradProblem) else None

    def side(x: Operand, other: Operand | None) -> Side:
        feature, rows = Axis("feature", width := int(x.shape[-1])), Buffer(dtype, product(x.shape))
        copies.append(map_kernel(x.shape, x.order, lambda at: [Store(rows, flatten(at, x.shape), x.at(at))]))
        return Side(
            feature,
            rows,
            other.at((*which, query.index, feature.index)) if other else None,
            _tile(dtype, target, width),
        )

    keys, values = side(problem.k, problem.q), side(problem.v, backward.g if backward else None)
    named, chance, result = Named(dtype), Named(dtype), Named(dtype)
    k = TiledAttention(
        batch=batch,
        query=query,
        key=key,
        keys=keys,
        values=values,
        tile=_tile(dtype, target),
        product=named,
        score=problem.scores.value(at, named),
        ceiling=problem.ceiling(at),
        chance=chance,
        weight=problem.weights.value(at, chance),
        drops_weights=problem.weights.may_mask,
        result=result,
        stores=problem.epilogue.stores((*at[:-1], (keys if backward else values).feature.index), result),
    )
    if backward:
        return copies + _gradient(backward, k, at)
    statistics = [
        (own := Named(dtype), epilogue.stores((*at[:-1], Index()), own)) for epilogue in problem.others
    ]
    return [*copies, replace(k, statistics=statistics)]


def _gradient(problem: AttentionGradProblem, k: TiledAttention, at: Position) -> list[Kernel]:
    dtype, blocks = problem.dtype, ceil_div(k.query.extent, k.tile.columns)
    parts = atomic(maximum(1, minimum(blocks // 2, _TASKS // maximum(1, k.batch.extent))))
    by_weight, mean_slope = Named(dtype), Named(dtype)
    after: list[Kernel] = []

    def with_sums(side: Side, epilogue: Epilogue) -> Side:
        shape: Shape = (parts, *epilogue.shape[:-2], atomic(k.key.extent + _TILE_ROWS), side.pitch)
        sums, part = Buffer(dtype, product(shape), on_lines=True), Axis("part", parts)

        def stores(at: Position) -> list[Store]:
            own = Load(dtype, sums, flatten((part.index, *at), shape))
            return epilogue.stores(at, own if parts == 1 else fold("add", own, Span((), part)))

        if not epilogue.body:
            return side
        after.append(map_kernel(epilogue.shape, epilogue.order, stores))
        return replace(side, sums=sums)

    keys, values = map(with_sums, (k.keys, k.values), problem.others)
    slope = problem.scores.slope(at, k.chance * (problem.weights.slope(at, by_weight) - mean_slope))
    given = [x.at(at) for x in (problem.top, problem.total, problem.mean_slope)]
    own = replace(
        k,
        keys=keys,
        values=values,
        given=given,
        by_weight=by_weight,
        mean_slope=mean_slope,
        slope=slope,
        parts=parts,
    )
    return [own, *after]
