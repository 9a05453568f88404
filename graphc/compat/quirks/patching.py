"""Putting quirks in place for a whole process, and keeping them from graphc's own code."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
_ABSENT = object()
_patches: list[tuple[Any, str, Any]] = []  # a class or a module, a name in it, and what that becomes
_undoing = ExitStack()


def _is_graphcs(module: str) -> bool:
    return module.partition(".")[0] == "graphc" and not module.startswith("graphc.compat.")


def quirk(owner: Any, *names: str) -> Callable[[_F], _F]:
    """The decorated function stands in for these. It is given the original, and then the arguments."""

    def register(replacement: _F) -> _F:
        _patches.extend((owner, name, _by_caller(owner, name, replacement)) for name in names)
        return replacement

    return register


def _by_caller(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def either(*args: Any, **options: Any) -> Any:
        if _is_graphcs(str(sys._getframe(1).f_globals.get("__name__"))):
            return original(*args, **options)
        return replacement(original, *args, **options)

    if isinstance(owner, ModuleType):  # where pickle finds it, with the quirks or without
        either.__module__, either.__qualname__ = owner.__name__, name
    return either


def add(owner: type, **attributes: Any) -> None:
    """What graphc's class lacks, and so its own code never uses."""
    _patches.extend((owner, name, value) for name, value in attributes.items())


def apply() -> None:
    for owner, name, value in _patches:
        if (before := vars(owner).get(name, _ABSENT)) is not value:
            setattr(owner, name, value)
            _undoing.callback(
                *((delattr, owner, name) if before is _ABSENT else (setattr, owner, name, before))
            )


def remove() -> None:
    """For tests, which share a process."""
    _undoing.close()


def arguments(function: Callable[..., Any], *args: Any, **options: Any) -> inspect.BoundArguments:
    """Those of a call, by name, to be changed before it is made."""
    return _signature(function).bind(*args, **options)


_signature = functools.cache(inspect.signature)
