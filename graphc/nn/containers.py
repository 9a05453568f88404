"""Modules made of others: in a row, or side by side."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from copy import copy
from itertools import count
from typing import Any, Self

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError
from graphc.graph.habits import Missing
from graphc.graph.shared import SharedVariable
from graphc.graph.variable import Variable
from graphc.nn.module import Module


class Container(Module):
    """Holds modules by position, or under the names in a dict. A plain function counts as a module.

    A module can be read and replaced by position, by name or as an attribute.
    """

    def __init__(self, *modules: Any) -> None:
        self._modules: dict[str, Module] = {}
        by_name = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if by_name else enumerate(modules):
            self.append(module, str(name))

    def append(self, module: Callable[..., Any], name: str | None = None) -> Self:
        """Add a module at the end, under `name` or else the next free number."""
        if name in self._modules:
            raise ValueError(f"{type(self).__name__} already has a module named {name!r}")
        self._put(name or next(str(n) for n in count(len(self)) if str(n) not in self._modules), module)
        return self

    def _put(self, name: str, module: Any) -> None:
        if isinstance(module, type) or not callable(module):
            raise GraphTypeError(f"{type(self).__name__} takes modules, such as nn.ReLU(); got {module!r}")
        self._modules[name] = module if isinstance(module, Module) else Lambda(module)

    def _with(self, modules: dict[str, Module]) -> Container:
        twin = copy(self)
        twin._modules = modules
        return twin

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_modules", ()):
            return self._modules[name]
        if isinstance(vars(Module).get(name), Missing):
            return object.__getattribute__(self, name)  # fails again, with graphc's spelling
        raise AttributeError(f"{type(self).__name__} has no attribute or module {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_modules", ()):
            self._put(name, value)
        else:
            super().__setattr__(name, value)

    def __setitem__(self, key: int | str, module: Any) -> None:
        self._put(key if isinstance(key, str) else list(self._modules)[key], module)

    def members(self) -> Iterator[tuple[str, Module | SharedVariable]]:
        return ((name.removeprefix("_modules."), member) for name, member in super().members())

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    def __getitem__(self, key: int | str | slice) -> Any:
        """A module; or for a slice, a container of this kind that shares those modules."""
        if isinstance(key, slice):
            return self._with(dict(list(self._modules.items())[key]))
        return self._modules[key] if isinstance(key, str) else list(self)[key]


class ModuleList(Container):
    """A list of modules, named by their positions. A plain list in an attribute does as well."""

    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _with(self, modules: dict[str, Module]) -> Container:
        return super()._with(_numbered(modules.values()))

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Any) -> None:
        modules = list(self)
        modules.insert(index, self.append(module)[-1])
        self._modules = _numbered(modules)

    def pop(self, key: int | slice = -1) -> Any:
        removed = self[key]
        del self[key]
        return removed

    def __delitem__(self, key: int | slice) -> None:
        modules = list(self)
        del modules[key]
        self._modules = _numbered(modules)

    def __iadd__(self, modules: Iterable[Any]) -> Self:
        return self.extend(modules)

    def __add__(self, modules: Iterable[Any]) -> ModuleList:
        return ModuleList([*self, *modules])


def _numbered(modules: Iterable[Module]) -> dict[str, Module]:
    return {str(number): module for number, module in enumerate(modules)}


class ModuleDict(Container):
    """A dict of modules, which are also its attributes. A plain dict in an attribute does as well."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)

    def update(self, modules: Any) -> None:
        """From a dict, or from (name, module) pairs."""
        for name, module in dict(modules).items():
            self[name] = module

    def __setitem__(self, key: int | str, module: Any) -> None:
        if not isinstance(key, str) or not key or "." in key:
            raise GraphTypeError(f"a module's name must be a string with no dot, got {key!r}")
        self._put(key, module)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._modules[key]

    def __delitem__(self, key: str) -> None:
        del self._modules[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules)

    def keys(self) -> KeysView[str]:
        return self._modules.keys()

    def values(self) -> ValuesView[Module]:
        return self._modules.values()

    def items(self) -> ItemsView[str, Module]:
        return self._modules.items()

    def pop(self, key: str) -> Module:
        return self._modules.pop(key)

    def clear(self) -> None:
        self._modules.clear()


class Sequential(Container):
    """Each module is called on the result of the one before."""

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class Branches(Container):
    """The list of each module's result for one input."""

    def forward(self, x: Any) -> Any:
        return [module(x) for module in self]


class Parallel(Container):
    """The list of each module's result for its own entry of a list."""

    def forward(self, inputs: Any) -> Any:
        if not isinstance(inputs, list | tuple) or len(inputs) != len(self):
            raise GraphTypeError(f"Parallel needs a list of {len(self)} inputs, got {inputs!r}")
        return [module(x) for module, x in zip(self, inputs, strict=True)]


class Concat(Branches):
    """Branches, joined along an axis: by default the channels."""

    def __init__(self, *modules: Any, dim: int = 1) -> None:
        super().__init__(*modules)
        self.dim = dim

    def forward(self, x: Any) -> Variable:
        return T.concatenate(super().forward(x), self.dim)


class Add(Branches):
    """Branches, added up. `Add(block, Identity())` is a residual block."""

    def forward(self, x: Any) -> Variable:
        return T.add(*super().forward(x))


class Lambda(Module):
    """A function of symbolic variables, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


class Identity(Module):
    """Gives its input back."""

    def forward(self, x: Any) -> Any:
        return x
