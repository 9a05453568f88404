"""An ONNX model as a module."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import onnx

from graphc.compile.function import Function, function
from graphc.graph.errors import GraphTypeError
from graphc.graph.shared import SharedVariable
from graphc.graph.types import TensorType, upcast
from graphc.graph.variable import Constant, Variable
from graphc.nn.init import next_seed
from graphc.nn.module import Module
from graphc.onnx.reading import files, weights
from graphc.onnx.reading.facts import Facts, fixed_size
from graphc.onnx.reading.graphs import Builder
from graphc.onnx.reading.protos import dtype_of
from graphc.ops.elemwise import cast
from graphc.ops.shape import alloc, rebroadcast, size_of
from graphc.tensor.random import MRG_RandomStreams


def load(path: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    """The model in an ONNX file, or in a `ModelProto`. Its weights are parameters under the file's names."""
    return Model(files.read(path))


class Model(Module):
    """What `load` returns. It takes variables by position or by name. Several outputs are a tuple."""

    def __init__(self, contents: files.Contents) -> None:
        self._file, graph, self._version, initializers, trains = contents
        self._variables = weights.variables(graph, self._version, initializers, trains)
        self._graph = graph.SerializeToString()  # which pickles and copies as any bytes do
        self._streams = MRG_RandomStreams(next_seed())
        self.input_names = tuple(x.name for x in graph.input)
        self.output_names = tuple(x.name for x in graph.output)

    def members(self) -> Iterator[tuple[str, Module | SharedVariable]]:
        return weights.state_of(self._variables)

    def input_shapes(self) -> dict[str, tuple[int | str, ...]]:
        """As the file declares them. An axis that varies has its name, or "?"."""
        return {x.name: _shape(x) for x in self._parsed().input}

    def inputs(self) -> list[Variable]:
        """A new symbolic variable for each input."""
        declared = self._parsed().input
        if open_ranks := [x.name for x in declared if not x.type.tensor_type.HasField("shape")]:
            raise GraphTypeError(
                f"{self._file} gives no rank for {open_ranks}; call it on variables of your own"
            )
        return [TensorType(_dtype(x), [False] * len(_shape(x)))(x.name) for x in declared]

    def function(self, **options: Any) -> Function:
        """The model, compiled. The options are those of `graphc.function`."""
        inputs = self.inputs()
        outputs = self(*inputs)
        listed = list(outputs) if isinstance(outputs, tuple) else outputs
        return function(inputs, listed, **{"on_unused_input": "ignore", **options})

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        graph, given = self._parsed(), [*self.input_names[: len(inputs)], *named]
        if len(inputs) > len(self.input_names) or sorted(given) != sorted(self.input_names):
            got = f"{len(inputs)} by position" + (f", and {', '.join(named)}" if named else "")
            raise GraphTypeError(f"{self._file} takes the inputs {', '.join(self.input_names)}; got {got}")
        values = dict(zip(self.input_names, inputs, strict=False)) | named
        builder, admitted = Builder(self._file, self._streams), []
        for declared in graph.input:
            with builder.at(f"input {declared.name}", f"shape {_shape(declared)}".replace("'", "")):
                admitted.append(_admitted(values[declared.name], declared, builder.facts))
        held = {name: builder.facts.settled(x) for name, x in self._variables.items()}
        outputs = builder.graph(held, self._version, graph, admitted)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _parsed(self) -> onnx.GraphProto:
        graph: onnx.GraphProto = onnx.GraphProto.FromString(self._graph)
        return graph


def _dtype(declared: onnx.ValueInfoProto) -> str:
    return dtype_of(declared.type.tensor_type.elem_type)


def _shape(declared: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    """Some exporters write -1 for an axis that varies."""
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or "?"
        for axis in declared.type.tensor_type.shape.dim
    )


def _admitted(value: Any, declared: onnx.ValueInfoProto, facts: Facts) -> Variable:
    """The exporter may have built a fixed size into any node, so a call checks those that are declared."""
    dtype, shape = _dtype(declared), _shape(declared)
    has_rank = declared.type.tensor_type.HasField("shape")
    if not isinstance(x := value, Variable):
        x = Constant(TensorType(dtype, [False] * len(shape)).filter(value, allow_downcast=True))
    if upcast(x.dtype, dtype) != dtype:
        raise GraphTypeError(f"it is {dtype}, but `{x}` is {x.dtype}; cast that first")
    if not has_rank:
        return facts.settled(cast(x, dtype))
    if x.ndim != len(shape):
        raise GraphTypeError(f"it has {len(shape)} dimensions, but `{x}` has {x.ndim}")
    lengths = [
        size if isinstance(size, int) else own if isinstance(own, int) or size == "?" else facts.named(size)
        for size, own in zip(shape, facts.shape(x), strict=True)
    ]
    if tuple(lengths) == facts.shape(x):
        return facts.settled(cast(x, dtype))
    sizes = [fixed_size(n) if isinstance(n, int) else size_of(x, axis) for axis, n in enumerate(lengths)]
    checked = alloc(rebroadcast(cast(x, dtype), [False] * x.ndim), sizes)
    checked.name = x.name
    return facts.declare(checked, lengths)
