"""From random bits to distributions. All of it is ordinary tensor code, so a draw fuses like any other."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphc.graph.patterns import uniform_value
from graphc.graph.types import HALVES, itemsize, upcast
from graphc.graph.variable import Variable
from graphc.ops.constants import constant, like
from graphc.ops.elemwise import cast
from graphc.ops.random import count_quantile, threefry
from graphc.ops.scalar import eq, floor, log, maximum, minimum, switch
from graphc.ops.shape import reshape, size_of
from graphc.ops.special import erfinv
from graphc.tensor.arguments import checked
from graphc.tensor.creation import arange
from graphc.tensor.math import mul
from graphc.tensor.ordering import argsort
from graphc.tensor.running import cumsum
from graphc.tensor.shaping import shape_padright

_STEPS = 2.0**52  # that (0, 1) is cut into
_ROUNDING = 0.02  # what chances that were rounded to two decimals may lack


def _count(sizes: Sequence[Variable]) -> Variable:
    return mul(constant(1, dtype="int64"), *sizes)


def random_bits(key: Variable, sizes: Sequence[Variable]) -> Variable:
    """64 bits per element, which depend only on the key and on the element's place in row-major order."""
    return threefry(key, reshape(arange(_count(sizes)), sizes))


def _below_one(dtype: str) -> Variable:
    return constant(1 - np.finfo(dtype).epsneg, dtype=dtype)


def unit(bits: Variable, dtype: str) -> Variable:
    """Uniform, and never 0 or 1. Both precisions use the top bits, so they agree as far as they can."""
    width = 8 * itemsize(dtype) - 1  # signed integers are the ones that convert to floats quickly
    whole = cast(bits // constant(2 ** (64 - width), dtype="uint64"), f"int{width + 1}")
    return minimum((cast(whole, dtype) + 0.5) * constant(2.0**-width, dtype=dtype), _below_one(dtype))


def uniform(bits: Variable, low: Variable, high: Variable, dtype: str) -> Variable:
    u = unit(bits, low.dtype)
    if (uniform_value(low), uniform_value(high)) == (0, 1) and dtype not in HALVES:
        return u
    value = low + u * (high - low)
    reaches = eq(cast(value, dtype), cast(high, dtype)) if dtype in HALVES else eq(value, high)
    return switch(reaches, low, value)  # rounding can reach the bound


def normal(bits: Variable, dtype: str, truncate: bool) -> Variable:
    """Standard, or with `truncate` cut off at two deviations."""
    signed = maximum(2 * unit(bits, dtype) - 1, -_below_one(dtype))
    if truncate:
        signed *= like(math.erf(math.sqrt(2)), signed)
    value = erfinv(signed) * like(math.sqrt(2), signed)
    return value.clip(-2, 2) if truncate else value


def integers(bits: Variable, count: Variable) -> Variable:
    """From 0 to `count - 1`."""
    return cast(bits % cast(count, "uint64"), "int64")


def binomial(bits: Variable, n: Variable, p: Variable) -> Variable:
    if uniform_value(n) == 1:
        return unit(bits, upcast(p.dtype, "float32")) < p
    p = cast(p, "float64")
    rarer = minimum(p, 1 - p)
    count = count_quantile(unit(bits, "float64"), n * rarer, rarer)
    return switch(p > 0.5, n - count, count)


def poisson(bits: Variable, mean: Variable) -> Variable:
    return count_quantile(unit(bits, "float64"), mean, 0)


def running_share(weights: Variable, normalise: bool) -> Variable:
    """Where each category but the last ends in (0, 1). One of weight zero has no width.

    Unless the weights are to be normalised, the last takes what is left. If it is zero and little is left,
    that is put down to rounding, and they are normalised after all.
    """
    shares = maximum(cast(weights, "float64"), 0)
    total = shares.sum(-1, keepdims=True)
    if normalise:
        is_usable = (total > 0) & (total < np.inf)
        shares /= checked(total, is_usable, "the chances of a draw must be finite, and not all zero")
    # Sums of whole numbers are exact in any order, so adding a zero never moves an end.
    totals = cumsum(floor(shares * _STEPS), -1)
    is_whole = normalise or eq(shape_padright(shares[..., -1]), 0) & (total > 1 - _ROUNDING)
    return totals[..., :-1] / switch(is_whole, shape_padright(totals[..., -1]), _STEPS)


def multinomial(bits: Variable, n: Variable, weights: Variable, normalise: bool) -> Variable:
    """How often each category comes up in the first `n` trials along the last axis of `bits`."""
    ends = running_share(weights, normalise)[..., None, :]
    picked = (shape_padright(unit(bits, "float64")) >= ends).sum(-1)
    if n.ndim:
        picked = switch(arange(size_of(bits, bits.ndim - 1)) < shape_padright(n), picked, -1)
    return eq(shape_padright(picked), arange(size_of(weights, weights.ndim - 1))).sum(-2)


def ordering(bits: Variable) -> Variable:
    """A permutation of the last axis."""
    return argsort(bits)


def without_replacement(
    bits: Variable, weights: Variable | None, sizes: Sequence[Variable], axes: int
) -> Variable:
    """Different places along the last axis, in the order of drawing, to fill the last `axes` sizes."""
    count, keys = _count(sizes[len(sizes) - axes :]), bits
    if weights is not None:
        is_possible = weights > 0
        # Each item waits an exponential time. As logarithms, those of tiny weights do not overflow.
        waits = log(-log(unit(bits, "float64"))) - log(cast(weights, "float64"))
        message = "fewer items have a chance above zero than are to be drawn without replacement"
        keys = checked(switch(is_possible, waits, np.inf), is_possible.sum(-1) >= count, message)
    return reshape(argsort(keys)[..., :count], sizes)  # which refuses to take more than there are
