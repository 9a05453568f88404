"""The rules that `grad` differentiates through: the stability rules, and some that only gradients need.

`x + abs(x)` is a clamp, but below zero its gradient as written is `g - g`, which is NaN if `g` is infinite.
The value stays as it was written.
"""

from __future__ import annotations

from graphc.graph.engine import Stage
from graphc.graph.patterns import Node, uniform_value
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.ops.scalar import abs_, add, divide, mul, relu, sub
from graphc.rewrite import cross_entropy, stability  # noqa: F401  (they fill the stage)
from graphc.rewrite.stages import STABILISE

DIFFERENTIATE = Stage("differentiate", list(STABILISE.rules), stabilises=True)

_SIZE = Node(abs_, "x")


@DIFFERENTIATE.rule(Node(add, "x", _SIZE), example=lambda x: x + abs(x))
def positive_part(node: Apply, x: Variable) -> Variable | None:
    return 2 * relu(x) if x.dtype in FLOATS else None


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
