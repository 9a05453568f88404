"""Plain values from ONNX's messages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, numpy_dtype
from graphc.graph.variable import Variable
from graphc.onnx.errors import UnsupportedError

DTYPES: dict[int, str] = {helper.np_dtype_to_tensor_dtype(numpy_dtype(name)): name for name in DTYPE_TABLE}
_CODES = {name: code for code, name in DTYPES.items()}


def type_name(code: int) -> str:
    known = code in onnx.TensorProto.DataType.values()
    return f"the type {onnx.TensorProto.DataType.Name(code).lower() if known else code}"


def dtype_of(code: int) -> str:
    if code not in DTYPES:
        raise UnsupportedError(f"graphc does not have {type_name(code)}")
    return DTYPES[code]


def type_of(x: Variable | list[Variable] | None, shape: Shape | None = None) -> onnx.TypeProto:
    if isinstance(x, Variable):
        sizes = [size if isinstance(size, int) else None for size in shape or [None] * x.ndim]
        return helper.make_tensor_type_proto(_CODES[x.dtype], sizes)
    return helper.make_sequence_type_proto(type_of(x[0])) if x else onnx.TypeProto()


def is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """It, and those of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for own in graphs_in(graph) for node in own.node)


def label_of(node: onnx.NodeProto) -> str:
    """A node need not have a name, but its first output is unique."""
    return node.name or next(filter(None, node.output), "")


def densified(tensor: onnx.SparseTensorProto) -> Array:
    values, places = numpy_helper.to_array(tensor.values), numpy_helper.to_array(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    np.put(dense, places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape), values)
    return dense


def value_of(attribute: onnx.AttributeProto) -> Any:
    match value := helper.get_attribute_value(attribute):
        case bytes():
            return value.decode()
        case [bytes(), *_]:
            return [text.decode() for text in value]
        case onnx.TensorProto():
            return numpy_helper.to_array(value)
        case onnx.SparseTensorProto():
            return densified(value)
    return value
