"""`import ctc`: the Theano binding of warp-ctc that Baidu's speech models use, on graphc's own CTC."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

import graphc
import graphc.tensor as T
from graphc.graph.types import Array
from graphc.graph.variable import Variable


def _costs(acts: Variable, act_lens: Variable, labels: Variable, label_lens: Variable) -> Variable:
    """As in warp-ctc, a label too long for its frames costs 0."""
    places = T.arange(label_lens.max()).dimshuffle("x", 0)
    lengths, starts = (x.dimshuffle(0, "x") for x in (label_lens, label_lens.cumsum() - label_lens))
    ended = T.concatenate([labels, T.constant([-1], dtype="int32")])
    rows = ended[T.switch(places < lengths, starts + places, -1)]
    return T.nnet.ctc_loss(acts, rows, act_lens, zero_infinity=True)


def _inputs() -> list[Variable]:
    return [T.ftensor3("acts"), T.ivector("act_lens"), T.ivector("labels"), T.ivector("label_lens")]


def cpu_ctc_th(acts: Any, act_lens: Any, labels: Any, label_lens: Any) -> Variable:
    """A cost for each example, from (frames, batch, symbols) logits and the labels end to end.

    The binding's gradient is that of the costs' sum, whatever is made of them, and programs were tuned to it.
    """

    def gradient(given: list[Variable], output_grads: list[Variable]) -> list[Variable | None]:
        return [graphc.grad(_costs(*given).sum(), given[0]), None, None, None]

    inputs = _inputs()
    op = graphc.OpFromGraph(inputs, [_costs(*inputs)], grad_overrides=gradient, name="cpu_ctc_th")
    given = zip((acts, act_lens, labels, label_lens), inputs, strict=True)
    costs: Variable = op(*(T.cast(value, x.dtype) for value, x in given))
    return costs


@cache
def _function() -> graphc.Function:
    costs = _costs(*(inputs := _inputs()))
    return graphc.function(inputs, [costs, graphc.grad(costs.sum(), inputs[0])])


def cpu_ctc_np(acts: Any, act_lens: Any, labels: Any, label_lens: Any) -> tuple[Array, ...]:
    """The costs and their gradient, for arrays."""
    integers = (np.asarray(x, "int32") for x in (act_lens, labels, label_lens))
    return tuple(_function()(np.asarray(acts, "float32"), *integers))
