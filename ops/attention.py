"""Attention as a whole, and its gradient. Only rewrites make them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from graphc.graph.op import Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import cast, scalar_op
from graphc.ops.matmul import matmul, transposed
from graphc.ops.softmax import Softmax

_T = TypeVar("_T")
Call: TypeAlias = Callable[..., Any]  # of a scalar function's name and its arguments, in any kind of value


class Link(NamedTuple):
    """A scalar function that is linear in its argument at `position`, but for a constant term."""

    function: str
    position: int

    @property
    def others(self) -> int:
        return scalar_op(self.function).arity - 1

    def __str__(self) -> str:
        return self.function


Chain: TypeAlias = tuple[Link, ...]


def _with_operands(chain: Chain, operands: Sequence[_T]) -> list[tuple[Link, list[_T]]]:
    rest = iter(operands)
    return [(link, [next(rest) for _ in range(link.others)]) for link in chain]


def through(chain: Chain, call: Call, x: _T, operands: Sequence[_T]) -> _T:
    for link, others in _with_operands(chain, operands):
        x = call(link.function, *others[: link.position], x, *others[link.position :])
    return x


def back_through(chain: Chain, call: Call, g: _T, operands: Sequence[_T], zero: _T) -> _T:
    """The gradient of the chain's first value, from that of its last."""
    for (function, position), others in reversed(_with_operands(chain, operands)):
        if function == "switch":
            g = call(function, others[0], *([g, zero] if position == 1 else [zero, g]))
        elif function in ("mul", "true_div"):
            g = call(function, g, *others)
        elif (function, position) == ("sub", 1):
            g = call("neg", g)
    return g


def _on_arrays(function: str, *arguments: Array) -> Array:
    op = scalar_op(function)
    working, result = op.signature(*(x.dtype.name for x in arguments))
    return np.asarray(
        op.numpy(*(x.astype(dtype) for x, dtype in zip(arguments, working, strict=True))), result
    )


def on_variables(function: str, *arguments: Variable) -> Variable:
    return scalar_op(function)(*arguments)


class AttentionOp(Op):
    """`scores` is what becomes of `q @ k.T` before the softmax, and `weights` what becomes of that after it.

    The inputs are q, k and v, each with a row for a query or a key, and they end with the chains' operands.
    """

    scores: Chain
    weights: Chain

    def operands(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        before, after = (sum(link.others for link in chain) for chain in (self.scores, self.weights))
        start = len(inputs) - before - after
        return inputs[start : start + before], inputs[start + before :]

    def _scores(self, q: Array, k: Array, inputs: Sequence[Array]) -> Array:
        return through(self.scores, _on_arrays, q @ k.swapaxes(-1, -2), self.operands(inputs)[0])

    def probabilities(self, node: Apply) -> Variable:
        """As they would be written."""
        q, k = node.inputs[:2]
        before = self.operands(node.inputs)[0]
        return Softmax(q.ndim - 1)(through(self.scores, on_variables, matmul(q, transposed(k)), before))

    def __str__(self) -> str:
        return f"{self.name}{{{', '.join(map(str, (*self.scores, 'softmax', *self.weights)))}}}"


class Attention(AttentionOp):
    """(q, k, v, *operands) -> (the mixed values, each query's top score, its sum of exp(score - top))."""

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *operands: TensorType) -> list[TensorType]:
        by_query = q.clone(broadcastable=(*q.broadcastable[:-1], True))
        return [q.clone(broadcastable=(*q.broadcastable[:-1], v.broadcastable[-1])), by_query, by_query]

    def shape(self, q: Known, k: Known, v: Known, *operands: Known) -> list[Shape]:
        return [(*q.shape[:-1], width) for width in (v.shape[-1], 1, 1)]

    def reference(self, q: Array, k: Array, v: Array, *operands: Array) -> list[Array]:
        top = (scores := self._scores(q, k, operands)).max(-1, keepdims=True, initial=-np.inf)
        total = (scaled := np.exp(scores - top)).sum(-1, "float64", keepdims=True).astype(q.dtype)
        return [through(self.weights, _on_arrays, scaled / total, self.operands(operands)[1]) @ v, top, total]

    def conditions(self, node: Apply) -> list[Variable]:
        """Those under which the switches among the scores' chain pass a product on."""
        links = _with_operands(self.scores, self.operands(node.inputs)[0])
        switches = (
            (link.position, cast(others[0], "bool")) for link, others in links if link.function == "switch"
        )
        return [holds if position == 1 else ~holds for position, holds in switches]

    def gradients(
        self, inputs: Sequence[Variable], g: Variable, out: Variable, *statistics: Variable
    ) -> Sequence[Variable]:
        """Of q, k and v. If that of an operand is wanted, `grad` takes the way as it was written."""
        mean_slope = (g * out).sum(-1, keepdims=True)
        return (
            AttentionGrad(self.scores, self.weights)
            .apply(*inputs[:3], g, *statistics, mean_slope, *inputs[3:])
            .outputs
        )


class AttentionGrad(AttentionOp):
    """(q, k, v, g, both statistics, each row's sum of g * out, *operands) -> the gradients of q, k, v."""

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return list(inputs[:3])

    def shape(self, *inputs: Known) -> list[Shape]:
        return [x.shape for x in inputs[:3]]

    def reference(self, *inputs: Array) -> list[Array]:
        q, k, _, _, top, total, mean_slope = inputs[:7]
        p = np.exp(self._scores(q, k, inputs) - top) / total
        return self._from(p, mean_slope, inputs, _on_arrays, np.zeros((), q.dtype))

    def expanded(self, node: Apply, zero: Variable) -> list[Variable]:
        """By ops that have gradients of their own."""
        p, (_, _, v, g, *_) = self.probabilities(node), node.inputs
        weights = through(self.weights, on_variables, p, self.operands(node.inputs)[1])
        return self._from(p, (g * (weights @ v)).sum(-1, keepdims=True), node.inputs, on_variables, zero)

    def _from(self, p: Any, mean_slope: Any, inputs: Sequence[Any], call: Call, zero: Any) -> list[Any]:
        (q, k, v, g), (before, after) = inputs[:4], self.operands(inputs)
        by_p = back_through(self.weights, call, g @ v.swapaxes(-1, -2), after, zero)
        by_product = back_through(self.scores, call, p * (by_p - mean_slope), before, zero)
        weights = through(self.weights, call, p, after)
        return [by_product @ k, by_product.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ g]
