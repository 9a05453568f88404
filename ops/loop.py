"""Building a `Scan`, and opening one up to build another from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphc.graph.evaluate import needs_values
from graphc.graph.patterns import uniform_value
from graphc.graph.traversal import leaves, postorder, rebuild, substitute, toposort
from graphc.graph.types import INTEGERS
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.branch import IfElse
from graphc.ops.conv import ConvOp
from graphc.ops.elemwise import cast
from graphc.ops.indexing import Range
from graphc.ops.markers import GradClip
from graphc.ops.matmul import MatMul
from graphc.ops.notes import without_notes
from graphc.ops.python import Block
from graphc.ops.scan import Scan, Taken
from graphc.ops.shape import as_size, size_like

_PER_STEP_GRADIENT = (GradClip, Block)  # clipping each step's gradient is not clipping their sum


class State(NamedTuple):
    initial: Variable
    next: Variable


class Results(NamedTuple):
    final: dict[Variable, Variable]  # by state
    stacks: dict[Variable, Variable]  # by row
    steps: Variable | None  # taken, if the loop can stop early

    def standing_for(self, node: Apply) -> dict[Variable, Variable]:
        """These results, by the outputs of the node that the loop was opened from."""
        op = node.op
        assert isinstance(op, Scan)
        new = [*map(self.final.get, op.states), *map(self.stacks.get, op.rows), self.steps]
        return {old: x for old, x in zip(node.outputs, new, strict=False) if x is not None}


@dataclass
class Loop:
    """A loop whose body may use outside variables freely. The keys are the body's parameters."""

    steps: Variable
    sequences: dict[Variable, Variable] = field(default_factory=dict)
    states: dict[Variable, State] = field(default_factory=dict)
    invariants: dict[Variable, Variable] = field(default_factory=dict)
    rows: dict[Variable, int | None] = field(default_factory=dict)  # with how many of the last are kept
    stop: tuple[Variable, ...] = ()
    truncate: int | None = None
    label: str = ""
    open_ended: bool = False

    @classmethod
    def of(cls, node: Apply) -> Loop:
        op = node.op
        assert isinstance(op, Scan)
        steps, sequences, initial, invariants = op.split_inputs(node.inputs)
        rows: dict[Variable, int | None] = {}
        for row, kept in zip(op.rows, op.kept, strict=True):
            other = rows.get(row, kept)
            rows[row] = max(kept, other) if kept and other else None
        return cls(
            steps,
            dict(zip(op.elements, sequences, strict=True)),
            dict(zip(op.states, map(State, initial, op.next_states), strict=True)),
            dict(zip(op.invariants, invariants, strict=True)),
            rows,
            op.stop,
            op.truncate,
            op.label,
            op.open_ended,
        )

    def element(self, sequence: Variable) -> Variable:
        """A new parameter, which is `sequence[t]` at step t."""
        name = sequence.name and f"{sequence.name}[t]"
        parameter = sequence.type.clone(broadcastable=sequence.broadcastable[1:])(name)
        self.sequences[parameter] = sequence
        return parameter

    @property
    def results(self) -> list[Variable]:
        return [*(state.next for state in self.states.values()), *self.rows, *self.stop]

    def close(
        self,
        replacements: dict[Variable, Variable] | None = None,
        differentiable: bool = False,
        hoisted: Callable[[Apply], Sequence[Variable]] | None = None,
    ) -> Results:
        """Apply the `Scan`, after `replacements` in its body. All that no step changes is left outside.

        A `differentiable` loop also stacks what its gradient would read. If nothing does, that is dropped.
        `hoisted` may change each node that is left outside.
        """
        results = substitute(substitute(self.results, replacements or {}), self.invariants)
        staying = _PER_STEP_GRADIENT if differentiable else ()
        changing = self.changing(results, staying)
        used = [*results, *(x for y in changing if y.owner for x in y.owner.inputs)]
        results = without_notes(results, set(used) - changing)  # what is outside must keep its identity
        outside = self._outside(results, staying)
        parameters = [x.type(repr(x) if x.name or x.owner else None) for x in outside]
        results = substitute(results, dict(zip(outside, map(size_like, parameters, outside), strict=True)))
        states, rows = len(self.states), len(self.rows)
        op = Scan(
            tuple(self.sequences),
            tuple(self.states),
            tuple(parameters),
            tuple(results[:states]),
            tuple(results[states:][:rows]),
            tuple(self.rows.values()),
            tuple(results[states + rows :]),
            truncate=self.truncate,
            label=self.label,
            open_ended=self.open_ended,
        )
        if hoisted:
            outside = rebuild(outside, hoisted, set(self.invariants.values()))
        steps = cast(self.steps, "int64")
        if not (planned := replace(op, sizes=_deciding_shapes(op))).on_host:
            op, steps = planned, as_size(steps)
            outside = [as_size(x) if p in op.sizes else x for p, x in zip(parameters, outside, strict=True)]
        op = _with_history(op) if differentiable else op
        node = op.apply(steps, *self.sequences.values(), *(s.initial for s in self.states.values()), *outside)
        final, stacks, taken = op.split_outputs(node.outputs)
        return Results(
            dict(zip(self.states, final, strict=True)), dict(zip(self.rows, stacks, strict=False)), taken
        )

    def changing(self, results: Sequence[Variable], staying: tuple[type, ...] = ()) -> set[Variable]:
        """The variables on the way to `results` that differ from step to step, or follow a `staying` op."""
        changing = {*self.sequences, *self.states}
        for node in toposort(results, set(self.invariants.values())):
            if isinstance(node.op, staying) or not changing.isdisjoint(node.inputs):
                changing.update(node.outputs)
        return changing

    def _outside(self, results: list[Variable], staying: tuple[type, ...]) -> list[Variable]:
        """The last variables on the way to `results` that are the same at every step."""
        changing, given = self.changing(results, staying), set(self.invariants.values())

        def surely_needed(x: Variable) -> Iterable[Variable]:
            if x not in changing or not x.owner:
                return ()
            return x.owner.inputs[: 1 if isinstance(x.owner.op, IfElse) else None]

        # What only one side of an `ifelse` needs must stay lazy. Numbers stay where rules can see them.
        hoisted = {x for x in postorder(results, surely_needed) if x not in changing} | given
        found = leaves(results, {x for x in hoisted if uniform_value(x) is None})
        return [x for x in found if x not in changing and not (isinstance(x, Constant) and x.data.size < 2)]


def _with_history(op: Scan) -> Scan:
    """With a stack of each state, and of each product, which costs more to compute again than to keep."""
    nodes = () if op.on_host else toposort(op.results, follow=needs_values)  # on the host, shapes may vary
    products = [node.out for node in nodes if isinstance(node.op, MatMul | ConvOp)]
    more = [x for x in dict.fromkeys([*op.next_states, *products]) if x not in op.rows]
    return replace(op, rows=(*op.rows, *more), kept=(*op.kept, *[None] * len(more)))


def _deciding_shapes(op: Scan) -> tuple[Variable, ...]:
    sizes = [x for node in op.analysis.nodes for x in node.op.sized_by(node)]
    needed = set(postorder(sizes, lambda x: needs_values(x.owner) if x.owner else ()))
    return tuple(p for p in op.invariants if p in needed and not p.ndim and p.dtype in INTEGERS)


def taken(stack: Variable, steps: Variable | None) -> Variable:
    """The rows of `stack` that were written."""
    return Taken((Range(stop="?"), *[Range()] * (stack.ndim - 1)))(stack, steps) if steps else stack
