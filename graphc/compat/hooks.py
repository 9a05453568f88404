"""Import hooks that mend a module once it has loaded, or stand in for one that no longer exists."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

Mender = Callable[[Any], None]


def supply(module: ModuleType, **names: Any) -> None:
    """Give `module` those of `names` that it lacks."""
    for name, value in names.items():
        vars(module).setdefault(name, value)


class _MendingLoader(Loader):
    def __init__(self, loader: Loader, mend: Mender) -> None:
        self._loader, self._mend = loader, mend

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._mend(module)


class _Mending(MetaPathFinder):
    def __init__(self, menders: Mapping[str, Mender]) -> None:
        self._menders = dict(menders)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (mend := self._menders.pop(fullname, None)):  # taken out, so that the search below passes by
            return None
        try:
            spec = find_spec(fullname)
        finally:
            self._menders[fullname] = mend
        if spec and spec.loader:
            spec.loader = _MendingLoader(spec.loader, mend)
        return spec


class _StandIns(MetaPathFinder, Loader):
    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in self._modules else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._modules[module.__name__])


def mend(menders: Mapping[str, Mender]) -> None:
    for name in menders.keys() & sys.modules.keys():
        menders[name](sys.modules[name])
    sys.meta_path.insert(0, _Mending(menders))


def stand_in(modules: Mapping[str, str]) -> None:
    sys.meta_path.append(_StandIns(modules))  # last, so that a real module of that name wins
