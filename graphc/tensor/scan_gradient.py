"""The gradient of a loop: another loop, which runs backwards.

What the forward loop stacked is read back, and the rest of each step is worked out again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from graphc.graph.patterns import uniform_value
from graphc.graph.trial import suspended
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import cast
from graphc.ops.indexing import Range, SetSlice
from graphc.ops.loop import Loop, State, taken
from graphc.ops.scalar import minimum, switch
from graphc.ops.scan import Scan
from graphc.ops.shape import (
    Alloc,
    Join,
    alloc,
    filled_like,
    rebroadcast,
    reshape,
    restore_axes,
    size_of,
    sizes_of,
)
from graphc.tensor.gradient_masks import Backpropagate, GradientMask, Term, under_common_mask
from graphc.tensor.indexing import set_subtensor


def scan_gradient(
    node: Apply,
    grads: Sequence[Term | None],
    wanted: Collection[Variable | Apply],
    backpropagate: Backpropagate,
    truncate: bool,
) -> Iterable[Term | None]:
    op = node.op
    assert isinstance(op, Scan)
    op = op if truncate else replace(op, truncate=None)
    outside = dict(zip(op.parameters, node.inputs[1:], strict=True))
    floats = [p for p in op.parameters if p.dtype in FLOATS]
    with suspended():
        try:
            # For all of them, wanted or not: then the loops of separate calls of `grad` are equal, and merge.
            return _Backwards(node, op, grads).gradients(floats, backpropagate)
        except NotImplementedError:
            needed = [p for p in floats if p in op.states or outside[p] in wanted]
            return _Backwards(node, op, grads).gradients(needed, backpropagate)


def _only_last_row(g: Variable) -> Variable | None:
    """That row, if `g` is the gradient that `stack[-1]` gives to the stack."""
    if not (node := g.owner) or not isinstance(node.op, SetSlice) or not (zeros := node.inputs[0].owner):
        return None
    is_last = node.op.key == (-1, *[Range()] * (g.ndim - 1))
    is_alone = isinstance(zeros.op, Alloc) and uniform_value(zeros.inputs[0]) == 0
    return node.inputs[1] if is_last and is_alone else None


class _Backwards:
    def __init__(self, node: Apply, op: Scan, grads: Sequence[Term | None]) -> None:
        self.op, self.forward, self.given = op, Loop.of(node), grads
        _, stacks, stopped = op.split_outputs(node.outputs)
        g_final, g_stacks, _ = op.split_outputs(grads)
        self.steps = stopped or node.inputs[0]
        self.loop = loop = Loop(
            self.steps if op.truncate is None else minimum(self.steps, op.truncate),
            invariants=self.forward.invariants,
            label=f"gradient of {op.label}" if op.label else "",
        )
        loop.sequences = {p: self._backwards(x) for p, x in self.forward.sequences.items()}
        for p, (initial, next_state) in self.forward.states.items():
            history = Join(0)(restore_axes(initial, [0]), taken(stacks[op.rows.index(next_state)], stopped))
            loop.sequences[p] = self._backwards(history)
        self.saved = {
            row: loop.element(self._backwards(stack))
            for row, stack in zip(op.rows, stacks, strict=True)
            if row.dtype in FLOATS and row.owner and not row.owner.op.is_view
        }
        self.g_final = {p: g.value for p, g in zip(op.states, g_final, strict=True) if g}
        self.seeds: list[tuple[Variable, Term]] = []
        state_of = dict(zip(op.next_states, op.states, strict=True))
        for row, g in zip(op.rows, g_stacks, strict=True):
            # The last row of a state's stack is its final value, whose gradient costs nothing at each step.
            state, last = state_of.get(row), g and _only_last_row(g.value)
            if state and last and last.type == state.type:
                self.g_final[state] = self.g_final[state] + last if state in self.g_final else last
            elif g:
                mask = GradientMask()
                for condition in g.mask._replace(whole=None).conditions(row.ndim + 1):
                    mask = mask.narrowed(self._at_each_step(condition), row)
                self.seeds.append((row, Term(loop.element(self._backwards(g.value)), mask)))

    def _backwards(self, x: Variable) -> Variable:
        return x[: self.steps][::-1]

    def _at_each_step(self, condition: Variable) -> Variable:
        return condition[0] if condition.broadcastable[0] else self.loop.element(self._backwards(condition))

    def _by_element(self, x: Variable, stack: Variable) -> Variable:
        """A backward stack as rows of the sequence `x`, with zeros for those that it does not reach."""
        flags = stack.broadcastable
        sizes = [constant(1) if flag else size for flag, size in zip(flags, sizes_of(x), strict=True)]
        if self.op.on_host:  # after no steps, it cannot know the shape of a row
            stack = reshape(stack, [size_of(stack, 0), *sizes[1:]])
        zeros = rebroadcast(alloc(constant(0, dtype=stack.dtype), sizes), stack.broadcastable)
        return set_subtensor(zeros[self.steps - self.loop.steps : self.steps], stack[::-1])

    def gradients(self, targets: Sequence[Variable], backpropagate: Backpropagate) -> list[Term | None]:
        op, loop, states = self.op, self.loop, self.forward.states
        # A state carries a gradient back if one reaches it, be it by way of another state.
        carried: dict[Variable, Variable] = {}
        reached = list(self.g_final)
        while True:
            carried |= {p: p.type(f"gradient of {p}") for p in reached}
            found = backpropagate(
                [*self.seeds, *((states[p].next, Term(g)) for p, g in carried.items())], set(targets)
            )
            if not (reached := [p for p in states if found.get(p) and p not in carried]):
                break

        slope = {p: term.value for p, term in found.items() if term}
        conditions = {p: own.mask.conditions(p.ndim) for p in op.elements if (own := found.get(p))}
        for p, g in carried.items():
            last = cast(self.g_final.get(p) or filled_like(states[p].initial, 0), p.dtype)
            loop.states[g] = State(last, cast(slope.get(p) or filled_like(g, 0), p.dtype))
        sums = {p: slope[p].type(f"gradient of {p}") for p in op.invariants if p in slope}
        for p, total in sums.items():
            loop.states[total] = State(filled_like(loop.invariants[p], 0, total.dtype), total + slope[p])
        loop.rows = dict.fromkeys(x for p, own in conditions.items() for x in (slope[p], *own))
        results = loop.close(self.saved, differentiable=True)

        by_parameter = {p: results.final[total] for p, total in sums.items()}
        for p, g in carried.items():
            arrived = results.final[g]
            by_parameter[p] = arrived if op.truncate is None else switch(self.steps > op.truncate, 0, arrived)
        sequences = self.forward.sequences
        for p in conditions:
            by_parameter[p] = self._by_element(sequences[p], cast(results.stacks[slope[p]], p.dtype))

        def masked(p: Variable, term: Term) -> Term:
            mask = term.mask
            for condition in conditions.get(p, ()):
                mask = mask.narrowed(self._by_element(sequences[p], results.stacks[condition]), sequences[p])
            return Term(term.value, mask)

        terms = under_common_mask([*map(by_parameter.get, op.parameters)], self.given)
        return [None, *(term and masked(p, term) for p, term in zip(op.parameters, terms, strict=True))]
