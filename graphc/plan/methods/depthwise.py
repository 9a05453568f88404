"""Convolution with many narrow groups.

Each group's product is too thin to fill a tile. The same sums are taken with the groups side by side
instead, where they are neighbours in a channels-last map, so vectors and warps run along them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from graphc.graph.sizes import Size, typical
from graphc.plan.expr import (
    Buffer,
    Expr,
    Literal,
    Load,
    Span,
    Store,
    both,
    cast,
    in_each_lane,
    nearest,
    where,
)
from graphc.plan.index import Axis, Index, Position, flatten
from graphc.plan.kernels import Factor, Kernel, Map
from graphc.plan.methods.folds import fold_kernels
from graphc.plan.problems import ProductProblem

Factors: TypeAlias = Callable[[Index], tuple[Factor, Expr]]  # the two that are multiplied at one depth

_NARROW = 16  # a group's input channels times its output channels
MOST_UNROLLED = 49


def is_depthwise(groups: int, channels: Size, filters: Size) -> bool:
    """`channels` and `filters` are those of one group."""
    return groups > 1 and channels * filters <= min(_NARROW, groups * groups)


def across_groups(
    problem: ProductProblem, axes: Sequence[Axis], factors: Factors, at: Position
) -> list[Kernel]:
    group, row, column, depth = axes
    outputs = Span((row, column), group)
    # Filters are small and read for every row, so they are worth a copy that has the groups innermost.
    packed = Buffer(problem.dtype, depth.extent * column.extent * group.extent)
    packing: list[Kernel] = []

    def address(step: Index) -> Index:
        return flatten((step, column.index, group.index), (depth.extent, column.extent, group.extent))

    if typical(row.extent) > typical(depth.extent):
        store = Store(packed, address(depth.index), factors(depth.index)[1])
        packing.append(Map(Span((depth, column), group), [store]))

    def term(step: Index) -> Expr:
        left, right = factors(step)
        return vectorisable(left, group) * (Load(problem.dtype, packed, address(step)) if packing else right)

    if depth.extent <= MOST_UNROLLED:
        terms = [term(Index(offset=step)) for step in range(int(depth.extent))]
        total = reduce(Expr.__add__, terms) if terms else Literal(problem.dtype, 0)
        return [*packing, Map(outputs, problem.epilogue.stores(at, total))]
    body = cast(term(depth.index), "float64")
    return packing + fold_kernels(
        outputs,
        Span((), depth),
        "add",
        [body],
        lambda total: problem.epilogue.stores(at, total),
        False,
        problem.parallelism,
    )


def vectorisable(factor: Factor, group: Axis) -> Expr:
    """The factor's value, from a load that is always in range."""
    inside = factor.inside(factor.position)
    value = factor.read(tuple(map(nearest, factor.position, factor.shape, inside)), None)
    return where(in_each_lane(both(*inside), group), value)
