"""Rules that remove needless work, and that swap an op for a cheaper special case."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.graph.patterns import Node, uniform_value
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Identity, Pointwise, cast
from graphc.ops.markers import ZeroGrad
from graphc.ops.matmul import MatMul
from graphc.ops.python import Block
from graphc.ops.recomputation import Recomputed
from graphc.ops.reduce import Sum
from graphc.ops.scalar import abs_, divide, inv, isinf, mul, neg, power, sqr, sqrt, sub, switch
from graphc.ops.shape import (
    Alloc,
    DimShuffle,
    Reshape,
    Unstretch,
    dimshuffle,
    filled_like,
    rebroadcast,
    restore_axes,
    sizes_of,
)
from graphc.rewrite.stages import MERGE, SIMPLIFY, SPECIALISE


@SIMPLIFY.rule(Node(Identity, "x"), example=lambda x: ZeroGrad()(x) + x)
def drop_gradient_marker(node: Apply, x: Variable) -> Variable:
    return x


@MERGE.rule(Node(Recomputed), example=lambda x: Recomputed(1)(x + x, x))
@MERGE.rule(Node(Block), example=lambda x: Block(None, 1)(x + x, x))
def inline_block(node: Apply) -> Sequence[Variable]:
    return node.op.reads(node)


@SIMPLIFY.rule(Node(mul, "x", 1), example=lambda x: 1 * x)
@SIMPLIFY.rule(Node(divide, "x", 1), example=lambda x: x / 1)
@SIMPLIFY.rule(Node(power, "x", 1), example=lambda x: x**1)
def drop_neutral_element(node: Apply, x: Variable) -> Variable:
    return cast(x, node.out.dtype)


@SIMPLIFY.rule(Node(sub, "x", 0), example=lambda x: x - 0)
def drop_subtracted_zero(node: Apply, x: Variable) -> Variable | None:
    """Exact. `x + 0` and `x - -0.0` stay, because they turn -0.0 into 0.0."""
    return cast(x, node.out.dtype) if math.copysign(1, uniform_value(node.inputs[1])) > 0 else None


@SIMPLIFY.rule(Node(switch, "condition", "a", "b"), example=lambda x: switch(1, x, x * x))
def take_known_side(node: Apply, condition: Variable, a: Variable, b: Variable) -> Variable | None:
    known = uniform_value(condition)
    side = a if known else b
    if known is None or side.broadcastable != node.out.broadcastable:
        return None
    return cast(side, node.out.dtype)


@SIMPLIFY.rule(Node(neg, Node(neg, "x")), example=lambda x: neg(neg(x)))
def drop_double_negation(node: Apply, x: Variable) -> Variable:
    return x


@SIMPLIFY.rule(Node(DimShuffle, Node(DimShuffle, "x", bind="inner")), example=lambda x: x.T.T)
def compose_dimshuffles(node: Apply, x: Variable, inner: Apply) -> Variable:
    assert isinstance(node.op, DimShuffle) and isinstance(inner.op, DimShuffle)
    return dimshuffle(x, [inner.op.order[axis] if isinstance(axis, int) else "x" for axis in node.op.order])


@SIMPLIFY.rule(Node(Pointwise), example=lambda x: -filled_like(x, 2) * x)
def compute_before_repeating(node: Apply) -> Variable | None:
    """Exact. Elementwise ops broadcast by themselves, so `alloc` moves outward, and often goes."""
    allocs = {x: x.owner for x in node.inputs if x.owner and isinstance(x.owner.op, Alloc)}
    if not allocs:
        return None
    sources = {  # an axis that is to have length 1 must still broadcast
        x: rebroadcast(own.inputs[0], list(map(max, own.inputs[0].broadcastable, x.broadcastable)))
        for x, own in allocs.items()
    }
    result = node.op(*(sources.get(x, x) for x in node.inputs))
    if result.type == node.out.type:
        return result
    for repeat in allocs.values():
        if repeat.out.broadcastable == node.out.broadcastable:
            return repeat.op(result, *repeat.inputs[1:])
    return None


@SPECIALISE.rule(Node(power, "x", "p"), example=lambda x: x**3)
def small_power(node: Apply, x: Variable, p: Variable) -> Variable | None:
    """Equal up to rounding. As in NumPy, a power of 0.5 is a square root also at -0.0 and -inf."""
    exponent, x = uniform_value(p), cast(x, node.out.dtype)
    if exponent in (2, 3, 4):
        return {2: sqr(x), 3: sqr(x) * x, 4: sqr(sqr(x))}[exponent]
    if x.dtype not in FLOATS:
        return None
    if exponent == -0.5:
        return inv(abs_(sqrt(switch(isinf(x), abs_(x), x))))
    return (
        sqrt(x) if exponent == 0.5 else inv(x) if exponent == -1 else sqr(inv(x)) if exponent == -2 else None
    )


@SPECIALISE.rule(Node(MatMul, "a", "b"), example=lambda x: x.dot(x[0]))
def product_with_a_vector(node: Apply, a: Variable, b: Variable) -> Variable | None:
    """Equal up to rounding. With no reuse to tile for, it is a sum of products, which fuses."""
    if not (any(a.broadcastable[-2:]) or b.broadcastable[-1]):
        return None
    terms = restore_axes(a, [a.ndim]) * restore_axes(b, [b.ndim - 2])
    if a.broadcastable[-1] and b.broadcastable[-2]:
        return rebroadcast(terms.squeeze(a.ndim - 1), node.out.broadcastable)
    return rebroadcast(Sum((a.ndim - 1,), a.dtype)(terms), node.out.broadcastable)


@SPECIALISE.rule(Node(Unstretch), example=lambda x: Unstretch(x.broadcastable)(x, *sizes_of(x)) + x)
def assume_no_stretch(node: Apply) -> Variable:
    """Exact, unless an axis was stretched after all. A reshape fuses, and fails to plan in that case."""
    assert isinstance(node.op, Unstretch)
    return Reshape(node.op.pattern)(*node.inputs)
