"""Mixed precision: which of a float32 graph's values are stored as halves. It needs no shapes.

An *activation* comes from a product and leads to another, which rounds it anyway. That takes in the
activations' gradients, and leaves out the loss, the statistics, the weights' gradients and their updates.
Kernels still compute in float32, and round a value only if it passes through memory.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from graphc.graph.patterns import uniform_value
from graphc.graph.traversal import postorder
from graphc.graph.variable import Apply, Variable
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.conv import Conv, ConvGradInput, ConvOp
from graphc.ops.elemwise import Pointwise
from graphc.ops.indexing import Scatter, SetSlice
from graphc.ops.matmul import MatMul
from graphc.ops.pool import MaxPool, MaxPoolGrad, MaxPoolSelect, PoolOp
from graphc.ops.reduce import Reduce
from graphc.ops.shape import Join
from graphc.ops.softmax import Softmax
from graphc.ops.switches import Switches, Ties
from graphc.plan.groups import Group

# Their results may be far larger than their arguments, and are past what float16 holds.
_GROWING = {"exp", "exp2", "expm1", "pow", "sqr", "inv", "sinh", "cosh", "tan", "gamma"}
# The arguments that a function magnifies the rounding of: a probability may become 0 or 1, or a mask -inf.
_DELICATE = {"true_div": (1,), "mod": (0, 1), "int_div": (0, 1)} | dict.fromkeys(
    ("log", "log2", "log10", "log1p", "inv", "sqrt", "arctanh", "arcsin", "arccos", "arccosh", "erfinv"), (0,)
)
_SQUASHING = {"exp", "tanh", "sigmoid", "softplus"}  # what comes before these is not delicate for that
# Their inputs are read in float32: those of a loss, and of a loop, whose states stay so.
_WIDE = ("Softmax", "LogSumExp", "CrossEntropy", "CTC", "Scan")


def stored_as_halves(
    nodes: Sequence[Apply],
    groups: Sequence[Group],
    outputs: Collection[Variable],
    homes: Mapping[Variable, Apply],
    dtype: str,
) -> set[Variable]:
    stored = {x for group in groups for x in group.writes if x.dtype == "float32"}
    halves = (
        (stored & _after_products(nodes, dtype) & _before_products(nodes)) - _delicate(nodes) - {*outputs}
    )
    halves -= _only_reduced(nodes) if dtype == "float16" else set()
    while unfit := halves & {*_unlike_their_homes(halves, homes), *_compared_unequally(halves, groups)}:
        halves -= unfit
    return halves


def selects(node: Apply) -> bool:
    """Whether each element of its result is one of its inputs', which its gradient may compare it with."""
    is_choice = node.op.name in ("maximum", "minimum", "clip", "switch", "rectify", "relu")
    return is_choice or node.op.is_view or isinstance(node.op, MaxPool | Join)


def _may_overflow(node: Apply) -> bool:
    source, is_square = node.inputs[0].owner, node.op.name == "mul" and node.inputs[0] is node.inputs[1]
    return (is_square or node.op.name in _GROWING) and not (source and source.op.name in ("tanh", "sigmoid"))


def _only_reduced(nodes: Sequence[Apply]) -> set[Variable]:
    """Products of elements that no other op reads. Their sum is float32 because it may be large."""
    read = {x for node in nodes if not isinstance(node.op, Reduce) for x in node.op.reads(node)}
    return {node.out for node in nodes if node.op.name == "mul"} - read


def _after_products(nodes: Sequence[Apply], dtype: str) -> set[Variable]:
    found: set[Variable] = set()
    for node in nodes:
        op, reads = node.op, node.op.reads(node)
        if isinstance(op, AttentionGrad):
            found.update(node.outputs)
        elif isinstance(op, MatMul | Conv | ConvGradInput | Attention):
            found.add(node.out)
        elif isinstance(op, Pointwise):
            whole = (x for x in reads if x.broadcastable == node.out.broadcastable)
            if not found.isdisjoint(whole) and not (dtype == "float16" and _may_overflow(node)):
                found.add(node.out)
        elif (op.is_view or isinstance(op, PoolOp | Join | SetSlice | Softmax)) and not found.isdisjoint(
            reads
        ):
            found.add(node.out)
    return found


def _before_products(nodes: Sequence[Apply]) -> set[Variable]:
    products = (node for node in nodes if isinstance(node.op, MatMul | ConvOp | Attention | AttentionGrad))
    factors = (x for node in products for x in node.op.reads(node))
    return set(postorder(factors, lambda x: x.owner.op.reads(x.owner) if x.owner else ()))


def _delicate(nodes: Sequence[Apply]) -> set[Variable]:
    def arguments(x: Variable, through_arithmetic: bool) -> Sequence[Variable]:
        if not x.owner:
            return ()
        op = x.owner.op
        is_arithmetic = through_arithmetic and isinstance(op, Pointwise) and op.name not in _SQUASHING
        return op.reads(x.owner) if op.is_view or op.selects or is_arithmetic else ()

    near = [node.inputs[n] for node in nodes for n in _DELICATE.get(node.op.name, ())]
    wide = [
        x
        for node in nodes
        if node.op.name.endswith(_WIDE) or isinstance(node.op, Scatter)
        for x in node.inputs
    ]
    return {
        *postorder(near, partial(arguments, through_arithmetic=True)),
        *postorder(wide, partial(arguments, through_arithmetic=False)),
    }


def _unlike_their_homes(halves: Collection[Variable], homes: Mapping[Variable, Apply]) -> Iterator[Variable]:
    for x, home in homes.items():
        if not (isinstance(home.op, Join) and x in halves and home.out in halves):
            yield from (x, home.out)


def _compared_unequally(halves: Collection[Variable], groups: Sequence[Group]) -> Iterator[Variable]:
    """A maximum that is rounded would equal none of its arguments, unless those were rounded too."""

    def choices(x: Variable) -> Sequence[Variable]:
        if not (x.owner and selects(x.owner)):
            return ()
        return [y for y in x.owner.op.reads(x.owner) if y.dtype == x.dtype and uniform_value(y) != 0]

    def is_exact(x: Variable) -> bool:
        """Whether it holds only halves."""
        ends = postorder([x], lambda y: () if y in halves and not choices(y) else choices(y))
        return all(y in halves or choices(y) for y in ends)

    for group in groups:
        for node in group.nodes:
            if node.op.name in ("eq", "neq") or isinstance(
                node.op, MaxPoolGrad | MaxPoolSelect | Switches | Ties
            ):
                sides = node.inputs[:2]
                if all(uniform_value(x) is None for x in sides):
                    seen = postorder(sides, choices)
                    if any(x in halves and x in group.reads and not is_exact(x) for x in seen):
                        yield from (x for x in seen if x in halves and not is_exact(x))
