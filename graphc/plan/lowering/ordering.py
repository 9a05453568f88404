"""Sorting and searching."""

from __future__ import annotations

from dataclasses import replace

from graphc.ops.ordering import Argsort, PartialArgsort, Rises, SearchSorted
from graphc.plan.expr import Expr, Store, as_index, bisect, call, in_range, integer, where
from graphc.plan.index import Index, Position
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.registry import Access, Site, pointwise_op, template_op
from graphc.plan.methods.merge_sort import below, not_above
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import SortProblem


@pointwise_op(
    SearchSorted, lambda node, position: Access.SAME if position else Access.REPEATED, lambda node: False
)
def search_sorted(op: SearchSorted, at: Position, shape: object, x: Operand, values: Operand) -> Expr:
    (length,), value = x.shape, values.at(at)
    before = below if op.side == "left" else not_above
    return bisect(length, Index(), Index(offset=length), lambda i: before(x.at([i]), value))


@template_op(Argsort, Access.ONCE)
@template_op(PartialArgsort, Access.ONCE)
def argsort(op: Argsort | PartialArgsort, site: Site) -> list[Kernel]:
    epilogue = Epilogue.of(site.store, site.shape, site.order, site.dtype)
    return site.solved(
        SortProblem(operand=site.inputs[0], axis=op.axis, epilogue=epilogue, parallelism=site.device)
    )


@template_op(Rises, Access.REPEATED, has_epilogue=False)
def rises(op: Rises, site: Site) -> list[Kernel]:
    counts, (total,) = site.inputs[0], site.shape

    def stores(at: Position) -> list[Store]:
        has_earlier = in_range(at[0] - 1, counts.shape[0], high=False)
        before = where(has_earlier, counts.at([at[0] - 1], has_earlier))
        is_mark = call("and", call("lt", before, counts.at(at)), call("lt", before, integer(total)))
        return [replace(store, when=is_mark) for store in site.store((as_index(before),), integer(at[0]))]

    return [map_kernel(counts.shape, (0,), stores)]
