"""Reading and checking an ONNX file, and taking its weights out."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from graphc.graph.report import counted
from graphc.graph.types import Array
from graphc.onnx.errors import FormatError, UnsupportedError
from graphc.onnx.reading.context import CONVERTERS
from graphc.onnx.reading.graphs import has_body, schema_of
from graphc.onnx.reading.protos import (
    DTYPES,
    densified,
    graphs_in,
    is_standard,
    label_of,
    nodes_in,
    type_name,
)
from graphc.onnx.writing.serialising import CONSTANT_MARK

_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_DAMAGE = (DecodeError, onnx.checker.ValidationError, ValueError, RuntimeError, UnicodeError)


class Contents(NamedTuple):
    name: str
    graph: onnx.GraphProto  # with no functions, and without its initializers
    version: int
    initializers: dict[str, Array]
    trains: dict[str, bool]  # of the initializers whose exporter says so


def read(source: str | os.PathLike[str] | onnx.ModelProto) -> Contents:
    name = "the model" if isinstance(source, onnx.ModelProto) else os.path.basename(source)
    try:
        model, folder = _opened(source)
        version = _opset(model)
        if any(_lacking_types(model.graph)):  # such tensors may not even be readable
            _refuse(name, model, version)

        initializers = {t.name: numpy_helper.to_array(t, folder) for t in model.graph.initializer}
        if len(initializers) < len(model.graph.initializer):
            raise ValueError("two initializers have one name")
        initializers |= {t.values.name: densified(t) for t in model.graph.sparse_initializer}
        trains = dict(_marks(model.graph))
        _declare_as_inputs(model.graph, initializers)
        onnx.load_external_data_for_model(model, folder)  # of attributes and subgraphs
        _check(model)
        model = onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model
    except UnsupportedError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"{name} is not a valid ONNX model: {error}") from None
    _refuse(name, model, version)
    graph = onnx.GraphProto(name=model.graph.name, node=model.graph.node, output=model.graph.output)
    graph.input.extend(x for x in model.graph.input if x.name not in initializers)
    return Contents(name, graph, version, initializers, trains)


def _opened(source: str | os.PathLike[str] | onnx.ModelProto) -> tuple[onnx.ModelProto, str]:
    if not isinstance(source, onnx.ModelProto):
        folder = os.path.dirname(os.path.abspath(source))
        return onnx.load(source, "protobuf", load_external_data=False), folder
    model = onnx.ModelProto()
    model.CopyFrom(source)
    return model, ""


def _opset(model: onnx.ModelProto) -> int:
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    newest = onnx.defs.onnx_opset_version()
    version: int = next((own.version for own in model.opset_import if is_standard(own.domain)), newest)
    if version > newest:
        raise UnsupportedError(
            f"the model has opset {version}, but the installed onnx package knows {newest}"
        )
    return version


def _marks(graph: onnx.GraphProto) -> Iterator[tuple[str, bool]]:
    yield from ((t.name, False) for t in graph.initializer if t.doc_string == CONSTANT_MARK)
    for x in (*graph.input, *graph.value_info):
        yield from ((x.name, p.value == "PARAMETER") for p in x.metadata_props if p.key == _TORCH_KIND)


def _declare_as_inputs(graph: onnx.GraphProto, initializers: dict[str, Array]) -> None:
    """The checker and the inliner copy the whole model, and cannot take one of over 2 GB."""
    listed = {x.name for x in graph.input}
    graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in initializers.items()
        if name not in listed
    )
    del graph.initializer[:], graph.sparse_initializer[:]


def _check(model: onnx.ModelProto) -> None:
    """Runtimes take inputs and outputs whose rank is left out, though the checker does not."""
    checked = onnx.ModelProto()
    checked.CopyFrom(model)
    for x in (*checked.graph.input, *checked.graph.output):
        if x.type.WhichOneof("value") in (None, "tensor_type"):
            x.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    for node in nodes_in(checked.graph):
        if is_standard(node.domain) and not onnx.defs.has(node.op_type):
            node.domain = "unknown"  # so that it is listed with the other ops that are lacking
    checked.opset_import.append(helper.make_opsetid("unknown", 1))
    onnx.checker.check_model(checked)


def _lacking_types(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    for x in (*graph.input, *graph.output):
        if (kind := x.type.WhichOneof("value")) not in (None, "tensor_type"):
            yield f"an input or output that is a {kind.removesuffix('_type')}", x.name
        elif kind and x.type.tensor_type.elem_type not in DTYPES:
            yield type_name(x.type.tensor_type.elem_type), x.name
    for own in graphs_in(graph):
        yield from ((type_name(t.data_type), t.name) for t in own.initializer if t.data_type not in DTYPES)


def _lacking_ops(graph: onnx.GraphProto, version: int) -> Iterator[tuple[str, str]]:
    for node in nodes_in(graph):
        if not is_standard(node.domain):
            yield f"the op {node.domain}.{node.op_type}", label_of(node)
        elif not onnx.defs.has(node.op_type, version) or not (
            node.op_type in CONVERTERS or has_body(schema_of(node.op_type, version))
        ):
            yield f"the op {node.op_type}", label_of(node)


def _refuse(name: str, model: onnx.ModelProto, version: int) -> None:
    """If anything is lacking."""
    places = defaultdict(list)
    for what, place in (*_lacking_types(model.graph), *_lacking_ops(model.graph, version)):
        places[what].append(place)
    if places:
        lines = [
            f"  {what}: {counted(len(at), 'use')}, such as {at[0]}" for what, at in sorted(places.items())
        ]
        raise UnsupportedError("\n".join([f"{name} needs what graphc does not have:", *lines]))
