"""What the page's side panel says of a leaf, a node or a step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from graphc.graph.origin import Origin
from graphc.graph.report import origin_rows
from graphc.graph.sizes import concrete, is_concrete
from graphc.graph.types import itemsize
from graphc.graph.variable import Apply, Variable
from graphc.inspect.diagram import Box, Diagram
from graphc.inspect.drawing import Json
from graphc.inspect.lineage import Lineage
from graphc.inspect.subjects import typed
from graphc.plan.index import strides
from graphc.reports.description import Part, tensors_read
from graphc.reports.times import Times

_ABSORBED = "No node of its own is left. Its counterpart is the nearest one that takes its value."


class Details:
    def __init__(self, parts: Mapping[str, Part], lineage: Lineage, times: Times | None) -> None:
        self._parts, self._lineage = parts, lineage
        self._times = {time.number: time for time in (times.steps() if times else ()) if time.seconds}
        self.sources: dict[str, int] = {}  # counted from 1; repeated layers share theirs

    def of(self, box: Box, row: Apply | None, diagram: Diagram) -> Json:
        """For a box, or for a row in it."""
        part = self._parts[box.step.number] if box.step else Part()
        if box.leaf:
            return {"title": box.title, "tensors": _tensors(box.kind, [box.leaf], diagram, part)}
        if box.step and not row:
            return self._step(box, diagram, part)
        node = row or box.nodes[0]
        name, absorbed = box.name or node.out.name, box in self._lineage.absorbed
        heirs = [heir for _, heir in self._lineage.heirs[box]] if absorbed else []
        return {
            "title": f"{name} = {node.op_label}" if name else node.op_label,
            "note": _ABSORBED if absorbed else "",
            "lines": origin_rows(node.origin),
            "tensors": _tensors("in", node.op.reads(node), diagram, part)
            + _tensors("out", node.outputs, diagram, part),
            "rules": self._rules([node, *heirs]),
        }

    def _step(self, box: Box, diagram: Diagram, part: Part) -> Json:
        step, group = box.step, part.group
        assert step and group and part.origin
        time = self._times.get(step.number)
        return {
            "title": f"Step {step.number}: {step.title}",
            "lines": origin_rows(part.origin),
            "tensors": _tensors("in", tensors_read(group), diagram, part)
            + _tensors("out", group.writes, diagram, part),
            "rules": self._rules(box.nodes),
            "method": step.method,
            "reasons": step.reasons,
            "source": self.sources.setdefault(step.source, len(self.sources) + 1) if step.source else None,
            "time": time and {name: getattr(time, name) for name in ("seconds", "share", "flops", "bytes")},
        }

    def _rules(self, nodes: Iterable[Apply]) -> list[str]:
        origins: dict[Origin, None] = dict.fromkeys(node.origin for node in nodes)
        found = (entry for origin in origins for entry in self._lineage.rules.get(origin, ()))
        return list(dict.fromkeys(f"{entry.stage} \N{MIDDLE DOT} {entry!r}" for entry in found))


def _tensors(role: str, variables: Iterable[Variable], diagram: Diagram, part: Part) -> list[list[str]]:
    return [
        [
            role,
            diagram.name(x) if part.group or not x.owner else repr(x),
            typed(x, diagram.shapes),
            _memory(x, diagram, part),
        ]
        for x in variables
    ]


def _memory(x: Variable, diagram: Diagram, part: Part) -> str:
    if not x.ndim or (x.owner and not part.group):
        return ""
    if part.group and x not in part.group.reads and x not in part.group.writes:
        return "never stored"
    order = part.layout.stored(x) if part.layout else tuple(range(x.ndim))
    layout = "row-major" if order == tuple(range(x.ndim)) else "channels-last"
    if (shape := diagram.shapes.of.get(x)) is None or not all(map(is_concrete, shape)):
        return layout
    return f"{layout}, strides {tuple(itemsize(x.dtype) * int(n) for n in strides(concrete(shape), order))}"
