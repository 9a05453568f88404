"""What became of each node as written. Rewrites hand a node's `Origin` on, and the log has the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphc.graph.log import MERGED, Rewrite, flattened
from graphc.graph.origin import Origin
from graphc.graph.shapes import Shapes
from graphc.graph.traversal import toposort
from graphc.graph.variable import Apply, Variable
from graphc.inspect.diagram import Box, Diagram
from graphc.reports.description import Description


class Lineage:
    def __init__(self, described: Description, written: Diagram, run: Diagram) -> None:
        self.rules: dict[Origin, list[Rewrite]] = defaultdict(list)
        merged: dict[Origin, Origin] = {}
        for entry in (entry for region in described.regions for entry in flattened(region.log)):
            if entry.node and entry.name != MERGED:
                self.rules[entry.node.origin].append(entry)
            elif entry.node and (twin := entry.after[0].owner):
                merged.setdefault(entry.node.origin, twin.origin)
        heirs: dict[Origin, list[tuple[Box, Apply]]] = defaultdict(list)
        for box in run.boxes:
            for node in box.nodes:
                heirs[node.origin].append((box, node))
        readers: dict[Box, list[Box]] = defaultdict(list)
        for edge in written.edges:
            readers[edge.source].append(edge.target)

        self.heirs: dict[Box, list[tuple[Box, Apply]]] = {}
        self.absorbed: set[Box] = set()  # whose heirs are those of a reader
        for box in (box for box in reversed(written.boxes) if box.nodes):
            origin, seen = box.nodes[0].origin, set[Origin]()
            while origin not in heirs and origin in merged and origin not in seen:
                seen.add(origin)
                origin = merged[origin]
            if origin not in heirs:
                self.absorbed.add(box)
            self.heirs[box] = heirs.get(origin) or next(filter(None, map(self.heirs.get, readers[box])), [])


def written_shapes(outputs: Sequence[Variable], described: Description) -> Shapes:
    """Cutting a graph into segments copies it, so a node as written takes the shapes of its copy."""
    known = described.shapes
    shapes = Shapes(dict(known.of), dict(known.sizes))
    copies = {
        (x.owner.origin, x.owner.op.name, x.index): x for x in map(described.resolved, known.of) if x.owner
    }
    stand_ins = {described.resolved(x): x for x in known.of if not x.owner}
    for node in toposort(outputs):
        for x in node.outputs:
            copy = copies.get((node.origin, node.op.name, x.index), x)
            copy = copy if copy in known.of else stand_ins.get(copy, x)
            if x not in known.of and copy in known.of and copy.type == x.type:
                shapes.of[x] = known.of[copy]
                shapes.sizes.update({x: known.sizes[copy]} if copy in known.sizes else {})
    return shapes
