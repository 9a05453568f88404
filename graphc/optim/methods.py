"""SGD, Adam and RMSprop."""

from __future__ import annotations

from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.optim.base import Optimizer, Slots, formula, setting_like
from graphc.optim.groups import check_range


def _double(setting: Any) -> Any:
    return setting if isinstance(setting, Variable) else np.float64(setting)


class SGD(Optimizer):
    """Gradient descent, with momentum if it is asked for."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, clip_norm, clip_value)
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        self._prepare()

    def _checked_sums(self) -> dict[str, Any]:
        check_range(momentum=self.momentum, dampening=self.dampening)
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum, and no dampening")
        return super()._checked_sums() | {
            "momentum": self.momentum,
            "steps": self.momentum and self.dampening,
        }

    @formula
    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        g = self._decayed(p, g)
        if not self.momentum:
            return p - rate * g
        damped = g
        if self.dampening:  # the first step is not damped
            damped = g * slots.of_steps(lambda n: 1 - (n > 0) * np.float64(self.dampening))
        velocity = slots.accumulate("momentum", self.momentum, damped)
        return p - rate * (g + setting_like(self.momentum, p) * velocity if self.nesterov else velocity)


class Adam(Optimizer):
    """`weight_decay` is added to the gradient; `AdamW` keeps the two apart."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, clip_norm, clip_value)
        self.betas, self.eps = betas, eps
        self._prepare()

    def _checked_sums(self) -> dict[str, Any]:
        check_range(1, beta1=self.betas[0], beta2=self.betas[1])
        check_range(eps=self.eps)
        return super()._checked_sums() | {"mean": True, "square": True, "steps": True}

    @formula
    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        return self._moved(p, self._decayed(p, g), rate, slots)

    def _moved(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        mean = slots.average("mean", self.betas[0], g)
        square = slots.average("square", self.betas[1], T.sqr(g))
        first = slots.of_steps(lambda n: 1 / (1 - _double(self.betas[0]) ** (n + 1)))
        second = slots.of_steps(lambda n: 1 / T.sqrt(1 - _double(self.betas[1]) ** (n + 1)))
        return p - rate * first * mean / (T.sqrt(square) * second + like(self.eps, p))


class AdamW(Adam):
    """Adam, with the decay applied to the parameter and not to its gradient."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **clipping: float | None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, **clipping)

    @formula
    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        return self._moved(p * (1 - rate * like(self.weight_decay, p)), g, rate, slots)


class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square or, if `centered`, its running deviation."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, clip_norm, clip_value)
        self.alpha, self.eps, self.momentum, self.centered = alpha, eps, momentum, centered
        self._prepare()

    def _checked_sums(self) -> dict[str, Any]:
        check_range(1, alpha=self.alpha)
        check_range(eps=self.eps, momentum=self.momentum)
        return super()._checked_sums() | {"square": True, "mean": self.centered, "momentum": self.momentum}

    @formula
    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        g = self._decayed(p, g)
        spread = slots.average("square", self.alpha, T.sqr(g))
        if self.centered:
            mean = slots.average("mean", self.alpha, g)
            spread = T.maximum(spread - T.sqr(mean), 0)  # rounding may go below
        move = g / (T.sqrt(spread) + like(self.eps, p))
        return p - rate * (slots.accumulate("momentum", self.momentum, move) if self.momentum else move)
