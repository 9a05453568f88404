"""Theano's ways of steering `function`, as graphc's modes. Linkers and optimiser levels have no effect."""

from __future__ import annotations

import atexit
import copy
import functools
import inspect
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import graphc
import graphc.tensor as T
from graphc.compat.cloning import retyped
from graphc.compat.config import config
from graphc.compile.definition import pairs
from graphc.compile.mode import chosen
from graphc.graph.traversal import leaves
from graphc.ops.shape import rebroadcast
from graphc.rewrite import optional_names

_SIGNATURE = inspect.signature(graphc.function)
_TAGS = {"stabilize": "stabilise", "specialize": "specialise", "canonicalize": "simplify"}
_TAGS |= {"constant_folding": "fold", "elemwise_fusion": "fusion", "local_elemwise_fusion": "fusion"}


def _ours(tags: Iterable[str]) -> set[str]:
    """Those that name something in graphc."""
    return {_TAGS.get(tag, tag) for tag in tags}.intersection(["fusion", *optional_names()])


class Mode:
    def __init__(self, linker: Any = None, optimizer: Any = "default", *_: Any, **options: Any) -> None:
        self.linker, self.optimizer = linker, optimizer
        self.without = _ours(config.optimizer_excluding.split(":"))

    def excluding(self, *tags: str) -> Mode:
        return self._with(self.without | _ours(tags))

    def including(self, *tags: str) -> Mode:
        return self._with(self.without - _ours(tags))

    def requiring(self, *tags: str) -> Mode:
        return self

    def _with(self, without: set[str]) -> Mode:
        other = copy.copy(self)
        other.without = without
        return other

    def translated(self) -> graphc.Mode:
        """On top of the one in graphc's own settings."""
        own = chosen(None)
        return replace(own, without=own.without | self.without)


class DebugMode(Mode):
    def translated(self) -> graphc.Mode:
        return replace(super().translated(), debug=True)


class MonitorMode(Mode):
    def translated(self) -> graphc.Mode:
        warnings.warn("MonitorMode is not supported by graphc: its functions are never called", stacklevel=3)
        return super().translated()


class NanGuardMode(Mode):
    def __init__(
        self,
        nan_is_error: bool | None = None,
        inf_is_error: bool | None = None,
        big_is_error: bool | None = None,
        optimizer: Any = "default",
        linker: Any = None,
    ) -> None:
        super().__init__(linker, optimizer)
        given = {"nan": nan_is_error, "inf": inf_is_error, "big": big_is_error}
        flags = config.NanGuardMode
        self.faults = {
            k for k, on in given.items() if (getattr(flags, f"{k}_is_error") if on is None else on)
        }

    def translated(self) -> graphc.Mode:
        return replace(super().translated(), nan_guard=frozenset(self.faults))


FAST_RUN, FAST_COMPILE = Mode("cvm", "fast_run"), Mode("py", "fast_compile")
_BY_NAME = {"DebugMode": DebugMode, "DEBUG_MODE": DebugMode, "NanGuardMode": NanGuardMode}


def get_mode(mode: Any = None) -> Any:
    mode = config.mode if mode is None else mode
    if mode in ("Mode", "FAST_RUN", "FAST_COMPILE"):
        base = FAST_COMPILE if mode == "FAST_COMPILE" else FAST_RUN
        return Mode(base.linker, base.optimizer)
    if isinstance(mode, str) and mode in ("ProfileMode", "PROFILE_MODE"):
        raise ValueError(f"{mode} was removed from Theano; pass profile=True, or set the flag profile=True")
    return _BY_NAME[mode]() if mode in _BY_NAME else mode


def get_default_mode() -> Any:
    return get_mode()


@functools.wraps(graphc.function)
def function(*args: Any, **options: Any) -> graphc.Function:
    given = _SIGNATURE.bind(*args, **options).arguments
    mode = get_mode(given.get("mode"))
    given["mode"] = mode.translated() if isinstance(mode, Mode) else mode
    given["on_unused_input"] = given.get("on_unused_input") or config.on_unused_input
    if given.get("profile") is None and config.profile:
        given["profile"] = True
    if given.get("rebuild_strict") is False:
        _retype(given)
    made = graphc.function(**given)
    if made.profile and given.get("profile"):
        atexit.register(made.profile.at_exit)
    return made


def _retype(given: dict[str, Any]) -> None:
    """Apply the givens that change a type. They stay too, cast to the old one, for default updates."""
    givens = {old: T.as_tensor_variable(new) for old, new in pairs(given.get("givens"), "givens")}

    def changed(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: changed(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(changed, item))
        x = item.variable if isinstance(item, graphc.Out) else item
        return retyped([x], givens)[0] if isinstance(x, graphc.Variable) else x

    given["outputs"] = changed(given.get("outputs"))
    given["updates"] = [(x, changed(value)) for x, value in pairs(given.get("updates"), "updates")]
    given["givens"] = {
        old: rebroadcast(new.astype(old.dtype), old.broadcastable)
        for old, new in givens.items()
        if new.ndim == old.ndim and old not in leaves(list(givens.values()))
    }


function.__signature__ = _SIGNATURE  # type: ignore[attr-defined]  # Keras reads it


def Param(
    variable: graphc.Variable, default: Any = None, name: str | None = None, **options: Any
) -> graphc.In:
    """The older spelling of `In`."""
    return graphc.In(variable, name, default, **options)
