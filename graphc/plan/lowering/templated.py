"""A user's kernel. It is given dense, row-major tensors, so any other input is copied first."""

from __future__ import annotations

from graphc.graph.sizes import product
from graphc.ops.templated import Templated
from graphc.plan.expr import Buffer
from graphc.plan.index import Axis
from graphc.plan.kernels import Custom, Kernel
from graphc.plan.lowering.dense import already_dense, dense_copy
from graphc.plan.lowering.registry import Access, Site, template_op
from graphc.plan.operands import Operand


@template_op(Templated, Access.REPEATED, has_epilogue=False)
def templated(op: Templated, site: Site) -> list[Kernel]:
    copies: list[Kernel] = []
    inputs = [(_dense(x, copies), x.shape) for x in site.inputs]
    outputs = [(site.builder.buffer(x), site.builder.shapes.of[x]) for x in site.node.outputs]
    return [*copies, Custom(op, Axis("item", op.items([x.shape for x in site.inputs])), inputs, outputs)]


def _dense(x: Operand, copies: list[Kernel]) -> Buffer:
    if (stored := already_dense(x)) and stored.start == 0:
        return stored.buffer
    buffer = Buffer(x.variable.dtype, product(x.shape))
    copies.append(dense_copy(x, buffer, range(len(x.shape))))
    return buffer
