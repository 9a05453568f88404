"""Initialisers. Each fills a shared variable in place, and returns it.

Weights are (outputs, inputs, *kernel), as in PyTorch, whose formulas these are.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn, TypeVar

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.shared import SharedVariable, adopt
from graphc.graph.types import HALVES, Array

__all__ = [
    "constant",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "orthogonal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]

_Shared = TypeVar("_Shared", bound=SharedVariable)
_generator = np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Make the modules that are built from now on repeatable: their weights, and their dropout masks."""
    _generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def next_seed() -> int:
    return int(_generator.integers(1, 2**30))


def _filled(x: _Shared, values: Any) -> _Shared:
    adopt(x, np.asarray(values, x.dtype))
    return x


def _scaled(x: _Shared, draws: Array, scale: float, shift: float) -> _Shared:
    """In place, since fresh memory costs as much as the draws."""
    draws *= scale
    draws += shift
    return _filled(x, draws)


def _drawn_as(x: SharedVariable) -> np.dtype[Any]:
    return np.dtype("float32" if x.dtype in HALVES else x.dtype)


def constant(x: _Shared, value: float) -> _Shared:
    return _filled(x, np.full(x.storage.shape, value, x.dtype))


def uniform(x: _Shared, low: float = 0.0, high: float = 1.0) -> _Shared:
    return _scaled(x, _generator.random(x.storage.shape, _drawn_as(x)), high - low, low)


def normal(x: _Shared, mean: float = 0.0, std: float = 1.0) -> _Shared:
    return _scaled(x, _generator.standard_normal(x.storage.shape, _drawn_as(x)), std, mean)


def _fans(x: SharedVariable) -> dict[str, int]:
    if x.ndim < 2:
        raise ShapeError(f"this initialiser needs weights of 2 or more dimensions, but `{x}` has {x.ndim}")
    outputs, inputs, *kernel = x.storage.shape
    return {"fan_in": max(1, inputs * math.prod(kernel)), "fan_out": max(1, outputs * math.prod(kernel))}


def _xavier_std(x: SharedVariable, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(x).values()))


def _kaiming_std(x: SharedVariable, slope: float, mode: str) -> float:
    if mode not in (fans := _fans(x)):
        raise ValueError(f"mode must be fan_in or fan_out, got {mode!r}")
    return math.sqrt(2 / (1 + slope**2) / fans[mode])


def xavier_normal(x: _Shared, gain: float = 1.0) -> _Shared:
    """With a deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal(x, 0, _xavier_std(x, gain))


def xavier_uniform(x: _Shared, gain: float = 1.0) -> _Shared:
    """With the deviation of `xavier_normal`."""
    bound = math.sqrt(3) * _xavier_std(x, gain)
    return uniform(x, -bound, bound)


def kaiming_normal(x: _Shared, a: float = 0.0, mode: str = "fan_in") -> _Shared:
    """For a layer before a ReLU whose slope below zero is `a`."""
    return normal(x, 0, _kaiming_std(x, a, mode))


def kaiming_uniform(x: _Shared, a: float = 0.0, mode: str = "fan_in") -> _Shared:
    """With the deviation of `kaiming_normal`."""
    bound = math.sqrt(3) * _kaiming_std(x, a, mode)
    return uniform(x, -bound, bound)


def orthogonal(x: _Shared, gain: float = 1.0) -> _Shared:
    """As a matrix with a row per output, its rows or its columns are orthonormal: whichever are fewer."""
    rows, columns = x.storage.shape[0], _fans(x)["fan_in"]
    q, r = np.linalg.qr(_generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # without this, the draw is not uniform
    return _filled(x, np.ascontiguousarray(gain * (q.T if rows < columns else q)).reshape(x.storage.shape))


def __getattr__(name: str) -> NoReturn:
    hint = ""
    if (plain := name.removesuffix("_")) in __all__:
        hint = f": use {plain}, which also fills in place"
    elif plain in ("zeros", "ones"):
        hint = f": use constant(x, {int(plain == 'ones')})"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
