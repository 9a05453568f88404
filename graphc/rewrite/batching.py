"""Turning a loop's product at each step into one large product, before the loop or after it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from graphc.graph.origin import inherit
from graphc.graph.traversal import toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.elemwise import Pointwise, cast
from graphc.ops.indexing import Gather, Range, Slice
from graphc.ops.loop import Loop, State
from graphc.ops.matmul import MatMul, matmul
from graphc.ops.recomputation import Again
from graphc.ops.reduce import Sum
from graphc.ops.scalar import add
from graphc.ops.scan import Scan
from graphc.ops.shape import (
    DimShuffle,
    Join,
    Rebroadcast,
    Reshape,
    SizeOf,
    dimshuffle,
    pad_left,
    rebroadcast,
    reshape,
    restore_axes,
    size_of,
)


class _AllSteps:
    """The body's variables as variables outside the loop. One that changes gains a leading axis of steps."""

    def __init__(self, loop: Loop) -> None:
        self.steps = loop.steps
        self.stacked = {
            p: rebroadcast(x[: loop.steps], (False, *p.broadcastable)) for p, x in loop.sequences.items()
        }
        self.fixed = dict(loop.invariants)

    def __contains__(self, x: Variable) -> bool:
        return x in self.stacked or x in self.fixed or isinstance(x, Constant)

    def extend(self, node: Apply) -> bool:
        """Take in a node of the body, if its inputs are here and there is a rule for it."""
        if len(node.outputs) > 1 or not all(x in self for x in node.inputs):
            return False
        changing = [x in self.stacked for x in node.inputs]
        inputs = [self.stacked.get(x, self.fixed.get(x, x)) for x in node.inputs]
        with inherit(node.origin):
            if not any(changing):
                self.fixed[node.out] = node.with_inputs(inputs).out
            elif isinstance(node.op, SizeOf):
                self.fixed[node.out] = size_of(inputs[0], node.op.axis + 1)
            elif (result := self._batched(node, inputs, changing)) is not None:
                self.stacked[node.out] = rebroadcast(result, (False, *node.out.broadcastable))
        return node.out in self

    def _batched(self, node: Apply, inputs: Sequence[Variable], changing: Sequence[bool]) -> Variable | None:
        x, *others = inputs
        only_first = not any(changing[1:])
        match node.op:
            case Pointwise():
                return node.op(
                    *(v if own else restore_axes(v, [0]) for v, own in zip(inputs, changing, strict=True))
                )
            case DimShuffle(order):
                return dimshuffle(x, [0, *(axis + 1 if isinstance(axis, int) else axis for axis in order)])
            case Rebroadcast():
                return x
            case Reshape() if only_first:
                return reshape(x, [self.steps, *others])
            case Slice(key) if only_first:
                return Slice((Range(), *key))(x, *others)
            case Join(axis) if all(changing):
                return Join(axis + 1)(*inputs)
            case Gather() if not changing[0] and all(changing[1:]):
                return node.op(*inputs)
            case MatMul() if node.out.ndim == 2 and not all(changing):
                if only_first:
                    return _by_rows(*inputs)
                return _by_rows(others[0].swapaxes(1, 2), x.T).swapaxes(1, 2)
        return None


def _rows(x: Variable) -> Variable:
    return reshape(x, [size_of(x, 0) * size_of(x, 1), size_of(x, 2)])


def _by_rows(a: Variable, b: Variable) -> Variable:
    return reshape(matmul(_rows(a), b), [size_of(a, 0), size_of(a, 1), size_of(b, 1)])


def batch_products(node: Apply) -> Sequence[Variable]:
    """The outputs of a native `Scan`, from a loop that is left with only its sequential products."""
    op, loop = node.op, Loop.of(node)
    assert isinstance(op, Scan)
    nodes = toposort(loop.results)
    if op.stop or not any(isinstance(inner.op, MatMul) for inner in nodes):
        return node.outputs  # a loop that stops early would pay for steps that it never takes
    if any(isinstance(inner.op, Again) for inner in nodes):
        return node.outputs  # the stacks of factors are what `recompute` is there to avoid
    with inherit(node.origin):
        outside = _AllSteps(loop)
        ahead = [inner.out for inner in nodes if outside.extend(inner) and isinstance(inner.op, MatMul)]
        elements = {x: loop.element(outside.stacked[x]) for x in ahead if x in outside.stacked}
        sums = _take_out_sums(loop, nodes, _is_product)
        stacked = {x for terms in sums.values() for product in terms for x in product.inputs}
        biases = _take_out_sums(loop, nodes, lambda x: _summed_rows(x) in stacked)
        products = _take_out_rows(loop, nodes, outside)
        ready = {x: outside.stacked[x] for x, kept in loop.rows.items() if x in elements and kept is None}
        loop.rows = {x: kept for x, kept in loop.rows.items() if x not in ready}
        idle = {p: loop.states.pop(p).initial for p in sums | biases if loop.states[p].next is p}
        loop.invariants |= idle

        # The loop now stacks the factors of those products. Their views are better taken afterwards.
        taken_out = [*products, *(product for terms in sums.values() for product in terms)]
        factors = [x for product in taken_out for x in product.inputs]
        made = ((x, inner.op) for inner in nodes for x in inner.outputs)
        views = toposort(factors, {x for x, by in made if x in outside or not isinstance(by, DimShuffle)})
        between = {view.out for view in views}
        wanted = [*factors, *(view.inputs[0] for view in views)]
        needed = [x for x in wanted if x not in outside and x not in between]
        shortened = {x: loop.rows[x] for x in needed if loop.rows.get(x)}
        loop.rows |= dict.fromkeys(needed)
        results = loop.close(elements)
        results.stacks.update(ready)
        results.final.update(idle)

        outside.stacked |= {x: results.stacks[x] for x in needed}
        for inner in (*views, *products):
            outside.extend(inner)
        results.stacks.update({product.out: outside.stacked[product.out] for product in products})
        results.stacks.update({x: results.stacks[x][-kept:] for x, kept in shortened.items() if kept})
        for state, terms in sums.items():
            for product in terms:
                a, b = (outside.stacked[x] for x in product.inputs)
                with inherit(product.origin):
                    total = results.final[state] + matmul(_rows(a.swapaxes(1, 2)).T, _rows(b))
                results.final[state] = rebroadcast(cast(total, state.dtype), state.broadcastable)
        for state, terms in biases.items():
            for term in terms:
                with inherit(term.origin):
                    total = Sum((0, 1), state.dtype)(outside.stacked[_summed_rows(term.out) or term.out])
                    total = results.final[state] + pad_left(total, state.ndim)
                results.final[state] = rebroadcast(total, state.broadcastable)
        new = results.standing_for(node)
    return [new[x] for x in node.outputs]


def _uses(loop: Loop, nodes: Sequence[Apply]) -> Counter[Variable]:
    return Counter([*loop.results, *(x for node in nodes for x in node.op.reads(node))])


def _changing(loop: Loop, nodes: Sequence[Apply]) -> set[Variable]:
    """The variables whose values, and not just whose shapes, come from the step."""
    changing = {*loop.sequences, *loop.states}
    for node in nodes:
        if not changing.isdisjoint(node.op.reads(node)):
            changing.update(node.outputs)
    return changing


def _terms(total: Variable, uses: Counter[Variable]) -> list[Variable]:
    """What `total` adds up, through additions that do not broadcast and that nothing else reads."""
    terms, work = [], [total]
    while work:
        x = work.pop()
        if x.owner and x.owner.op == add and uses[x] == 1 and all(y.type == x.type for y in x.owner.inputs):
            work += x.owner.inputs
        else:
            terms.append(x)
    return terms


def _is_product(x: Variable) -> bool:
    return bool(x.owner and isinstance(x.owner.op, MatMul) and x.ndim == 2)


def _summed_rows(x: Variable) -> Variable | None:
    """The matrix whose rows `x` adds up, as a bias's gradient does."""
    if x.owner and x.owner.op == DimShuffle(("x", 0)):
        x = x.owner.inputs[0]
    is_sum = x.owner and x.owner.op == Sum((0,), x.dtype) and x.ndim == 1
    return x.owner.inputs[0] if x.owner and is_sum else None


def _take_out_sums(
    loop: Loop, nodes: Sequence[Apply], is_wanted: Callable[[Variable], bool]
) -> dict[Variable, list[Apply]]:
    """From each state that only adds up terms, like a weight's gradient, remove those that are wanted."""
    uses = _uses(loop, nodes)
    changing, sums = _changing(loop, nodes), {}
    for parameter, (initial, next_state) in list(loop.states.items()):
        terms = _terms(next_state, uses)
        products = [
            x.owner for x in terms if x.owner and is_wanted(x) and changing.issuperset(x.owner.inputs)
        ]
        if products and uses[parameter] == 1 and parameter in terms:
            rest = [x for x in terms if x.owner not in products]
            loop.states[parameter], sums[parameter] = State(initial, sum(rest[1:], rest[0])), products
    return sums


def _take_out_rows(loop: Loop, nodes: Sequence[Apply], ahead: _AllSteps) -> list[Apply]:
    """Remove the rows that are a product with a fixed matrix, and that nothing else in the loop needs."""
    uses = _uses(loop, nodes)
    products = []
    for row, kept in list(loop.rows.items()):
        node = row.owner
        if not (node and isinstance(node.op, MatMul) and row.ndim == 2 and kept is None and uses[row] == 1):
            continue
        if row not in ahead and sum(x in loop.invariants for x in node.inputs) == 1:
            del loop.rows[row]
            products.append(node)
    return products
