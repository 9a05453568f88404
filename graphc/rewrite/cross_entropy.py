"""The usual ways to write a softmax's cross-entropy, each turned into one op with its gradient.

All are equal up to rounding, and finite where the probability of a label underflows, or where that of a
class with a target of 0 is 0.
"""

from __future__ import annotations

from graphc.graph.patterns import Moved, Node, uniform_value
from graphc.graph.types import FLOATS, INTEGERS
from graphc.graph.variable import Apply, Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import cast
from graphc.ops.indexing import Gather
from graphc.ops.reduce import Mean, Sum, count_over
from graphc.ops.scalar import and_, eq, isinf, log, mul, switch
from graphc.ops.shape import Arange, SizeOf, rebroadcast, size_of, stretch
from graphc.ops.softmax import (
    DenseCrossEntropy,
    LogSoftmax,
    Pick,
    Softmax,
    SoftmaxCrossEntropy,
    unless_excluded,
)
from graphc.rewrite.stages import STABILISE

_EACH_ROW = Node(Arange, 0, "count", 1)
_LOG_P = Node(LogSoftmax, "x", bind="log_p")
_EXCLUDED = Node(and_, Node(eq, "targets", 0), Node(isinf, _LOG_P))  # as `unless_excluded` writes it
_TERMS = Node(mul, "targets", Node(switch, _EXCLUDED, 0, _LOG_P))


def _measured(count: Variable) -> Variable | None:
    """The tensor that `count` is the length of."""
    return count.owner.inputs[0] if count.owner and count.owner.op == SizeOf(0) else None


def _counts_rows(count: Variable, x: Variable) -> bool:
    """Whether `arange(count)` is known not to repeat one of several rows of the logits `x`."""
    if (measured := _measured(count)) is None:
        return count.dtype in INTEGERS and (uniform_value(count) or 0) > 1
    if measured.owner and isinstance(measured.owner.op, Softmax | LogSoftmax):
        return measured.owner.inputs[0] is x
    return measured is x


def _at_labels(x: Variable) -> Variable:
    return x[Arange("int64")(constant(0), size_of(x, 0), constant(1)), x.argmin(1)]


@STABILISE.rule(
    Node(log, Node(Pick, Node(Softmax(1), "x"), "labels")),
    example=lambda x: log(Pick()(Softmax(1)(x), x.argmin(1))),
)
def log_of_picked_softmax(node: Apply, x: Variable, labels: Variable) -> Variable:
    return -SoftmaxCrossEntropy()(x, labels)


@STABILISE.rule(
    Node(Gather, Node(LogSoftmax(1), "x"), _EACH_ROW, "labels"),
    example=lambda x: _at_labels(LogSoftmax(1)(x)),
)
@STABILISE.rule(
    Node(log, Node(Gather, Node(Softmax(1), "x"), _EACH_ROW, "labels")),
    example=lambda x: log(_at_labels(Softmax(1)(x))),
)
def indexed_log_softmax(node: Apply, x: Variable, count: Variable, labels: Variable) -> Variable | None:
    """The two indices broadcast, so one label may serve every row, or one row every label."""
    if x.ndim != 2 or labels.broadcastable != (False,):
        return None
    if _measured(count) is not labels:
        if not _counts_rows(count, x):
            return None
        if _measured(count) is not None:  # a single row may then meet several labels
            count = size_of(x[Arange("int64")(constant(0), count, constant(1)), labels], 0)
            x = rebroadcast(stretch(x, [count, size_of(x, 1)]), (False, x.broadcastable[1]))
        labels = stretch(labels, [count])
    return -SoftmaxCrossEntropy(as_index=True)(x, labels)


@STABILISE.rule(Node(mul, "targets", Moved(Node(LogSoftmax))), example=lambda x: x * LogSoftmax(0)(x).T)
def exclude_impossible_classes(node: Apply, targets: Variable, move: object) -> Variable | None:
    """`0 * -inf` becomes 0."""
    if uniform_value(targets):
        return None
    return targets * unless_excluded(node.inputs[node.inputs[0] is targets], targets)


@STABILISE.rule(Node(Sum, _TERMS), example=lambda x: (x * LogSoftmax(1)(x)).sum())
def targets_times_log_softmax(node: Apply, x: Variable, targets: Variable, log_p: Apply) -> Variable | None:
    assert isinstance(node.op, Sum)
    last, dtype = x.ndim - 1, node.out.dtype
    if log_p.op != LogSoftmax(last) or last not in node.op.axes:
        return None
    if targets.broadcastable != x.broadcastable or dtype not in FLOATS or dtype != node.inputs[0].dtype:
        return None
    rows = -DenseCrossEntropy()(cast(x, dtype), cast(targets, dtype))
    return Sum(node.op.axes[:-1], dtype)(rows) if len(node.op.axes) > 1 else rows


@STABILISE.rule(Node(Mean, _TERMS), example=lambda x: (x * LogSoftmax(1)(x)).mean())
def mean_of_targets_times_log_softmax(node: Apply, **parts: object) -> Variable:
    """As a sum, which the rule above fuses."""
    assert isinstance(node.op, Mean)
    terms, axes, dtype = node.inputs[0], node.op.axes, node.out.dtype
    return Sum(axes, terms.dtype)(terms).astype(dtype) / count_over(terms, axes, dtype)
