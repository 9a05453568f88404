"""Resizing maps by interpolation, one axis at a time."""

from __future__ import annotations

from typing import Any

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError
from graphc.graph.variable import Variable
from graphc.nn.adaptive import adaptive_average
from graphc.nn.arguments import each_axis, one_of, positive, size_argument
from graphc.ops.constants import like
from graphc.ops.half import in_float32
from graphc.ops.pool import SumPoolGrad, Windows
from graphc.ops.shape import ScaledSize, size_of
from graphc.tensor.math import as_float

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # of the modes that blend cells
MODES = ("nearest", "nearest-exact", "area", *_RANKS)
_SHARPNESS = -0.75  # Keys's `a`, as in PyTorch and OpenCV


def _along(values: Variable, x: Variable, axis: int) -> Variable:
    return T.shape_padleft(T.shape_padright(T.cast(values, x.dtype), x.ndim - 1 - axis), axis)


def sample_places(
    length: Variable, new: Variable, factor: float | None, align_corners: bool, copies: bool = True
) -> Variable:
    """Where `new` cells lie among `length` old ones, in float64. With `copies`, equal lengths coincide."""
    old, cells = T.cast(length, "float64"), T.arange(new, dtype="float64")
    if align_corners:
        return cells * ((old - 1) / T.maximum(new - 1, 1))
    step = 1 / like(factor, old) if factor else old / new
    return (cells + 0.5) * (T.switch(T.eq(new, length), 1, step) if factor and copies else step) - 0.5


def linear_samples(x: Variable, axis: int, places: Variable) -> Variable:
    length = size_of(x, axis)
    places = T.maximum(T.minimum(places, length - 1), 0)
    below = T.cast(places, "int64")
    share = _along(places - below, x, axis)
    low, high = (x.take(cells, axis) for cells in (below, T.minimum(below + 1, length - 1)))
    return low * (1 - share) + high * share


def _cubic_samples(x: Variable, axis: int, places: Variable) -> Variable:
    below, a, terms = T.cast(T.floor(places), "int64"), _SHARPNESS, []
    for tap in (-1, 0, 1, 2):
        d = abs(places - (below + tap))
        weight = ((a + 2) * d - (a + 3)) * d * d + 1 if tap in (0, 1) else a * (((d - 5) * d + 8) * d - 4)
        terms.append(x.take(T.clip(below + tap, 0, size_of(x, axis) - 1), axis) * _along(weight, x, axis))
    return T.add(*terms)


def _nearest_samples(x: Variable, axis: int, new: Variable, factor: float | None, offset: float) -> Variable:
    """In float32, whose rounding decides which cell PyTorch takes."""
    length = size_of(x, axis)
    old, count = T.cast(length, "float32"), T.cast(new, "float32")
    step = like(1 / factor, old) if factor else old / count
    cells = T.cast((T.arange(new, dtype="float32") + offset) * step, "int64")
    return x.take(T.minimum(cells, length - 1), axis)


def _repeated(x: Variable, factors: tuple[int, ...]) -> Variable:
    sizes = [size_of(x, axis) * factor for axis, factor in enumerate(factors, 2)]
    windows = Windows(factors, factors, (0,) * len(factors), True)
    return SumPoolGrad(windows, "sum")(x, *sizes)  # the transpose of summing each block


@in_float32
def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Variable:
    """Resizes (batch, channels, ...) to `size`, which may be symbolic, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear".
    """
    y = as_float(input)
    rank, blends = y.ndim - 2, one_of(mode, "mode", *MODES) in _RANKS
    if rank < 1 or rank != _RANKS.get(mode, rank):
        wanted = _RANKS.get(mode, "1 or more")
        raise GraphTypeError(f"{mode} resizing needs a batch, channels and {wanted} axes, but got {y.type}")
    if (size is None) == (scale_factor is None):
        raise ValueError("resizing needs either size or scale_factor")
    if align_corners is not None and not blends:
        raise ValueError(f"align_corners does not apply to the mode {mode!r}")
    factors: list[Any] = [None] * rank
    if size is None:
        given = [positive(f, "scale_factor") for f in each_axis(scale_factor, rank, "scale_factor")]
        if not blends and all(f.is_integer() for f in given):
            return _repeated(y, tuple(map(int, given)))
        sizes = [ScaledSize(f)(size_of(y, axis)) for axis, f in enumerate(given, 2)]
        factors = factors if recompute_scale_factor else given
    else:
        sizes = [size_argument(n, "size") for n in each_axis(size, rank, "size")]
    if mode == "area":
        return adaptive_average(y, sizes, rank)
    for axis, (new, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        if blends:
            is_cubic = mode == "bicubic"
            places = sample_places(size_of(y, axis), new, factor, bool(align_corners), copies=not is_cubic)
            y = (_cubic_samples if is_cubic else linear_samples)(y, axis, places)
        else:
            y = _nearest_samples(y, axis, new, factor, 0.5 if mode == "nearest-exact" else 0.0)
    return y
