"""Attention and its gradient. Each is a problem, for the back end's methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.graph.variable import Apply
from graphc.ops.attention import Attention, AttentionGrad, AttentionOp, back_through, through
from graphc.plan.expr import Expr, Literal, call
from graphc.plan.index import Position
from graphc.plan.kernels import Kernel
from graphc.plan.lowering.registry import Access, Site, template_op
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import AttentionGradProblem, AttentionProblem, Formula


def _access(node: Apply, position: int) -> Access:
    assert isinstance(node.op, AttentionOp)
    is_operand = position >= len(node.inputs) - sum(map(len, node.op.operands(node.inputs)))
    return Access.AGAIN if is_operand else Access.REPEATED


def _settings(op: AttentionOp, site: Site) -> dict[str, Any]:
    def formula(chain: Any, operands: Sequence[Operand]) -> Formula:
        def value(at: Position, x: Expr) -> Expr:
            return through(chain, call, x, [operand.at(at) for operand in operands])

        def slope(at: Position, g: Expr) -> Expr:
            return back_through(chain, call, g, [operand.at(at) for operand in operands], Literal(g.dtype, 0))

        return Formula(value, slope, any(link.function in ("switch", "add", "sub") for link in chain))

    def epilogue(number: int) -> Epilogue:
        shape = site.builder.shapes.of[site.node.outputs[number]]
        return Epilogue.of(lambda at, x: site.store(at, x, number), shape, range(len(shape)), site.dtype)

    scores, weights = map(formula, (op.scores, op.weights), op.operands(site.inputs))
    settings = dict(zip("qkv", site.inputs, strict=False)) | {"scores": scores, "weights": weights}
    return settings | {
        "epilogue": epilogue(0),
        "others": (epilogue(1), epilogue(2)),
        "parallelism": site.device,
    }


@template_op(Attention, _access, costly=True)
def attention(op: Attention, site: Site) -> list[Kernel]:
    return site.solved(AttentionProblem(**_settings(op, site)))


@template_op(AttentionGrad, _access, costly=True)
def attention_gradient(op: AttentionGrad, site: Site) -> list[Kernel]:
    g, top, total, mean_slope = site.inputs[3:7]
    return site.solved(
        AttentionGradProblem(g=g, top=top, total=total, mean_slope=mean_slope, **_settings(op, site))
    )
