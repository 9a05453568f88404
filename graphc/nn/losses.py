"""Losses as modules. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError
from graphc.graph.types import INTEGERS
from graphc.graph.variable import Variable
from graphc.nn.arguments import one_of, per_channel, share
from graphc.nn.module import Module
from graphc.ops.checks import Lengths
from graphc.ops.constants import like
from graphc.ops.half import in_float32
from graphc.ops.shape import alloc, size_of, sizes_of
from graphc.ops.softmax import Pick, unless_excluded
from graphc.tensor.arguments import of_rank
from graphc.tensor.math import as_float


class _Loss(Module):
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be mean, sum or none, got {reduction!r}")
        self.reduction = reduction

    def _reduced(self, losses: Variable) -> Variable:
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()


class _Elementwise(_Loss):
    """The target must have the input's shape: a column against a vector is a mistake, not a broadcast."""

    @in_float32
    def forward(self, input: Any, target: Any) -> Variable:
        x = as_float(input)
        wanted = T.cast(of_rank(target, x.ndim, f"the target of {type(self).__name__}"), x.dtype)
        return self._reduced(self.of(*(T.unbroadcast(v, *range(x.ndim)) for v in (x, wanted))))

    def of(self, x: Variable, target: Variable) -> Variable:
        """The loss of each element."""
        raise NotImplementedError


class MSELoss(_Elementwise):
    """The squared error. The target must have the input's shape."""

    def of(self, x: Variable, target: Variable) -> Variable:
        return T.sqr(x - target)


class L1Loss(_Elementwise):
    """The absolute error. The target must have the input's shape."""

    def of(self, x: Variable, target: Variable) -> Variable:
        return abs(x - target)


class SmoothL1Loss(_Elementwise):
    """Quadratic for errors below `beta`, and linear above."""

    def __init__(self, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction)
        self.beta = beta

    def of(self, x: Variable, target: Variable) -> Variable:
        error, beta = abs(x - target), like(self.beta, x)
        return T.switch(error < beta, T.sqr(error) / (2 * beta), error - beta / 2)


class KLDivLoss(_Elementwise):
    """Of log-probabilities. "batchmean" divides the sum by the length of axis 0."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = one_of(reduction, "reduction", "mean", "batchmean", "sum", "none")
        self.log_target = log_target

    def of(self, x: Variable, target: Variable) -> Variable:
        if self.log_target:
            return T.exp(target) * (target - x)
        return T.switch(T.eq(target, 0), 0, target * T.log(target)) - target * x

    def _reduced(self, losses: Variable) -> Variable:
        total = super()._reduced(losses)
        is_by_batch = self.reduction == "batchmean" and losses.ndim
        return total / T.cast(size_of(losses, 0), total.dtype) if is_by_batch else total


class _Binary(_Elementwise):
    """`weight` is a factor on each loss, and broadcasts against them."""

    weight: Any = None  # also for a pickle from before there was one

    def __init__(self, reduction: str = "mean", *, weight: Any = None) -> None:
        super().__init__(reduction)
        self.weight = _kept(weight)

    def _reduced(self, losses: Variable) -> Variable:
        return super()._reduced(losses if self.weight is None else losses * _as(self.weight, losses))


def _kept(factors: Any) -> Any:
    return factors if factors is None or isinstance(factors, Variable) else np.array(factors)


def _as(factors: Any, x: Variable, name: str | None = None) -> Variable:
    if isinstance(factors, Variable):
        return T.cast(factors, x.dtype)
    return T.constant(factors, name, dtype=x.dtype)


class BCELoss(_Binary):
    """Of probabilities. Logarithms are cut off at -100, and have no slope there; logits are safer."""

    def of(self, x: Variable, target: Variable) -> Variable:
        yes, no = (T.switch(log < -100, -100, log) for log in (T.log(x), T.log(1 - x)))
        return -(target * yes + (1 - target) * no)


class BCEWithLogitsLoss(_Binary):
    """`BCELoss` of the input's sigmoid. It stays finite with no cut-off. `pos_weight` favours the ones."""

    pos_weight: Any = None

    def __init__(self, reduction: str = "mean", *, weight: Any = None, pos_weight: Any = None) -> None:
        super().__init__(reduction, weight=weight)
        self.pos_weight = _kept(pos_weight)

    def of(self, x: Variable, target: Variable) -> Variable:
        if self.pos_weight is None:
            return T.nnet.sigmoid_binary_crossentropy(x, target)
        return _as(self.pos_weight, x) * target * T.nnet.softplus(-x) + (1 - target) * T.nnet.softplus(x)


class NLLLoss(_Loss):
    """Of log-probabilities (batch, classes, ...) and integer labels (batch, ...).

    `weight` has a factor for each class. A label equal to `ignore_index` counts for nothing.
    """

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index = _kept(weight), ignore_index

    @in_float32
    def forward(self, input: Any, target: Any) -> Variable:
        x = as_float(input)
        labels = of_rank(target, max(x.ndim - 1, 1), f"the target of {type(self).__name__}")
        if labels.dtype not in INTEGERS:
            raise GraphTypeError(
                f"{type(self).__name__} needs integer labels, but `{labels}` is {labels.dtype}"
            )
        sizes = [size_of(x, 0), *sizes_of(x)[2:]]
        rows = x
        if x.ndim != 2:
            rows = x.transpose(0, *range(2, x.ndim), 1).reshape((T.mul(*sizes), size_of(x, 1)))
            labels = alloc(labels, sizes).flatten()  # which checks their shape
        counted = T.neq(labels, self.ignore_index)
        labels = T.switch(counted, labels, 0)
        weight = None if self.weight is None else self._per_class(x)
        factors = T.cast(counted, x.dtype) if weight is None else counted * weight[labels]
        losses = T.switch(counted, self._of_rows(rows, labels, weight), 0)
        if self.reduction == "mean":
            return losses.sum() / factors.sum()
        return self._reduced(losses.reshape(sizes))

    def _per_class(self, x: Variable) -> Variable:
        weight = T.unbroadcast(_as(self.weight, x, "the class weights"), 0)
        return alloc(weight, [size_of(x, 1)])  # which checks their number

    def _of_rows(self, x: Variable, labels: Variable, weight: Variable | None) -> Variable:
        return _weighted(-Pick()(x, labels), labels, weight)


def _weighted(losses: Variable, labels: Variable, weight: Variable | None) -> Variable:
    return losses if weight is None else losses * weight[labels]


class CrossEntropyLoss(NLLLoss):
    """`NLLLoss` of logits. The target may also be probabilities, of the input's shape.

    `label_smoothing` mixes that share of the uniform distribution into the target.
    """

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.label_smoothing = share(label_smoothing, "label_smoothing")

    @in_float32
    def forward(self, input: Any, target: Any) -> Variable:
        x, wanted = as_float(input), T.as_tensor_variable(target)
        if wanted.dtype in INTEGERS or wanted.ndim != x.ndim:
            return super().forward(x, wanted)
        wanted = T.cast(wanted, x.dtype)
        if smooth := self.label_smoothing:
            wanted = wanted * like(1 - smooth, x) + like(smooth, x) / T.cast(size_of(x, 1), x.dtype)
        if self.weight is not None:
            wanted = wanted * per_channel(self._per_class(x), x.ndim)
        return self._reduced(-(wanted * unless_excluded(T.nnet.logsoftmax(x, 1), wanted)).sum(1))

    def _of_rows(self, x: Variable, labels: Variable, weight: Variable | None) -> Variable:
        losses = _weighted(T.nnet.categorical_crossentropy(T.nnet.softmax(x), labels), labels, weight)
        if not (smooth := self.label_smoothing):
            return losses
        uniform = -(T.nnet.logsoftmax(x) * (1 if weight is None else weight)).mean(1)
        return like(1 - smooth, x) * losses + like(smooth, x) * uniform


class CTCLoss(_Loss):
    """Of (frames, batch, symbols) logits or log-probabilities, and (batch, length) labels.

    Labels are padded with -1, or cut by `target_lengths`. "mean" first divides each cost by its label's
    length, as PyTorch does.
    """

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    @in_float32
    def forward(
        self, input: Any, targets: Any, input_lengths: Any = None, target_lengths: Any = None
    ) -> Variable:
        labels = of_rank(targets, 2, "the targets of CTCLoss")
        if target_lengths is not None:
            room = size_of(labels, 1)
            ends = Lengths("target length")(of_rank(target_lengths, 1, "target_lengths"), room)
            labels = T.switch(T.arange(room) < T.shape_padright(ends), labels, -1)
        costs = T.nnet.ctc_loss(input, labels, input_lengths, self.blank, self.zero_infinity)
        if self.reduction == "mean":
            costs /= T.cast(T.maximum((labels >= 0).sum(1), 1), costs.dtype)
        return self._reduced(costs)
