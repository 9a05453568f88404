"""Products, norms and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import graphc.tensor as T
from graphc.graph.shared import SharedVariable
from graphc.graph.variable import Variable
from graphc.nn.arguments import per_channel
from graphc.nn.normalisation import LocalResponseNorm
from graphc.onnx.errors import UnsupportedError
from graphc.onnx.reading.context import Context, Setting, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.ops.constants import constant, like
from graphc.ops.half import widened
from graphc.ops.normalisation import BatchNorm, centre
from graphc.ops.notes import previous, updating
from graphc.ops.reduce import count_over
from graphc.ops.shape import alloc, pad_left, reshape, restore_axes
from graphc.tensor import nlinalg
from graphc.tensor.arguments import one_axis
from graphc.tensor.scan import run_loop


@converts("MatMul")
def matmul(c: Context, a: Variable, b: Variable) -> Variable:
    return T.matmul(*c.broadcasting.aligned([a, b], own_axes=2)) if min(a.ndim, b.ndim) > 2 else a @ b


@converts("Gemm")
def gemm(
    c: Context,
    a: Variable,
    b: Variable,
    bias: Variable | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Variable:
    y = matmul(c, a.swapaxes(-1, -2) if transA else a, b.swapaxes(-1, -2) if transB else b)
    y = y if alpha == 1 else y * np.float32(alpha)
    if bias is None or beta == 0:
        return y
    return T.add(*c.aligned(y, bias if beta == 1 else bias * np.float32(beta)))


@converts("Einsum")
def einsum(c: Context, *operands: Variable, equation: str) -> Variable:
    return T.einsum(equation, *operands)


@converts("Det")
def determinant(c: Context, x: Variable) -> Variable:
    if x.ndim == 2:
        return nlinalg.det(x)
    stack = reshape(x, [fixed_size(-1), *c.sizes(x)[-2:]])
    return reshape(run_loop(nlinalg.det, [stack], None).stacks[0], c.sizes(x)[:-2])


class _Standardised(NamedTuple):
    y: Variable
    mean: Variable
    variance: Variable
    inverse: Variable


def _standardised(x: Variable, axes: Sequence[int], epsilon: float) -> _Standardised:
    """With the ops of `nn`'s norms, which are accurate for any mean and have a short gradient."""
    x, over = widened(x), tuple(axes)
    centred = centre(x, over)
    variance = restore_axes(centred.squares(over) / count_over(x, over, x.dtype), over)
    inverse = T.inv(T.sqrt(variance + like(epsilon, x)))
    one, zero = (pad_left(like(value, x), x.ndim) for value in (1, 0))
    y = BatchNorm(over)(centred.shifted, one, zero, centred.residual, inverse)
    return _Standardised(y, centred.mean, variance, inverse)


def _scaled_by_channel(x: Variable, scale: Variable, bias: Variable) -> Variable:
    return x * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@converts("BatchNormalization")
def batch_norm(
    c: Context,
    x: Variable,
    scale: Variable,
    bias: Variable,
    mean: Variable,
    variance: Variable,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    if not spatial:
        raise UnsupportedError("graphc does not have spatial=0")
    if not (training_mode or c.wants(1)):
        factor = scale / T.sqrt(widened(variance) + like(epsilon, widened(variance)))
        return _scaled_by_channel(widened(x) - per_channel(mean, x.ndim), factor, bias)
    batch = _standardised(x, [0, *range(2, x.ndim)], epsilon)
    y, moved = _scaled_by_channel(batch.y, scale, bias), []
    for state, latest in ((mean, batch.mean), (variance, batch.variance)):
        old = previous(state) if isinstance(state, SharedVariable) else state
        moved.append(old * like(momentum, latest) + latest.flatten() * like(1 - momentum, latest))
        y = y if old is state else updating(y, old, T.cast(moved[-1], old.dtype))
    return y, *moved, batch.mean.flatten(), batch.variance.flatten()


@converts("InstanceNormalization")
def instance_norm(c: Context, x: Variable, scale: Variable, bias: Variable, *, epsilon: float) -> Variable:
    return _scaled_by_channel(_standardised(x, range(2, x.ndim), epsilon).y, scale, bias)


@converts("GroupNormalization")
def group_norm(
    c: Context,
    x: Variable,
    scale: Variable,
    bias: Variable,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
) -> Variable:
    """Before opset 21, a scale is for a whole group."""
    groups = reshape(x, [c.sizes(x)[0], fixed_size(num_groups), fixed_size(-1)])
    y = _standardised(groups, [2], epsilon).y
    if c.version < 21:
        return reshape(_scaled_by_channel(y, scale, bias), c.sizes(x))
    return _scaled_by_channel(reshape(y, c.sizes(x)), scale, bias)


@converts("LayerNormalization")
def layer_norm(
    c: Context,
    x: Variable,
    scale: Variable,
    bias: Variable | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Any:
    row = _standardised(x, range(one_axis(axis, x.ndim), x.ndim), epsilon)
    y = T.mul(*c.aligned(row.y, scale))
    return y if bias is None else T.add(*c.aligned(y, bias)), row.mean, row.inverse


@converts("LRN")
def response_norm(c: Context, x: Variable, *, size: int, alpha: float, beta: float, bias: float) -> Variable:
    """A window of even size leans the other way from PyTorch's."""
    order = slice(None, None, None if size % 2 else -1)
    return LocalResponseNorm(size, alpha, beta, bias).forward(x[:, order])[:, order]


@converts("Dropout")
def dropout(
    c: Context, x: Variable, ratio: Setting = None, training: Variable | None = None, *, seed: Any = None
) -> Any:
    chance = np.float32(0.5) if ratio is None else ratio
    if training is None or not c.number(training, "training_mode") or not c.number(chance, "the ratio"):
        return x, alloc(constant(1, dtype="bool"), c.sizes(x))
    if seed is not None:
        raise UnsupportedError("graphc cannot draw the mask that a seed gives in another runtime")
    keep = c.streams.uniform(c.sizes(x), dtype="float32") >= chance
    return x * (keep / (1 - chance)), keep
