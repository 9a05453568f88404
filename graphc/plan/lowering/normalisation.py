"""Batch normalisation: sums that centre their terms as they load them, and a map."""

from __future__ import annotations

from graphc.graph.sizes import Shape
from graphc.graph.variable import Apply
from graphc.ops.normalisation import BatchNorm, Comoment, Moment
from graphc.plan.expr import Call, Expr, Store, cast
from graphc.plan.index import Position
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.pointwise import broadcasting
from graphc.plan.lowering.reduction import reduce
from graphc.plan.lowering.registry import Access, FoldRule, Site, template_op
from graphc.plan.operands import Operand


def _full_size_once(node: Apply, position: int) -> Access:
    return Access.ONCE if position < 2 else Access.REPEATED


def _deviations(op: Comoment, at: Position, *inputs: Operand) -> Expr:
    a, b, mean_a, mean_b = (x.at(at) for x in inputs)
    return cast((a - mean_a) * (b - mean_b), "float64")


def _wide_product(op: Moment, at: Position, *inputs: Operand) -> Expr:
    """Its sum ends as a float32, so a device may give up float64's range for it."""
    a, b, centre = (x.at(at) for x in inputs)
    return Call("float64", "moment", [a, b, cast(centre, "float64")])


for _op, _term in ((Comoment, _deviations), (Moment, _wide_product)):
    template_op(_op, _full_size_once, fold=FoldRule(lambda op: "add", _term, lambda op, total, *_: total))(
        reduce
    )


def _normalised(op: BatchNorm, at: Position, shape: Shape, *inputs: Operand) -> Expr:
    x, gamma, beta, mean, inverse = (operand.at(at) for operand in inputs)
    return (x - mean) * (inverse * gamma) + beta


# As a costly template op it draws the activation into its epilogue, so the value before that is not stored.
@template_op(BatchNorm, broadcasting, costly=True, hosts_sums=True, element=_normalised)
def batch_norm(op: BatchNorm, site: Site) -> list[Kernel]:
    def stores(at: Position) -> list[Store]:
        return site.store(at, _normalised(op, at, site.shape, *site.inputs))

    return [map_kernel(site.shape, site.order, stores)]
