"""The walk over a graph that hands each node to its converter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graphc.execute.mode import Mode
from graphc.graph.errors import GraphError
from graphc.graph.traversal import leaves, toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.onnx.writing.builder import Builder, Value
from graphc.onnx.writing.preparing import prepared
from graphc.onnx.writing.registry import IDIOMS, Site, Unwritable, converter_for
from graphc.onnx.writing.sizes import must_agree, shapes_of, size_from, unknown_shape
from graphc.ops.branch import Branch, Defer, Force


class Conversion:
    def __init__(self, mode: Mode) -> None:
        self.builder = Builder()
        self.prepare = partial(prepared, mode=mode)
        self.pinned: dict[Any, int] = {}  # the sizes for which the weights allow only one value

    def convert(self, outputs: Sequence[Variable], given: Mapping[Variable, Any]) -> list[Value]:
        """Adds the nodes to the builder's current graph. `given` has all leaves but the constants."""
        builder, values, nodes = self.builder, dict(given), toposort(outputs)
        for x in leaves(outputs):
            if isinstance(x, Constant):
                values[x] = builder.constant(x.data, x.dtype)
            elif isinstance(values[x], Value):
                self._note_lengths(values[x])
        used, around = {*outputs, *(x for node in nodes for x in node.inputs)}, builder.source
        for node in nodes:
            builder.source = node
            values.update(zip(node.outputs, self._results(node, values, used), strict=True))
        builder.source = around
        return [values[x] for x in outputs]

    def _results(self, node: Apply, values: Mapping[Variable, Value], used: set[Variable]) -> list[Any]:
        builder, inputs = self.builder, [values[x] for x in node.inputs]
        always_runs, shapes, size = len(builder.graphs) == 1, None, None
        try:
            try:
                shapes = shapes_of(node, inputs)
            except GraphError as error:
                if always_runs:
                    raise Unwritable(f"no call could succeed, since {error.cause}") from None
            shape = shapes[0] if shapes else unknown_shape(node.out)
            site = Site(node.op, node, builder, shape, values, used, self.convert, self.prepare)
            if not isinstance(node.op, Branch | Defer | Force):  # whose inputs may be thunks
                size = size_from(node, inputs)
            made = builder.constant(size, node.out.dtype) if isinstance(size, int) else _made(site, inputs)
        except Unwritable as reason:
            tensors = [x for x in inputs if isinstance(x, Value)]
            made = builder.refuse(tensors, [x.dtype for x in node.outputs], reason.about(node))
        if isinstance(node.op, Defer):
            return [made]
        for sizes in must_agree(node, inputs) if always_runs else ():
            for number in (n for n in sizes if isinstance(n, int)):
                self.pinned |= {n: number for n in sizes if not isinstance(n, int)}

        results: list[Value | None] = []
        for x, value in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
            if value is not None:  # a loop leaves out what is not used
                assert value.dtype == x.dtype, f"{node.op} was written as {value.dtype}, not {x.dtype}"
                shape = shapes[x.index] if shapes else value.shape or unknown_shape(x)
                self._note_lengths(value := replace(value, shape=shape, size=size))
            results.append(value)
        return results

    def _note_lengths(self, x: Value) -> None:
        for axis, size in enumerate(x.dims):
            if not isinstance(size, int) and not self.builder.recall(size):
                self.builder.remember(size, (x, axis))


def _made(site: Site[Any], inputs: Sequence[Value]) -> Any:
    """What an idiom takes the place of stays in the graph, until it is found to be unused."""
    for pattern, converter in IDIOMS:
        for bound in pattern.matches(site.node, lambda x: x.owner, {}):
            if result := converter(site, **bound):
                return result
    return converter_for(site.op)(site, *inputs)
