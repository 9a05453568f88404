"""Building an ONNX graph, node by node."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import onnx
import onnx.inliner
from onnx import helper, numpy_helper
from onnx.shape_inference import InferenceError, infer_node_outputs

from graphc.graph import origin
from graphc.graph.errors import GraphError
from graphc.graph.scopes import Path
from graphc.graph.variable import Constant, Variable
from graphc.onnx.errors import FormatError, UnsupportedError
from graphc.onnx.reading import operators  # noqa: F401  # which fills the table
from graphc.onnx.reading.broadcasting import Broadcasting
from graphc.onnx.reading.context import CONVERTERS, Context, Value
from graphc.onnx.reading.facts import Facts
from graphc.onnx.reading.protos import dtype_of, label_of, type_of, value_of
from graphc.onnx.reading.scopes import path_of
from graphc.ops.elemwise import cast
from graphc.tensor.random import MRG_RandomStreams

_LOCAL = "graphc.local"
# A full optional is just its content here, and Resize's inference needs the values of its sizes.
_UNINFERRED = ("Optional", "OptionalGetElement", "OptionalHasElement", "Resize")


@cache
def schema_of(op_type: str, version: int) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, version)


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


@cache
def _settings(op_type: str, version: int) -> tuple[set[str], dict[str, Any]]:
    """The attributes that a converter takes, and the defaults that ONNX gives them."""
    taken = set(inspect.signature(CONVERTERS[op_type]).parameters)
    declared = schema_of(op_type, version).attributes.items()
    return taken, {
        name: value_of(a.default_value) for name, a in declared if a.default_value.name and name in taken
    }


class Builder:
    """For one call of a model."""

    def __init__(self, file: str, streams: MRG_RandomStreams) -> None:
        self.facts = Facts()
        self._file, self._streams, self._broadcasting = file, streams, Broadcasting(self.facts)
        self._caller = origin.current().frames[:1]
        self._root = origin.module_path()

    @contextmanager
    def at(self, place: str, kind: str, path: Path = ()) -> Iterator[None]:
        """What is built inside names that place in the file, and so do errors."""
        where = f"{self._file}, {place}"
        path = (*self._root, *path) if path else origin.module_path()
        try:
            with origin.within((origin.Frame(where, 0, kind), *self._caller), path):
                yield
        except GraphError as error:
            error.because(f"{where} ({kind}): {error.cause}")
            raise
        except (InferenceError, onnx.checker.ValidationError, ValueError, IndexError) as error:
            raise FormatError(f"{where} ({kind}): {error}") from error

    def graph(
        self, outer: Mapping[str, Value], version: int, graph: onnx.GraphProto, inputs: Sequence[Value]
    ) -> list[Value]:
        own: dict[str, Value] = {
            t.name: Constant(numpy_helper.to_array(t), t.name) for t in graph.initializer
        }
        if len(names := [x.name for x in graph.input if x.name not in own]) != len(inputs):
            raise FormatError(f"the graph {graph.name} takes {len(names)} inputs, but is given {len(inputs)}")
        scope = ChainMap(own | dict(zip(names, inputs, strict=True)), outer)  # type: ignore[arg-type]
        for node in graph.node:
            with self.at(f"node {label_of(node)}", node.op_type, path_of(node)):
                self._run(node, scope, version)
        return [scope[x.name] for x in graph.output]

    def _run(self, node: onnx.NodeProto, scope: ChainMap[str, Value], version: int) -> None:
        inputs = [scope[name] if name else None for name in node.input]
        convert = self._converted if node.op_type in CONVERTERS else self._expanded
        results = convert(node, inputs, scope, version)
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"graphc gives only {len(results)} of its {len(node.output)} outputs")
        for name, result in zip(node.output, results, strict=False):
            if name:
                scope[name] = self._settled(result, name, inputs)

    def _settled(self, x: Value, name: str, inputs: Sequence[Value]) -> Value:
        if not isinstance(x, Variable):
            return x and [self.facts.settled(item) for item in x]
        if (x := self.facts.settled(x)).owner and not x.name and all(x is not own for own in inputs):
            x.name = name
        return x

    def _converted(
        self, node: onnx.NodeProto, inputs: Sequence[Value], scope: Mapping[str, Value], version: int
    ) -> Sequence[Value]:
        (taken, defaults), given = (
            _settings(node.op_type, version),
            {a.name: value_of(a) for a in node.attribute},
        )
        if unknown := given.keys() - taken:
            raise UnsupportedError(f"graphc does not have its attribute {', '.join(sorted(unknown))}")
        dtypes = _output_dtypes(node, inputs, version)
        subgraph = partial(self.graph, scope, version)
        context = Context(node, version, self.facts, self._broadcasting, self._streams, subgraph)
        results = CONVERTERS[node.op_type](context, *inputs, **(defaults | given))
        named = zip(node.output, results if isinstance(results, tuple) else [results], strict=False)
        return [cast(x, dtypes[name]) if name in dtypes else x for name, x in named]

    def _expanded(
        self, node: onnx.NodeProto, inputs: Sequence[Value], scope: Mapping[str, Value], version: int
    ) -> Sequence[Value]:
        """By the function that ONNX defines the op with. Its nodes count as this one."""
        if not has_body(schema_of(node.op_type, version)):
            raise UnsupportedError(f"graphc does not have the op {node.op_type}")
        _output_dtypes(node, inputs, version)  # which checks it
        types = [type_of(x, self.facts.shape(x) if isinstance(x, Variable) else None) for x in inputs]
        nodes, body_version = _body(node, types, version)
        inner: ChainMap[str, Value] = ChainMap(dict(zip(node.input, inputs, strict=True)))
        for own in nodes:
            self._run(own, inner, body_version)
        return [inner.get(name) for name in node.output]


def _output_dtypes(node: onnx.NodeProto, inputs: Sequence[Value], version: int) -> dict[str, str]:
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    if any(a.HasField("g") for a in node.attribute) or not all(
        isinstance(x, Variable) for x in given.values()
    ):
        return {}
    if node.op_type in _UNINFERRED:
        return {}
    types = {name: type_of(x) for name, x in given.items()}
    opsets = [helper.make_opsetid("", version)]
    inferred = infer_node_outputs(schema_of(node.op_type, version), node, types, opset_imports=opsets)
    return {
        name: dtype_of(t.tensor_type.elem_type) for name, t in inferred.items() if t.tensor_type.elem_type
    }


def _body(
    node: onnx.NodeProto, types: Sequence[onnx.TypeProto], version: int
) -> tuple[Sequence[onnx.NodeProto], int]:
    schema: Any = schema_of(node.op_type, version)
    call, written = onnx.NodeProto(), {a.name for a in node.attribute}
    call.CopyFrom(node)
    call.attribute.extend(
        a.default_value
        for name, a in schema.attributes.items()
        if a.default_value.name and name not in written
    )
    versions = schema.all_function_opset_versions
    chosen = max((own for own in versions if own <= version), default=min(versions))
    if chosen in schema.context_dependent_function_opset_versions:
        texts = [own.SerializeToString() for own in types]
        text = schema.get_context_dependent_function_with_opset_version(
            chosen, call.SerializeToString(), texts
        )
    else:
        text = schema.get_function_with_opset_version(chosen)
    if not (function := onnx.FunctionProto.FromString(text)).node:
        raise UnsupportedError("ONNX has no function body for it with these types and attributes")
    function.domain = call.domain = _LOCAL
    outputs = [onnx.ValueInfoProto(name=name) for name in (*node.input, *node.output) if name]
    opsets = [*function.opset_import, helper.make_opsetid(_LOCAL, 1)]
    model = helper.make_model(
        helper.make_graph([call], "call", [], outputs), opset_imports=opsets, functions=[function]
    )
    body_version = next((own.version for own in function.opset_import if not own.domain), chosen)
    return onnx.inliner.inline_local_functions(model).graph.node, body_version
