"""Shape inference over a whole graph.

All shapes follow from a short list of *free sizes*: the axes of the inputs, then the axes of each node
whose shape depends on data, such as `x[:n]`, and each integer that is used as a size, such as a loop's
count. A Program takes that list.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice

from graphc.graph.errors import GraphError
from graphc.graph.evaluate import Evaluator, needs_values, output_shapes
from graphc.graph.op import Known, no_data
from graphc.graph.sizes import Shape, Size, Varying, atomic, bounded, concrete, settled
from graphc.graph.traversal import toposort
from graphc.graph.types import INTEGERS, Array
from graphc.graph.variable import Apply, Constant, Variable

Fetch = Callable[[Variable], Array]


@dataclass
class Shapes:
    """The shape of each variable, and the value of each scalar that is arithmetic on shapes."""

    of: dict[Variable, Shape] = field(default_factory=dict)
    sizes: dict[Variable, Size] = field(default_factory=dict)
    runs: bool = True  # as in `Known`

    def known(self, node: Apply, fetch: Fetch) -> list[Known]:
        return [Known(v, self.of[v], fetch, self.sizes.get(v), self.runs) for v in node.inputs]


Measure = Callable[[Apply, Shapes], tuple[int, ...]]  # the free sizes of a node that depends on data


class ShapeAnalysis:
    """What can be said about a graph's shapes before any are given."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], sizes: Collection[Variable] = ()
    ) -> None:
        """`sizes` are scalar inputs whose values `infer` will find in the `Shapes` that it is given."""
        self.inputs = inputs
        self.nodes = toposort(outputs, set(inputs))
        used = [*outputs, *(variable for node in self.nodes for variable in node.inputs)]
        self._constants = [v for v in dict.fromkeys(used) if isinstance(v, Constant)]
        self.size_variables = {*sizes, *(v for v in self._constants if not v.ndim and v.dtype in INTEGERS)}
        self._size_rules: dict[Apply, Callable[..., Size]] = {}
        self.data_sized: dict[Apply, list[Variable]] = {}  # with the inputs that have to be computed
        for node in self.nodes:
            rule = node.op.size_rule(node)
            if rule and self.size_variables.issuperset(node.op.reads(node)):
                self.size_variables.add(node.out)
                self._size_rules[node] = rule
            if data := [v for v in node.op.sized_by(node) if v not in self.size_variables]:
                self.data_sized[node] = data
                if node.op.makes_size:
                    self.size_variables.add(node.out)

    @cached_property
    def _evaluators(self) -> dict[Apply, Evaluator]:
        """Each gives all that it computes, for the later ones to start from."""
        computed: set[Variable] = set()
        evaluators = {}
        for node, data in self.data_sized.items():
            made = [x for own in toposort(data, computed, needs_values) for x in own.outputs]
            evaluators[node] = Evaluator([*data, *made], computed)
            computed.update(made)
        return evaluators

    def free_axes(self) -> Iterator[tuple[Variable, int | None]]:
        """The variable and axis that each free size belongs to. None stands for the variable's value."""
        for variable in [*self.inputs, *(v for node in self.data_sized for v in node.outputs)]:
            if variable.owner and variable.owner.op.makes_size:
                yield variable, None
            yield from ((variable, axis) for axis in range(variable.ndim))

    def measured_from(self, node: Apply) -> list[Variable]:
        """The variables whose shapes it takes to measure a node that depends on data."""
        outlined = (
            x for own in self._evaluators[node].nodes for x in own.inputs if x not in needs_values(own)
        )
        return list(dict.fromkeys([*node.inputs, *outlined]))

    def free_sizes(self, input_sizes: tuple[int, ...], leaf: Fetch) -> tuple[int, ...]:
        """Extend the inputs' sizes by those that depend on data, which NumPy computes on the host."""
        return self._discover(input_sizes, self.measurer(leaf), Shapes()) if self.data_sized else input_sizes

    def until_error(self, input_sizes: tuple[int, ...], leaf: Fetch) -> Shapes:
        """The shapes of everything before the first node that fails."""
        shapes = Shapes()
        with suppress(GraphError):
            self._discover(input_sizes, self.measurer(leaf), shapes)
        return shapes

    def measurer(self, leaf: Fetch) -> Measure:
        """It is to be given the nodes in order."""
        values: dict[Variable, Array] = {}

        def measure(node: Apply, shapes: Shapes) -> tuple[int, ...]:
            evaluator = self._evaluators[node]
            results = evaluator(lambda x: values[x] if x in values else leaf(x), shapes.of)
            values.update(zip(evaluator.outputs, results, strict=True))
            known = shapes.known(node, values.__getitem__)
            return concrete([known[0].number] if node.op.makes_size else chain(*output_shapes(node, known)))

        return measure

    def _discover(self, input_sizes: tuple[int, ...], measure: Measure, shapes: Shapes) -> tuple[int, ...]:
        found = list(input_sizes)

        def sizes() -> Iterator[int]:
            yield from input_sizes
            for node in self.data_sized:  # `infer` asks when it has come that far
                found.extend(own := measure(node, shapes))
                yield from own

        self.infer(remaining := sizes(), shapes)
        deque(remaining, 0)  # a node whose output is a scalar has no size to ask for
        return tuple(found)

    def infer(
        self, free_sizes: Iterable[Size], shapes: Shapes | None = None, tidy: Callable[[Size], Size] = settled
    ) -> Shapes:
        """Run every shape rule, and `tidy` on its sizes. After an error, `shapes` holds those before it."""
        shapes = shapes or Shapes()
        remaining = iter(free_sizes)
        for variable in self.inputs:
            shapes.of[variable] = tuple(islice(remaining, variable.ndim))
        for constant in self._constants:
            shapes.of[constant] = constant.data.shape
            if constant in self.size_variables:
                shapes.sizes[constant] = int(constant.data)
        for node in self.nodes:
            if node in self.data_sized:
                results = [tuple(islice(remaining, v.ndim)) for v in node.outputs]
                if node.op.makes_size:
                    shapes.sizes[node.out] = next(remaining)
            else:
                known = shapes.known(node, no_data)
                results = [
                    tuple(atomic(tidy(size)) for size in shape) for shape in output_shapes(node, known)
                ]
                if rule := self._size_rules.get(node):
                    size = bounded(rule(*known))  # not settled: a margin is often 0 or 1 by turns
                    shapes.sizes[node.out] = size if isinstance(size, Varying) else tidy(size)
            shapes.of.update(zip(node.outputs, results, strict=True))
        return shapes
