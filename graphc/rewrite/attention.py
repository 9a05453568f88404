"""Finding attention: a product, a softmax and a product, with scales, masks and dropout between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphc.graph.origin import inherit
from graphc.graph.patterns import Bindings, Inspect, Node, Search, uniform_value
from graphc.graph.traversal import toposort
from graphc.graph.types import FLOATS, upcast
from graphc.graph.variable import Apply, Variable
from graphc.ops.attention import Attention, AttentionGrad, Chain, Link, on_variables, through
from graphc.ops.constants import like
from graphc.ops.elemwise import Cast, Elemwise, cast
from graphc.ops.matmul import MatMul, transposed
from graphc.ops.reduce import Max
from graphc.ops.scalar import sub
from graphc.ops.shape import DimShuffle, Reshape, SizeOf, rebroadcast, reshape, sizes_of
from graphc.ops.softmax import Softmax
from graphc.rewrite.clamps import DIFFERENTIATE
from graphc.rewrite.stages import STABILISE

# The arguments in which each function is linear. The softmax's division comes last, so no term may follow it.
_FACTORS = {"mul": (0, 1), "true_div": (0,), "switch": (1, 2)}
_TERMS = {"add": (0, 1), "sub": (0, 1)}
_LONGEST = 6  # links of a chain


class _Path(NamedTuple):
    start: Apply
    chain: Chain
    operands: tuple[Variable, ...]
    passed: tuple[Variable, ...]  # from the start's result on


def _paths(
    x: Variable, inspect: Inspect, is_start: Callable[[Apply], bool], terms: bool, left: int = _LONGEST
) -> Iterator[_Path]:
    if not (node := inspect(x)) or x.dtype not in FLOATS:
        return
    if is_start(node):
        yield _Path(node, (), (), (x,))
    elif isinstance(node.op, Cast):
        for path in _paths(node.inputs[0], inspect, is_start, terms, left):
            yield path._replace(passed=(*path.passed, x))
    elif left and isinstance(op := node.op, Elemwise):
        for position in (_FACTORS | _TERMS if terms else _FACTORS).get(op.function, ()):
            others = (*node.inputs[:position], *node.inputs[position + 1 :])
            is_term = op.function == "switch" and uniform_value(others[1]) != 0
            if node.inputs[position].broadcastable != x.broadcastable or (is_term and not terms):
                continue
            for start, chain, operands, passed in _paths(
                node.inputs[position], inspect, is_start, terms, left - 1
            ):
                yield _Path(start, (*chain, Link(op.function, position)), (*operands, *others), (*passed, x))


def _unshifted(x: Variable, inspect: Inspect) -> tuple[Variable, int]:
    """A softmax written by hand subtracts each row's maximum. The count is of the readers skipped."""
    pattern = Node(sub, "x", Node(DimShuffle((*range(x.ndim - 1), "x")), Node(Max((x.ndim - 1,)), "x")))
    found = next(pattern.matches(node, inspect, {}), None) if (node := inspect(x)) else None
    return (found["x"], 1) if found else (x, 0)


class Found(NamedTuple):
    weights: _Path
    scores: _Path
    shifts: int

    def fused(self, v: Variable, latest: Callable[[Variable], Variable] = lambda x: x) -> Variable:
        """All in the widest dtype on the way, as when a Python number has made the scores float64."""
        dtype = upcast(*(x.dtype for x in (*self.scores.passed, *self.weights.passed)))
        q, k, values = (cast(latest(x), dtype) for x in (*self.scores.start.inputs, v))
        chain, operands = self.scores.chain, [*map(latest, (*self.scores.operands, *self.weights.operands))]
        while chain and _scales_rows(chain[0], operands[0]):
            q, chain = through(chain[:1], on_variables, q, [operands.pop(0)]), chain[1:]
        return cast(Attention(chain, self.weights.chain)(q, transposed(k), values, *operands), v.dtype)


def _scales_rows(link: Link, operand: Variable) -> bool:
    """Such a factor can go on the queries, where a learnt one gets its gradient without the scores."""
    is_factor = link.function in ("mul", "true_div")
    return is_factor and operand.broadcastable[-1] and uniform_value(operand) is None


class _Weights(Search):
    def matches(self, variable: Variable, inspect: Inspect, bound: Bindings) -> Iterator[Bindings]:
        if any((x := variable).broadcastable[-2:]):
            return
        for weights in _paths(x, inspect, lambda node: node.op == Softmax(x.ndim - 1), terms=False):
            logits, shifts = _unshifted(weights.start.inputs[0], inspect)
            for scores in _paths(logits, inspect, lambda node: isinstance(node.op, MatMul), terms=True):
                if scores.start.inputs[0].broadcastable[:-1] == x.broadcastable[:-1]:
                    yield {**bound, "found": Found(weights, scores, shifts)}


_ATTENTION = Node(MatMul, _Weights(), "v")


def _example(x: Variable) -> Variable:
    return Softmax(1)(x @ x.T / 2) @ x


@DIFFERENTIATE.rule(_ATTENTION, example=_example)
def attention(node: Apply, found: Found, v: Variable) -> Variable | None:
    """Equal up to rounding, but that a NaN at a masked position may be dropped."""
    return None if v.broadcastable[-1] else found.fused(v)


@DIFFERENTIATE.rule(
    Node(AttentionGrad),
    example=lambda x: (op := Attention((), ())).gradients([x] * 3, x, *op.apply(x, x, x).outputs)[0],
)
def expand_attention_gradient(node: Apply) -> list[Variable]:
    assert isinstance(node.op, AttentionGrad)
    results = node.op.expanded(node, like(0, node.out))
    return [rebroadcast(new, old.broadcastable) for new, old in zip(results, node.outputs, strict=True)]


def fuse_attention(outputs: Sequence[Variable]) -> list[Variable]:
    """It is a pass, since it would gain nothing where something else reads the scores or the weights."""
    live = toposort(outputs, follow=lambda node: node.op.reads(node))
    if not any(isinstance(node.op, Softmax) for node in live):
        return list(outputs)
    readers = Counter([*outputs, *(x for node in live for x in node.op.reads(node))])

    def fusable(node: Apply) -> Bindings | None:
        for bound in _ATTENTION.matches(node, lambda x: None if x.index else x.owner, {}):
            weights, scores, shifts = bound["found"]
            is_alone = sum(readers[x] - 1 for x in (*weights.passed, *scores.passed)) == shifts
            if is_alone and not node.out.broadcastable[-1]:
                return bound
        return None

    chosen = {node: bound for node in live if (bound := fusable(node))}
    new: dict[Variable, Variable] = {}
    for node in toposort(outputs) if chosen else ():
        if node in chosen:
            with inherit(node.origin):
                new[node.out] = chosen[node]["found"].fused(node.inputs[1], lambda x: new.get(x, x))
        else:
            new.update(
                zip(node.outputs, node.with_inputs([new.get(x, x) for x in node.inputs]).outputs, strict=True)
            )
    return [new.get(x, x) for x in outputs]


def _flattened_example(x: Variable) -> Variable:
    rows, columns = sizes_of(cube := x[None] * x[:, None])[1:]
    return reshape(Softmax(1)(reshape(cube, [rows * rows, columns])), sizes_of(cube))


@STABILISE.rule(Node(Reshape), example=_flattened_example)
@DIFFERENTIATE.rule(Node(Reshape), example=_flattened_example)
def softmax_along_the_last_axis(node: Apply) -> Variable | None:
    """Exact. Theano's softmax takes only a matrix, so programs flatten the other axes and restore them."""
    softmax = node.inputs[0].owner
    flat = softmax.inputs[0].owner if softmax and softmax.op == Softmax(1) and softmax.out.ndim == 2 else None
    if not flat or not isinstance(flat.op, Reshape) or (x := flat.inputs[0]).type != node.out.type:
        return None
    sizes = [*enumerate(node.inputs[1:]), (x.ndim - 1, flat.inputs[2])]
    are_own = all(
        size.owner and size.owner.op == SizeOf(axis) and size.owner.inputs[0] is x for axis, size in sizes
    )
    return Softmax(x.ndim - 1)(x) if are_own else None
