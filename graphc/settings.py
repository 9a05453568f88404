"""The few global settings, read from ``GRAPHC_FLAGS`` and changeable as attributes of ``graphc.config``."""

from __future__ import annotations

import os
import re

_ALLOWED = {
    "device": (
        r"auto|cpu|numpy|(cuda|opencl)(:\d{1,4})?",
        "auto, cpu, numpy, cuda, cuda:N, opencl or opencl:N",
    ),
    "floatX": (r"float32|float64", "float32 or float64"),
    "literals": (r"exact|weak", "exact or weak"),
    "cache_dir": (r"[^\0\n]{0,4096}", "a folder"),
    "cache_limit_mb": (r"[1-9]\d{0,8}", "a whole number of MiB, from 1 to 999999999"),
    "tune": (r"on|off", "on or off"),
    "tune_seconds": (r"\d+(\.\d+)?", "a number of seconds"),
    "precision": (
        r"float32|tf32|bfloat16|mixed_b?float16",
        "float32, tf32, bfloat16, mixed_bfloat16 or mixed_float16",
    ),
    "atomics": (r"on|off", "on or off"),
    "winograd": (r"on|off", "on or off"),
    "mode": (r"plain|nan_guard|debug", "plain, nan_guard or debug"),
    "without": (r"[\w:]*", "names with colons between them"),
    "profile": (r"on|off", "on or off"),
    "compute_test_value": (r"off|ignore|warn|raise", "off, ignore, warn or raise"),
}


def quoted(value: object) -> str:
    """For a message about input, which may be of any length."""
    return text if len(text := repr(value)) <= 80 else f"{text[:60]}...{text[-17:]}"


def checked(name: str, value: object) -> str:
    """`value` as the text of setting `name`, or an error that lists what is allowed."""
    pattern, allowed = _ALLOWED[name]
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    text = str(text) if name in ("cache_limit_mb", "tune_seconds") and isinstance(text, int | float) else text
    if not isinstance(text, str) or not re.fullmatch(pattern, text, re.ASCII):
        raise ValueError(f"{name} must be {allowed}, got {quoted(value)}")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} must be a name that {error.encoding} can spell, got {quoted(value)}"
        ) from None
    return text


class Config:
    """Settings of the process. An unknown name or a bad value is an error."""

    device: str = "auto"
    floatX: str = "float64"
    literals: str = "exact"
    cache_dir: str = ""  # empty: the platform's per-user cache folder
    cache_limit_mb: str = "1024"
    tune: str = "on"
    tune_seconds: str = "60"
    precision: str = "float32"
    atomics: str = "off"
    winograd: str = "on"
    mode: str = "plain"
    without: str = ""
    profile: str = "off"
    compute_test_value: str = "off"  # else: what to do about an input that has no test value

    def __init__(self, flags: str = "") -> None:
        for flag in filter(str.strip, flags.split(",")):
            name, equals, value = (part.strip() for part in flag.partition("="))
            try:
                if not equals:
                    raise ValueError(f"expected name=value, got {quoted(flag)}")
                setattr(self, name, value)
            except (AttributeError, ValueError) as error:
                raise ValueError(f"GRAPHC_FLAGS: {error}") from None

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _ALLOWED:
            raise AttributeError(
                f"there is no setting {quoted(name)}; the settings are {', '.join(_ALLOWED)}"
            )
        super().__setattr__(name, checked(name, value))

    def __repr__(self) -> str:
        return f"Config({','.join(f'{name}={getattr(self, name)}' for name in _ALLOWED)!r})"


config = Config(os.environ.get("GRAPHC_FLAGS", ""))
