"""Cross-entropies and CTC."""

from __future__ import annotations

from typing import Any

from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.types import FLOATS, INTEGERS
from graphc.graph.variable import Variable
from graphc.ops.ctc import CTC
from graphc.ops.elemwise import cast
from graphc.ops.scalar import isinf, log, sigmoid, switch
from graphc.ops.shape import alloc, size_of
from graphc.ops.softmax import Pick, unless_excluded
from graphc.tensor.arguments import fixed_int, of_rank
from graphc.tensor.nnet.activations import softmax, softmax_with_bias
from graphc.tensor.reductions import argmax, max_and_argmax
from graphc.tensor.variables import as_tensor_variable


def categorical_crossentropy(coding_dist: Any, true_dist: Any) -> Variable:
    """One cost per row of probabilities, against target distributions or against integer labels."""
    p, targets = as_tensor_variable(coding_dist), as_tensor_variable(true_dist)
    if targets.ndim == p.ndim:
        return -(targets * unless_excluded(log(p), targets)).sum(-1)
    if (p.ndim, targets.ndim) != (2, 1) or targets.dtype not in INTEGERS:
        raise GraphTypeError(
            "categorical_crossentropy: true_dist must have the rank of coding_dist, or be an integer vector "
            f"with one label per row of a matrix; got {p.type} and {targets.type}"
        )
    return -log(Pick()(p, targets))


def crossentropy_categorical_1hot(coding_dist: Any, true_one_of_n: Any) -> Variable:
    """`categorical_crossentropy` against a vector of integer labels."""
    return categorical_crossentropy(coding_dist, of_rank(true_one_of_n, 1, "the labels"))


def crossentropy_softmax_1hot(x: Any, y_idx: Any) -> list[Variable]:
    """From logits and integer labels: each row's cost, and its probabilities."""
    p = softmax(of_rank(x, 2, "the logits", ShapeError))
    return [crossentropy_categorical_1hot(p, y_idx), p]


def crossentropy_softmax_1hot_with_bias(x: Any, b: Any, y_idx: Any) -> list[Variable]:
    """`crossentropy_softmax_1hot` of the logits `x + b`."""
    p = softmax_with_bias(x, b)
    return [crossentropy_categorical_1hot(p, y_idx), p]


def crossentropy_softmax_argmax_1hot_with_bias(x: Any, b: Any, y_idx: Any) -> list[Variable]:
    """The costs, the probabilities, and the likeliest classes in the labels' dtype."""
    cost, p = crossentropy_softmax_1hot_with_bias(x, b, y_idx)
    return [cost, p, cast(argmax(p, 1), as_tensor_variable(y_idx).dtype)]


def crossentropy_softmax_max_and_argmax_1hot(x: Any, y_idx: Any) -> tuple[Variable, ...]:
    """The costs, the probabilities, and each row's largest probability and its class."""
    cost, p = crossentropy_softmax_1hot(x, y_idx)
    return cost, p, *max_and_argmax(p, 1)


def crossentropy_softmax_max_and_argmax_1hot_with_bias(x: Any, b: Any, y_idx: Any) -> tuple[Variable, ...]:
    """`crossentropy_softmax_max_and_argmax_1hot` of the logits `x + b`."""
    cost, p = crossentropy_softmax_1hot_with_bias(x, b, y_idx)
    return cost, p, *max_and_argmax(p, 1)


def binary_crossentropy(output: Any, target: Any) -> Variable:
    """One cost for each element of `output`, which holds probabilities."""
    p, t = as_tensor_variable(output), as_tensor_variable(target)
    return -(t * unless_excluded(log(p), t) + (1 - t) * unless_excluded(log(1 - p), 1 - t))


def sigmoid_binary_crossentropy(output: Any, target: Any) -> Variable:
    """`binary_crossentropy` from logits."""
    return binary_crossentropy(sigmoid(as_tensor_variable(output)), target)


def ctc_loss(
    activations: Any, labels: Any, input_lengths: Any = None, blank: int = 0, zero_infinity: bool = False
) -> Variable:
    """One CTC cost per example: minus the log-probability of its label.

    `activations` are (frames, batch, symbols) logits; the softmax is inside. `labels` are (batch, length),
    padded with -1. `input_lengths` says how many frames of each example count; None means all. A label too
    long for its frames costs inf, or 0 with `zero_infinity`, and has a zero gradient.
    """
    x = of_rank(activations, 3, "ctc_loss: activations", ShapeError)
    label = of_rank(labels, 2, "ctc_loss: labels", ShapeError)
    if input_lengths is None:
        input_lengths = alloc(size_of(x, 0), [size_of(x, 1)])
    lengths = of_rank(input_lengths, 1, "ctc_loss: input_lengths", ShapeError)
    if x.dtype not in FLOATS:
        raise GraphTypeError(f"ctc_loss: activations must be float32 or float64, but `{x}` is {x.dtype}")
    for what, variable in (("labels", label), ("input_lengths", lengths)):
        if variable.dtype not in INTEGERS:
            raise GraphTypeError(f"ctc_loss: {what} must be integers, but `{variable}` is {variable.dtype}")
    if (symbol := fixed_int(blank, "ctc_loss: blank")) < 0:
        raise ValueError(f"ctc_loss: blank must not be negative, got {symbol}")
    costs = CTC(symbol)(x, label, lengths)
    return switch(isinf(costs), 0, costs) if zero_infinity else costs
