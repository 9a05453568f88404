"""Padding of the last axes, with PyTorch's order of amounts and its names for the modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import graphc.tensor as T
from graphc.graph.errors import ShapeError
from graphc.graph.variable import Variable
from graphc.nn.arguments import one_of, spatial
from graphc.nn.module import Module
from graphc.ops.shape import size_of
from graphc.tensor.arguments import checked, fixed_int, index_along

_NUMPY_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(input: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Variable:
    """`pad` is (left, right, top, bottom, ...), from the last axis back. A negative amount crops.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    x, amounts = T.as_tensor_variable(input), list(pad)
    one_of(mode, "mode", *_NUMPY_MODES)
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ShapeError(f"pad needs two amounts for each of up to {x.ndim} last axes, got {pad}")
    if value and mode != "constant":
        raise ValueError(f"the mode {mode!r} takes no value")
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    widths = [[_not_negative(amount) for amount in pair] for pair in pairs]
    if mode == "circular":  # it wraps what is left, where the others copy from the whole
        return T.pad(_cropped(x, pairs), widths, "wrap")
    return _cropped(T.pad(x, widths, _NUMPY_MODES[mode], 0 if value is None else value), pairs)


def _not_negative(amount: Any) -> Any:
    if isinstance(amount, Variable):
        return T.maximum(amount, 0)
    return max(fixed_int(amount, "an amount of padding"), 0)


def _cropped(x: Variable, pairs: Sequence[tuple[Any, Any]]) -> Variable:
    for axis, pair in enumerate(pairs):
        if any(isinstance(amount, Variable) or amount < 0 for amount in pair):
            start, stop = _not_negative(-pair[0]), size_of(x, axis) - _not_negative(-pair[1])
            message = f"the negative padding of axis {axis} is longer than the axis"
            x = checked(index_along(x, axis, slice(start, stop)), stop >= start, message, ShapeError)
    return x


class _Pad(Module):
    rank: ClassVar[int]
    mode: ClassVar[str] = "constant"
    value: float | None = None

    def __init__(self, padding: Any) -> None:
        amounts = padding if isinstance(padding, list | tuple) else [padding] * (2 * self.rank)
        if len(amounts) != 2 * self.rank:
            raise ValueError(f"padding must be one number or {2 * self.rank}, got {padding!r}")
        self.padding = tuple(fixed_int(amount, "padding") for amount in amounts)

    def forward(self, x: Any) -> Variable:
        if self.mode != "constant":
            x = spatial(x, self.rank, type(self).__name__)
        return pad(x, self.padding, self.mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Any, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """As `ZeroPad2d`, on (batch, channels, length)."""

    rank = 1


class ZeroPad2d(_Pad):
    """`padding` is one number, or (left, right, top, bottom)."""

    rank = 2


class ZeroPad3d(_Pad):
    """As `ZeroPad2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class ConstantPad1d(_ConstantPad):
    """As `ConstantPad2d`, on (batch, channels, length)."""

    rank = 1


class ConstantPad2d(_ConstantPad):
    """As `ZeroPad2d`, with `value` for the zeros."""

    rank = 2


class ConstantPad3d(_ConstantPad):
    """As `ConstantPad2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class ReflectionPad1d(_Pad):
    """As `ReflectionPad2d`, on (batch, channels, length)."""

    rank = 1
    mode = "reflect"


class ReflectionPad2d(_Pad):
    """Mirrors the maps about their edge cells."""

    rank = 2
    mode = "reflect"


class ReflectionPad3d(_Pad):
    """As `ReflectionPad2d`, on (batch, channels, depth, height, width)."""

    rank = 3
    mode = "reflect"


class ReplicationPad1d(_Pad):
    """As `ReplicationPad2d`, on (batch, channels, length)."""

    rank = 1
    mode = "replicate"


class ReplicationPad2d(_Pad):
    """Repeats the edge cells."""

    rank = 2
    mode = "replicate"


class ReplicationPad3d(_Pad):
    """As `ReplicationPad2d`, on (batch, channels, depth, height, width)."""

    rank = 3
    mode = "replicate"


class CircularPad1d(_Pad):
    """As `CircularPad2d`, on (batch, channels, length)."""

    rank = 1
    mode = "circular"


class CircularPad2d(_Pad):
    """Continues from the opposite edge."""

    rank = 2
    mode = "circular"


class CircularPad3d(_Pad):
    """As `CircularPad2d`, on (batch, channels, depth, height, width)."""

    rank = 3
    mode = "circular"
