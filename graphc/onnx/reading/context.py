"""The table of converters, and what one may ask about its node.

A converter takes the node's inputs by position and its attributes by name. So one parameter serves a setting
that a later opset made an input, and an attribute that it does not name is refused and not ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx

from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.onnx.errors import UnsupportedError
from graphc.onnx.reading.broadcasting import Broadcasting
from graphc.onnx.reading.facts import Facts, fixed_size
from graphc.ops.elemwise import cast
from graphc.ops.shape import size_of
from graphc.tensor.random import MRG_RandomStreams

Value: TypeAlias = Variable | list[Variable] | None  # a tensor, a sequence, or an empty optional
Setting: TypeAlias = Any  # an attribute's value, or an input
Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """The function gives one value, or a tuple of them. Their dtypes are then made those that ONNX infers."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class NotFixedError(UnsupportedError):
    """Something that the graph's form depends on is known only at a call."""

    def __init__(self, what: str, variable: Variable) -> None:
        super().__init__(
            f"{what} must be known when the graph is built, but depends on the model's inputs. "
            "Pass such an input as an array, or flag an axis that has length 1 with addbroadcast."
        )
        self.variable = variable


@dataclass(frozen=True)
class Context:
    node: onnx.NodeProto
    version: int  # of the opset
    facts: Facts
    broadcasting: Broadcasting
    streams: MRG_RandomStreams
    subgraph: Callable[[onnx.GraphProto, Sequence[Value]], list[Any]]

    def wants(self, output: int) -> bool:
        return any(self.node.output[output:])

    def aligned(self, *tensors: Variable) -> list[Variable]:
        return self.broadcasting.aligned(tensors)

    def sizes(self, x: Variable) -> list[Variable]:
        return self.facts.sizes_of(x)

    def known(self, x: Setting) -> Array | None:
        return self.facts.value(x) if isinstance(x, Variable) else np.asarray(x)

    def fixed(self, x: Setting, what: str) -> Array:
        if (value := self.known(x)) is None:
            raise NotFixedError(what, x)
        return value

    def number(self, x: Setting, what: str) -> Any:
        return self.fixed(x, what).item()

    def axes(self, x: Setting) -> list[int]:
        is_empty = x is None or (isinstance(x, Variable) and self.facts.shape(x) == (0,))
        return [] if is_empty else [int(axis) for axis in self.fixed(x, "the axes").flat]

    def length(self, x: Variable, axis: int, what: str) -> int:
        if not isinstance(size := self.facts.shape(x)[axis], int):
            raise NotFixedError(what, size_of(x, axis % x.ndim))
        return size

    def scalar(self, x: Variable) -> Variable:
        """Exporters often give a vector of one element where a scalar is due."""
        return self.facts.settled(x.reshape(()) if x.ndim else x)

    def entries(self, x: Setting) -> list[Variable]:
        """The int64 scalars of a vector such as a shape."""
        if not isinstance(x, Variable):
            return list(map(fixed_size, x))
        if (cells := self.facts.cells(x)) is not None:
            return list(cells.flat)
        vector = cast(x.flatten(), "int64")
        return [vector[n] for n in range(self.length(vector, 0, "the length of a shape"))]
