"""Attention, where `grad` has made one op of it. Otherwise it is still two products and a softmax."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.elementwise import applied, exp
from graphc.onnx.writing.registry import Site, converts
from graphc.ops.attention import Attention, AttentionGrad, AttentionOp, back_through, through


def _transposed(x: Value, ndim: int) -> Value:
    return x.transpose([*range(ndim - 2), ndim - 1, ndim - 2])


def _scores(op: AttentionOp, inputs: Sequence[Value]) -> Value:
    q, k = inputs[:2]
    return through(op.scores, applied, q.op("MatMul", _transposed(k, k.ndim)), op.operands(inputs)[0])


@converts(Attention)
def _attention(site: Site[Attention], *inputs: Value) -> list[Value]:
    op, scores = site.op, _scores(site.op, inputs)
    weights = through(op.weights, applied, scores.op("Softmax", axis=-1), op.operands(inputs)[1])
    top = scores.reduce("ReduceMax", [-1], keep=True)
    return [weights.op("MatMul", inputs[2]), top, exp(scores - top).reduce("ReduceSum", [-1], keep=True)]


@converts(AttentionGrad)
def _attention_gradient(site: Site[AttentionGrad], *inputs: Value) -> list[Value]:
    op, (q, k, v, g, _, _, mean_slope) = site.op, inputs[:7]
    p, (before, after), zero = _scores(op, inputs).op("Softmax", axis=-1), op.operands(inputs), q.like(0)
    by_p = back_through(op.weights, applied, g.op("MatMul", _transposed(v, q.ndim)), after, zero)
    by_product = back_through(op.scores, applied, p * (by_p - mean_slope), before, zero)
    weights = through(op.weights, applied, p, after)
    return [
        by_product.op("MatMul", k),
        _transposed(by_product, q.ndim).op("MatMul", q),
        _transposed(weights, q.ndim).op("MatMul", g),
    ]
