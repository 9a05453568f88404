"""Moving what only some sides of an `ifelse` need out of the way of the others.

A *block* is a piece of graph that runs as a whole or not at all: the root, a side of a `Branch`, or a thunk.
One pass from the outputs back finds the blocks that compute each node. What both sides of a condition need
goes to the block around them. What two other blocks need is computed in each, where it fuses. What more need
goes into a thunk, so that no work multiplies; and so does a choice that lies too deep.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphc.graph.evaluate import needs_values
from graphc.graph.patterns import uniform_value
from graphc.graph.traversal import postorder, toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.branch import THUNK, Branch, Defer, Force, IfElse
from graphc.ops.shape import size_like

_MOST_COPIES = 2
_DEEPEST = 16  # branches inside one another, which are run and described by recursion


@dataclass(eq=False)
class _Block:
    around: tuple[_Block, ...] = ()  # those that can pass it values, from the root inwards
    side: tuple[Variable, bool] | None = None  # a condition and its value
    results: dict[Variable, int] = field(default_factory=dict)  # of a thunk, with their numbers


@dataclass
class _Choices:
    """Independent choices on one condition, which become one `Branch`."""

    sides: tuple[_Block, _Block]
    nodes: list[Apply] = field(default_factory=list)


_Blocks: TypeAlias = dict[_Block, None]


def close_branches(outputs: Sequence[Variable]) -> list[Variable]:
    """The graph with `Branch`, `Defer` and `Force` in place of each `IfElse`."""
    nodes = toposort(outputs)
    if not any(isinstance(node.op, IfElse) for node in nodes):
        return list(outputs)
    placement = _Placement(nodes, outputs)
    return _Builder(placement).graph(placement.root, outputs, lambda x: x)


def _outermost(blocks: Iterable[_Block]) -> _Blocks:
    """The fewest blocks that give a value to all of these, and compute it only if one of them would."""
    found = dict.fromkeys(blocks)
    waiting, seen = list(found), set()
    for block in waiting:
        if block.side:
            (condition, value), outer = block.side, block.around[-1]
            seen.add((outer, condition, value))
            if (outer, condition, not value) in seen and outer not in found:
                found[outer] = None
                waiting.append(outer)
    return {block: None for block in found if found.keys().isdisjoint(block.around)}


class _Placement:
    def __init__(self, nodes: Sequence[Apply], outputs: Sequence[Variable]) -> None:
        self.root = _Block()
        self.users: dict[Apply, _Blocks] = {}  # those that compute it, or force it
        self.thunk: dict[Apply, _Block] = {}
        self.choices: dict[Apply, _Choices] = {}
        self._thunks: dict[frozenset[_Block], _Block] = {}
        self._sets: dict[tuple[_Block, Variable, int], _Choices] = {}
        self._reading: dict[Variable, _Blocks] = defaultdict(dict, {x: {self.root: None} for x in outputs})
        self._measuring: dict[Variable, _Blocks] = defaultdict(dict)
        self._level: dict[Apply, int] = {}  # choices of one level cannot depend on each other
        for node in nodes:
            before = max((self._level[x.owner] for x in node.inputs if x.owner), default=0)
            self._level[node] = before + isinstance(node.op, IfElse)
        for node in reversed(nodes):
            self._place(node)

    def _place(self, node: Apply) -> None:
        outputs = [x for x in node.outputs if self._reading.get(x) or self._measuring.get(x)]
        reading = [block for x in outputs for block in self._reading.pop(x, ())]
        measuring = [block for x in outputs for block in self._measuring.pop(x, ())]
        # Even to learn a shape, an op on the host has to run.
        computing = self.users[node] = _outermost([*reading, *measuring] if node.op.on_host else reading)
        served = computing.keys()
        measuring = [block for block in measuring if served.isdisjoint((block, *block.around))]
        if self._is_deferred(node, computing):
            thunk = self.thunk[node] = self._thunks.setdefault(frozenset(computing), _Block((self.root,)))
            for x in outputs:
                thunk.results.setdefault(x, len(thunk.results))
            computing = {thunk: None}
        if isinstance(node.op, IfElse):
            self._place_sides(node, *computing)
            return
        present = computing | dict.fromkeys(measuring)
        for x in node.inputs:
            self._measuring[x] |= present
        for x in needs_values(node):
            self._reading[x] |= computing
        for x in node.op.sized_by(node):
            self._reading[x] |= present

    def _is_deferred(self, node: Apply, users: _Blocks) -> bool:
        if isinstance(node.op, IfElse):
            return len(users) > 1 or any(len(block.around) >= _DEEPEST for block in users)
        is_free = node.op.is_view or node.op.size_rule(node) is not None
        return len(users) > _MOST_COPIES and not is_free

    def _place_sides(self, node: Apply, block: _Block) -> None:
        condition, *values = node.inputs
        if (key := (block, condition, self._level[node])) not in self._sets:
            around = (*block.around, block)
            self._sets[key] = _Choices(
                (_Block(around, (condition, True)), _Block(around, (condition, False)))
            )
        choices = self.choices[node] = self._sets[key]
        choices.nodes.insert(0, node)
        for x, reader in zip((condition, *values), (block, *choices.sides), strict=True):
            self._reading[x][reader] = None


class _Builder:
    """Nodes are first made on the old graph's variables, and then copied into their block."""

    def __init__(self, placement: _Placement) -> None:
        self._placement = placement
        self._closed: dict[Variable, Variable] = {}  # for each choice and handle, the output that it becomes
        self._handles: dict[_Block, Variable] = defaultdict(THUNK)
        self._deferred: dict[Variable, _Block] = {}

    def graph(
        self, block: _Block, outputs: Sequence[Variable], argument: Callable[[Variable], Variable]
    ) -> list[Variable]:
        """`outputs` as `block` computes them. `argument` stands for what comes from outside."""
        made: dict[Variable, Variable | None] = {}

        def sources(x: Variable) -> Iterator[Variable]:
            made[x] = own = self._made_by(block, x)
            yield from own.owner.inputs if own is not None and own.owner else ()

        new: dict[Variable, Variable] = {}
        copies: dict[Apply, Apply] = {}
        for x in postorder(outputs, sources):
            own = made[x]
            if own is None or not own.owner:
                new[x] = argument(x) if own is None else own
                continue
            if (node := own.owner) not in copies:
                copies[node] = node.with_inputs([new[source] for source in node.inputs])
            new[x] = copies[node].outputs[own.index]
            if isinstance(node.op, Force):
                new[x] = size_like(new[x], x)
        return [new[x] for x in outputs]

    def _made_by(self, block: _Block, x: Variable) -> Variable | None:
        """The output that gives `x` in `block`; None if it comes from outside."""
        placement, node = self._placement, x.owner
        if isinstance(x, Constant) or uniform_value(x) is not None:
            return x  # rules match numbers, so those stay where the rules can see them
        if x in self._deferred and block is placement.root:
            return self._defer(self._deferred[x])
        if not node:
            return None
        users, thunk = placement.users[node], placement.thunk.get(node)
        if not users.keys().isdisjoint(block.around):
            return None
        if thunk and block in users:
            self._deferred[handle := self._handles[thunk]] = thunk
            return Apply(Force(thunk.results[x], x.type), [handle], [x.type], node.origin).out
        if isinstance(node.op, IfElse) and x not in self._closed:
            self._branch(placement.choices[node])
        return self._closed.get(x, x)

    def _bodies(
        self, *parts: tuple[_Block, Sequence[Variable]]
    ) -> tuple[list[Variable], tuple[Variable, ...], list[tuple[Variable, ...]]]:
        """The arguments, the parameters, and each block's results from those."""
        parameters: dict[Variable, Variable] = {}

        def argument(x: Variable) -> Variable:
            return size_like(parameters.setdefault(x, x.type(repr(x))), x)

        results = [tuple(self.graph(block, outputs, argument)) for block, outputs in parts]
        return list(parameters), tuple(parameters.values()), results

    def _branch(self, choices: _Choices) -> None:
        nodes = choices.nodes
        sides = ((block, [node.inputs[n] for node in nodes]) for n, block in enumerate(choices.sides, 1))
        arguments, parameters, results = self._bodies(*sides)
        inputs, types = [nodes[0].inputs[0], *arguments], [node.out.type for node in nodes]
        branch = Apply(Branch(parameters, *results), inputs, types, nodes[0].origin)
        self._closed.update(zip((node.out for node in nodes), branch.outputs, strict=True))

    def _defer(self, thunk: _Block) -> Variable:
        first, *_ = results = list(thunk.results)
        arguments, parameters, (closed,) = self._bodies((thunk, results))
        assert first.owner
        return Apply(Defer(parameters, closed), arguments, [THUNK], first.owner.origin).out
