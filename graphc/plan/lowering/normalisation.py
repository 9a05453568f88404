"""Batch normalisation: a sum that centres its terms as it loads them, and a map."""

from __future__ import annotations

from dataclasses import replace

from graphc.graph.variable import Variable
from graphc.ops.normalisation import BatchNorm, Comoment
from graphc.ops.reduce import Sum
from graphc.plan.expr import Expr, Store
from graphc.plan.index import Position
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.pointwise import broadcasting
from graphc.plan.lowering.reduction import reduce
from graphc.plan.lowering.registry import Access, Site, template_op


@template_op(Comoment, lambda node, position: Access.ONCE if position < 2 else Access.REPEATED)
def comoment(op: Comoment, site: Site) -> list[Kernel]:
    def term(variable: Variable, at: Position, when: Expr | None) -> Expr:
        a, b, mean_a, mean_b = (x.at(at, when) for x in site.inputs)
        return (a - mean_a) * (b - mean_b)

    return reduce(Sum(op.axes, site.dtype), replace(site, inputs=[replace(site.inputs[0], reader=term)]))


# As a costly template op it draws the activation into its epilogue, so the value before that is not stored.
@template_op(BatchNorm, broadcasting, costly=True)
def batch_norm(op: BatchNorm, site: Site) -> list[Kernel]:
    def stores(at: Position) -> list[Store]:
        x, gamma, beta, mean, inverse = (operand.at(at) for operand in site.inputs)
        return site.store(at, (x - mean) * (inverse * gamma) + beta)

    return [map_kernel(site.shape, site.order, stores)]
