"""The rules that `grad` differentiates through: the stability rules, and some that only gradients need.

`x + abs(x)` is a clamp, but below zero its gradient as written is `g - g`, which is NaN if `g` is infinite.
The value stays as it was written.
"""

from __future__ import annotations

from itertools import zip_longest

from graphc.graph.engine import Stage
from graphc.graph.patterns import Node, uniform_value
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.ops.scalar import abs_, add, clip, divide, eq, maximum, minimum, mul, relu, sub, switch
from graphc.rewrite import cross_entropy, stability  # noqa: F401  (they fill the stage)
from graphc.rewrite.stages import STABILISE

DIFFERENTIATE = Stage("differentiate", list(STABILISE.rules), stabilises=True)

_SIZE = Node(abs_, "x")


def _are_equal(a: Variable, b: Variable) -> bool:
    """Equal nodes have not been merged yet, so `(x - 1) + abs(x - 1)` has two."""
    if a is b or not (a.owner and b.owner) or (a.owner.op, a.index) != (b.owner.op, b.index):
        return a is b
    pairs = zip_longest(a.owner.inputs, b.owner.inputs, fillvalue=a)
    return all(
        x is y or (x.type == y.type and uniform_value(x) == uniform_value(y) is not None) for x, y in pairs
    )


@DIFFERENTIATE.rule(Node(add, "x", Node(abs_, "y")), example=lambda x: (x - 1) + abs(x - 1))
def positive_part(node: Apply, x: Variable, y: Variable) -> Variable | None:
    size = node.inputs[node.inputs[0] is x]
    return switch(x < 0, 0, x - -size) if x.dtype in FLOATS and _are_equal(x, y) else None


@DIFFERENTIATE.rule(Node(sub, "x", Node(minimum, "x", "bound")), example=lambda x: x - minimum(x, 0))
@DIFFERENTIATE.rule(Node(sub, "x", Node(maximum, "x", "bound")), example=lambda x: x - maximum(x, 0))
@DIFFERENTIATE.rule(Node(sub, "x", Node(clip, "x", "low", "high")), example=lambda x: x - clip(x, -1, 1))
def excess(node: Apply, x: Variable, **bounds: Variable) -> Variable | None:
    clamped = node.inputs[1]
    return switch(eq(x, clamped), 0, x + -clamped) if x.dtype in FLOATS else None


@DIFFERENTIATE.rule(Node(sub, _SIZE, "x"), example=lambda x: abs(x) - x)
@DIFFERENTIATE.rule(Node(sub, "x", _SIZE), example=lambda x: x - abs(x))
def negative_part(node: Apply, x: Variable) -> Variable | None:
    return (-2 if node.inputs[0] is x else 2) * relu(-x) if x.dtype in FLOATS else None


@DIFFERENTIATE.rule(
    Node(add, Node(mul, "x", "a", bind="scaling"), Node(mul, _SIZE, "b")),
    example=lambda x: x * 3 + 3 * abs(x),
)
@DIFFERENTIATE.rule(
    Node(add, Node(divide, "x", "a", bind="scaling"), Node(divide, _SIZE, "b")),
    example=lambda x: x / 2 + abs(x) / 2,
)
def scaled_positive_part(
    node: Apply, x: Variable, a: Variable, b: Variable, scaling: Apply
) -> Variable | None:
    if x.dtype not in FLOATS or a.type != b.type or uniform_value(a) is None:
        return None
    return scaling.op(2 * relu(x), a) if uniform_value(a) == uniform_value(b) else None
