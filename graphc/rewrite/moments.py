"""Rules that free batch norm's second sum from waiting for the first, so that both are taken in one pass."""

from __future__ import annotations

import numpy as np

from graphc.graph.patterns import Node
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.constants import like
from graphc.ops.conv import Conv
from graphc.ops.elemwise import Cast, cast
from graphc.ops.matmul import MatMul
from graphc.ops.normalisation import Comoment, Moment, centre
from graphc.ops.reduce import Mean, count_over
from graphc.ops.scalar import add, neg, sqr, switch
from graphc.ops.shape import DimShuffle, restore_axes
from graphc.rewrite.stages import SPECIALISE

# As `centre` writes x less its mean.
_SHIFTED = Node(add, "x", Node(neg, Node(DimShuffle, Node(Cast, Node(Mean, "x", bind="mean")))))
_UNRESOLVED = 2.0**-48  # of the sum of squares. A smaller spread is below half a rounding of the values.


def _example(x: Variable, of_gradient: bool) -> Variable:
    centred = centre(x := cast(x, "float32").dot(cast(x, "float32").T), (0,))
    if not of_gradient:
        return centred.squares((0,))
    return Comoment((0,))(sqr(x), centred.shifted, sqr(x).mean(0, keepdims=True), centred.residual)


def _is_product(x: Variable) -> bool:
    """Perhaps with a bias."""
    terms = x.owner.inputs if x.owner and x.owner.op == add else [x]
    return any(term.owner and isinstance(term.owner.op, Conv | MatMul) for term in terms)


@SPECIALISE.rule(Node(Comoment, "a", _SHIFTED, "mean_a", "residual"), example=lambda x: _example(x, True))
@SPECIALISE.rule(Node(Comoment, "a", _SHIFTED, "mean_a", "mean_a"), example=lambda x: _example(x, False))
def sum_in_float64(node: Apply, a: Variable, x: Variable, mean: Apply, **means: Variable) -> Variable | None:
    """Equal up to rounding, for statistics of a batch in float32.

    The deviations from the float64 mean add up to zero, so a gradient needs no centring. A variance from
    plain squares loses about as many digits as the product that made the values has lost already.
    """
    assert isinstance(node.op, Comoment)
    axes, is_variance = node.op.axes, node.inputs[0] is node.inputs[1]
    if x.dtype != "float32" or 0 not in axes or mean.op != Mean(axes) or a.broadcastable != x.broadcastable:
        return None
    if not is_variance:
        return cast(Moment(axes)(a, x, restore_axes(mean.out, axes)), x.dtype)
    if not _is_product(x):
        return None
    squares = Moment(axes)(x, x, Constant(np.zeros((1,) * x.ndim)))
    spread = squares - count_over(x, axes, "float64") * sqr(mean.out)
    is_empty = count_over(x, axes, "int64") < 1
    return cast(switch((spread < squares * like(_UNRESOLVED, squares)) | is_empty, 0, spread), x.dtype)
