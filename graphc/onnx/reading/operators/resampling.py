"""Reading images between their cells."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.types import FLOATS, upcast
from graphc.graph.variable import Variable
from graphc.onnx.errors import FormatError, UnsupportedError
from graphc.onnx.reading.context import Context, Setting, converts
from graphc.ops.constants import constant, like
from graphc.ops.half import widened
from graphc.ops.shape import ScaledSize
from graphc.tensor.arguments import one_axis

_ROUNDINGS: dict[str, Callable[[Variable], Variable]] = {
    "round_prefer_floor": lambda x: T.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: T.floor(x + 0.5),
    "floor": T.floor,
    "ceil": T.ceil,
}
_REACH = {"linear": 1, "cubic": 2}  # in cells, to each side


def _real(x: Any) -> Variable:
    """Runtimes place cells in float32, in which 10 * 0.7 is 7. That decides lengths, and the nearest cell."""
    return T.cast(x, "float32")


def _weight(distance: Variable, mode: str, a: float = -0.75) -> Variable:
    d = abs(distance)
    if mode == "linear":
        return T.maximum(1 - d, 0)
    a64 = np.float64(a)
    near, far = ((a64 + 2) * d - (a64 + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a64
    return T.switch(d <= 1, near, T.switch(d < 2, far, 0))


def _sources(
    how: str, old: Variable, new: Variable, scale: Variable, start: Variable, end: Variable
) -> Variable:
    """Where in the input each cell of the output lies."""
    cell, exact = _real(T.arange(new)), _real(old) * scale
    centred, last = (cell + 0.5) / scale - 0.5, _real(old - 1)
    gaps = _real(T.maximum(new - 1, 1))
    match how:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + _real(old) / 2 * (1 - _real(new) / exact)
        case "pytorch_half_pixel":
            return T.switch(new > 1, centred, 0)
        case "align_corners":
            return cell * last / gaps
        case "asymmetric":
            return cell / scale
        case "tf_half_pixel_for_nn":
            return (cell + 0.5) / scale
        case "tf_crop_and_resize":
            return last * (start + T.switch(new > 1, cell / gaps, 0.5) * (end - start))
    raise UnsupportedError(f"graphc does not have the coordinate transformation {how}")


def _targets(
    c: Context, old: Sequence[Variable], scales: Any, sizes: Any, policy: str
) -> list[tuple[Variable, Variable]]:
    """Each axis's new length, and its scale."""
    if sizes is None or c.facts.shape(sizes) == (0,):
        if scales is None:
            raise FormatError("it has neither scales nor sizes")
        factors = [c.facts.settled(_real(scales[n])) for n in range(len(old))]
        return [(_scaled(c, size, factor), factor) for size, factor in zip(old, factors, strict=True)]
    new = c.entries(sizes)
    ratios = [_real(a) / _real(b) for a, b in zip(new, old, strict=True)]
    if policy == "stretch":
        return list(zip(new, ratios, strict=True))
    ratio = (T.smallest if policy == "not_larger" else T.largest)(*ratios)
    return [(c.facts.settled(T.cast(T.floor(_real(size) * ratio + 0.5), "int64")), ratio) for size in old]


def _scaled(c: Context, size: Variable, factor: Variable) -> Variable:
    if (known := c.known(factor)) is None or known % 2**-6:  # the product may be rounded
        return T.cast(_real(size) * factor, "int64")
    return size * int(known) if known % 1 == 0 else ScaledSize(float(known))(size)


def _along(x: Variable, axis: int, rank: int) -> Variable:
    return T.shape_padright(x, rank - 1 - axis)


@converts("Resize")
def resize(
    c: Context,
    x: Variable,
    roi: Variable | None = None,
    scales: Variable | None = None,
    sizes: Variable | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Variable:
    roi, scales = (None, roi) if c.version < 11 else (roi, scales)
    chosen = [one_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    lengths, crops = (
        [c.sizes(x)[axis] for axis in chosen],
        coordinate_transformation_mode == "tf_crop_and_resize",
    )
    targets = _targets(c, lengths, scales, sizes, keep_aspect_ratio_policy)
    y, outside = x if mode == "nearest" else T.cast(x, upcast(x.dtype, "float32")), []
    for n, (axis, old, (new, scale)) in enumerate(zip(chosen, lengths, targets, strict=True)):
        is_same = c.facts.size(new) == c.facts.shape(x)[axis] and (
            c.known(scale) is None or c.known(scale) == 1
        )
        if is_same and not crops:
            continue
        region = (_real(roi[n]), _real(roi[n + len(chosen)])) if crops and roi else (_real(0), _real(1))
        at = _sources(coordinate_transformation_mode, old, new, scale, *region)
        outside += [_along((at < 0) | (at > old - 1), axis, x.ndim)] * crops
        if mode == "nearest":
            cell = (
                _ROUNDINGS[nearest_mode](at) if nearest_mode else T.switch(scale < 1, T.ceil(at), T.floor(at))
            )
            y = T.take(y, T.cast(cell, "int64"), axis, "clip")
        else:
            shrink = min(c.number(scale, "an antialiasing scale"), 1) if antialias else 1
            y = _interpolated(y, axis, at, mode, cubic_coeff_a, shrink, bool(exclude_outside))
    y = T.switch(reduce(T.or_, outside), like(extrapolation_value, y), y) if outside else y
    if y.dtype != x.dtype and x.dtype not in FLOATS:
        y = T.clip(T.round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return T.cast(y, x.dtype)


def _interpolated(
    x: Variable, axis: int, at: Variable, mode: str, a: float, shrink: float, only_inside: bool
) -> Variable:
    if mode not in _REACH:
        raise UnsupportedError(f"graphc does not have the mode {mode}")
    reach = math.ceil(_REACH[mode] / shrink)
    cells = [T.floor(at) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_weight((cell - at) * np.float64(shrink), mode, a) for cell in cells]
    if only_inside:
        weights = [
            T.switch((cell >= 0) & (cell < x.shape[axis]), w, 0)
            for cell, w in zip(cells, weights, strict=True)
        ]
    total = T.add(*weights) if only_inside or shrink < 1 else 1
    taps = [T.take(x, T.cast(cell, "int64"), axis, "clip") for cell in cells]
    return T.add(
        *(
            tap * _along(T.cast(w / total, x.dtype), axis, x.ndim)
            for tap, w in zip(taps, weights, strict=True)
        )
    )


@converts("Upsample")
def upsample(c: Context, x: Variable, scales: Setting, *, mode: str) -> Variable:
    factors = scales if isinstance(scales, Variable) else constant(scales, dtype="float32")
    return resize(c, x, factors, factors, mode=mode)


def _reflected(x: Variable, low: float, high: Variable) -> Variable:
    period = 2 * (high - low)
    phase = T.switch(T.eq(period, 0), 0, (x - low) % period)
    return T.minimum(phase, period - phase) + low


def sampled(x: Variable, example: Variable, taps: Sequence[Sequence[tuple[Variable, Variable]]]) -> Variable:
    """(..., channels), from each axis's cells and their weights. Cells outside the image count as zeros."""
    terms, maps, image = (
        [],
        x.transpose(0, *range(2, x.ndim), 1),
        [x.shape[axis] for axis in range(2, x.ndim)],
    )
    for corner in itertools.product(*taps):
        cells = [T.cast(cell, "int64") for cell, _ in corner]
        inside = reduce(
            T.and_, ((cell >= 0) & (cell < size) for cell, size in zip(cells, image, strict=True))
        )
        values = maps[
            (example, *(T.clip(cell, 0, size - 1) for cell, size in zip(cells, image, strict=True)))
        ]
        weight = T.cast(T.mul(*(w for _, w in corner)), x.dtype)
        terms.append(T.switch(inside[..., None], values * weight[..., None], like(0, x)))
    return T.add(*terms)


def neighbours(at: Variable, mode: str = "linear") -> list[tuple[Variable, Variable]]:
    if mode == "nearest":
        return [(T.round(at), like(1, at))]
    below = T.floor(at)
    if mode == "linear":
        return [(below, 1 - (at - below)), (below + 1, at - below)]
    return [(below + offset, _weight(below + offset - at, mode)) for offset in range(-1, 3)]


@converts("GridSample")
def grid_sample(
    c: Context, x: Variable, grid: Variable, *, mode: str, padding_mode: str, align_corners: int
) -> Variable:
    mode, grid, taps = mode.removeprefix("bi"), widened(grid), []
    for axis, size in enumerate(c.sizes(x)[2:]):
        length, share = T.cast(size, grid.dtype), (grid[..., x.ndim - 3 - axis] + 1) / 2
        at, margin = (share * (length - 1), 0.0) if align_corners else (share * length - 0.5, 0.5)

        def kept(cell: Variable, length: Variable = length, margin: float = margin) -> Variable:
            if padding_mode == "reflection":
                cell = _reflected(cell, -margin, length - 1 + margin)
            return cell if padding_mode == "zeros" else T.clip(cell, 0, length - 1)

        taps.append(
            [(kept(cell), w) for cell, w in neighbours(at, mode)]
            if mode == "cubic"
            else neighbours(kept(at), mode)
        )
    y = sampled(widened(x), T.shape_padright(T.arange(c.sizes(x)[0]), x.ndim - 2), taps)
    return y.transpose(0, y.ndim - 1, *range(1, y.ndim - 1))
