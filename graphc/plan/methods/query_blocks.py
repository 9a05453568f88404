"""Attention on any device, from its products and its softmax, for a block of the queries at a time."""

from __future__ import annotations

from collections.abc import Callable

from graphc.graph.sizes import Shape, atomic, ceil_div, equal, product
from graphc.plan.expr import (
    Buffer,
    Expr,
    Literal,
    Load,
    Store,
    Write,
    call,
    in_range,
    nearest,
    where,
)
from graphc.plan.index import Index, Position, flatten
from graphc.plan.kernels import Kernel
from graphc.plan.loops import Turns, map_kernel
from graphc.plan.methods.rows import SoftmaxRow
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import AttentionGradProblem, AttentionProblem, Backend, GemmProblem, choose

_QUERIES = 512  # in a block, at most


def by_query_blocks(problem: AttentionProblem, backend: Backend) -> list[Kernel]:
    blocks = _Blocks(problem, backend)
    if isinstance(problem, AttentionGradProblem):
        _backward(problem, blocks)
    else:
        _forward(problem, blocks)
    return [*blocks.before, *blocks.turns.of(*blocks.body), *blocks.after]


class _Dense:
    """A tensor in scratch."""

    def __init__(self, like: Operand, shape: Shape) -> None:
        self.shape, self.buffer = shape, Buffer(like.variable.dtype, product(shape))
        self.operand = Operand(like.variable.type(), shape, range(len(shape)), None, self._read, None)

    def _read(self, variable: object, at: Position, when: Expr | None) -> Expr:
        return Load(self.buffer.dtype, self.buffer, flatten(at, self.shape), when)

    def store(self, at: Position, value: Expr) -> list[Store]:
        return [Store(self.buffer, flatten(at, self.shape), value)]


def _transposed(x: Operand) -> Operand:
    def swapped(items: tuple) -> tuple:  # type: ignore[type-arg]
        return (*items[:-2], items[-1], items[-2])

    def read(variable: object, at: Position, when: Expr | None) -> Expr:
        return x.at(swapped(at), when)

    return Operand(x.variable.type(), swapped(x.shape), swapped(tuple(x.order)), None, read, None)


class _Blocks:
    """The last block may have rows past the last query. They read as zeros, and their results are dropped."""

    def __init__(self, problem: AttentionProblem, backend: Backend) -> None:
        self._problem, self._backend, self._queries = problem, backend, problem.q.shape[-2]
        self.turns = Turns(atomic(ceil_div(self._queries, _QUERIES)) if not equal(self._queries, 0) else 1)
        self._is_whole = self.turns.count == 1
        self._rows = atomic(ceil_div(self._queries, self.turns.count))
        self.before: list[Kernel] = []
        self.body: list[Kernel] = []
        self.after: list[Kernel] = []

    def scores(self) -> _Dense:
        return _Dense(self._problem.q, (*self._problem.q.shape[:-2], self._rows, self._problem.k.shape[-2]))

    def _row(self, at: Position) -> tuple[Index, Expr | None]:
        row = self.turns.index * self._rows + at[-2]
        return row, None if self._is_whole else in_range(row, self._queries, low=False)

    def whole(self, at: Position) -> Position:
        """From a position in the block, that among all queries."""
        row, exists = self._row(at)
        return (*at[:-2], nearest(row, self._queries, exists), at[-1])

    def rows_of(self, x: Operand) -> Operand:
        if self._is_whole:
            return x
        copy = _Dense(x, (*x.shape[:-2], self._rows, x.shape[-1]))
        self._each(
            self.body, copy.shape, lambda at: copy.store(at, where(self._row(at)[1], x.at(self.whole(at))))
        )
        return copy.operand

    def into_rows(self, epilogue: Epilogue) -> Write:
        """For a result with a row for each query."""
        if self._is_whole or not epilogue.body:
            return epilogue.stores
        shape = epilogue.shape
        kept = _Dense(self._problem.q, (*shape[:-2], self._rows * self.turns.count, shape[-1]))
        self._each(self.after, shape, lambda at: epilogue.stores(at, kept.operand.at(at)))
        return lambda at, value: kept.store((*at[:-2], self._row(at)[0], at[-1]), value)

    def into_sum(self, epilogue: Epilogue) -> Write:
        """For a result to which each block adds."""
        if self._is_whole or not epilogue.body:
            return epilogue.stores
        total = _Dense(self._problem.q, epilogue.shape)
        self._each(self.before, total.shape, lambda at: total.store(at, Literal(epilogue.dtype, 0)))
        self._each(self.after, total.shape, lambda at: epilogue.stores(at, total.operand.at(at)))
        return lambda at, value: total.store(at, total.operand.at(at) + value)

    def multiply(self, name: str, left: Operand, right: Operand, write: Write) -> None:
        shape, problem = (*left.shape[:-1], right.shape[-1]), self._problem
        if (epilogue := Epilogue.of(write, shape, range(len(shape)), problem.dtype)).body:
            own = GemmProblem(
                name=name,
                left=left,
                right=right,
                epilogue=epilogue,
                parallelism=problem.parallelism,
                copies={},
            )
            self.body += choose(self._backend.methods(own))

    def _each(self, kernels: list[Kernel], shape: Shape, stores: Callable[[Position], list[Store]]) -> None:
        kernels.append(map_kernel(shape, range(len(shape)), stores))


def _forward(problem: AttentionProblem, blocks: _Blocks) -> None:
    scores, weights = blocks.scores(), blocks.scores()

    def keep(at: Position, product: Expr) -> list[Store]:
        return scores.store(at, problem.scores.value(blocks.whole(at), product))

    blocks.multiply("scores", blocks.rows_of(problem.q), _transposed(problem.k), keep)
    row = SoftmaxRow(scores.operand, len(scores.shape) - 1, problem.parallelism)
    statistics = zip(map(blocks.into_rows, problem.others), (row.top, row.sum), strict=True)
    stores = [store for write, value in statistics for store in write((*row.row_at, Index()), value)]
    weight = problem.weights.value(blocks.whole(row.at), row.probability)
    blocks.body += row.kernels(stores, weights.store(row.at, weight))
    blocks.multiply("mixed values", weights.operand, problem.v, blocks.into_rows(problem.epilogue))


def _backward(problem: AttentionGradProblem, blocks: _Blocks) -> None:
    chances, slopes = blocks.scores(), blocks.scores()
    q, g, mean_slope = map(blocks.rows_of, (problem.q, problem.g, problem.mean_slope))

    def keep_chance(at: Position, product: Expr) -> list[Store]:
        whole = blocks.whole(at)
        scaled = call("exp", problem.scores.value(whole, product) - problem.top.at(whole))
        return chances.store(at, scaled / problem.total.at(whole))

    def keep_slope(at: Position, by_weight: Expr) -> list[Store]:
        """The weight then takes the place of the chance."""
        whole, chance = blocks.whole(at), chances.operand.at(at)
        by_score = chance * (problem.weights.slope(whole, by_weight) - mean_slope.at(at))
        stores = slopes.store(at, problem.scores.slope(whole, by_score))
        weight = problem.weights.value(whole, chance)
        return stores if weight is chance else stores + chances.store(at, weight)

    blocks.multiply("scores", q, _transposed(problem.k), keep_chance)
    blocks.multiply("scores' gradient", g, _transposed(problem.v), keep_slope)
    blocks.multiply("queries' gradient", slopes.operand, problem.k, blocks.into_rows(problem.epilogue))
    blocks.multiply("keys' gradient", _transposed(slopes.operand), q, blocks.into_sum(problem.others[0]))
    blocks.multiply("values' gradient", _transposed(chances.operand), g, blocks.into_sum(problem.others[1]))
