"""What in an image excites a layer: a deconvnet, guided backpropagation, or the gradient.

All three are one walk back through the graph, and differ in what a rectifier lets through. The result is a
variable like any other, so any network that has a gradient will do, on images of any size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import graphc.tensor as T
from graphc.graph.errors import DisconnectedInputError, GraphTypeError
from graphc.graph.op import Gradients
from graphc.graph.patterns import Node
from graphc.graph.traversal import leaves, rebuild
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.nn.module import Module, observed
from graphc.ops.notes import Note, without_notes
from graphc.ops.pool import MaxPool
from graphc.ops.scalar import abs_, add, divide, ge, gt, le, lt, maximum, mul, neg, rectify, relu, sub, switch
from graphc.ops.switches import FirstMaxPool
from graphc.tensor.arguments import integers

__all__ = ["METHODS", "layer_outputs", "project"]

METHODS = ("deconvnet", "guided", "gradient")

_POSITIVE = [Node(gt, "x", 0), Node(ge, "x", 0)]
_DOUBLED = Node(add, "x", Node(abs_, "x"))
# The ways in which people write a rectifier of `x`. A leaky one has the slope `leak` below zero.
_RECTIFIERS = [
    Node(rectify, "x"),
    Node(relu, "x"),
    Node(maximum, "x", 0),
    Node(maximum, 0, "x"),
    Node(mul, 0.5, _DOUBLED),
    Node(divide, _DOUBLED, 2),
    *(Node(mul, "x", test) for test in _POSITIVE),
    *(Node(switch, test, "x", 0) for test in _POSITIVE),
    *(Node(switch, Node(below, "x", 0), 0, "x") for below in (lt, le)),
    Node(sub, Node(relu, "x"), Node(mul, "leak", Node(relu, Node(neg, "x")))),
    *(Node(mul, "x", Node(switch, test, 1, "leak")) for test in _POSITIVE),
    *(Node(switch, test, "x", Node(mul, "leak", "x")) for test in _POSITIVE),
]


def layer_outputs(model: Module, *inputs: Any) -> dict[str, Any]:
    """Call `model`, and give each module's result under its name. Of several calls, the last counts."""
    names = {id(module): name for name, module in model.named_modules().items()}
    results: dict[int, Any] = {}
    with observed(lambda module, _, result: results.update({id(module): result})):
        model(*inputs)
    return {names[key]: result for key, result in results.items() if key in names}


def project(
    layer: Variable, images: Variable, feature_map: Any = None, method: str = "deconvnet"
) -> Variable:
    """Take `layer`, which is (batch, feature maps, ...), back to the `images` that it was computed from.

    With a `feature_map`, only the strongest cell of that map in each image is taken; the first, of equals.
    It is an integer or a vector with one for each image, and may be symbolic.

    - "deconvnet" (Zeiler and Fergus) starts from the cell's value. Max pooling returns the signal to the
      cell that won, and a rectifier passes its positive part, whatever happened on the way forward.
    - "guided" (Springenberg et al.) also multiplies by the rectifier's slope, which is 0 where it was off.
    - "gradient" is the cell's gradient.

    Every other op passes its gradient. Running statistics are never moved.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")
    for x in (layer, images):
        if not isinstance(x, Variable) or x.dtype not in FLOATS:
            raise GraphTypeError(f"project needs symbolic floats, got {x!r}")
    if images not in leaves([layer], {images}):
        raise DisconnectedInputError(f"the layer `{layer}` is not computed from `{images}`")
    (layer,) = without_notes([layer], {images})
    if method != "gradient":
        (layer,) = rebuild([layer], lambda node: _steered(node, method == "guided"), {images})
    cells = layer if feature_map is None else _strongest(layer, feature_map)
    signal = T.ones_like(cells) if method == "gradient" else cells
    return T.cast(T.Lop(cells, images, signal), images.dtype)


def _strongest(layer: Variable, feature_map: Any) -> Variable:
    chosen = integers(feature_map, "feature_map")
    if chosen.ndim > 1:
        raise GraphTypeError(f"feature_map must be a scalar or a vector, but it has {chosen.ndim} dimensions")
    if layer.ndim < 2:
        raise GraphTypeError(f"`{layer}` has no feature maps, which lie along axis 1")
    each = T.arange(layer.shape[0])
    maps = T.flatten(T.shape_padright(layer[each, chosen]), 2)
    strongest: Variable = maps[each, T.argmax(maps, 1)]
    return strongest


class _Rectified(Note):
    """(y, x, slope) -> y. The positive part of y's gradient goes straight to x, times `slope`."""

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:2]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [None, rectify(g) * node.inputs[2]]


def _steered(node: Apply, guided: bool) -> Sequence[Variable]:
    if isinstance(node.op, MaxPool):  # Theano's pooling would hand the signal to every tied cell
        return [FirstMaxPool(node.op.windows)(*node.inputs)]
    for found in (found for pattern in _RECTIFIERS for found in pattern.matches(node, _as_written, {})):
        if (x := found["x"]).broadcastable == node.out.broadcastable:
            slope = switch(x > 0, 1, found.get("leak", 0)) if guided else T.constant(1)
            return [_Rectified()(node.out, x, slope)]
    return node.outputs


def _as_written(x: Variable) -> Apply | None:
    """A leaky rectifier may be made of plain ones, which were marked first."""
    return x.owner.inputs[0].owner if x.owner and isinstance(x.owner.op, _Rectified) else x.owner
