"""What became of each node as written. Rewrites hand a node's `Origin` on, and the log has the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from graphc.graph.errors import GraphError
from graphc.graph.evaluate import output_shapes
from graphc.graph.log import MERGED, Rewrite, flattened
from graphc.graph.op import no_data
from graphc.graph.origin import Origin
from graphc.graph.shapes import Shapes
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves, toposort
from graphc.graph.types import INTEGERS
from graphc.graph.variable import Apply, Constant, Variable
from graphc.inspect.diagram import Box, Diagram
from graphc.inspect.subjects import can_infer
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
        twins = set(merged.values())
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
            found = heirs.get(origin) or next(filter(None, map(self.heirs.get, readers[box])), [])
            if origin in twins and len(found) > 1:
                # Like the learning rate's cast, it stands for many, and is inlined wherever any was read.
                steps = {step for reader in readers[box] for step, _ in self.heirs[reader]}
                found = [heir for heir in found if heir[0] in steps] or found
            self.heirs[box] = found


def written_shapes(outputs: Sequence[Variable], described: Description) -> Shapes:
    """Cutting a graph into segments copies it. Where no rule gives a node's shapes, they are its copy's."""
    known = described.shapes
    shapes = Shapes(dict(known.of), dict(known.sizes))
    copies = {
        (x.owner.origin, str(x.owner.op), x.index): x for x in map(described.resolved, known.of) if x.owner
    }
    stand_ins = {described.resolved(x): x for x in known.of if not x.owner}
    for x in leaves(outputs):
        if isinstance(x, Constant):
            shapes.of[x] = x.data.shape
            shapes.sizes.update({x: x.data.item()} if not x.ndim and x.dtype in INTEGERS else {})
        elif isinstance(x, SharedVariable):
            shapes.of.setdefault(x, x.storage.shape)
    for parameter, given in described.arguments.items():  # an input that only a body reads
        if parameter in known.of and [x.ndim for x in given] == [parameter.ndim]:
            shapes.of.setdefault(given[0], known.of[parameter])
    for node in (node for node in toposort(outputs) if node.out not in shapes.of):
        if not node.op.on_host and can_infer(node, shapes):
            with suppress(GraphError):  # on a side of a branch that is not taken, shapes need not fit
                _infer(node, shapes)
            continue
        for x in node.outputs:
            copy = copies.get((node.origin, str(node.op), x.index), x)
            copy = copy if copy in known.of else stand_ins.get(copy, x)
            if copy in known.of and copy.type == x.type:
                shapes.of[x] = known.of[copy]
                shapes.sizes.update({x: known.sizes[copy]} if copy in known.sizes else {})
    return shapes


def _infer(node: Apply, shapes: Shapes) -> None:
    given = shapes.known(node, no_data)
    shapes.of.update(zip(node.outputs, output_shapes(node, given), strict=True))
    if (rule := node.op.size_rule(node)) and all(x in shapes.sizes for x in node.op.reads(node)):
        shapes.sizes[node.out] = rule(*given)
