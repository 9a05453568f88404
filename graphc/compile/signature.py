"""A function's parameters, and matching a call's arguments to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from graphc.compile.borrowing import borrowed
from graphc.graph.errors import GraphTypeError
from graphc.graph.report import counted
from graphc.graph.shared import Storage
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.runtime.foreign import foreign


@dataclass
class In:
    """An input with options. `value` is its default, which `update` replaces after each call.

    `mutable` and `borrow` are Theano's permissions to reuse the argument's memory; graphc never does.
    `autoname` and `implicit` have no effect either.
    """

    variable: Variable
    name: str | None = None
    value: Any = None
    update: Variable | None = None
    mutable: bool | None = None
    strict: bool = False
    allow_downcast: bool | None = None
    autoname: bool = True
    implicit: bool | None = None
    borrow: bool | None = None


@dataclass
class Out:
    """An output. `borrow` permits a result that a later call overwrites; graphc never returns one."""

    variable: Variable
    borrow: bool = False


class Signature:
    opencl_device = "opencl"  # that the latest PyOpenCL argument was on

    def __init__(self, inputs: Sequence[In], function_name: str) -> None:
        self.inputs, self._function = inputs, function_name
        self._names = [spec.name or spec.variable.name for spec in inputs]
        types = [spec.variable.type for spec in inputs]
        # The dtype and rank of an array that needs no further look.
        self._plain = [(np.dtype(t.dtype), None if any(t.broadcastable) else t.ndim) for t in types]
        self.defaults = [
            None if s.value is None else self.convert(i, s.value).copy() for i, s in enumerate(inputs)
        ]

    def match(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """One argument per input, in order."""
        count = len(self.inputs)
        if len(args) == count and not kwargs:
            return args
        if len(args) > count:
            labels = ", ".join(name or str(i) for i, name in enumerate(self._names))
            raise self._error(f"takes {counted(count, 'argument')} ({labels}), got {len(args)}")
        given = dict(enumerate(args))
        for name, value in kwargs.items():
            if (position := self.position(name)) in given:
                raise self._error(f"got {self._label(position)} twice")
            given[position] = value
        if missing := [i for i in range(count) if i not in given and self.defaults[i] is None]:
            raise self._error("is missing " + ", ".join(map(self._label, missing)))
        return [given.get(i, default) for i, default in enumerate(self.defaults)]

    def arrays(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Array | Storage]:
        plain = self._plain
        values = list(self.match(args, kwargs) if kwargs or len(args) != len(plain) else args)
        for position, value in enumerate(values):
            dtype, ndim = plain[position]
            if type(value) is not np.ndarray or value.dtype != dtype or value.ndim != ndim:
                values[position] = self._taken(position, value)
        return values

    def _taken(self, position: int, value: Any) -> Array | Storage:
        spec = self.inputs[position]
        wanted = spec.variable.type
        try:
            if not (array := foreign(value)):
                return wanted.filter(value, spec.strict, spec.allow_downcast)
            wanted.check_shape(array.shape)
            wanted.filter(np.zeros((1,) * wanted.ndim, array.dtype), spec.strict, spec.allow_downcast)
        except GraphTypeError as error:
            raise self._about(position, error) from None
        if array.kind == "opencl":
            self.opencl_device = array.device_name()
        return borrowed(array, wanted.dtype)

    def position(self, name: str) -> int:
        if self._names.count(name) != 1:
            raise self._error(f"has {'several inputs' if name in self._names else 'no input'} named `{name}`")
        return self._names.index(name)

    def convert(self, position: int, value: Any) -> Array:
        spec = self.inputs[position]
        try:
            return spec.variable.type.filter(value, spec.strict, spec.allow_downcast)
        except GraphTypeError as error:
            raise self._about(position, error) from None

    def shape(self, position: int, sizes: tuple[Any, ...]) -> tuple[int, ...]:
        """`sizes`, checked as the shape of an argument."""
        if not all(isinstance(size, Integral) and int(size) >= 0 for size in sizes):
            raise self._error(f"got the tuple {sizes} for {self._label(position)}, which is not a shape")
        outline = np.broadcast_to(np.zeros((), self.inputs[position].variable.dtype), sizes)
        return self.convert(position, outline).shape

    def _label(self, position: int) -> str:
        name = self._names[position]
        return f"argument {position}" + (f" (`{name}`)" if name else "")

    def _about(self, position: int, error: GraphTypeError) -> GraphTypeError:
        return GraphTypeError(f"{self._label(position)} of {self._function}: {error}")

    def _error(self, complaint: str) -> GraphTypeError:
        return GraphTypeError(f"{self._function} {complaint}")
