"""Darknet's activations, by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import graphc.tensor as T
from graphc import nn
from graphc.darknet.cfg import Section
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.ops.scalar import rectify
from graphc.tensor.gradient import disconnected_grad

_LITTLE = 1e-4


class Ramp(nn.Module):
    def forward(self, x: Variable) -> Variable:
        return rectify(x) + like(0.1, x) * x


class Loggy(nn.Module):
    def forward(self, x: Variable) -> Variable:
        return T.tanh(x / 2)  # 2 * logistic - 1, without the cancellation


class Selu(nn.ELU):
    """With Darknet's rounded constants."""

    def __init__(self) -> None:
        super().__init__(1.6732)

    def of(self, x: Variable) -> Variable:
        return like(1.0507, x) * super().of(x)


class LeakyStep(nn.Hardtanh):
    """Rises from 0 to 1 between `low` and `high`, and has the slope `leak` outside."""

    def __init__(self, low: float, high: float, leak: float) -> None:
        super().__init__(low, high)
        self.leak = leak

    def of(self, x: Variable) -> Variable:
        inside, slope = super().of(x), like(1 / (self.max_val - self.min_val), x)
        return (inside - like(self.min_val, x)) * slope + (x - inside) * like(self.leak, x)


class Stair(nn.Module):
    def forward(self, x: Variable) -> Variable:
        pairs = T.floor(x / 2)
        return pairs + rectify(x - 2 * pairs - 1)


class Mish(nn.Module):
    def forward(self, x: Variable) -> Variable:
        return nn.functional.mish(x)


class HardMish(nn.Module):
    def forward(self, x: Variable) -> Variable:
        return T.switch(x > 0, x, T.switch(x > -2, x * x / 2 + x, like(0, x)))


def shares(x: Variable, axis: int) -> Variable:
    """Each over the sum along `axis`, to which the fork adds a little."""
    return x / (x.sum(axis, keepdims=True) + like(_LITTLE, x))


class NormalizeChannels(nn.Module):
    def forward(self, x: Variable) -> Variable:
        return shares(rectify(x), 1)


class SoftmaxOfChannels(nn.Module):
    """The little that is added to the sum makes it matter whether the maximum is subtracted first."""

    def __init__(self, subtract_max: bool) -> None:
        self.subtract_max = subtract_max

    def forward(self, x: Variable) -> Variable:
        top = x.max(1, keepdims=True)
        if self.subtract_max:
            return shares(T.exp(x - top), 1)
        shift = disconnected_grad(rectify(top))  # it cancels, and only keeps exp from overflowing
        powers = T.exp(x - shift)
        return powers / (powers.sum(1, keepdims=True) + like(_LITTLE, x) * T.exp(-shift))


OF_THE_FORK: dict[str, Callable[[], nn.Module]] = {
    "gelu": partial(nn.GELU, "tanh"),
    "hard_mish": HardMish,
    "mish": Mish,
    "normalize_channels": NormalizeChannels,
    "normalize_channels_softmax": partial(SoftmaxOfChannels, False),
    "normalize_channels_softmax_maxval": partial(SoftmaxOfChannels, True),
    "relu6": nn.ReLU6,
    "revleaky": partial(nn.LeakyReLU, 0.1),
    "swish": nn.SiLU,
}
_BY_NAME: dict[str, Callable[[], nn.Module]] = {
    **OF_THE_FORK,
    "elu": nn.ELU,
    "hardtan": nn.Hardtanh,
    "leaky": partial(nn.LeakyReLU, 0.1),
    "lhtan": partial(LeakyStep, 0.0, 1.0, 0.001),
    "linear": nn.Identity,
    "loggy": Loggy,
    "logistic": nn.Sigmoid,
    "plse": partial(LeakyStep, -4.0, 4.0, 0.01),
    "ramp": Ramp,
    "relie": partial(nn.LeakyReLU, 0.01),
    "relu": nn.ReLU,
    "selu": Selu,
    "stair": Stair,
    "tanh": nn.Tanh,
}


def activation_of(section: Section, default: str) -> nn.Module:
    return _BY_NAME[section.word("activation", default, _BY_NAME)]()
