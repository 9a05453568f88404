"""A graph as boxes and edges, which the page, Graphviz and networkx all start from.

Constants and arithmetic on sizes are left out. A loop's body is drawn in line, between the loop's inputs and
the loop's own box.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphc.graph.patterns import uniform_value
from graphc.graph.report import Names, built_at
from graphc.graph.shapes import ShapeAnalysis, Shapes
from graphc.graph.traversal import toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.inspect.subjects import Results, kind_of, symbolic_shapes
from graphc.ops.scan import Scan
from graphc.reports.description import Description
from graphc.reports.plan import Step

_MOST_ROWS = 16
_LONGEST_OP = 20


@dataclass(eq=False)
class Box:
    kind: str  # input, shared, node or step
    title: str
    line: str = ""
    leaf: Variable | None = None
    nodes: Sequence[Apply] = ()
    step: Step | None = None
    in_body: bool = False
    name: str = ""  # of a node's output

    @property
    def rows(self) -> list[Apply]:
        """The nodes that a step's box lists."""
        shown = [node for node in self.nodes if not node.op.is_view] or list(self.nodes[-1:])
        return shown[:_MOST_ROWS] if self.step else []


def caption(node: Apply, name: str | None) -> str:
    """Long settings are left out, since they would make every box wide."""
    op = str(node.op) if len(str(node.op)) <= _LONGEST_OP else node.op.name
    return f"{name} = {op}" if name else op


class Edge(NamedTuple):
    source: Box
    target: Box
    variable: Variable | None  # None: from the end of a body to its loop


@dataclass
class Diagram:
    shapes: Shapes
    name: Callable[[Variable], str]
    boxes: list[Box] = field(default_factory=list)  # each after its sources
    edges: list[Edge] = field(default_factory=list)
    _makers: dict[Variable, Box] = field(default_factory=dict)
    _standing_for: dict[Variable, Variable] = field(default_factory=dict)
    _read: set[Box] = field(default_factory=set)

    def label(self, x: Variable | None) -> str:
        """For an edge."""
        if x is None:
            return ""
        sizes = self.shapes.of.get(x) or [1 if one else "?" for one in x.broadcastable]
        return "\N{MULTIPLICATION SIGN}".join(map(str, sizes)) or "scalar"

    def source(self, x: Variable) -> Box | None:
        while x not in self._makers and x in self._standing_for:
            x = self._standing_for[x]
        if x not in self._makers and not (x.owner or isinstance(x, Constant)):
            self._makers[x] = Box(kind_of(x), self.name(x), leaf=x)
            self.boxes.append(self._makers[x])
        return self._makers.get(x)

    def add(
        self, box: Box, reads: Iterable[Variable], writes: Iterable[Variable], body: Sequence[Box] = ()
    ) -> Box:
        edges = [Edge(source, box, x) for x in dict.fromkeys(reads) if (source := self.source(x))]
        edges += [Edge(inner, box, None) for inner in body if inner not in self._read]
        self.boxes.append(box)
        self.edges += edges
        self._read.update(edge.source for edge in edges)
        self._makers.update(dict.fromkeys(writes, box))
        return box

    def stand_for(self, pairs: Mapping[Variable, Variable]) -> None:
        self._standing_for.update(pairs)


def as_written(
    results: Results, shapes: Shapes | None = None, name: Callable[[Variable], str] | None = None
) -> Diagram:
    outputs, name = [x for _, x in results], name or Names({})
    diagram = Diagram(shapes or symbolic_shapes(outputs, name), name)
    roles = {x: role for role, x in results[::-1]}

    def draw(ends: Sequence[Variable], sizes: Iterable[Variable], in_body: bool) -> list[Box]:
        boxes = []
        for node in toposort(ends, set(sizes).difference(roles)):
            if uniform_value(node.out) is not None and node.out not in roles:
                continue
            body = []
            if isinstance(op := node.op, Scan):
                diagram.stand_for(dict(zip(op.parameters, node.inputs[1:], strict=True)))
                _learn_body(op, node, diagram.shapes)
                body = draw(op.results, op.analysis.size_variables, True)
            called = next(filter(None, (roles.get(x) or x.name for x in node.outputs)), "")
            box = Box(
                "node",
                caption(node, called),
                built_at(node.origin),
                nodes=[node],
                in_body=in_body,
                name=called,
            )
            boxes.append(diagram.add(box, op.reads(node), node.outputs, body))
        return boxes

    draw(outputs, ShapeAnalysis([], outputs).size_variables, False)
    for x in outputs:
        diagram.source(x)
    return diagram


def _learn_body(op: Scan, node: Apply, shapes: Shapes) -> None:
    if not op.on_host and node.out in shapes.of:
        sizes = [shapes.sizes.get(x) for x in node.inputs]
        inner = op.body_shapes(op.analysis, [shapes.of[x] for x in node.inputs], sizes)
        shapes.of.update(inner.of)
        shapes.sizes.update(inner.sizes)


def as_run(described: Description) -> Diagram:
    shapes = Shapes(dict(described.shapes.of), dict(described.shapes.sizes))
    for segment in described.regions[0].segments:
        if any(x not in shapes.of for x in segment.planner.outputs):
            shapes.of.update(symbolic_shapes(segment.planner.outputs, described.name).of | shapes.of)
    diagram = Diagram(shapes, described.name)
    diagram.stand_for(described.aliases | described.arguments)

    def draw(steps: Sequence[Step], in_body: bool) -> list[Box]:
        boxes = []
        for step in steps:
            body = draw(step.body, True)
            if group := described.parts[step.number].group:
                box = Box("step", step.title, step.built_at, nodes=group.nodes, step=step, in_body=in_body)
                body = [diagram.add(box, group.reads, group.writes, body)]
            boxes += body
        return boxes

    draw(described.plan.steps, False)
    return diagram
