"""Activations as modules. At a kink, the slope is the one that PyTorch gives.

`inplace` has no effect: the compiler decides about memory.
"""

from __future__ import annotations

import math
from typing import Any

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.nn.arguments import count, filled, per_channel, positive
from graphc.nn.module import Module
from graphc.ops.constants import like
from graphc.ops.scalar import rectify
from graphc.tensor.math import as_float


class _Activation(Module):
    def forward(self, x: Any) -> Variable:
        return self.of(as_float(x))

    def of(self, x: Variable) -> Variable:
        """The activation of a variable that is already a float."""
        raise NotImplementedError


class ReLU(_Activation):
    """Its slope at zero is 0, where that of `T.nnet.relu` is 1/2."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def of(self, x: Variable) -> Variable:
        return rectify(x)


def leaky(x: Variable, slope: Variable) -> Variable:
    return x * T.switch(x > 0, 1, slope)


class LeakyReLU(_Activation):
    """At zero and below, its slope is `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def of(self, x: Variable) -> Variable:
        return leaky(x, like(self.negative_slope, x))


class PReLU(_Activation):
    """A leaky ReLU that learns its slope: one, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = "float32") -> None:
        self.num_parameters = count(num_parameters, "num_parameters")
        self.weight = filled([num_parameters], init, dtype)

    def of(self, x: Variable) -> Variable:
        slope = self.weight[0] if self.num_parameters == 1 else per_channel(self.weight, x.ndim)
        return leaky(x, slope)


class Hardtanh(_Activation):
    """Clips to `min_val` and `max_val`. At either, its slope is 0."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        self.min_val, self.max_val = min_val, max_val

    def of(self, x: Variable) -> Variable:
        low, high = like(self.min_val, x), like(self.max_val, x)
        return T.switch(x <= low, low, T.switch(x >= high, high, x))


class ReLU6(Hardtanh):
    """Clips to 0 and 6."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0)


class ELU(_Activation):
    """`x` above zero, and `alpha * (exp(x) - 1)` below."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def of(self, x: Variable) -> Variable:
        return T.nnet.elu(x, like(self.alpha, x))


class SELU(_Activation):
    """An ELU, scaled so that it keeps a mean of 0 and a variance of 1."""

    def of(self, x: Variable) -> Variable:
        return T.nnet.selu(x)


class GELU(_Activation):
    """x times the normal distribution function; with `approximate="tanh"`, the usual fit to that."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be none or tanh, got {approximate!r}")
        self.approximate = approximate

    def of(self, x: Variable) -> Variable:
        if self.approximate == "none":
            return x * T.erfc(x * like(-math.sqrt(0.5), x)) / 2
        return x * T.nnet.sigmoid(like(math.sqrt(8 / math.pi), x) * (x + like(0.044715, x) * x**3))


class SiLU(_Activation):
    """`x * sigmoid(x)`."""

    def of(self, x: Variable) -> Variable:
        return x * T.nnet.sigmoid(x)


class Sigmoid(_Activation):
    def of(self, x: Variable) -> Variable:
        return T.nnet.sigmoid(x)


class Tanh(_Activation):
    def of(self, x: Variable) -> Variable:
        return T.tanh(x)


class Softplus(_Activation):
    """`log(1 + exp(beta * x)) / beta`. It cannot overflow, so there is no `threshold`."""

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = positive(beta, "beta")

    def of(self, x: Variable) -> Variable:
        return T.nnet.softplus(x * like(self.beta, x)) / like(self.beta, x)


class Softmax(_Activation):
    """Along `dim`, which by default is the channels."""

    def __init__(self, dim: int = 1) -> None:
        self.dim = dim

    def of(self, x: Variable) -> Variable:
        return T.nnet.softmax(x, self.dim)


class LogSoftmax(Softmax):
    """Along `dim`, which by default is the channels."""

    def of(self, x: Variable) -> Variable:
        return T.nnet.logsoftmax(x, self.dim)
