"""Formulas of several nodes, written as the one op, or in the form, that runtimes know and fuse."""

from __future__ import annotations

import math
from typing import Any

from graphc.graph.patterns import Node, uniform_value
from graphc.graph.variable import Apply, Variable
from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.registry import Site, idiom
from graphc.ops.elemwise import Cast
from graphc.ops.normalisation import BatchNorm, Comoment
from graphc.ops.reduce import Mean
from graphc.ops.scalar import add, divide, expm1, gt, inv, minimum, mul, neg, relu, sqrt, sub, switch
from graphc.ops.shape import DimShuffle
from graphc.ops.special import erfc


def _is_single(site: Site[Any], x: Variable) -> bool:
    return x.dtype == site.dtype == "float32"


@idiom(Node(mul, "x", Node(switch, Node(gt, "x", 0), 1, "slope")))
@idiom(Node(sub, Node(relu, "x"), Node(mul, "slope", Node(relu, Node(neg, "x")))))
def _leaky_relu(site: Site[Any], x: Variable, slope: Variable) -> Value | None:
    if not _is_single(site, x) or (alpha := uniform_value(slope)) is None:
        return None
    return site.values[x].op("LeakyRelu", alpha=float(alpha))


_BELOW_ZERO = Node(expm1, Node(minimum, "x", 0))


@idiom(Node(switch, Node(gt, "x", 0), "x", _BELOW_ZERO))
@idiom(Node(switch, Node(gt, "x", 0), "x", Node(mul, "scale", _BELOW_ZERO)))
def _elu(site: Site[Any], x: Variable, scale: Variable | None = None) -> Value | None:
    if not _is_single(site, x) or (alpha := uniform_value(scale) if scale else 1) is None:
        return None
    return site.values[x].op("Elu", alpha=float(alpha))


@idiom(Node(divide, Node(mul, "x", Node(erfc, Node(mul, "x", "factor"))), 2))
def _gelu(site: Site[Any], x: Variable, factor: Variable) -> Value | None:
    """In PyTorch's form, which runtimes look for."""
    if not (_is_single(site, x) and math.isclose(uniform_value(factor) or 0, -math.sqrt(0.5), rel_tol=1e-7)):
        return None
    value = site.values[x]
    return value * ((value / math.sqrt(2)).op("Erf") + 1) * 0.5


@idiom(Node(Cast, Node(Mean, "x", bind="mean")))
def _single_mean(site: Site[Any], x: Variable, mean: Apply) -> Value | None:
    assert isinstance(mean.op, Mean)
    return site.values[x].reduce("ReduceMean", mean.op.axes) if _is_single(site, x) else None


_SHIFTED = Node(add, "x", Node(neg, Node(DimShuffle, Node(Cast, Node(Mean, "x")))))
_VARIANCE = Node(divide, Node(Comoment), "count")
_INVERSE = Node(DimShuffle, Node(inv, Node(sqrt, Node(add, _VARIANCE, "epsilon"))))
_NORMAL = Node(BatchNorm, _SHIFTED, 1, 0, "residual", _INVERSE, bind="norm")


@idiom(Node(add, Node(mul, _NORMAL, "weight"), "bias"))
def _layer_norm(site: Site[Any], x: Variable, norm: Apply, epsilon: Variable, **bound: Any) -> Value | None:
    """A `BatchNorm` is always given the statistics of its own input, so they need no closer look."""
    assert isinstance(norm.op, BatchNorm)
    first, value = x.ndim - len(norm.op.axes), site.values[x]
    parameters = [site.values[bound[name]] for name in ("weight", "bias")]
    if not (_is_single(site, x) and norm.op.axes == tuple(range(first, x.ndim))):
        return None
    is_per_feature = all(
        bound[name].type == x.type.clone(broadcastable=(True,) * first + x.broadcastable[first:])
        for name in ("weight", "bias")
    )
    if not is_per_feature or (small := uniform_value(epsilon)) is None:
        return None
    weight, bias = (parameter.squeeze(*range(first)) for parameter in parameters)
    return value.op("LayerNormalization", weight, bias, axis=first, epsilon=float(small))
