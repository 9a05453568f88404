"""Carrying a factor through a gradient, so that small values stay within float16's range.

The factor takes the place of the gradient's seed, and is divided out where the gradient leaves for an update
or an output. It passes only through ops that are linear in what carries it, and goes round any other. So for
a power of two, no value changes unless it overflows or underflows.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from graphc.graph.origin import inherit
from graphc.graph.traversal import leaves, toposort
from graphc.graph.types import FLOATS, HALVES
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops import scalar
from graphc.ops.attention import AttentionGrad
from graphc.ops.branch import IfElse
from graphc.ops.constants import Seed
from graphc.ops.conv import ConvOp
from graphc.ops.elemwise import Cast, Identity, cast
from graphc.ops.indexing import Scatter, SetSlice
from graphc.ops.matmul import MatMul
from graphc.ops.normalisation import Comoment
from graphc.ops.pool import MaxPoolGrad, SumPool, SumPoolGrad
from graphc.ops.recomputation import Again
from graphc.ops.reduce import Mean, Sum
from graphc.ops.scan import Scan
from graphc.ops.shape import Join, Unstretch
from graphc.ops.switches import Unpool

_Inputs = Sequence[int]  # in which an op is jointly linear

_EITHER, _FIRST = [(0,), (1,)], [(0,)]
_BY_FUNCTION: dict[object, Sequence[_Inputs]] = {
    **dict.fromkeys((scalar.add, scalar.sub), ((0, 1),)),
    **dict.fromkeys((scalar.neg, scalar.divide, scalar.rectify_grad, scalar.relu_grad), _FIRST),
    scalar.mul: _EITHER,
    scalar.switch: [(1, 2)],
}


def _linear_in(node: Apply) -> Sequence[_Inputs]:
    match op := node.op:
        case MatMul() | ConvOp():
            return _EITHER
        case SetSlice() | Scatter():
            return [(0, 1)]
        case Join():
            return [range(len(node.inputs))]
        case IfElse():
            return [(1, 2)]
        case MaxPoolGrad():
            return [(2,)]
        case Comoment():
            return [(0, 2), (1, 3)]
        case AttentionGrad():
            return [(3, 6)]
        case Cast() | Identity() | Sum() | Mean() | SumPool() | SumPoolGrad() | Unpool() | Unstretch():
            return _FIRST if node.out.dtype in FLOATS else []
    return _FIRST if op.is_view or op.selects else _BY_FUNCTION.get(op, [])


def _carriers(node: Apply, scaled: Container[Variable]) -> set[int]:
    reads = node.inputs[:1] if isinstance(node.op, Again) else node.op.reads(node)
    return {n for n, x in enumerate(node.inputs) if x in scaled and x in reads}


def _is_zero(x: Variable) -> bool:
    while x.owner and (x.owner.op.is_view or isinstance(x.owner.op, Cast)):
        x = x.owner.inputs[0]
    return isinstance(x, Constant) and not x.data.any()


def _passage(node: Apply, carriers: set[int]) -> tuple[_Inputs, Sequence[Variable]] | None:
    """The inputs that must all carry the factor for it to pass, and the outputs that then carry it."""
    if not isinstance(op := node.op, Scan):
        return next(((own, node.outputs) for own in _linear_in(node) if carriers.issubset(own)), None)
    parameters = dict(enumerate(op.parameters, 1))
    inputs = [n for n, x in parameters.items() if n in carriers or (x in op.states and x.dtype in FLOATS)]
    scaled = {parameters[n] for n in inputs}
    for inner in toposort(op.results):
        if own := _carriers(inner, scaled):
            found = _passage(inner, own)
            if not (found and all(n in own or _is_zero(inner.inputs[n]) for n in found[0])):
                return None
            scaled.update(found[1])
    if not all(x in scaled or _is_zero(x) or x.dtype not in FLOATS for x in op.next_states):
        return None
    return inputs, [y for x, y in zip((*op.next_states, *op.rows), node.outputs, strict=False) if x in scaled]


def with_scaled_gradients(
    outputs: Sequence[Variable], factor: Variable
) -> tuple[list[Variable], list[Variable]]:
    """The same values, and the gradients at the places where they have lost the factor again."""
    inverse = scalar.inv(factor)
    scaled: dict[Variable, Variable] = {
        x: cast(factor, x.dtype) for x in leaves(outputs) if isinstance(x, Seed) and x.dtype not in HALVES
    }
    plain: dict[Variable, Variable] = {}
    exits: dict[Variable, None] = {}

    def times(x: Variable, by: Variable) -> Variable:
        return x if _is_zero(x) else cast(scalar.mul(x, by), x.dtype)

    def without_factor(x: Variable, leaves_gradient: bool) -> Variable:
        if x in scaled and x not in plain:
            with inherit(x.owner.origin if x.owner else inverse.owner.origin):  # type: ignore[union-attr]
                plain[x] = times(scaled[x], inverse)
        exits.update({plain[x]: None} if x in scaled and leaves_gradient else {})
        return plain.get(x, x)

    for node in toposort(outputs):
        carriers, is_gradient = _carriers(node, scaled), node.origin.gradient
        passage = _passage(node, carriers) if carriers and is_gradient else None
        inputs = [scaled.get(x) or plain.get(x, x) for x in node.inputs]
        with inherit(node.origin):
            for n in set(passage[0]) - carriers if passage else ():
                inputs[n] = times(inputs[n], factor)
            for n in () if passage else carriers:
                inputs[n] = without_factor(node.inputs[n], not is_gradient)
            for old, new in zip(node.outputs, node.with_inputs(inputs).outputs, strict=True):
                (scaled if passage and old in passage[1] else plain)[old] = new
                if carriers and is_gradient and not passage and old.dtype in FLOATS:
                    scaled[old] = times(new, factor)
    return [without_factor(x, True) for x in outputs], list(exits)
