"""From a finished graph to protobuf, and to the disk."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper

from graphc.files import replacing
from graphc.graph.types import Array, numpy_dtype
from graphc.onnx.writing.builder import Graph, Value

OPSET, IR_VERSION = 18, 8  # the first with bitwise ops: ONNX 1.13, of 2022
LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the tensors' names and shapes
_LEAST_EXTERNAL = 1024  # bytes. Shape inference has to read the small tensors.
CONSTANT_MARK = "constant"  # the doc string of an initializer that is not for training
_ALIGNMENT = 4096  # so that a runtime can map the data


def write(
    path: str,
    name: str,
    graph: Graph,
    weights: Mapping[str, Array],
    constants: Container[str],
    labels: Mapping[Any, Any],
) -> None:
    """`labels` has a name or a number for the symbols in the shapes of the graph's inputs and outputs."""
    model = helper.make_model(
        _graph(graph, name, labels),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="graphc",
    )
    is_large = model.ByteSize() + sum(array.nbytes for array in weights.values()) > LARGEST_FILE
    with ExitStack() as stack:  # neither file is replaced until both are whole
        temporary, data = stack.enter_context(replacing(path)), None
        if is_large:
            data = stack.enter_context(stack.enter_context(replacing(f"{path}.data")).open("wb"))
        for label, array in weights.items():
            tensor = model.graph.initializer.add(name=label, dims=array.shape, data_type=_code(array.dtype))
            tensor.doc_string = CONSTANT_MARK * (label in constants)
            if data and array.nbytes >= _LEAST_EXTERNAL:
                _store_outside(tensor, array, data, f"{Path(path).name}.data")
            else:
                tensor.raw_data = array.tobytes()
        temporary.write_bytes(model.SerializeToString())


def _store_outside(tensor: onnx.TensorProto, array: Array, data: BinaryIO, location: str) -> None:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", data.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    data.write(np.ascontiguousarray(array).reshape(-1).view("uint8").data)


def _code(dtype: np.dtype[Any]) -> int:
    return onnx.TensorProto.BFLOAT16 if dtype.name == "bfloat16" else helper.np_dtype_to_tensor_dtype(dtype)


def _graph(graph: Graph, name: str, labels: Mapping[Any, Any]) -> onnx.GraphProto:
    def attribute(value: Any, key: str) -> Any:
        if isinstance(value, Graph):
            return _graph(value, key, {})
        return _code(value) if isinstance(value, np.dtype) else value

    def described(x: Value) -> onnx.ValueInfoProto:
        shape = None if x.shape is None else [n if isinstance(n, int) else labels.get(n) for n in x.shape]
        return helper.make_tensor_value_info(x.name, _code(numpy_dtype(x.dtype)), shape)

    nodes = [
        helper.make_node(
            node.op,
            node.inputs,
            node.outputs,
            node.outputs[0],
            **{key: attribute(value, key) for key, value in node.attributes.items()},
        )
        for node in graph.nodes
    ]
    return helper.make_graph(nodes, name, [*map(described, graph.inputs)], [*map(described, graph.outputs)])
