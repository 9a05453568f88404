"""Matrix products, and the three passes of a convolution. Each is a problem, for the back end's methods."""

from __future__ import annotations

from typing import Any, Literal

from graphc.ops.conv import Conv, ConvGradInput, ConvGradWeights, ConvOp
from graphc.ops.matmul import MatMul
from graphc.plan.kernels import Kernel
from graphc.plan.lowering.registry import Access, Site, template_op
from graphc.plan.operands import Epilogue
from graphc.plan.problems import ConvProblem, GemmProblem, ProductProblem

_KINDS: dict[type, Literal["forward", "images", "weights"]]
_KINDS = {Conv: "forward", ConvGradInput: "images", ConvGradWeights: "weights"}


def _solved(site: Site, form: type[ProductProblem], **settings: Any) -> list[Kernel]:
    problem = form(
        name=str(site.node.op),
        left=site.inputs[0],
        right=site.inputs[1],
        epilogue=Epilogue.of(site.store, site.shape, site.order, site.dtype),
        parallelism=site.device,
        sequel=site.sequel,
        unchanging=site.unchanging,
        in_loop=site.builder.around is not None,
        copies=site.builder.copies,
        **settings,
    )
    return site.solved(problem)


@template_op(MatMul, Access.REPEATED, costly=True, hosts_sums=True)
def matmul(op: MatMul, site: Site) -> list[Kernel]:
    return _solved(site, GemmProblem)


@template_op(Conv, Access.REPEATED, costly=True, stores_twice=True, hosts_sums=True)
@template_op(ConvGradInput, Access.REPEATED, costly=True, stores_twice=True, hosts_sums=True)
@template_op(ConvGradWeights, Access.REPEATED, costly=True)
def conv(op: ConvOp, site: Site) -> list[Kernel]:
    return _solved(site, ConvProblem, kind=_KINDS[type(op)], geometry=op.geometry)
