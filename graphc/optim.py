"""Optimisers, with PyTorch's formulas. Each gives the `updates` of a training function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.errors import DisconnectedInputError, GraphTypeError
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.state import assign
from graphc.graph.traversal import leaves
from graphc.graph.types import FLOATS, Array, upcast
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.ops.freezing import Assuming, requires_grad
from graphc.ops.half import rounded, widened
from graphc.tensor.scan import Updates

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "clip_grad_norm", "clip_grad_value"]


def clip_grad_norm(gradients: Sequence[Variable], max_norm: Any) -> list[Variable]:
    """The gradients, scaled down together if their joint length is above `max_norm`."""
    squares = T.add(*(T.sqr(T.cast(g, "float64")).sum() for g in gradients))
    scale = T.minimum(max_norm / (T.sqrt(squares) + 1e-6), 1)
    return [g * T.cast(scale, g.dtype) for g in gradients]


def clip_grad_value(gradients: Sequence[Variable], limit: float) -> list[Variable]:
    """The gradients, with each element kept between `-limit` and `limit`."""
    return [T.clip(g, like(-limit, g), like(limit, g)) for g in gradients]


def _working(p: Variable) -> str:
    """The dtype of a parameter's step. In float16, a squared gradient and `eps` would be 0."""
    return upcast(p.dtype, "float32")


def _check(high: float = np.inf, **settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 <= value < high:
            raise ValueError(f"{name} must be at least 0 and below {high}, got {value}")


class Optimizer:
    """A subclass says what to `keep`, and defines `step`. Gradients are clipped before decay is added."""

    def __init__(
        self,
        params: Iterable[SharedVariable] | Mapping[str, SharedVariable],
        lr: float,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        self.params = list(dict.fromkeys(params.values() if isinstance(params, Mapping) else params))
        trainable = all(isinstance(p, SharedVariable) and p.dtype in FLOATS for p in self.params)
        if not self.params or not trainable:
            raise GraphTypeError(
                f"an optimiser needs one or more shared variables of floats, got {self.params}"
            )
        _check(weight_decay=weight_decay, clip_norm=clip_norm, clip_value=clip_value)
        self.weight_decay, self.clip_norm, self.clip_value = weight_decay, clip_norm, clip_value
        self._rate = shared(0.0, "lr")
        self._state = {"lr": self._rate}
        self.lr = lr

    @property
    def lr(self) -> float:
        """The learning rate. Setting it acts on functions that are already compiled."""
        return float(self._rate.get_value())

    @lr.setter
    def lr(self, value: float) -> None:
        _check(lr=value)
        self._rate.set_value(float(value))

    def keep(self, **kinds: Any) -> None:
        """Keep, for each parameter, the running sums whose setting is true; with `steps`, a count."""
        if kinds.pop("steps", False):
            self._state["steps"] = shared(np.zeros(len(self.params), "int64"), "steps")
        for number, p in enumerate(self.params):
            for kind in filter(kinds.__getitem__, kinds):
                zeros = np.zeros(p.storage.shape, _working(p))
                self._state[f"{number}.{kind}"] = shared(zeros, broadcastable=p.broadcastable)

    def state(self) -> dict[str, SharedVariable]:
        """What it keeps between steps, under names like `0.momentum` for the first parameter."""
        return dict(self._state)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the values in `state`."""
        return {name: x.get_value() for name, x in self._state.items()}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Set all the values in `state` or, after an error, none."""
        assign(self._state, values)

    def updates(self, loss: Variable | Sequence[Variable]) -> Updates:
        """One step against a scalar loss, or against a gradient for each parameter.

        A parameter is left as it is, with its running sums, if the loss does not depend on it or if its
        `requires_grad` is false. After a change of `requires_grad`, build the step again.
        """
        gradients: list[Variable | None]
        if isinstance(loss, Variable):
            wanted, used = list(filter(requires_grad, self.params)), set(leaves([loss]))
            found = T.grad(loss, wanted, disconnected_inputs="ignore", return_disconnected="None")
            gradients = list(map(dict(zip(wanted, found, strict=True)).get, self.params))
        elif len(gradients := list(loss)) == len(self.params):
            used = {p for p, g in zip(self.params, gradients, strict=True) if g is not None}
        else:
            raise ValueError(f"there are {len(self.params)} parameters, but {len(gradients)} gradients")
        numbers = [n for n, p in enumerate(self.params) if requires_grad(p) and gradients[n] is not None]
        frozen = [p for p in self.params if p in used and not requires_grad(p)]
        if not (numbers or frozen):
            raise DisconnectedInputError("the loss depends on none of the optimiser's parameters")
        flags = (*((self.params[number], True) for number in numbers), *((p, False) for p in frozen))
        rate = Assuming(flags)(self._rate)
        if not numbers:
            return Updates({shared(0.0): rate})  # changes nothing, but lets the function notice an unfreezing
        slopes = [T.cast(gradients[number], _working(self.params[number])) for number in numbers]
        slopes = slopes if self.clip_value is None else clip_grad_value(slopes, self.clip_value)
        slopes = slopes if self.clip_norm is None else clip_grad_norm(slopes, self.clip_norm)
        updates = Updates()
        if steps := self._state.get("steps"):
            updates[steps] = steps + T.unbroadcast(np.isin(range(len(self.params)), numbers), 0)
        for number, g in zip(numbers, slopes, strict=True):
            p = self.params[number]
            new = self.step(widened(p), g, T.cast(rate, g.dtype), Slots(self, number, updates))
            updates[p] = rounded(new, p.dtype)
        return updates

    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        """The parameter's next value."""
        raise NotImplementedError

    def _decayed(self, p: Variable, g: Variable) -> Variable:
        return g + like(self.weight_decay, p) * p if self.weight_decay else g


class Slots:
    """The running sums that an optimiser keeps for one parameter. They start as zeros."""

    def __init__(self, optimizer: Optimizer, number: int, updates: Updates) -> None:
        self._state, self._number, self._updates = optimizer._state, number, updates
        self._parameter = optimizer.params[number]

    def of_steps(self, formula: Callable[[Variable], Variable]) -> Variable:
        """A function of how many steps the parameter has taken. One kernel works it out for all of them."""
        return T.cast(formula(self._state["steps"]), _working(self._parameter))[self._number]

    def accumulate(self, kind: str, keep: float, term: Variable) -> Variable:
        """The new value of the sum called `kind`: `keep` of its old one, plus `term`."""
        slot = self._state[f"{self._number}.{kind}"]
        slot.name = f"{kind} of {self._parameter}"
        new = self._updates[slot] = like(keep, slot) * slot + term
        return new

    def average(self, kind: str, keep: float, term: Variable) -> Variable:
        return self.accumulate(kind, keep, like(1 - keep, term) * term)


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
        _check(momentum=momentum, dampening=dampening)
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum, and no dampening")
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        self.keep(momentum=momentum, steps=momentum and dampening)

    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        g = self._decayed(p, g)
        if not self.momentum:
            return p - rate * g
        damped = g
        if self.dampening:  # the first step is not damped
            damped = g * slots.of_steps(lambda n: 1 - (n > 0) * np.float64(self.dampening))
        velocity = slots.accumulate("momentum", self.momentum, damped)
        return p - rate * (g + like(self.momentum, p) * velocity if self.nesterov else velocity)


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
        _check(1, beta1=betas[0], beta2=betas[1])
        _check(eps=eps)
        self.betas, self.eps = betas, eps
        self.keep(mean=True, square=True, steps=True)

    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        return self._moved(p, self._decayed(p, g), rate, slots)

    def _moved(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        mean = slots.average("mean", self.betas[0], g)
        square = slots.average("square", self.betas[1], T.sqr(g))
        first = slots.of_steps(lambda n: 1 / (1 - np.float64(self.betas[0]) ** (n + 1)))
        second = slots.of_steps(lambda n: 1 / T.sqrt(1 - np.float64(self.betas[1]) ** (n + 1)))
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
        _check(1, alpha=alpha)
        _check(eps=eps, momentum=momentum)
        self.alpha, self.eps, self.momentum, self.centered = alpha, eps, momentum, centered
        self.keep(square=True, mean=centered, momentum=momentum)

    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        g = self._decayed(p, g)
        spread = slots.average("square", self.alpha, T.sqr(g))
        if self.centered:
            mean = slots.average("mean", self.alpha, g)
            spread = T.maximum(spread - T.sqr(mean), 0)  # rounding may go below
        move = g / (T.sqrt(spread) + like(self.eps, p))
        return p - rate * (slots.accumulate("momentum", self.momentum, move) if self.momentum else move)
