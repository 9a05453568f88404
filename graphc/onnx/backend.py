"""ONNX's standard back-end interface, through which its test suite runs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from graphc.backends.devices import choose
from graphc.compile.function import Function, function
from graphc.graph.errors import DeviceError, GraphTypeError
from graphc.graph.traversal import leaves
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Constant, Variable
from graphc.onnx.errors import UnsupportedError
from graphc.onnx.reading.context import NotFixedError
from graphc.onnx.reading.model import Model, load
from graphc.settings import checked, config

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    """An input that decides a rank or an axis is compiled in, so each value of it gets its own function."""

    def __init__(self, model: Model, device: str) -> None:
        self._model, self._device = model, device
        self._fixed: set[str] = set()
        self._functions: dict[Hashable, Function] = {}

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        names = self._model.input_names
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise GraphTypeError(f"the model takes the inputs {names}, but got {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        if not (f := self._functions.get(self._key(arrays))):
            f = self._compiled(arrays)
            self._functions[self._key(arrays)] = f
        results = f(*(x for name, x in arrays.items() if name not in self._fixed))
        return base.namedtupledict("Outputs", self._model.output_names)(*results)

    def _key(self, arrays: Mapping[str, Array]) -> Hashable:
        return tuple(
            (name, x.dtype, (x.shape, x.tobytes()) if name in self._fixed else x.ndim)
            for name, x in arrays.items()
        )

    def _compiled(self, arrays: Mapping[str, Array]) -> Function:
        while True:
            inputs: dict[str, Variable] = {
                name: Constant(x) if name in self._fixed else TensorType(x.dtype, [False] * x.ndim)(name)
                for name, x in arrays.items()
            }
            free = {x: name for name, x in inputs.items() if name not in self._fixed}
            try:
                outputs = self._model(**inputs)
            except NotFixedError as error:
                if not (deciding := {free[x] for x in leaves([error.variable]) if x in free}):
                    raise
                self._fixed |= deciding
            else:
                listed = list(outputs) if isinstance(outputs, tuple) else [outputs]
                return function(list(free), listed, device=self._device, on_unused_input="ignore")


def _device(name: str) -> str:
    if name.upper() == "CPU":
        return "numpy" if config.device == "numpy" else "cpu"
    return checked("device", name.lower())


def supports_device(device: str) -> bool:
    """`device` is "CPU", "CUDA" or "CUDA:N"."""
    try:
        choose(_device(device))
    except (DeviceError, ValueError):
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    """Whether graphc has all of the model's ops and types."""
    try:
        load(model)
    except UnsupportedError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> Prepared:
    """An object whose `run` takes a list or a dict of arrays."""
    return Prepared(load(model), _device(device))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **_: Any) -> tuple[Any, ...]:
    """`prepare`, and one run."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **_: Any,
) -> tuple[Any, ...]:
    """One node, by default of the newest opset, on a list of arrays."""
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    graph = helper.make_graph([node], "node", declared, outputs)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device)
