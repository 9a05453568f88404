"""Integer models. They give ONNX's results, and are no quicker than float ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.types import FLOATS
from graphc.graph.variable import Variable
from graphc.nn.arguments import per_channel
from graphc.onnx.reading.context import Context, converts
from graphc.onnx.reading.operators.layers import matmul
from graphc.onnx.reading.operators.windows import convolve
from graphc.onnx.reading.protos import dtype_of
from graphc.ops.half import widened
from graphc.tensor.arguments import one_axis

_Ints = Sequence[int] | None


def _spread(c: Context, setting: Variable, x: Variable, axis: int, block_size: int = 0) -> Variable:
    """A scale or a zero point, which is for the whole of `x`, for each of its slices, or for blocks."""
    if all(setting.broadcastable):
        return c.scalar(setting)
    axis = one_axis(axis, x.ndim)
    if block_size:
        return T.take(setting, T.arange(c.sizes(x)[axis]) // block_size, axis)
    return T.shape_padright(setting, x.ndim - 1 - axis)


def _saturated(x: Variable, zero: Any, dtype: str) -> Variable:
    return T.cast(T.clip(T.round(x) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _centred(x: Variable, zero: Variable | None, dtype: str = "int32") -> Variable:
    return T.cast(x, dtype) if zero is None else T.cast(x, dtype) - T.cast(zero, dtype)


@converts("QuantizeLinear")
def quantise(
    c: Context,
    x: Variable,
    scale: Variable,
    zero: Variable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Variable:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else "uint8"
    working = dtype_of(precision) if precision else scale.dtype if scale.dtype in FLOATS else "float64"
    steps = T.cast(x, working) / T.cast(_spread(c, scale, x, axis, block_size), working)
    return _saturated(widened(steps), _spread(c, zero, x, axis, block_size) if zero else 0, dtype)


@converts("DequantizeLinear")
def dequantise(
    c: Context,
    x: Variable,
    scale: Variable,
    zero: Variable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Variable:
    steps = _centred(x, zero and _spread(c, zero, x, axis, block_size))
    return T.cast(steps, "float32") * _spread(c, scale, x, axis, block_size)


def _by_row(setting: Variable) -> Variable:
    return setting[:, None] if setting.ndim == 1 and not setting.broadcastable[0] else setting


@converts("MatMulInteger")
def integer_product(
    c: Context, a: Variable, b: Variable, a_zero: Variable | None = None, b_zero: Variable | None = None
) -> Variable:
    """In float64, which is exact here and has the quick kernels."""
    return T.cast(
        matmul(c, _centred(a, a_zero and _by_row(a_zero), "float64"), _centred(b, b_zero, "float64")), "int32"
    )


@converts("QLinearMatMul")
def quantised_product(c: Context, *inputs: Variable) -> Variable:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = widened(_by_row(a_scale)) * widened(b_scale) / widened(_by_row(scale))
    return _saturated(integer_product(c, a, b, a_zero, b_zero) * factor, _by_row(zero), zero.dtype)


@converts("ConvInteger", "QLinearConv")
def integer_convolution(
    c: Context,
    *inputs: Any,
    auto_pad: str,
    group: int,
    kernel_shape: _Ints = None,
    strides: _Ints = None,
    dilations: _Ints = None,
    pads: _Ints = None,
) -> Variable:
    def sums(
        x: Variable, w: Variable, x_zero: Variable | None = None, w_zero: Variable | None = None
    ) -> Variable:
        x, w = (
            _centred(x, x_zero and c.scalar(x_zero), "float64"),
            _centred(w, w_zero and _spread(c, w_zero, w, 0), "float64"),
        )
        y = convolve(
            c,
            x,
            w,
            auto_pad=auto_pad,
            group=group,
            kernel_shape=kernel_shape,
            strides=strides,
            dilations=dilations,
            pads=pads,
        )
        return T.round(y)

    if c.node.op_type == "ConvInteger":
        return sums(*inputs)
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = sums(x, w, x_zero, w_zero)
    y = y + per_channel(bias[0], y.ndim) if any(bias) else y
    return _saturated(
        y * (c.scalar(x_scale) * _spread(c, w_scale, y, 1) / c.scalar(scale)), c.scalar(zero), zero.dtype
    )
