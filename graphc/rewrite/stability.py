"""Rules that keep logarithms and exponentials finite and precise.

Each is equal up to rounding, except where the written form overflows, underflows or cancels; there the
result is closer to the exact one. `grad` differentiates what these rules give. They see through reshapes
and indexing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from graphc.graph.patterns import Moved, Node
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import cast
from graphc.ops.normalisation import centre
from graphc.ops.reduce import LogSumExp, Mean, Sum
from graphc.ops.scalar import (
    add,
    divide,
    exp,
    expm1,
    inv,
    isnan,
    log,
    log1p,
    logaddexp,
    neg,
    sigmoid,
    softplus,
    sqr,
    sub,
    switch,
)
from graphc.ops.shape import DimShuffle, restore_axes
from graphc.ops.softmax import LogSoftmax, Softmax
from graphc.ops.special import erf, erfc, erfcx
from graphc.rewrite.stages import STABILISE

_Move = Callable[[Variable], Variable]
_TWO_EXPS = Node(add, Node(exp, "a"), Node(exp, "b"))
_ONE_PLUS_EXP = Node(add, 1, Node(exp, "x"))


def _widened(x: Variable, node: Apply) -> Variable:
    return cast(x, node.out.dtype)


@STABILISE.rule(
    Node(divide, Node(exp, "x"), Node(DimShuffle, Node(Sum, Node(exp, "x"), bind="total"), bind="kept")),
    example=lambda x: exp(x) / exp(x).sum(1, keepdims=True),
)
def exp_over_its_sum(node: Apply, x: Variable, total: Apply, kept: Apply) -> Variable | None:
    assert isinstance(total.op, Sum)
    if len(total.op.axes) != 1 or total.out.dtype != node.inputs[0].dtype:
        return None
    (axis,) = total.op.axes
    in_place = kept.op == DimShuffle((*range(axis), "x", *range(axis, x.ndim - 1)))
    return Softmax(axis)(_widened(x, node)) if in_place else None


@STABILISE.rule(
    Node(log, Moved(Node(Softmax, "x", bind="softmax"))), example=lambda x: log(Softmax(1)(x).T[1:])
)
def log_of_softmax(node: Apply, x: Variable, softmax: Apply, move: _Move) -> Variable:
    assert isinstance(softmax.op, Softmax)
    return move(LogSoftmax(softmax.op.axis)(x))


@STABILISE.rule(Node(log, Moved(Node(add, 1, "x"))), example=lambda x: log(x + 1))
def log_of_one_plus(node: Apply, x: Variable, move: _Move) -> Variable:
    return log1p(move(_widened(x, node)))


@STABILISE.rule(Node(log, Moved(Node(sub, 1, "x"))), example=lambda x: log(1 - x))
def log_of_one_minus(node: Apply, x: Variable, move: _Move) -> Variable:
    return log1p(-move(_widened(x, node)))


@STABILISE.rule(Node(sub, Node(exp, "x"), 1), example=lambda x: exp(x) - 1)
def exp_minus_one(node: Apply, x: Variable) -> Variable:
    return expm1(_widened(x, node))


@STABILISE.rule(Node(log1p, Moved(Node(exp, "x"))), example=lambda x: log1p(exp(x)))
def log_of_one_plus_exp(node: Apply, x: Variable, move: _Move) -> Variable:
    return softplus(move(_widened(x, node)))


@STABILISE.rule(Node(divide, 1, _ONE_PLUS_EXP), example=lambda x: 1 / (1 + exp(x)))
@STABILISE.rule(Node(inv, _ONE_PLUS_EXP), example=lambda x: inv(exp(x) + 1))
def logistic_of_negation(node: Apply, x: Variable) -> Variable:
    return sigmoid(-_widened(x, node))


@STABILISE.rule(Node(divide, Node(exp, "x"), _ONE_PLUS_EXP), example=lambda x: exp(x) / (1 + exp(x)))
def logistic(node: Apply, x: Variable) -> Variable:
    return sigmoid(_widened(x, node))


@STABILISE.rule(Node(divide, "a", _ONE_PLUS_EXP), example=lambda x: x / (1 + exp(-x)))
def scaled_logistic(node: Apply, a: Variable, x: Variable) -> Variable:
    return a * sigmoid(-_widened(x, node))


@STABILISE.rule(Node(log, Moved(Node(sigmoid, "x"))), example=lambda x: log(sigmoid(x).flatten()))
def log_of_sigmoid(node: Apply, x: Variable, move: _Move) -> Variable:
    return -softplus(-move(_widened(x, node)))


@STABILISE.rule(Node(log1p, Node(neg, Moved(Node(sigmoid, "x")))), example=lambda x: log(1 - sigmoid(x)[0]))
def log_of_one_minus_sigmoid(node: Apply, x: Variable, move: _Move) -> Variable:
    return -softplus(move(_widened(x, node)))


@STABILISE.rule(
    Node(log, Moved(Node(Sum, Moved(Node(exp, "x"), "arrange"), bind="total"))),
    example=lambda x: log(exp(x).T.sum(1, keepdims=True)),
)
def log_of_sum_of_exp(node: Apply, x: Variable, total: Apply, move: _Move, arrange: _Move) -> Variable | None:
    assert isinstance(total.op, Sum)
    if total.out.dtype != node.out.dtype:
        return None
    return move(LogSumExp(total.op.axes)(arrange(_widened(x, node))))


@STABILISE.rule(Node(log, _TWO_EXPS), example=lambda x: log(exp(x) + exp(-x)))
@STABILISE.rule(
    Node(log, Node(add, _TWO_EXPS, Node(exp, "c"))), example=lambda x: log(exp(x) + exp(-x) + exp(x.T))
)
def log_of_added_exps(node: Apply, **terms: Variable) -> Variable:
    return reduce(logaddexp, (_widened(x, node) for x in terms.values()))


@STABILISE.rule(Node(log, Node(erfc, "x")), example=lambda x: log(erfc(x - 0.5)))
def log_of_erfc(node: Apply, x: Variable) -> Variable:
    x = _widened(x, node)
    return switch(x > 0, log(erfcx(x)) - sqr(x), log1p(-erf(x)))


@STABILISE.rule(
    Node(sub, "x", Node(DimShuffle, Node(Mean, "x", bind="mean"), bind="kept")),
    example=lambda x: cast((wide := cast(x, "float64")) - wide.mean(0), x.dtype),
)
def deviations_from_the_mean(node: Apply, x: Variable, mean: Apply, kept: Apply) -> Variable | None:
    """Zero for a constant. A narrower float needs no second pass, since its mean is summed in float64."""
    assert isinstance(mean.op, Mean)
    aligned = restore_axes(mean.out, mean.op.axes).owner
    if x.dtype != "float64" or not aligned or kept.op != aligned.op:
        return None
    _, shifted, residual = centre(x, mean.op.axes)
    return switch(isnan(residual), x + -kept.out, shifted + -residual)
