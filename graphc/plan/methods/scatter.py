"""Indexed writes, one entry after another."""

from __future__ import annotations

from functools import partial

from graphc.graph.sizes import equal, is_below, product
from graphc.ops.indexing import MOST_NARROW_TERMS
from graphc.plan.expr import Buffer, Expr, Load, Store, cast, flat_axis
from graphc.plan.index import Index, Position, flatten
from graphc.plan.kernels import Kernel, ScatterKernel
from graphc.plan.loops import map_kernel
from graphc.plan.problems import Method, ScatterProblem


def in_order(problem: ScatterProblem) -> list[Method]:
    """Very many terms are added up in a wide copy of the table."""
    wide, narrow = problem.wide_dtype, problem.dtype
    many = 0 if wide == narrow else is_below(MOST_NARROW_TERMS, product(problem.entries))
    return [
        Method(f"in order, in {wide}", partial(_in_order, problem, wide), many),
        Method("in order", partial(_in_order, problem, narrow)),
    ]


def _in_order(problem: ScatterProblem, dtype: str) -> list[Kernel]:
    shape, order, result = problem.shape, problem.epilogue.order, problem.epilogue.stores
    sums = None if dtype == problem.dtype else Buffer(dtype, product(shape))

    def in_sums(at: Position) -> Index:
        return flatten([at[axis] for axis in order], tuple(shape[axis] for axis in order))

    def stores(at: Position, value: Expr) -> list[Store]:
        return [Store(sums, in_sums(at), cast(value, dtype))] if sums else result(at, value)

    kernels: list[Kernel] = []
    if sums or not problem.in_place:
        kernels.append(map_kernel(shape, order, lambda at: stores(at, problem.table.at(at))))
    if not equal(product(problem.values.shape), 0):
        entry, which = flat_axis("entry", problem.entries)
        column, rest = flat_axis("column", problem.columns)
        target = problem.target(which)
        (store,) = stores(target + rest, problem.values.at(which + rest))
        row, add = flatten(target, problem.targets), problem.add
        kernels.append(ScatterKernel(entry, column, row, store.buffer, store.address, store.value, add))
    if sums:
        kernels.append(map_kernel(shape, order, lambda at: result(at, Load(dtype, sums, in_sums(at)))))
    return kernels
