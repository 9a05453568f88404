"""Which of a file's initializers are for training. Unless the exporter says, it goes by how they are used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from graphc.graph.shared import SharedVariable, shared
from graphc.graph.types import FLOATS, Array
from graphc.graph.variable import Constant, Variable
from graphc.nn.module import Parameter
from graphc.onnx.reading.graphs import schema_of
from graphc.onnx.reading.protos import nodes_in

_Use = tuple[str, int]  # an op, and which of its inputs

_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}
# Besides the inputs that ONNX itself marks as not differentiable.
_SETTINGS = {
    *(("Pow", 1), ("Upsample", 1), ("RoiAlign", 1), ("QuantizeLinear", 1), ("DequantizeLinear", 1)),
    *(("RotaryEmbedding", 1), ("RotaryEmbedding", 2), ("Attention", 3)),
    *((op, n) for op in ("Resize", "Clip", "Pad", "QLinearConv", "QLinearMatMul") for n in range(1, 8)),
}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "BatchNormalization", "InstanceNormalization")
_PASSING = ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Slice")
_MASK = 1e30  # no weight is as large; exporters fold a mask into the lowest float, or -inf


def variables(
    graph: onnx.GraphProto, version: int, initializers: Mapping[str, Array], trains: Mapping[str, bool]
) -> dict[str, Variable]:
    """Parameters, shared statistics and constants. It takes the nodes that only copy one out of `graph`."""
    arrays = dict(initializers)
    # PyTorch stores equal weights once, such as two biases of zeros. They must not train as one.
    for node in [node for node in graph.node if node.op_type == "Identity" and node.input[0] in initializers]:
        arrays[node.output[0]] = arrays[node.input[0]]
        graph.node.remove(node)
    uses: dict[str, list[_Use]] = defaultdict(list)
    for node in reversed(list(nodes_in(graph))):
        for position, name in enumerate(node.input):
            passes_on = node.op_type == "Concat" or (node.op_type in _PASSING and not position)
            uses[name] += uses[node.output[0]] if passes_on else [(node.op_type, position)]
    return {name: _variable(name, x, uses[name], version, trains.get(name)) for name, x in arrays.items()}


def _variable(name: str, x: Array, uses: Sequence[_Use], version: int, trains: bool | None) -> Variable:
    if trains and x.dtype.name in FLOATS:
        return Parameter(x, name=name)
    if not _STATISTICS.isdisjoint(uses):
        return shared(x, name, allow_downcast=True)
    is_layers = name.endswith(("weight", "bias")) or any(op in _LAYERS for op, _ in uses)
    is_weight = x.dtype.name in FLOATS and x.size > (0 if is_layers else 1) and not _is_mask(x)
    if is_weight and trains is None and not any(_settings_among(uses, version)):
        return Parameter(x, name=name)
    return Constant(x, name)


def _is_mask(x: Array) -> bool:
    return float(x.min()) <= (float(np.finfo("float16").min) if x.dtype == "float16" else -_MASK)


def _settings_among(uses: Sequence[_Use], version: int) -> Iterator[bool]:
    fixed = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
    for op, position in uses:
        formal = schema_of(op, version).inputs[position : position + 1]
        is_marked = position > 0 and any(own.differentiation_category == fixed for own in formal)
        yield (op, position) in _SETTINGS or (
            is_marked and op not in ("CastLike", "Equal", "Less", "Greater")
        )


def state_of(held: Mapping[str, Variable]) -> Iterator[tuple[str, SharedVariable]]:
    return ((name, x) for name, x in held.items() if isinstance(x, SharedVariable))
