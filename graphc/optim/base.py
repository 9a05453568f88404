"""What all optimisers share: their state, clipping, and the way from a loss to updates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np

import graphc.tensor as T
from graphc.graph.errors import DisconnectedInputError, GraphTypeError
from graphc.graph.habits import TRAINING_STEP, explain_missing
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.state import assign
from graphc.graph.traversal import leaves
from graphc.graph.types import Array, upcast
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.ops.freezing import Assuming, requires_grad
from graphc.ops.half import rounded, widened
from graphc.optim.groups import ParamGroup, check_range, parse_groups
from graphc.tensor.scan import Updates

_Step = TypeVar("_Step", bound=Callable[..., Variable])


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


def setting_like(setting: Any, model: Variable) -> Variable:
    """A setting in `model`'s dtype. It is a number, or a variable if a schedule moves it."""
    return T.cast(setting, model.dtype) if isinstance(setting, Variable) else like(setting, model)


def formula(step: _Step) -> _Step:
    """Marks an optimiser's `step`, which is not PyTorch's method of that name."""

    @wraps(step)
    def checked(self: Optimizer, *args: Any, **options: Any) -> Variable:
        if len(args) + len(options) < 2:
            raise GraphTypeError(f"an optimiser takes no step by itself; {TRAINING_STEP}")
        return step(self, *args, **options)

    return checked  # type: ignore[return-value]


class Optimizer:
    """A subclass says what to `keep`, and defines `step`. Gradients are clipped before decay is added.

    `params` may be a list of groups: dicts with "params" and the settings that differ, such as "lr".
    """

    def __init__(
        self,
        params: Iterable[SharedVariable] | Iterable[Mapping[str, Any]] | Mapping[str, SharedVariable],
        lr: float,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        groups = parse_groups(params)
        check_range(lr=lr, weight_decay=weight_decay, clip_norm=clip_norm, clip_value=clip_value)
        self.weight_decay, self.clip_norm, self.clip_value = weight_decay, clip_norm, clip_value
        self.params: list[SharedVariable] = []
        self.param_groups = []
        self._state: dict[str, SharedVariable] = {}
        for number, (members, own) in enumerate(groups):
            name = f"lr.{number}" if number else "lr"
            check_range(lr=(rate := own.pop("lr", lr)))
            self._state[name] = shared(float(rate), name)
            numbers = range(len(self.params), len(self.params) + len(members))
            self.param_groups.append(ParamGroup(self, numbers, self._state[name], own))
            self.params += members

    @cached_property
    def param_groups(self) -> list[ParamGroup]:
        """As PyTorch's. This is the one group of an optimiser that was pickled before there were any."""
        return [ParamGroup(self, range(len(self.params)), self._state["lr"], {})]

    @property
    def lr(self) -> float:
        """The learning rate, of the first group. Setting it acts on functions that are already compiled."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        if len(rates := {group["lr"] for group in self.param_groups}) > 1:
            raise ValueError(f'the groups have the rates {sorted(rates)}; set each of param_groups\' "lr"')
        for group in self.param_groups:
            group["lr"] = value

    def keep(self, **kinds: Any) -> None:
        """Keep, for each parameter, the running sums whose setting is true; with `steps`, a count."""
        self._keep(range(len(self.params)), kinds)

    def _keep(self, numbers: range, kinds: Mapping[str, Any]) -> None:
        if kinds.get("steps") and "steps" not in self._state:
            self._state["steps"] = shared(np.zeros(len(self.params), "int64"), "steps")
        for number in numbers:
            p = self.params[number]
            for kind, is_needed in kinds.items():
                if is_needed and kind != "steps" and (name := f"{number}.{kind}") not in self._state:
                    zeros = np.zeros(p.storage.shape, _working(p))
                    self._state[name] = shared(zeros, broadcastable=p.broadcastable)

    def _checked_sums(self) -> dict[str, Any]:
        """Check the settings, which may be a group's, and say what to keep for them, as for `keep`."""
        check_range(weight_decay=self.weight_decay, clip_norm=self.clip_norm, clip_value=self.clip_value)
        return {}

    def _prepare(self) -> None:
        for group in self.param_groups:
            group.prepare()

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
        if not numbers:  # changes nothing, but lets the function notice an unfreezing
            return Updates({shared(0.0): Assuming(flags)(self._state["lr"])})
        slopes = self._clipped({n: T.cast(gradients[n], _working(self.params[n])) for n in numbers})
        updates = Updates()
        if steps := self._state.get("steps"):
            updates[steps] = steps + T.unbroadcast(np.isin(range(len(self.params)), numbers), 0)
        for group in self.param_groups:
            rate: Variable = group.variables["lr"]
            if numbers[0] in group.numbers:
                rate = Assuming(flags)(rate)
            optimizer, group.is_built = group.optimizer(), True
            for number in filter(slopes.__contains__, group.numbers):
                p, g = self.params[number], slopes[number]
                new = optimizer.step(widened(p), g, T.cast(rate, g.dtype), Slots(self, number, updates))
                updates[p] = rounded(new, p.dtype)
        return updates

    def _clipped(self, slopes: dict[int, Variable]) -> dict[int, Variable]:
        """A group with a `clip_norm` of its own is measured alone, and all the others together."""
        common: list[int] = []
        norms = [(common, self.clip_norm)]
        for group in self.param_groups:
            numbers = [n for n in group.numbers if n in slopes]
            if (limit := group["clip_value"]) is not None:
                slopes |= zip(numbers, clip_grad_value([slopes[n] for n in numbers], limit), strict=True)
            if "clip_norm" in group.own:
                norms.append((numbers, group["clip_norm"]))
            else:
                common += numbers
        for numbers, limit in norms:
            if numbers and limit is not None:
                slopes |= zip(numbers, clip_grad_norm([slopes[n] for n in numbers], limit), strict=True)
        return slopes

    def step(self, p: Variable, g: Variable, rate: Variable, slots: Slots) -> Variable:
        """The parameter's next value."""
        raise NotImplementedError

    def _decayed(self, p: Variable, g: Variable) -> Variable:
        return g + like(self.weight_decay, p) * p if self.weight_decay else g


explain_missing(
    Optimizer,
    "an optimiser",
    {
        "zero_grad": f"no gradients are stored; {TRAINING_STEP}",
        "add_param_group": "give it every group at the start, and freeze some with requires_grad_(False)",
    },
)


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
        new = self._updates[slot] = setting_like(keep, slot) * slot + term
        return new

    def average(self, kind: str, keep: float, term: Variable) -> Variable:
        return self.accumulate(kind, keep, setting_like(1 - keep, term) * term)
