"""Fourier transforms, as products with a table of sines and cosines."""

from __future__ import annotations

import math

import numpy as np

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.onnx.reading.context import Context, Setting, converts
from graphc.ops.half import widened
from graphc.tensor.arguments import one_axis


def _transform(c: Context, x: Variable, length: Variable, bins: Variable, sign: int) -> Variable:
    """Along the last axis but one. The last holds the real part, and perhaps the imaginary one."""
    turns = T.arange(x.shape[-2])[:, None] * T.arange(bins) % length
    angle = T.cast(turns, "float64") * np.float64(sign * 2 * math.pi) / length
    cos, sin = (T.cast(wave(angle), x.dtype) for wave in (T.cos, T.sin))
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    if c.length(x, -1, "whether the signal is complex") == 2:
        real, imaginary = real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos
    return T.stack([real, imaginary], -1)


@converts("DFT")
def fourier(
    c: Context,
    x: Variable,
    length: Variable | None = None,
    axis: Setting = None,
    *,
    inverse: int,
    onesided: int,
) -> Variable:
    along = one_axis(-2 if axis is None else c.number(axis, "the axis"), x.ndim)
    x = widened(x).swapaxes(along, -2)
    size = c.sizes(x)[-2]
    if inverse and onesided:
        n = 2 * (size - 1) if length is None else c.entries(length)[0]
        half = x[..., : n // 2 + 1, :]
        bins = T.arange(half.shape[-2])[:, None]
        mirrored = T.cast(T.switch(T.eq(bins, 0) | T.eq(2 * bins, n), 1, 2), x.dtype)
        y = _transform(c, half * mirrored, n, n, 1)[..., :1]
    else:
        n = size if length is None else c.entries(length)[0]
        y = _transform(c, x[..., :n, :], n, n // 2 + 1 if onesided else n, 1 if inverse else -1)
    return (y / T.cast(n, y.dtype) if inverse else y).swapaxes(along, -2)


@converts("STFT")
def short_time_fourier(
    c: Context,
    x: Variable,
    step: Variable,
    window: Variable | None = None,
    length: Variable | None = None,
    *,
    onesided: int,
) -> Variable:
    size, (hop,) = c.sizes(x)[1], c.entries(step)
    n = c.entries(length)[0] if length else c.sizes(window)[0] if window else size
    frames = widened(x)[:, T.arange((size - n) // hop + 1)[:, None] * hop + T.arange(n)]
    return _transform(c, frames * window[:, None] if window else frames, n, n // 2 + 1 if onesided else n, -1)
