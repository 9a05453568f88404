"""What can be decided about a segment, or a loop's body, without its shapes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

from graphc.graph.shapes import ShapeAnalysis, Shapes
from graphc.graph.sizes import Size, hint, maximum, product
from graphc.graph.traversal import toposort
from graphc.graph.types import itemsize
from graphc.graph.variable import Apply, Variable
from graphc.ops.indexing import Gather
from graphc.ops.scan import Scan
from graphc.plan.fusion import fuse, with_own_buffers
from graphc.plan.groups import Group
from graphc.plan.guard import Watch
from graphc.plan.homes import find_homes
from graphc.plan.inplace import sources
from graphc.plan.joints import Steps, join_across_elements
from graphc.plan.layout import Layout
from graphc.plan.mixed import stored_as_halves
from graphc.plan.target import Options

_FEW = 2**13  # elements

StepKey: TypeAlias = tuple[Apply | None, Group]  # with the loop that it is in: two loops may share a body


class Schedule:
    def __init__(
        self,
        outputs: Sequence[Variable],
        sizes: Collection[Variable],
        options: Options,
        inputs: Collection[Variable] = (),
    ) -> None:
        self.outputs, self._options = outputs, options
        self.watch = Watch(outputs, options.faults, inputs)
        stored = dict.fromkeys([*outputs, *(x for x in self.watch.faults if x.owner)])
        steps = Steps(fuse(list(stored), sizes, options.fusion), stored)
        self.layout = Layout(nodes := toposort(outputs), outputs)
        if options.fusion:
            join_across_elements(steps)
        self.homes = find_homes(steps, self.layout, not options.keeps_values) if options.fusion else {}
        self.groups = list(steps)
        self.halves: set[Variable] = set()
        if options.activations != "float32":
            self.halves = stored_as_halves(nodes, self.groups, outputs, self.homes, options.activations)

    def stored_dtype(self, x: Variable) -> str:
        return self._options.activations if x in self.halves else x.dtype

    def body(self, loop: Apply) -> Body:
        """Kept on the op, so that it is made once and lives as long."""
        assert isinstance(loop.op, Scan)
        options = replace(self._options, faults=self.watch.inside(loop), activations="float32")
        made: dict[Options, Body] = vars(loop.op).setdefault("_bodies", {})
        return made.get(options) or made.setdefault(options, Body(loop.op, options))

    def step_keys(self, loop: Apply | None = None) -> Iterator[StepKey]:
        """Of every step, with those in loops."""
        for group in self.groups:
            yield loop, group
            if isinstance(group.head.op, Scan):
                yield from self.body(group.head).step_keys(group.head)

    def tables(self, shapes: Shapes, arguments: Collection[Variable]) -> list[Variable]:
        """The large arguments of which only a few elements are looked up. A dense copy would cost more."""
        looked_up = dict.fromkeys((x for x in arguments if x not in self.watch.faults), 0)
        for group in self.groups:
            head = group.head
            for x in looked_up.keys() & group.reads:
                if isinstance(head.op, Gather) and x in sources(group, head.inputs[:1]):
                    looked_up[x] += max(hint(product(shapes.of[head.out])), _FEW)
                else:
                    del looked_up[x]
        return [x for x, count in looked_up.items() if 0 < 4 * count < hint(product(shapes.of[x]))]

    def largest(self, shapes: Shapes) -> Size:
        """The bytes of the largest tensor that is stored, be it in a loop's body."""
        stored = (x for group in self.groups for x in group.writes)
        sizes = [product(shapes.of[x]) * itemsize(self.stored_dtype(x)) for x in stored]
        for loop in (group.head for group in self.groups if isinstance(group.head.op, Scan)):
            body = self.body(loop)
            sizes.append(body.largest(body.shapes(loop, shapes)))
        return reduce(maximum, dict.fromkeys([0, *sizes]))


class Body(Schedule):
    def __init__(self, op: Scan, options: Options) -> None:
        self._op, outputs = op, with_own_buffers(op.results, op.analysis.size_variables)
        self.analysis = ShapeAnalysis(op.parameters, outputs, op.sizes)
        super().__init__(outputs, self.analysis.size_variables, options)

    def shapes(self, loop: Apply, outer: Shapes) -> Shapes:
        sizes = [outer.sizes.get(x) for x in loop.inputs]
        return self._op.body_shapes(self.analysis, [outer.of[x] for x in loop.inputs], sizes, outer.runs)
