"""`theano.config`: a few flags that map to graphc's settings, and many that are only remembered."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphc.backends import devices
from graphc.compat import flags, obsolete
from graphc.graph.errors import DeviceError
from graphc.runtime.opencl import devices as opencl
from graphc.settings import checked, quoted
from graphc.settings import config as settings
from graphc.toolchain import cache

_SETTING_OF = {
    "base_compiledir": "cache_dir",
    "compiledir": "cache_dir",
    "compute_test_value": "compute_test_value",
    "device": "device",
    "floatX": "floatX",
}
_DEFAULTS = {**obsolete.DEFAULTS, "force_device": False, "on_unused_input": "raise"}
_SECTIONS = {name[: dot.start()] for name in _DEFAULTS for dot in re.finditer(r"\.", name)}

# Values that changed what Theano did: a pattern, what is used in their place, and the effect.
_NOT_OBEYED = {
    "cast_policy": (
        "numpy.*",
        "",
        "a Python number takes the narrowest dtype that holds it, so results may differ",
    ),
    "compute_test_value": ("pdb", "raise", "a missing test value is an error"),
    "floatX": ("float16", "float32", "it uses float32"),
    "int_division": ("floatX|raise", "", "`/` on integer tensors is true division, as in Python 3"),
}
_BOOLEANS_WITH_EFFECT = {"force_device", "profile"}
_BOOLEANS_WITH_EFFECT |= {f"NanGuardMode.{fault}_is_error" for fault in ("nan", "inf", "big")}
_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
_values: dict[str, Any] = {}  # as the program or its user wrote them


def _read(name: str) -> Any:
    if name in ("compute_test_value", "floatX"):
        return getattr(settings, name)
    if name in _values:
        return _values[name]
    if name in _DEFAULTS:
        return _DEFAULTS[name]
    if name == "device":
        return "cuda" if devices.choose(settings.device).name.startswith("cuda") else "cpu"
    if name in ("base_compiledir", "compiledir"):
        return str(cache.folder())
    if name in _SECTIONS:
        return _Section(f"{name}.")
    raise AttributeError(f"theano.config.{name} is not supported by graphc")


def _write(name: str, value: Any) -> None:
    if name in _NOT_OBEYED and re.fullmatch(_NOT_OBEYED[name][0], str(value)):
        _, instead, consequence = _NOT_OBEYED[name]
        warnings.warn(f"graphc does not obey {name}={value}: {consequence}", stacklevel=1)
        value = instead or value
    if name == "device" and not re.fullmatch(
        r"cpu|(gpu|cuda)([0-9]{0,4}|\*)|opencl([0-9]{1,4}:[0-9]{1,4})?", str(value)
    ):
        raise ValueError(f"device must be cpu, gpu, gpuN, cuda, cudaN or openclP:N, got {quoted(value)}")
    if name == "on_unused_input" and value not in ("raise", "warn", "ignore"):
        raise ValueError(f"on_unused_input must be raise, warn or ignore, got {quoted(value)}")
    if name == "device":
        if not _is_pinned("device"):
            settings.device = _working_device(value)
    elif _SETTING_OF.get(name) == "cache_dir":
        if not _is_pinned("cache_dir"):
            settings.cache_dir = str(Path(os.path.expandvars(checked("cache_dir", value)), "graphc"))
    elif name in _SETTING_OF:
        setattr(settings, name, value)
    _values[name] = value


def _is_pinned(setting: str) -> bool:
    """`GRAPHC_FLAGS` has the last word, so that a program can be moved without being edited."""
    return bool(re.search(rf"(^|,)\s*{setting}\s*=", os.environ.get("GRAPHC_FLAGS", "")))


def _own_name(device: str) -> str:
    numbers = list(map(int, re.findall("[0-9]+", device)))
    if device.startswith("opencl"):
        return f"opencl:{opencl.on_platform(*numbers)}" if numbers else "opencl"
    return f"cuda:{numbers[0] if numbers else 0}"


def _working_device(wanted: str) -> str:
    if wanted == "cpu":
        return wanted
    try:
        devices.choose(name := _own_name(wanted))
    except DeviceError as error:
        if _read("force_device"):
            raise
        warnings.warn(f"device={wanted} cannot be used, so graphc runs on the CPU: {error}", stacklevel=1)
        return "cpu"
    return name


class _Section:
    """`theano.config`, or a group of flags in it such as `theano.config.dnn`."""

    _prefix: str

    def __init__(self, prefix: str) -> None:
        vars(self)["_prefix"] = prefix

    def __getattr__(self, name: str) -> Any:
        return _read(vars(self).get("_prefix", "") + name)

    def __setattr__(self, name: str, value: Any) -> None:
        _write(self._prefix + name, value)

    def __repr__(self) -> str:
        names = sorted(name for name in {*_SETTING_OF, *_values} if name.startswith(self._prefix))
        return "\n".join(f"{name} = {_read(name)}" for name in names)


config = _Section("")


@contextmanager
def change_flags(args: Mapping[str, Any] | None = None, **more: Any) -> Iterator[None]:
    """Other values for some flags, inside a `with` block or a decorated function."""
    changes = {**(args or {}), **more}
    old_values = {name: _values[name] for name in changes.keys() & _values.keys()}
    old_settings = {s: getattr(settings, s) for name in changes if (s := _SETTING_OF.get(name))}
    try:
        for name, value in changes.items():
            _write(name, value)
        yield
    finally:
        for name in changes:
            _values.pop(name, None)
        _values.update(old_values)
        for setting, value in old_settings.items():
            setattr(settings, setting, value)


def read_flags() -> None:
    """Apply the user's flags. Case does not matter in their names."""
    known = {name.lower(): name for name in (*_DEFAULTS, *_SETTING_OF)}
    latest = {known.get(flag.name.lower(), flag.name): flag for flag in flags.given()}
    for name in sorted(latest, key=lambda name: name == "device"):  # after force_device
        flag = latest[name]
        if name.lower() not in known and name.rpartition(".")[0] not in _SECTIONS:
            warnings.warn(f"{flag.place}: the flag {name[:80]} is unknown, and is ignored", stacklevel=1)
        elif flag.value and not (name == "floatX" and _is_pinned(name)):
            text = flag.value.lower() if name in ("device", "floatX") else flag.value
            try:
                _write(name, _parsed(name, text))
            except ValueError as error:
                raise ValueError(f"{flag.place}: {error}") from None


def _parsed(name: str, text: str) -> Any:
    """Only a flag that has an effect is worth stopping a program for."""
    if name in _BOOLEANS_WITH_EFFECT and text.lower() not in (*_TRUE, *_FALSE):
        raise ValueError(f"{name} must be True or False, got {quoted(text)}")
    if isinstance(default := _DEFAULTS.get(name), bool):
        return text.lower() in _TRUE
    if isinstance(default, int | float) and re.fullmatch(r"-?[0-9]{1,30}|-?[0-9]*\.[0-9]+", text):
        return float(text) if "." in text else int(text)
    return text
