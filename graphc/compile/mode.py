"""The `mode` argument of `function`."""

from __future__ import annotations

from typing import Any

from graphc.execute.mode import Mode
from graphc.settings import config

_NAMES = {"plain": "plain", "nan_guard": "nan_guard", "debug": "debug"}
_THEANO_NAMES = dict.fromkeys(("FAST_RUN", "FAST_COMPILE", "Mode"), "plain")
_THEANO_NAMES |= {"NanGuardMode": "nan_guard", "DebugMode": "debug", "DEBUG_MODE": "debug"}


def chosen(mode: Any) -> Mode:
    """The `Mode` for the argument of `function`. A name, or None, leaves the rest to the settings."""
    if isinstance(mode, Mode):
        return mode
    name = (_NAMES | _THEANO_NAMES).get(mode or config.mode) if isinstance(mode, str | None) else None
    if not name:
        raise ValueError(f"mode must be a graphc.Mode or one of {', '.join(_NAMES)}; got {mode!r}")
    without = filter(None, config.without.split(":"))
    return Mode(nan_guard=name == "nan_guard", debug=name == "debug", without=without)
