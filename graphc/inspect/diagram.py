"""A graph as boxes and edges, which the page, Graphviz and networkx all start from.

Constants and arithmetic on sizes are left out. A loop's body is drawn in line, between the loop's inputs and
the loop's own box.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

from graphc.graph.errors import GraphError
from graphc.graph.origin import Origin
from graphc.graph.patterns import uniform_value
from graphc.graph.report import Names, built_at
from graphc.graph.shapes import ShapeAnalysis, Shapes
from graphc.graph.traversal import toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.inspect.subjects import Results, can_infer, kind_of, symbolic_shapes
from graphc.ops.branch import IfElse
from graphc.ops.scan import Scan
from graphc.reports.description import Description, Part
from graphc.reports.modules import Place
from graphc.reports.plan import Step

_MOST_ROWS = 16
_LONGEST_OP = 20


@dataclass(eq=False)
class Body:
    """What is drawn in a frame."""

    kind: str  # loop, branch, or side: of a branch
    title: str
    origin: Origin | None


@dataclass(eq=False)
class Box:
    kind: str  # input, shared, node or step
    title: str
    line: str = ""
    leaf: Variable | None = None
    nodes: Sequence[Apply] = ()
    step: Step | None = None
    origin: Origin | None = None  # of its node, or of its costliest
    within: tuple[Body, ...] = ()  # the outermost first. A loop's or a branch's own box is inside it.
    closes: bool = False  # it is such a box
    place: Place | None = None  # of a step
    name: str = ""  # of a node's output

    @property
    def _listed(self) -> list[Apply]:
        return (
            ([node for node in self.nodes if not node.op.is_view] or [*self.nodes[-1:]]) if self.step else []
        )

    @property
    def rows(self) -> list[Apply]:
        """The nodes that a step's box lists."""
        return self._listed[:_MOST_ROWS]

    @property
    def more(self) -> list[str]:
        """A last row, if the list is cut."""
        left = len(self._listed) - _MOST_ROWS
        return [f"and {left} more"] if left > 0 else []

    def is_hoisted(self, origin: Origin | None) -> bool:
        """Whether that node of its own was written in a loop's step, and runs outside the loop."""
        around = self.within[:-1] if self.closes else self.within
        return origin is not None and origin.loops > sum(body.kind == "loop" for body in around)


def caption(node: Apply, name: str | None) -> str:
    """Long settings are left out, since they would make every box wide."""
    op = node.op_label if len(node.op_label) <= _LONGEST_OP else node.op_name
    return f"{name} = {op}" if name else op


class Edge(NamedTuple):
    source: Box
    target: Box
    variable: Variable | None  # None: from the end of a body to its loop
    role: str = ""  # to a branch: if, then or else


@dataclass
class Diagram:
    shapes: Shapes
    name: Callable[[Variable], str]
    boxes: list[Box] = field(default_factory=list)  # each after its sources
    edges: list[Edge] = field(default_factory=list)
    _makers: dict[Variable, Box] = field(default_factory=dict)
    _standing_for: dict[Variable, Sequence[Variable]] = field(default_factory=dict)
    _read: set[Box] = field(default_factory=set)

    def label(self, x: Variable | None) -> str:
        """For an edge."""
        if x is None:
            return ""
        sizes = self.shapes.of.get(x) or [1 if one else "?" for one in x.broadcastable]
        return "\N{MULTIPLICATION SIGN}".join(map(str, sizes)) or "scalar"

    def sources(self, x: Variable) -> list[Box]:
        if x not in self._makers and x in self._standing_for:
            return [box for own in self._standing_for[x] for box in self.sources(own)]
        if x not in self._makers and not (x.owner or isinstance(x, Constant)):
            self._makers[x] = Box(kind_of(x), self.name(x), leaf=x)
            self.boxes.append(self._makers[x])
        return [self._makers[x]] if x in self._makers else []

    def add(
        self, box: Box, reads: Iterable[Variable], writes: Iterable[Variable], body: Sequence[Box] = ()
    ) -> Box:
        is_choice = any(isinstance(node.op, IfElse) for node in box.nodes)
        given = zip(reads, ("if", "then", "else") if is_choice else repeat(""), strict=False)
        edges = [Edge(source, box, x, role) for x, role in dict.fromkeys(given) for source in self.sources(x)]
        edges += [Edge(inner, box, None) for inner in body if inner not in self._read]
        self.boxes.append(box)
        self.edges += edges
        self._read.update(edge.source for edge in edges)
        self._makers.update(dict.fromkeys(writes, box))
        return box

    def stand_for(self, pairs: Mapping[Variable, Sequence[Variable]]) -> None:
        self._standing_for.update(pairs)


def as_written(
    results: Results, shapes: Shapes | None = None, name: Callable[[Variable], str] | None = None
) -> Diagram:
    outputs, name = [x for _, x in results], name or Names({})
    diagram = Diagram(shapes or symbolic_shapes(outputs, name), name)
    roles = {x: role for role, x in results[::-1]}

    def draw(ends: Sequence[Variable], sizes: Iterable[Variable], around: tuple[Body, ...]) -> list[Box]:
        boxes = []
        for node in toposort(ends, set(sizes).difference(roles)):
            if uniform_value(node.out) is not None and node.out not in roles:
                continue
            body, within = [], around
            if isinstance(op := node.op, Scan):
                diagram.stand_for({p: [x] for p, x in zip(op.parameters, node.inputs[1:], strict=True)})
                _learn_body(op, node, diagram.shapes)
                within = (*around, Body("loop", str(op), node.origin))
                body = draw(op.results, op.analysis.size_variables, within)
            called = next(filter(None, (roles.get(x) or x.name for x in node.outputs)), "")
            box = Box(
                "node",
                caption(node, called),
                built_at(node.origin),
                nodes=[node],
                origin=node.origin,
                within=within,
                closes=within != around,
                name=called,
            )
            boxes.append(diagram.add(box, op.reads(node), node.outputs, body))
        return boxes

    draw(outputs, ShapeAnalysis([], outputs).size_variables, ())
    for x in outputs:
        diagram.sources(x)
    return diagram


def _learn_body(op: Scan, node: Apply, shapes: Shapes) -> None:
    if not op.on_host and can_infer(node, shapes):
        sizes = [shapes.sizes.get(x) for x in node.inputs]
        with suppress(GraphError):  # on a side of a branch that is not taken, shapes need not fit
            inner = op.body_shapes(op.analysis, [shapes.of[x] for x in node.inputs], sizes)
            shapes.of.update(inner.of)
            shapes.sizes.update(inner.sizes)


def as_run(described: Description) -> Diagram:
    shapes = Shapes(dict(described.shapes.of), dict(described.shapes.sizes))
    for segment in described.regions[0].segments:
        if any(x not in shapes.of for x in segment.planner.outputs):
            shapes.of.update(symbolic_shapes(segment.planner.outputs, described.name).of | shapes.of)
    diagram = Diagram(shapes, described.name)
    diagram.stand_for({x: [own] for x, own in described.aliases.items()} | described.arguments)

    def draw(steps: Sequence[Step], around: tuple[Body, ...]) -> list[Box]:
        boxes = []
        for step in steps:
            part = described.parts[step.number]
            within = (*around, _body_of(step, part)) if step.body else around
            body = draw(step.body, within)
            if group := part.group:
                box = Box("step", step.title, step.built_at, None, group.nodes, step, part.origin, within)
                box.closes, box.place = bool(step.body), part.place
                body = [diagram.add(box, group.reads, group.writes, body)]
            boxes += body
        return boxes

    draw(described.plan.steps, ())
    return diagram


def _body_of(step: Step, part: Part) -> Body:
    if not part.group:
        return Body("side", step.title, None)
    op = part.group.head.op
    return Body("loop" if isinstance(op, Scan) else "branch", str(op), part.origin)
