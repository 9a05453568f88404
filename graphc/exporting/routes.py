"""A function as a tree of segments, each of which starts from the function's own inputs and state.

Without `ifelse` there is one. With it, a segment computes a condition, and each outcome leads to the function
with that side put in. So what only the other side needs is not computed, and cannot fail.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphc.compile.definition import Definition
from graphc.execute.mode import Setup
from graphc.execute.region import HostStep, Region
from graphc.execute.segment import Segment
from graphc.graph.engine import rewrite
from graphc.graph.errors import GraphError
from graphc.graph.report import origin_rows, table
from graphc.graph.traversal import rebuild, toposort
from graphc.graph.variable import Apply, Variable
from graphc.ops.branch import Branch, IfElse
from graphc.ops.checks import Fetch
from graphc.ops.scan import Scan
from graphc.ops.templated import Templated
from graphc.rewrite.stages import MERGE

_MOST_ROUTES = 64
_SIZED_BY_DATA = "a shape depends on values, and not only on the inputs' shapes"


@dataclass(frozen=True)
class Route:
    segment: Segment
    following: tuple[int, int] | None  # if it computes a condition: the routes for false and for true


def refusal(node: Apply, cause: str) -> GraphError:
    return GraphError(table(f"The function cannot be exported: {cause}.", origin_rows(node.origin)))


def routes_of(definition: Definition, setup: Setup, dialect: str) -> list[Route]:
    """A call starts at the first."""

    def native(node: Apply) -> Sequence[Variable]:
        if not (isinstance(node.op, Templated) and node.op.serves(dialect)):
            return node.outputs
        return Apply(node.op.as_native(), node.inputs, node.op.output_types, node.origin).outputs

    setup = Setup(replace(setup.mode, debug=False), setup.precision, updated=setup.updated)
    # Merged, so that ifelses on equal conditions are decided together.
    graphs, routes = [rewrite(rebuild(definition.results, native), MERGE, [])], list[Route]()
    for results in graphs:
        needed = toposort(results, follow=lambda n: n.inputs[:1] if isinstance(n.op, IfElse) else n.inputs)
        if not (branch := next((node for node in needed if isinstance(node.op, IfElse)), None)):
            routes.append(Route(_only_segment(Region(results, setup, 0, definition.updated)), None))
            continue
        if len(graphs) + 2 >= 2 * _MOST_ROUTES:
            raise refusal(branch, f"there are more than {_MOST_ROUTES} ways through its ifelses")
        condition = branch.inputs[0]
        routes.append(Route(_only_segment(Region([condition], setup)), (len(graphs), len(graphs) + 1)))
        graphs += [_decided(results, condition, side) for side in (2, 1)]
    return routes


def _decided(results: Sequence[Variable], condition: Variable, side: int) -> list[Variable]:
    """The condition has no `ifelse` in it, so it stays the same variable."""

    def taken(node: Apply) -> Sequence[Variable]:
        is_decided = isinstance(node.op, IfElse) and node.inputs[0] is condition
        return [node.inputs[side]] if is_decided else node.outputs

    return rebuild(results, taken)


def _only_segment(region: Region) -> Segment:
    for stage in region.stages:
        if isinstance(stage, HostStep):
            raise _needs_python(stage.node)
    (segment,) = region.segments
    for node in segment.planner.analysis.data_sized:
        raise refusal(node, _SIZED_BY_DATA)
    return segment


def _needs_python(node: Apply) -> GraphError:
    while isinstance(op := node.op, Scan):
        if not (inner := next((own for own in op.analysis.nodes if own.op.on_host), None)):
            return refusal(next(iter(op.analysis.data_sized)), _SIZED_BY_DATA)
        if isinstance(inner.op, IfElse | Branch):
            return refusal(inner, "an ifelse in a loop needs Python; switch does not")
        node = inner
    return refusal(node, _SIZED_BY_DATA if isinstance(op, Fetch) else f"{op.name} needs Python")
