"""Ops on each element, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.patterns import uniform_value
from graphc.graph.types import FLOATS, itemsize, upcast
from graphc.graph.variable import Variable
from graphc.onnx.reading.context import Context, Setting, converts
from graphc.onnx.reading.protos import dtype_of
from graphc.ops import scalar
from graphc.ops.constants import constant, like
from graphc.ops.half import widened
from graphc.ops.matmul import MatMul
from graphc.ops.softmax import Softmax

_PLAIN: dict[str, Callable[..., Variable]] = {
    **{"Abs": abs, "Neg": T.neg, "Sign": T.sgn, "Reciprocal": T.inv, "Sqrt": T.sqrt, "Erf": T.erf},
    **{"Floor": T.floor, "Ceil": T.ceil, "Round": T.round, "IsNaN": T.isnan},
    **{"Exp": T.exp, "Expm1": T.expm1, "Log": T.log, "Log1p": T.log1p},
    **{"Sin": T.sin, "Cos": T.cos, "Tan": T.tan, "Asin": T.arcsin, "Acos": T.arccos, "Atan": T.arctan},
    **{"Sinh": T.sinh, "Cosh": T.cosh, "Tanh": T.tanh, "Asinh": T.arcsinh, "Acosh": T.arccosh},
    **{"Atanh": T.arctanh, "Sigmoid": T.nnet.sigmoid, "Softplus": T.nnet.softplus},
    **{"Add": T.add, "Sum": T.add, "Mul": T.mul, "Max": T.largest, "Min": T.smallest},
    **{"Equal": T.eq, "Less": T.lt, "LessOrEqual": T.le, "Greater": T.gt, "GreaterOrEqual": T.ge},
    **{"And": T.and_, "Or": T.or_, "Xor": T.xor, "Not": T.invert},
    **{"BitwiseAnd": T.and_, "BitwiseOr": T.or_, "BitwiseXor": T.xor, "BitwiseNot": T.invert},
}


@converts(*_PLAIN)
def plain(c: Context, *inputs: Variable) -> Variable:
    return _PLAIN[c.node.op_type](*c.aligned(*inputs))


@converts("Mean")
def mean(c: Context, *inputs: Variable) -> Variable:
    total = T.add(*map(widened, c.aligned(*inputs)))
    return total / like(len(inputs), total)


@converts("Where")
def where(c: Context, condition: Variable, x: Variable, y: Variable) -> Variable:
    if condition.owner and condition.owner.op == scalar.isnan and condition.owner.inputs[0] is y:
        condition, y = _by_masked_rows(y) or (condition, y)
    return T.switch(*c.aligned(condition, x, y))


def _by_masked_rows(y: Variable) -> tuple[Variable, Variable] | None:
    """Which rows of attention's weights are wholly masked, and the weights with no NaN there.

    PyTorch finds those rows by their NaNs, which keeps attention from being fused and spoils its gradient.
    """
    if not (y.owner and isinstance(y.owner.op, Softmax) and (total := y.owner.inputs[0].owner)):
        return None
    if total.op != scalar.add:
        return None
    term, (scores, mask) = total.inputs[0], total.inputs
    while term.owner and term.owner.op in (scalar.mul, scalar.divide):
        term = term.owner.inputs[0]
    if not (term.owner and isinstance(term.owner.op, MatMul)):
        return None
    rows = T.all(T.eq(mask, -np.inf), y.owner.op.axis, keepdims=True)
    return rows, y.owner.op(scores + T.switch(rows, like(0, mask), mask))


def _truncated(a: Variable, b: Variable) -> Variable:
    """The quotient of integers, rounded toward zero. With a fixed divisor, it stays arithmetic on sizes."""
    if (uniform_value(b) or 0) > 0 and a.dtype in ("int32", "int64"):
        return T.maximum(a, like(0, a)) // b + (T.minimum(a, like(0, a)) + (b - like(1, b))) // b
    return a // b + (T.neq(a % b, 0) & T.neq(a < 0, b < 0))


def _are_sizes(c: Context, *tensors: Variable) -> bool:
    """Whether they are arithmetic on shapes that is never negative."""
    cells = [c.facts.cells(x) for x in tensors]
    sizes: list[Any] = [c.facts.size(cell) for own in cells if own is not None for cell in own.flat]
    return all(own is not None for own in cells) and all(
        size >= 0 if isinstance(size, int) else size.is_nonnegative for size in sizes
    )


@converts("Div")
def divide(c: Context, a: Variable, b: Variable) -> Variable:
    a, b = c.aligned(a, b)
    if a.dtype in FLOATS:
        return a / b
    return a // b if _are_sizes(c, a, b) else _truncated(a, b)


@converts("Mod")
def remainder(c: Context, a: Variable, b: Variable, *, fmod: int) -> Variable:
    a, b = c.aligned(a, b)
    if not fmod or _are_sizes(c, a, b):
        return a % b
    if a.dtype not in FLOATS:
        return a - _truncated(a, b) * b
    size = abs(a) % abs(b)
    return T.switch(T.eq(a, 0) & ~T.isnan(size), a, T.switch(a < 0, -size, size))


@converts("Pow")
def power(c: Context, x: Variable, exponent: Variable) -> Variable:
    if x.dtype in FLOATS and exponent.dtype not in FLOATS:
        exponent = T.cast(exponent, upcast(x.dtype, "float32"))
    return T.pow(*c.aligned(x, exponent))


@converts("BitShift")
def shift(c: Context, x: Variable, count: Variable, *, direction: str) -> Variable:
    x, count = c.aligned(x, count)
    bits, is_signed = 8 * itemsize(x.dtype), x.dtype.startswith("int")
    is_outside = (count < 0) | (count >= like(bits, count))
    factor = T.take(
        constant([1 << n for n in range(bits)], dtype="uint64"), T.cast(count, "int64"), 0, "clip"
    )
    if direction == "LEFT":
        return T.switch(is_outside, like(0, x), T.cast(T.cast(x, "uint64") * factor, x.dtype))
    sign = (
        -T.cast(x < 0, x.dtype) if is_signed else like(0, x)
    )  # all ones or none, which come in from the left
    return T.switch(is_outside, like(0, x), T.cast(T.cast(x ^ sign, "uint64") // factor, x.dtype)) ^ sign


@converts("IsInf")
def is_infinite(c: Context, x: Variable, *, detect_negative: int, detect_positive: int) -> Variable:
    return T.isinf(x) & T.switch(x > 0, np.bool_(detect_positive), np.bool_(detect_negative))


@converts("Cast")
def cast(c: Context, x: Variable, *, to: int, saturate: int = 1, round_mode: str = "") -> Variable:
    """The two settings are for 8-bit floats."""
    return T.cast(x, dtype_of(to))


@converts("CastLike")
def cast_like(
    c: Context, x: Variable, model: Variable, *, saturate: int = 1, round_mode: str = ""
) -> Variable:
    return T.cast(x, model.dtype)


@converts("Clip")
def clip(c: Context, x: Variable, min: Setting = None, max: Setting = None) -> Variable:
    for bound, keep in ((min, T.maximum), (max, T.minimum)):
        if bound is not None:
            x = keep(x, c.scalar(bound) if isinstance(bound, Variable) else like(bound, widened(x)))
    return x


@converts("Relu")
def relu(c: Context, x: Variable) -> Variable:
    return scalar.rectify(x) if x.dtype in FLOATS else T.maximum(x, like(0, x))


@converts("LeakyRelu")
def leaky_relu(c: Context, x: Variable, *, alpha: float) -> Variable:
    return x * T.switch(x > 0, 1, like(alpha, widened(x)))


@converts("PRelu")
def parametric_relu(c: Context, x: Variable, slope: Variable) -> Variable:
    x, slope = c.aligned(x, slope)
    return T.switch(x > 0, x, x * slope)


@converts("RandomNormal")
def normal(c: Context, *, shape: Any, mean: float, scale: float, dtype: int, seed: Any = None) -> Variable:
    """ONNX does not say which numbers a seed gives, so they are the module's own."""
    return c.streams.normal(list(shape), mean, scale, dtype=dtype_of(dtype))


@converts("RandomNormalLike")
def normal_like(
    c: Context, x: Variable, *, mean: float, scale: float, dtype: int = 0, seed: Any = None
) -> Variable:
    return c.streams.normal(c.sizes(x), mean, scale, dtype=dtype_of(dtype) if dtype else x.dtype)
