"""Parameter groups: the parameters of an optimiser that share their settings."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.graph.errors import GraphTypeError
from graphc.graph.report import listing
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.types import FLOATS
from graphc.graph.variable import Variable

if TYPE_CHECKING:
    from graphc.optim.base import Optimizer

_LABELS = ("name", "initial_lr")  # a group may have these too, and no step reads them


def check_range(high: float = np.inf, **settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 <= value < high:
            raise ValueError(f"{name} must be at least 0 and below {high}, got {value}")


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Variable):
        return [params]
    return list(params.values() if isinstance(params, Mapping) else params)


def parse_groups(params: Any) -> list[tuple[list[SharedVariable], dict[str, Any]]]:
    """Each group's parameters and its own settings, from parameters or from a dict for each group."""
    given = _listed(params)
    groups = []
    for group in given if given and all(isinstance(x, Mapping) for x in given) else [{"params": given}]:
        if "params" not in group:
            raise GraphTypeError(f'a parameter group needs "params", but has only {list(group)}')
        groups.append((_listed(group["params"]), {k: v for k, v in group.items() if k != "params"}))
    every = [p for members, _ in groups for p in members]
    if not every or not all(isinstance(p, SharedVariable) and p.dtype in FLOATS for p in every):
        raise GraphTypeError(f"an optimiser needs one or more shared variables of floats, got {every}")
    homes: dict[SharedVariable, int] = {}
    for number, (members, _) in enumerate(groups):
        for p in members:
            if homes.setdefault(p, number) != number:
                raise ValueError(f"the parameter `{p}` is in both group {homes[p]} and group {number}")
    return [(list(dict.fromkeys(members)), own) for members, own in groups]


class ParamGroup(Mapping[str, Any]):
    """Reads as a dict of "params", "lr" and the optimiser's other settings. All but "params" can be set.

    A setting that is in `variables` acts on compiled functions. The others are constants in their graphs.
    """

    def __init__(
        self, optimizer: Optimizer, numbers: range, rate: SharedVariable, own: Mapping[str, Any]
    ) -> None:
        self._optimizer, self.numbers, self.own = optimizer, numbers, dict(own)
        self.variables = {"lr": rate}
        self.is_built = False

    def _defaults(self) -> dict[str, Any]:
        attributes = vars(self._optimizer).items()
        return {k: v for k, v in attributes if k[0] != "_" and k not in ("params", "param_groups")}

    def _entries(self) -> dict[str, Any]:
        current = {name: x.get_value().tolist() for name, x in self.variables.items()}
        current = {name: tuple(x) if isinstance(x, list) else x for name, x in current.items()}
        params = self._optimizer.params[self.numbers.start : self.numbers.stop]
        return {"params": params} | self._defaults() | self.own | current

    def __getitem__(self, name: str) -> Any:
        return float(self.variables["lr"].get_value()) if name == "lr" else self._entries()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def __repr__(self) -> str:
        return repr(self._entries())

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            check_range(lr=value)
            self.variables[name].set_value(float(value))
            return
        self.prepare(**{name: value})
        if name in self.variables:
            self.variables[name].set_value(np.array(value, "float64"))
        elif self.is_built and name not in _LABELS and value != self[name]:
            message = f"steps that are already built keep their {name}; call the optimiser's `updates` again"
            warnings.warn(message, stacklevel=2)
        self.own[name] = value

    def _with(self, changes: Mapping[str, Any]) -> Optimizer:
        settings = {k: v for k, v in (self.own | dict(changes)).items() if k not in _LABELS}
        if unknown := [name for name in settings if name not in self._defaults()]:
            raise ValueError(
                f"a parameter group of {type(self._optimizer).__name__} cannot set {listing(unknown)}; "
                f"it can set {listing(['lr', *self._defaults(), 'name'])}"
            )
        if not settings:
            return self._optimizer
        twin = copy(self._optimizer)
        vars(twin).update(settings)
        return twin

    def prepare(self, **changes: Any) -> None:
        """Check the settings, and see that the optimiser keeps the running sums that they need."""
        self._optimizer._keep(self.numbers, self._with(changes)._checked_sums())

    def optimizer(self) -> Optimizer:
        """The optimiser with this group's settings as its attributes, so `step` need know of no group."""
        varying = {name: (x[0], x[1]) if x.ndim else x for name, x in self.variables.items() if name != "lr"}
        return self._with(varying)

    def vary(self, name: str) -> SharedVariable:
        """Make a setting, which is a number or a pair, a variable of the steps that are built from now on."""
        if name not in self.variables:
            self.variables[name] = shared(np.array(self[name], "float64"), name)
        return self.variables[name]
