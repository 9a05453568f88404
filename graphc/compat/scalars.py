"""`theano.scalar`, as far as users' own scalar ops need it, and `Elemwise`, which applies one to tensors.

Their `grad` is given tensors, on which the arithmetic of scalars reads the same.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import graphc
import graphc.tensor as T
from graphc.graph.errors import CompileError, DeviceError, GraphTypeError
from graphc.graph.types import FLOATS, INTEGERS, TensorType, upcast
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Pointwise
from graphc.ops.python import NoGradient
from graphc.ops.shape import rebroadcast, sizes_of


@dataclass(frozen=True, eq=False)
class Scalar:
    """A scalar's type. It equals any tensor's of its dtype, so `x.type in float_types` serves both."""

    dtype: str

    def __eq__(self, other: object) -> bool:
        return self.dtype == getattr(other, "dtype", None)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __str__(self) -> str:
        return self.dtype

    def __call__(self, name: str | None = None) -> Variable:
        return TensorType(self.dtype, ())(name)

    def dtype_specs(self) -> tuple[type, str]:
        return np.dtype(self.dtype).type, f"npy_{self.dtype}"


TYPES = {dtype: Scalar(dtype) for dtype in ("bool", *INTEGERS, "float16", "float32", "float64")}
KINDS = {
    "complex_types": (),
    "int_types": tuple(t for name, t in TYPES.items() if name.startswith("int")),
    "uint_types": tuple(t for name, t in TYPES.items() if name.startswith("uint")),
    **dict.fromkeys(("float_types", "continuous_types"), tuple(t for n, t in TYPES.items() if n in FLOATS)),
    "integer_types": tuple(map(TYPES.get, INTEGERS)),
    "discrete_types": tuple(map(TYPES.get, ("bool", *INTEGERS))),
    "all_types": tuple(TYPES.values()),
}


def same_out(*types: Scalar) -> list[Scalar]:
    return [types[0]]


def upcast_out(*types: Scalar) -> list[Scalar]:
    return [Scalar(upcast(*(t.dtype for t in types)))]


def upgrade_to_float(*types: Scalar) -> list[Scalar]:
    return upcast_out(*types, Scalar("float32"))


def float_out(*types: Scalar) -> list[Scalar]:
    return [Scalar("float64")]


def int_out(*types: Scalar) -> list[Scalar]:
    return [Scalar("int64")]


class ScalarOp:
    """Define `impl`, `c_code` or both; and for gradients `grad` or `L_op`."""

    nin, nout = -1, 1

    def __init__(self, output_types_preference: Any = None, name: str | None = None) -> None:
        self.name = name
        if output_types_preference:
            self.output_types_preference = output_types_preference

    def output_types(self, types: Sequence[Scalar]) -> Sequence[Scalar]:
        if not (preference := getattr(self, "output_types_preference", None)):
            raise GraphTypeError(f"{self} needs the type of its output: pass it one such as same_out")
        return list(preference(*types))

    def impl(self, *inputs: Any) -> Any:
        raise NotImplementedError(f"{self} has neither impl nor c_code that graphc can use")

    def c_code(self, node: Any, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        raise NotImplementedError

    def grad(self, inputs: Any, output_gradients: Any) -> Sequence[Any]:
        return [NoGradient(f"{self} has no gradient")] * len(inputs)

    def L_op(self, inputs: Any, outputs: Any, output_gradients: Any) -> Sequence[Any]:
        return self.grad(inputs, output_gradients)

    def __call__(self, *inputs: Any) -> Any:
        return Elemwise(self)(*inputs)

    def __str__(self) -> str:
        return getattr(self, "name", None) or type(self).__name__


class UnaryScalarOp(ScalarOp):
    nin = 1


class BinaryScalarOp(ScalarOp):
    nin = 2


class _AnyPointwise(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Pointwise) or super().__instancecheck__(instance)


class Elemwise(metaclass=_AnyPointwise):
    """Every elementwise op of graphc's counts as an instance."""

    def __init__(
        self, scalar_op: Any, inplace_pattern: Any = None, name: str | None = None, **_: Any
    ) -> None:
        self.scalar_op, self.name = scalar_op, name

    def __call__(self, *inputs: Any) -> Any:
        if not isinstance(op := self.scalar_op, ScalarOp):  # theano.scalar's own are graphc.tensor's
            return op(*inputs)
        if op.nin not in (-1, len(inputs)):
            raise GraphTypeError(f"{op} takes {op.nin} arguments, got {len(inputs)}")
        tensors = list(map(T.as_tensor_variable, inputs))
        if len(tensors) > 1:
            model = T.add(*tensors)
            tensors = [rebroadcast(T.alloc(x, *sizes_of(model)), model.broadcastable) for x in tensors]
        return _OnTensors(op, tuple(x.dtype for x in tensors))(*tensors)


class _OnTensors(graphc.Op):
    """For tensors of one shape. As in Theano, the op's C is preferred to its Python."""

    __props__ = ("scalar_op", "dtypes")

    def __init__(self, scalar_op: ScalarOp, dtypes: tuple[str, ...]) -> None:
        self.scalar_op, self.dtypes = scalar_op, dtypes
        self.results = [t.dtype for t in scalar_op.output_types([*map(Scalar, dtypes)])]
        self.code = _c_code(scalar_op, dtypes, self.results)
        if self.code and type(scalar_op).impl is not ScalarOp.impl:
            try:  # Theano compiled it as C++, among NumPy's headers
                _compiled(self)(*(np.ones(2, dtype) for dtype in dtypes))
            except (CompileError, DeviceError):
                self.code = ""

    @property
    def c_template(self) -> Path | None:  # type: ignore[override]
        return Path(__file__).with_name("templates") / "scalar_op.j2" if self.code else None

    cuda_template = c_template

    def make_node(self, *inputs: Any) -> Apply:
        return graphc.Apply(self, inputs, [inputs[0].type.clone(dtype=dtype)() for dtype in self.results])

    def perform(self, node: Any, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        if self.code and type(self.scalar_op).impl is ScalarOp.impl:
            results = [flat.reshape(inputs[0].shape) for flat in _compiled(self)(*map(np.ravel, inputs))]
        else:
            found = np.vectorize(self.scalar_op.impl, self.results)(*inputs)
            results = found if len(self.results) > 1 else [found]
        for cell, result in zip(output_storage, results, strict=True):
            cell[0] = result

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        terms = self.scalar_op.L_op(inputs, outputs, output_grads)
        return [
            term if term is None or isinstance(term, NoGradient) else T.fill(x, term)
            for x, term in zip(inputs, terms, strict=True)
        ]

    def __str__(self) -> str:
        return str(self.scalar_op)


def _c_code(op: ScalarOp, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    """Nothing, if it has none for these dtypes, can fail, or needs functions of its own beside it."""
    sides = [
        [SimpleNamespace(type=Scalar(dtype), dtype=dtype) for dtype in side] for side in (inputs, outputs)
    ]
    names = [[f"{letter}{n}" for n in range(len(side))] for letter, side in zip("xz", sides, strict=True)]
    if not any(hasattr(op, method) for method in ("c_support_code", "c_support_code_apply")):
        with suppress(NotImplementedError, KeyError):  # of `sub["fail"]`
            node = SimpleNamespace(op=op, inputs=sides[0], outputs=sides[1])
            return _in_c(op.c_code(node, "op", names[0], names[1], {}))
    return ""


def _in_c(code: str) -> str:
    """The commonest C++ and NumPy in such code. The template defines the macros."""
    code = re.sub(r"\bstd::|\bnpy_(?=(?!u?int|float|bool)\w+\()", "", code)
    code = re.sub(r"\b(float|double|int|npy_\w+)\(", r"(\1)(", code)
    return re.sub(r"\b(abs|min|max)\(", r"scalar_\1(", code)


@cache
def _compiled(op: _OnTensors) -> Callable[..., list[Any]]:
    """For NumPy's turns, when an op has only C."""
    vectors = [TensorType(dtype, [False])() for dtype in op.dtypes]
    outputs = op(*vectors, return_list=True)
    return graphc.function(vectors, outputs, mode=graphc.Mode(), device="cpu", profile=False)
