"""Cutting a graph into native segments, at the nodes that Python has to run.

Those are users' ops, branches, loops whose shapes vary, and the fetching of a size that kernels computed.
A segment computes only what the nodes after it need, so all other work is left to fuse with later work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from graphc.graph.evaluate import needs_values
from graphc.graph.shapes import ShapeAnalysis
from graphc.graph.traversal import postorder, substitute, toposort
from graphc.graph.types import INTEGERS
from graphc.graph.variable import Apply, Variable
from graphc.ops.checks import Fetch
from graphc.ops.scan import Scan
from graphc.rewrite import Pipeline


@dataclass
class Cut:
    """A segment, and the nodes that Python runs after it. Values pass between them as leaves."""

    written: list[Variable] = field(default_factory=list)  # only their shapes are used
    rewritten: list[Variable] = field(default_factory=list)
    products: list[Variable] = field(default_factory=list)  # the leaf that stands for each of `rewritten`
    on_host: list[tuple[Apply, list[Variable]]] = field(default_factory=list)  # with leaves for its outputs


def partition(results: Sequence[Variable], pipeline: Pipeline) -> list[Cut]:
    """The last cut has no node on the host, and its products are the results."""
    if any(node.op.on_host for node in toposort(results)):
        results = pipeline.before_cutting(results)
    cuts = _cut(_fetch_sizes(results))
    # Rules see the whole graph, so a pattern may span segments.
    rewritten = iter(pipeline.optimise([x for cut in cuts for x in cut.written]))
    for cut in cuts:
        cut.rewritten = list(islice(rewritten, len(cut.written)))
    if len(cuts) > 1:
        _hand_over(cuts)
    return cuts


def _stand_in(x: Variable) -> Variable:
    return x.type(repr(x))


def _fetch_sizes(results: Sequence[Variable]) -> list[Variable]:
    """Let kernels compute each size that comes from data, unless it is a little integer arithmetic."""
    analysis = ShapeAnalysis([], results)
    heavy: set[Variable] = set()
    fetched: dict[Variable, Variable] = {}
    new: dict[Variable, Variable] = {}
    for node in analysis.nodes:
        wanted = heavy.intersection(analysis.data_sized.get(node, ()))
        for x in wanted.difference(fetched):
            fetched[x] = Apply(Fetch(), [new[x]], [x.type], node.origin).out
        inputs = [fetched[x] if x in wanted else new.get(x, x) for x in node.inputs]
        new.update(zip(node.outputs, node.with_inputs(inputs).outputs, strict=True))
        needs = [x for x in needs_values(node) if x not in wanted]
        small = all(not x.ndim or (x.ndim == 1 and x.dtype in INTEGERS) for x in (*needs, *node.outputs))
        if not node.op.on_host and (isinstance(node.op, Scan) or not small or not heavy.isdisjoint(needs)):
            heavy.update(node.outputs)
    return [new.get(x, x) for x in results]


def _cut(results: Sequence[Variable]) -> list[Cut]:
    cuts: dict[int, Cut] = defaultdict(Cut)
    level: dict[Variable, int] = defaultdict(int)  # the most nodes on the host on a path to here
    new: dict[Variable, Variable] = {}
    products: dict[tuple[Variable, int], Variable] = {}
    for node in toposort(results):
        own = max((level[x] for x in node.inputs), default=0)
        inputs = [new.get(x, x) for x in node.inputs]
        if node.op.on_host:
            for x in inputs:
                if x.owner and (x, own) not in products:
                    products[x, own] = _stand_in(x)
                    cuts[own].written.append(x)
                    cuts[own].products.append(products[x, own])
            outputs: Sequence[Variable] = [_stand_in(x) for x in node.outputs]
            cuts[own].on_host.append(
                (node.with_inputs([products.get((x, own), x) for x in inputs]), list(outputs))
            )
        else:
            outputs = node.with_inputs(inputs).outputs
        new.update(zip(node.outputs, outputs, strict=True))
        level.update(dict.fromkeys(node.outputs, own + node.op.on_host))
    last = Cut([new.get(x, x) for x in results], products=[_stand_in(x) for x in results])
    return [*(cuts[number] for number in sorted(cuts)), last]


def _hand_over(cuts: Sequence[Cut]) -> None:
    """Make what one segment computes, and a later one reads, a product of the first."""
    sizes = ShapeAnalysis([], [x for cut in cuts for x in cut.rewritten]).size_variables
    maker: dict[Variable, Cut] = {}
    leaf: dict[Variable, Variable] = {}
    imports: list[dict[Variable, Variable]] = []
    for cut in cuts:
        reached = postorder(
            cut.rewritten,
            lambda x: x.owner.op.reads(x.owner) if x.owner and x not in maker and x not in sizes else (),
        )
        for x in reached:
            if x in maker and x not in leaf:
                leaf[x] = _stand_in(x)
                maker[x].rewritten.append(x)
                maker[x].products.append(leaf[x])
        imports.append({x: leaf[x] for x in reached if x in maker})
        for x in reached:
            if x.owner and x not in sizes and not x.owner.op.is_view:  # a view is free to take again
                maker.update({output: maker.get(output, cut) for output in x.owner.outputs})
    for cut, given in zip(cuts, imports, strict=True):
        cut.rewritten = substitute(cut.rewritten, given)
