"""Darknet's batch norm, and the layers that only normalise."""

from __future__ import annotations

import graphc.tensor as T
from graphc import nn
from graphc.darknet.cfg import Section
from graphc.darknet.layer import WIDEST, Block, Layer, Shape
from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.nn.arguments import per_channel
from graphc.nn.normalisation import BatchNormNd, batch_norm
from graphc.ops.constants import like
from graphc.ops.normalisation import centre
from graphc.ops.reduce import count_over

_TINY = 1e-24  # keeps the slope of a square root finite at zero, and is lost in rounding elsewhere


class BatchNorm(BatchNormNd):
    """Divides by `sqrt(var) + 1e-6` as Darknet does on a CPU, or by `sqrt(var + 1e-5)` as on a GPU.

    A batch's variance is the unbiased one.
    """

    ranks = (2, 4)

    def __init__(self, channels: int) -> None:
        super().__init__(channels, momentum=0.01)
        self.rule = "cpu"

    def _deviation(self, variance: Variable) -> Variable:
        if self.rule == "gpu":
            return T.sqrt(variance + like(1e-5, variance))
        return T.sqrt(variance + like(_TINY, variance)) + like(1e-6, variance)

    def forward(self, x: Variable) -> Variable:
        if self.training:
            return self._by_batch(T.cast(x, upcast(x.dtype, self.running_mean.dtype)))
        assert self.weight
        scale = per_channel(self.weight / self._deviation(self.running_var), x.ndim)
        y = (x - per_channel(self.running_mean, x.ndim)) * scale
        return y + per_channel(self.bias, x.ndim) if self.bias else y

    def _by_batch(self, x: Variable) -> Variable:
        """The usual fused op, with a weight that swaps its divisor for ours. Their sums are merged."""
        axes = (0, *range(2, x.ndim))
        n, squares = count_over(x, axes, x.dtype), centre(x, axes).squares(axes)
        ratio = T.sqrt(squares / n + like(self.eps, x)) / self._deviation(squares / T.maximum(n - 1, 1))
        state = self.running_mean, self.running_var, ratio * self.weight, self.bias
        return batch_norm(x, *state, True, self.momentum, self.eps)


def norm_blocks(channels: int) -> list[Block]:
    return [Block(f"norm.{name}", (channels,)) for name in ("weight", "running_mean", "running_var")]


class Batchnorm(Layer):
    """On its own, it has a bias only in the fork."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.channels = x.channels

    def blocks(self, transposed: bool = False) -> list[Block]:
        return [Block("norm.bias", (self.channels,))] * self.section.fork + norm_blocks(self.channels)

    def allocate(self) -> None:
        self.norm = BatchNorm(self.channels)
        if not self.section.fork:
            self.norm.bias = None

    def forward(self, x: Variable) -> Variable:
        y: Variable = self.norm(x)
        return y


class Normalization(Layer):
    """Response normalisation. Darknet does not divide alpha by the size."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        size = section.integer("size", 5, most=WIDEST)
        alpha, beta = section.number("alpha", 1e-4, 0), section.number("beta", 0.75)
        self.norm = nn.LocalResponseNorm(size, alpha * size, beta, section.number("kappa", 1.0, 0))

    def forward(self, x: Variable) -> Variable:
        # An even window has its extra channel above, where that of `nn` has it below.
        y: Variable = self.norm(x) if self.norm.size % 2 else self.norm(x[:, ::-1])[:, ::-1]
        return y


class L2norm(Layer):
    """Gives the channels at each position a length of 1, unless they are all zero."""

    def forward(self, x: Variable) -> Variable:
        return x / T.sqrt(T.sqr(x).sum(1, keepdims=True) + like(_TINY, x))
