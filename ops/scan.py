"""The loop. Taps, reversal and updates are all expressed in these few terms by `graphc.scan`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from graphc.graph.errors import LabelError, ShapeError
from graphc.graph.evaluate import Evaluator, needs_values
from graphc.graph.op import Known, Op
from graphc.graph.shapes import Fetch, ShapeAnalysis, Shapes
from graphc.graph.sizes import Shape, Size, concrete, differ, less, minimum, settled
from graphc.graph.traversal import postorder, toposort
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.indexing import Slice

_T = TypeVar("_T")


class Inputs(NamedTuple, Generic[_T]):
    length: _T  # the number of steps
    sequences: Sequence[_T]
    initial: Sequence[_T]
    invariants: Sequence[_T]


class Outputs(NamedTuple, Generic[_T]):
    final: Sequence[_T]
    stacks: Sequence[_T]
    steps: _T | None


class Scan(Op):
    """(steps, *sequences, *initial states, *invariants) -> (*final states, *stacks, [steps taken]).

    The body is a closed graph from `elements`, `states` and `invariants` to `next_states`, `rows` and
    `stop`. A stack holds one row for each step, or for the last `kept` steps. If `stop` ends the loop early,
    the stacks' further rows are unspecified; `Taken` cuts them off.
    """

    elements: tuple[Variable, ...]
    states: tuple[Variable, ...]
    invariants: tuple[Variable, ...]
    next_states: tuple[Variable, ...]
    rows: tuple[Variable, ...]
    kept: tuple[int | None, ...]
    stop: tuple[Variable, ...] = ()  # one bool scalar, or none
    sizes: tuple[Variable, ...] = ()  # the invariants that decide shapes in the body
    truncate: int | None = None  # how many of the last steps a gradient passes through
    label: str = ""
    open_ended: bool = False  # a state may change its shape, and the count of steps is no size to plan for
    takes_half = True

    @property
    def parameters(self) -> tuple[Variable, ...]:
        return (*self.elements, *self.states, *self.invariants)

    @property
    def results(self) -> tuple[Variable, ...]:
        return (*self.next_states, *self.rows, *self.stop)

    def split_inputs(self, items: Sequence[_T]) -> Inputs[_T]:
        rest = iter(items[1:])
        return Inputs(
            items[0], list(islice(rest, len(self.elements))), list(islice(rest, len(self.states))), list(rest)
        )

    def split_outputs(self, items: Sequence[_T]) -> Outputs[_T]:
        states = len(self.states)
        return Outputs(items[:states], items[states:][: len(self.rows)], items[-1] if self.stop else None)

    @cached_property
    def analysis(self) -> ShapeAnalysis:
        return ShapeAnalysis(self.parameters, self.results, self.sizes)

    @cached_property
    def on_host(self) -> bool:  # type: ignore[override]
        """Whether the steps cannot all follow one plan."""
        return (
            self.open_ended
            or bool(self.analysis.data_sized)
            or any(node.op.on_host for node in self.analysis.nodes)
        )

    @cached_property
    def read_parameters(self) -> set[Variable]:
        """Those whose values the body needs, and not just their shapes."""
        read = {x for node in toposort(self.results, follow=needs_values) for x in needs_values(node)}
        return {x for x in self.parameters if self.on_host or x in read or x in self.results}

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.results)

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        stacks = [row.type.clone(broadcastable=(False, *row.broadcastable)) for row in self.rows]
        return [
            *(state.type for state in self.states),
            *stacks,
            *([TensorType("int64", ())] if self.stop else []),
        ]

    def reads(self, node: Apply) -> Sequence[Variable]:
        wanted = {*self.read_parameters, *self.states}
        return [
            node.inputs[0],
            *(x for p, x in zip(self.parameters, node.inputs[1:], strict=True) if p in wanted),
        ]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        sizes = (x for p, x in zip(self.parameters, node.inputs[1:], strict=True) if p in self.sizes)
        return [] if self.on_host else [node.inputs[0], *sizes]

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return self.reads(node)[1:]

    def body_shapes(
        self, analysis: ShapeAnalysis, shapes: Sequence[Shape], sizes: Sequence[Any], runs: bool = True
    ) -> Shapes:
        """The shapes in a step, from the shape of each input and its value as a size."""
        given = self.split_inputs(shapes)
        inner = [*(shape[1:] for shape in given.sequences), *given.initial, *given.invariants]
        known = Shapes(
            sizes={p: n for p, n in zip(self.parameters, sizes[1:], strict=True) if p in self.sizes},
            runs=runs and settled(sizes[0]) != 0,
        )
        return analysis.infer([size for shape in inner for size in shape], known)

    def check_length(self, steps: Size, sequences: Sequence[Shape]) -> None:
        if less(steps, 0):
            raise LabelError(f"the number of steps cannot be negative, but is {steps}")
        for number, shape in enumerate(sequences):
            if less(shape[0], steps):
                raise ShapeError(f"sequence {number} has {shape[0]} elements, too few for {steps} steps")

    def check_states(self, before: Sequence[Shape], after: Sequence[Shape]) -> None:
        for state, old, new in zip(self.states, before, after, strict=True):
            if not self.open_ended and any(map(differ, old, new)):
                raise ShapeError(
                    f"the state `{state}` starts with shape {old}, but a step gives it shape {new}",
                    "outputs_info must have the shape of what the step function returns.",
                )

    def shape(self, *inputs: Known) -> list[Shape]:
        steps, sequences, initial, _ = self.split_inputs(inputs)
        self.check_length(steps.number, [x.shape for x in sequences])
        sizes = [steps.number, *(x.size for x in inputs[1:])]
        inner = self.body_shapes(self.analysis, [x.shape for x in inputs], sizes, steps.runs).of
        self.check_states([x.shape for x in initial], [inner[x] for x in self.next_states])
        heights = [steps.number if kept is None else minimum(steps.number, kept) for kept in self.kept]
        stacks = [(height, *inner[row]) for height, row in zip(heights, self.rows, strict=True)]
        return [*(x.shape for x in initial), *stacks, *([()] if self.stop else [])]

    def reference(self, *inputs: Array) -> list[Array]:
        return self.run(inputs, self.evaluator)

    def run(
        self, inputs: Sequence[Array], body: Callable[[Fetch, Mapping[Variable, Shape]], list[Array]]
    ) -> list[Array]:
        """The loop on NumPy. `body` takes each step, as `evaluator` does."""
        given = self.split_inputs(inputs)
        pairs = zip(self.parameters, inputs[1:], strict=True)
        sizes = [int(given.length), *(int(x) if p in self.sizes else None for p, x in pairs)]
        shapes = self.body_shapes(self.analysis, [x.shape for x in inputs], sizes).of

        def step(varying: Sequence[Array]) -> list[Array]:
            values = dict(zip(self.parameters, (*varying, *given.invariants), strict=True))
            return body(values.__getitem__, shapes)

        final, rows, taken = self.iterate(int(given.length), given.sequences, given.initial, step)
        stacks = []
        for row, found, kept in zip(self.rows, rows, self.kept, strict=True):
            height = min(int(given.length), kept or int(given.length))
            stacks.append(np.zeros((height, *concrete(shapes[row])), row.dtype))
            if found:
                stacks[-1][: len(found)] = found
        return [*final, *stacks, *([np.array(taken)] if self.stop else [])]

    def iterate(
        self,
        steps: int,
        sequences: Sequence[Array],
        states: Sequence[Any],
        step: Callable[[Sequence[Any]], list[Any]],
    ) -> tuple[Sequence[Any], list[deque[Array]], int]:
        """The final states, the rows that are kept, and the number of steps taken."""
        rows: list[deque[Array]] = [deque(maxlen=kept) for kept in self.kept]
        for t in range(steps):
            results = step([*(x[t, ...] for x in sequences), *states])
            states, new_rows, stop = self.split_outputs(results)
            for found, row in zip(rows, new_rows, strict=True):
                found.append(row)
            if stop:
                return states, rows, t + 1
        return states, rows, steps

    @cached_property
    def _structure(self) -> Hashable:
        """Equal for bodies that compute the same, so that the gradients of one loop merge."""
        numbers = {x: number for number, x in enumerate(self.parameters)}
        lines: list[Hashable] = []
        for x in postorder(self.results, lambda x: x.owner.inputs if x.owner else ()):
            if isinstance(x, Constant):
                lines.append((x.type, x.data.shape, x.data.tobytes()))
            elif x.owner:
                lines.append((x.owner.op, x.index, *(numbers[source] for source in x.owner.inputs)))
            numbers.setdefault(x, len(numbers))
        signature = (
            tuple((x.type, x in self.sizes) for x in self.parameters),
            len(self.elements),
            len(self.states),
            self.open_ended,
        )
        return signature, tuple(lines), tuple(numbers[x] for x in self.results), self.kept, self.truncate

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Scan) and self._structure == other._structure)

    def __hash__(self) -> int:
        return hash((len(self.elements), len(self.states), len(self.invariants), self.kept))

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __str__(self) -> str:
        return f"Scan{{{self.label}}}" if self.label else "Scan"


class Taken(Slice):
    """(stack, steps taken) -> the rows that a loop wrote before it stopped."""
