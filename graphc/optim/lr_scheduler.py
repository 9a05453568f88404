"""Schedules of the learning rate, as PyTorch's. `step()` acts on functions that are already compiled."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from graphc.graph.errors import GraphTypeError
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.state import assign, named
from graphc.graph.types import Array
from graphc.optim.base import Optimizer
from graphc.optim.groups import check_range
from graphc.tensor.arguments import fixed_ints

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


def _count(value: Any, what: str) -> int:
    return fixed_ints([value], 1, what, 1)[0]


def _one_of(value: str, what: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{what} must be {' or '.join(choices)}, got {value!r}")
    return value


def _per_group(optimizer: Optimizer, value: Any, what: str) -> list[Any]:
    groups = len(optimizer.param_groups)
    if isinstance(value, list | tuple) and len(value) != groups:
        raise ValueError(f"{what} has {len(value)} entries, but there are {groups} parameter groups")
    return list(value) if isinstance(value, list | tuple) else [value] * groups


class _Schedule:
    """All that changes is in shared variables, which is what a checkpoint holds."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise GraphTypeError(f"a schedule needs one of graphc's optimisers, got {optimizer!r}")
        self.optimizer = optimizer
        self._state = {"last_epoch": shared(np.int64(0))}

    @property
    def last_epoch(self) -> int:
        """How many steps it has taken."""
        return int(self._state["last_epoch"].get_value())

    def get_last_lr(self) -> list[float]:
        """The rate of each parameter group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state(self) -> dict[str, SharedVariable]:
        """Its progress. The rates themselves are in the optimiser's state, so save both."""
        return dict(self._state)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the values in `state`."""
        return {name: x.get_value() for name, x in self.state().items()}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Set all the values in `state` or, after an error, none."""
        assign(self.state(), values)

    def _set(self, epoch: int, rates: Sequence[float]) -> None:
        for rate in rates:
            check_range(lr=rate)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._state["last_epoch"].set_value(epoch)


class LRScheduler(_Schedule):
    """A subclass defines `rates`, and sets its own attributes before it calls this constructor."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        initial = [group.own.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._state["base_lrs"] = shared(np.array(initial, "float64"))
        self._enter(0, self.get_last_lr())

    @property
    def base_lrs(self) -> list[float]:
        """The rates before any schedule."""
        return list(map(float, self._state["base_lrs"].get_value()))

    def rates(self, epoch: int, previous: list[float]) -> list[float]:
        """Each group's rate for an epoch. Working from the `previous` ones lets schedules multiply."""
        raise NotImplementedError

    def step(self) -> None:
        """Move on to the next epoch, which may as well be a batch."""
        self._enter(self.last_epoch + 1, self.get_last_lr())

    def _enter(self, epoch: int, previous: list[float]) -> None:
        self._set(epoch, self.rates(epoch, previous))


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(epoch)`. It may be a list, with a function for each group."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Any) -> None:
        self.lr_lambdas: list[Callable[[int], float]] = _per_group(optimizer, lr_lambda, "lr_lambda")
        super().__init__(optimizer)

    def rates(self, epoch: int, previous: list[float]) -> list[float]:
        return [base * factor(epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class StepLR(LRScheduler):
    """Multiplies by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        check_range(gamma=gamma)
        self.step_size, self.gamma = _count(step_size, "step_size"), gamma
        super().__init__(optimizer)

    def rates(self, epoch: int, previous: list[float]) -> list[float]:
        return [rate * self.gamma for rate in previous] if epoch and not epoch % self.step_size else previous


class ExponentialLR(StepLR):
    """Multiplies by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    """Multiplies by `gamma` at each of the epochs in `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        check_range(gamma=gamma)
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer)

    def rates(self, epoch: int, previous: list[float]) -> list[float]:
        return [rate * self.gamma ** self.milestones.count(epoch) for rate in previous]


class LinearLR(LRScheduler):
    """The factor goes from `start_factor` to `end_factor` in `total_iters` epochs, and stays there."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"start_factor must be in (0, 1] and end_factor in [0, 1], got {start_factor}, {end_factor}"
            )
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = fixed_ints([total_iters], 1, "total_iters", 0)[0]
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        return _between(self.start_factor, self.end_factor, epoch / self.total_iters)

    def rates(self, epoch: int, previous: list[float]) -> list[float]:
        if epoch > self.total_iters:
            return previous
        change = self._factor(epoch) / self._factor(epoch - 1) if epoch else self.start_factor
        return [rate * change for rate in previous]


def _between(start: float, end: float, share: float) -> float:
    return start * (1 - share) + end * share


def _half_cosine(share: float) -> float:
    """From 1 at 0 down to 0 at 1."""
    return (1 + math.cos(math.pi * share)) / 2


class CosineAnnealingLR(LRScheduler):
    """Down to `eta_min` in `T_max` epochs, along half a cosine. After that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        check_range(eta_min=eta_min)
        self.T_max, self.eta_min = _count(T_max, "T_max"), eta_min
        super().__init__(optimizer)

    def rates(self, epoch: int, previous: list[float]) -> list[float]:
        if not epoch:
            return previous
        low, height = self.eta_min, _half_cosine(epoch / self.T_max)
        if (epoch - 1) % (2 * self.T_max) == self.T_max:  # at the bottom, there is nothing left to scale
            return [rate + (base - low) * height for rate, base in zip(previous, self.base_lrs, strict=True)]
        return [low + (rate - low) * height / _half_cosine((epoch - 1) / self.T_max) for rate in previous]


class SequentialLR(LRScheduler):
    """One schedule after another. At each milestone, the next starts from the initial rates."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        if not all(isinstance(x, LRScheduler) and x.optimizer is optimizer for x in self._schedulers):
            raise ValueError("SequentialLR needs schedules of its own optimiser, and no ReduceLROnPlateau")
        starts = [0, *self._milestones]
        if len(starts) != len(self._schedulers) or starts != sorted(starts):
            raise ValueError(
                f"there must be a milestone between each two of the {len(self._schedulers)} schedules, "
                f"in rising order; got {self._milestones}"
            )
        super().__init__(optimizer)

    def state(self) -> dict[str, SharedVariable]:
        return super().state() | named({"schedulers": dict(enumerate(self._schedulers))})

    def _enter(self, epoch: int, previous: list[float]) -> None:
        number = bisect_right(self._milestones, epoch)
        current, since = self._schedulers[number], epoch - [0, *self._milestones][number]
        current._enter(since, previous if since else current.base_lrs)
        self._state["last_epoch"].set_value(epoch)


class OneCycleLR(LRScheduler):
    """Up to `max_lr` and far down again, with a step for each batch. The momentum goes the other way.

    To cycle the momentum, or Adam's first beta, it must be made before the optimiser's `updates`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
            total_steps = _count(epochs, "epochs") * _count(steps_per_epoch, "steps_per_epoch")
        if not (0 <= pct_start <= 1 and div_factor > 0 and final_div_factor > 0):
            raise ValueError("pct_start must be from 0 to 1, and div_factor and final_div_factor positive")
        self.total_steps = _count(total_steps, "total_steps")
        self.anneal_strategy = _one_of(anneal_strategy, "anneal_strategy", "cos", "linear")
        # Each curve is its values at the steps in `_turns`.
        peak, back = pct_start * total_steps - 1, int(three_phase)
        self._turns = [0, peak, *[2 * peak] * back, total_steps - 1]
        self._rates, self._momenta = [], []
        for top in _per_group(optimizer, max_lr, "max_lr"):
            check_range(max_lr=top)
            start = top / div_factor
            self._rates.append([start, top, *[start] * back, start / final_div_factor])
        self._setting = self._momentum_setting(optimizer) if cycle_momentum else ""
        if cycle_momentum:
            lows = _per_group(optimizer, base_momentum, "base_momentum")
            for low, high in zip(lows, _per_group(optimizer, max_momentum, "max_momentum"), strict=True):
                check_range(1, base_momentum=low, max_momentum=high)
                self._momenta.append([high, low, *[high] * back, high])
        for group, curve in zip(optimizer.param_groups, self._rates, strict=True):
            group["initial_lr"] = curve[0]
        groups = optimizer.param_groups if cycle_momentum else []
        varying = {f"{self._setting}.{n}": group.vary(self._setting) for n, group in enumerate(groups)}
        super().__init__(optimizer)
        self._state |= varying

    @staticmethod
    def _momentum_setting(optimizer: Optimizer) -> str:
        groups = optimizer.param_groups
        if (name := "betas" if "betas" in groups[0] else "momentum") not in groups[0]:
            raise ValueError(f"{type(optimizer).__name__} has no momentum; pass cycle_momentum=False")
        if any(group.is_built and name not in group.variables for group in groups):
            raise ValueError(
                f"the optimiser's step is already built with fixed {name}: "
                "make OneCycleLR before calling `updates`, or pass cycle_momentum=False"
            )
        return name

    def _along(self, curve: list[float], step: int) -> float:
        turns = self._turns
        end = next((n for n in range(1, len(turns)) if step <= turns[n]), len(turns) - 1)
        length = turns[end] - turns[end - 1]
        share = (step - turns[end - 1]) / length if length else 1
        eased = 1 - _half_cosine(share) if self.anneal_strategy == "cos" else share
        return max(0, _between(curve[end - 1], curve[end], eased))  # the step after the last overshoots

    def rates(self, epoch: int, previous: list[float]) -> list[float]:
        if epoch > self.total_steps:
            raise ValueError(f"OneCycleLR has already taken all of its {self.total_steps} steps")
        return [self._along(curve, epoch) for curve in self._rates]

    def _enter(self, epoch: int, previous: list[float]) -> None:
        super()._enter(epoch, previous)
        for group, curve in zip(self.optimizer.param_groups, self._momenta, strict=False):
            momentum = self._along(curve, epoch if epoch < self.total_steps else epoch - 1)
            group[self._setting] = (momentum, group["betas"][1]) if self._setting == "betas" else momentum


class ReduceLROnPlateau(_Schedule):
    """Multiplies by `factor` once a metric has not improved for more than `patience` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Any = 0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(optimizer)
        check_range(1, factor=factor)
        check_range(patience=patience, threshold=threshold, cooldown=cooldown, eps=eps)
        self.mode = _one_of(mode, "mode", "min", "max")
        self.threshold_mode = _one_of(threshold_mode, "threshold_mode", "rel", "abs")
        self.factor, self.patience, self.threshold = factor, patience, threshold
        self.cooldown, self.eps, self.min_lrs = cooldown, eps, _per_group(optimizer, min_lr, "min_lr")
        self._state["best"] = shared(math.inf if mode == "min" else -math.inf)
        self._state |= {name: shared(np.int64(0)) for name in ("num_bad_epochs", "cooldown_counter")}

    def _improves(self, value: float, best: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return value < bar if self.mode == "min" else value > bar

    def step(self, metrics: SupportsFloat) -> None:
        """End an epoch, whose metric is a number such as the validation loss."""
        names, value, rates = (
            ("best", "num_bad_epochs", "cooldown_counter"),
            float(metrics),
            self.get_last_lr(),
        )
        best, bad, cooling = (self._state[name].get_value().item() for name in names)
        best, bad = (value, 0) if self._improves(value, best) else (best, bad + 1)
        if cooling:
            bad, cooling = 0, cooling - 1
        if bad > self.patience:
            bad, cooling = 0, self.cooldown
            lower = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs, strict=True)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lower, strict=True)]
        self._set(self.last_epoch + 1, rates)
        for name, new in zip(names, (best, bad, cooling), strict=True):
            self._state[name].set_value(new)
