"""`f.maker.fgraph`: the function as a graph with one node for each step.

Theano's programs look at the class of each node's op, to learn whether the GPU or a BLAS is used. So the
classes have Theano's names: `Elemwise`, `Gemm`, and on a GPU `GpuElemwise` and `GpuGemm`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from graphc.execute.region import Region
from graphc.execute.segment import Segment
from graphc.graph.errors import GraphTypeError
from graphc.graph.op import Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.traversal import substitute, toposort
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Elemwise, Pointwise
from graphc.ops.matmul import MatMul
from graphc.plan.groups import Group
from graphc.reports.description import title


class Fused(Op, eq=False):
    __repr__ = object.__repr__

    def __init__(self, group: Group) -> None:
        self.group = group

    @property
    def name(self) -> str:
        return type(self).__name__

    def size_rule(self, node: Apply) -> None:
        return None

    def expanded(self, inputs: Sequence[Variable]) -> list[Variable]:
        """The step's outputs, by the nodes that it fuses."""
        return substitute(list(self.group.writes), dict(zip(self.group.reads, inputs, strict=True)))

    def shape(self, *inputs: Known) -> Shape:
        raise GraphTypeError("a node of an fgraph only describes a step, and cannot be compiled again")

    def __str__(self) -> str:
        return f"{self.name}{{{title(self.group)}}}"


@cache
def _kind(name: str) -> type[Fused]:
    bases = (Fused, Elemwise) if name == "Elemwise" else (Fused,)
    return type(name, bases, {})


def _fused(group: Group, language: str) -> Fused:
    ops = [node.op for node in group.nodes if not node.op.is_view]
    if all(isinstance(op, Pointwise) for op in ops):
        name = "Elemwise"
    else:
        op = next(op for op in (group.head.op, *ops) if not (isinstance(op, Pointwise) or op.is_view))
        name = "Gemm" if isinstance(op, MatMul) else op.name
    return _kind("Gpu" * (language != "c") + name)(group)


class FunctionGraph:
    def __init__(self, inputs: Sequence[Variable], region: Region, language: str | None) -> None:
        self.inputs = list(inputs)
        if language is None:
            self.outputs = region.rewritten()
            self._nodes = toposort(self.outputs)
            return
        self._nodes = []
        new: dict[Variable, Variable] = {}

        def add(op: Op, source: Apply, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
            node = Apply(op, [new.get(x, x) for x in inputs], [x.type for x in outputs], source.origin)
            for old, output in zip(outputs, node.outputs, strict=True):
                new[old], output.name = output, old.name
            self._nodes.append(node)

        for stage in region.stages:
            if isinstance(stage, Segment):
                made = stage.planner.outputs
                for group in stage.planner.groups:
                    add(_fused(group, language), group.head, list(group.reads), list(group.writes))
            else:
                add(stage.node.op, stage.node, stage.node.inputs, made := list(stage.node.outputs))
            new.update((product, new[x]) for product, x in zip(stage.products, made, strict=True))
        self.outputs = [new[x] for x in region.stages[-1].products]

    def toposort(self) -> list[Apply]:
        """In the order of running."""
        return list(self._nodes)

    @property
    def apply_nodes(self) -> set[Apply]:
        return set(self._nodes)

    @property
    def variables(self) -> set[Variable]:
        return {*self.inputs, *(x for node in self._nodes for x in (*node.inputs, *node.outputs))}

    def __repr__(self) -> str:
        return f"FunctionGraph({self._nodes})"
