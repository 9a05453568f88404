"""Connectionist temporal classification: softmax, cost and gradient as one op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphc.graph.errors import LabelError, ShapeError, UndefinedGradientError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape, differ, less
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.indexing import outside
from graphc.ops.shape import require_float
from graphc.ops.softmax import log_softmax


class CTC(Op):
    """(logits (T, B, A), labels (B, L), lengths (B,)) -> (costs (B,), the gradient of their sum).

    Negative labels are padding, wherever they stand. A label that cannot be spelled in its frames costs
    inf and has a zero gradient.
    """

    blank: int = 0
    gradient: bool = True

    def infer(self, x: TensorType, labels: TensorType, lengths: TensorType) -> list[TensorType]:
        require_float(self, x)
        return [x.clone(broadcastable=x.broadcastable[1:2]), x][: 1 + self.gradient]

    def shape(self, x: Known, labels: Known, lengths: Known) -> list[Shape]:
        for other in (labels, lengths):
            if differ(x.shape[1], other.shape[0]):
                raise ShapeError(
                    f"{x} has a batch of {x.shape[1]}, but {other} has {other.shape[0]} examples",
                    "activations are (frames, batch, symbols), labels (batch, length) and lengths (batch,).",
                )
        if less(x.shape[2], self.blank + 1):
            raise ShapeError(f"the blank is symbol {self.blank}, but {x} has only {x.shape[2]} symbols")
        return [x.shape[1:2], x.shape][: 1 + self.gradient]

    def check(self, x: Known, labels: Known, lengths: Known) -> None:
        frames, _, symbols = x.shape
        for length, (example,) in outside(lengths.value, 0, frames + 1):
            raise LabelError(f"example {example} has input length {length}, but {x} has {frames} frames")
        for label, (example, place) in outside(np.maximum(labels.value, 0), 0, symbols):
            raise LabelError(
                f"example {example} has label {label} at position {place}, but {x} has {symbols} symbols"
            )
        for example, place in np.argwhere(labels.value == self.blank):
            raise LabelError(
                f"example {example} has the blank, {self.blank}, as its label at position {place}",
                "pad labels with -1, and number the symbols so that none is the blank.",
            )

    def reference(self, x: Array, labels: Array, lengths: Array) -> list[Array]:
        costs, slope = np.zeros(len(labels)), np.zeros(x.shape)
        for b, (label, length) in enumerate(zip(labels, lengths, strict=True)):
            states = np.full(2 * np.count_nonzero(label >= 0) + 1, self.blank)
            states[1::2] = label[label >= 0]
            log_p = log_softmax(x[:length, b].astype("float64"))
            emitted = log_p[:, states]
            arriving = _arrivals(emitted, states)
            costs[b] = -arriving[-1, -1]
            if self.gradient and costs[b] != np.inf:
                leaving = _arrivals(emitted[::-1, ::-1], states[::-1])[-2::-1, ::-1]
                slope[:length, b] = np.exp(log_p)
                occupancy = np.exp(arriving[:-1] + emitted + leaving[:length] + costs[b])
                np.subtract.at(slope[:length, b].T, states, occupancy.T)
        return [costs + 0.0, slope][: 1 + self.gradient]

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def first_output_only(self) -> Op:
        return replace(self, gradient=False)

    def grad(self, node: Apply, g: Variable, g_slope: Variable | None) -> Gradients:
        if g_slope is not None:
            raise UndefinedGradientError("ctc_loss has no second derivative")
        return [node.outputs[1] * g.dimshuffle("x", 0, "x")]


def _arrivals(emitted: Array, states: Array) -> Array:
    """Row t: the log-probability of reaching each state at frame t, before it emits.

    There is one row more than frames. The last state of that row collects the finished paths.
    """
    may_skip = np.flatnonzero(states[2:] != states[:-2]) + 2
    rows = np.full((len(emitted) + 1, len(states)), -np.inf)
    rows[0, :2] = 0
    for t, frame in enumerate(emitted):
        before = rows[t] + frame
        rows[t + 1] = before
        rows[t + 1, 1:] = np.logaddexp(before[1:], before[:-1])
        rows[t + 1, may_skip] = np.logaddexp(rows[t + 1, may_skip], before[may_skip - 2])
    return rows
