"""A table of a model's layers, with their shapes, parameters and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.compile.function import function
from graphc.graph.errors import GraphError
from graphc.graph.evaluate import needs_values
from graphc.graph.shapes import ShapeAnalysis
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import concrete
from graphc.graph.traversal import leaves, toposort
from graphc.graph.types import TensorType
from graphc.graph.variable import Variable
from graphc.nn.module import Module, Parameter, observed
from graphc.plan.cost import flops
from graphc.tensor.random.base import without_trace


@dataclass(frozen=True)
class SummaryRow:
    name: str
    kind: str
    shape: tuple[int, ...]  # of its first output
    parameters: int
    flops: int


@dataclass(frozen=True, repr=False)
class Summary:
    """FLOPs are those of the forward pass: two for each multiply-add of a product or convolution."""

    layers: tuple[SummaryRow, ...]
    parameters: int
    flops: int
    frozen: int = 0  # of the parameters

    def __repr__(self) -> str:
        rows = [
            ("Layer", "Kind", "Output", "Parameters", "FLOPs"),
            *((x.name, x.kind, str(x.shape), f"{x.parameters:,}", f"{x.flops:,}") for x in self.layers),
            ("Total", "", "", f"{self.parameters:,}", f"{self.flops:,}"),
        ]
        if self.frozen:
            rows.append(("Trainable", "", "", f"{self.parameters - self.frozen:,}", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths, strict=True))
            for row in rows
        ]
        rule, end = "-" * len(lines[0]), 1 + len(self.layers)
        return "\n".join([lines[0], rule, *lines[1:end], rule, *lines[end:]])


def _variables(value: Any) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _variables(item)


def _count(module: Module, nested: bool) -> int:
    held = module.parameters() if nested else [x for _, x in module.members() if isinstance(x, Parameter)]
    return sum(math.prod(x.storage.shape) for x in held)


def summary(model: Module, *inputs: Any) -> Summary:
    """Each input is an example array, or the shape of a float32 one with its batch axis. Nothing is run."""
    arrays = [np.broadcast_to(np.float32(0), x) if isinstance(x, tuple) else np.asarray(x) for x in inputs]
    given = {TensorType(x.dtype, (False,) * x.ndim)("input"): x for x in arrays}
    calls: list[tuple[Module, set[Variable], list[Variable]]] = []

    def record(module: Module, arguments: Any, result: Any) -> None:
        calls.append((module, set(_variables(arguments)), list(_variables(result))))

    with observed(record), without_trace():
        outputs = list(_variables(model(*given)))
    everything = [x for _, _, results in calls for x in results]
    if waiting := [node.op for node in toposort(everything) if node.op.on_host]:
        raise GraphError(
            f"the shapes after {waiting[0]} are only known by running it, so there is no summary"
        )
    # Planning raises a shape error with its full report.
    function(list(given), everything, on_unused_input="ignore", device="numpy").plan(*arrays)

    shared = {x: x.storage.host() for x in leaves(everything) if isinstance(x, SharedVariable)}
    values = dict([*given.items(), *shared.items()])
    analysis = ShapeAnalysis(list(values), everything)
    sizes = tuple(n for x in values.values() for n in x.shape)
    shapes = analysis.infer(analysis.free_sizes(sizes, values.__getitem__))
    names = {id(module): name for name, module in model.named_modules().items()}
    layers = [
        SummaryRow(
            names.get(id(module), ""),
            type(module).__name__,
            concrete(shapes.of[results[0]]),
            _count(module, nested=False),
            flops(toposort(results, arguments, needs_values), shapes),
        )
        for module, arguments, results in calls
        if results and (len(module.named_modules()) == 1 or _count(module, nested=False))
    ]
    frozen = sum(math.prod(x.storage.shape) for x in model.parameters() if not x.requires_grad)
    return Summary(
        tuple(layers), _count(model, nested=True), flops(toposort(outputs, (), needs_values), shapes), frozen
    )
