"""Lazy choice."""

from __future__ import annotations

from dataclasses import field

from graphc.graph.op import Op
from graphc.graph.types import TensorType
from graphc.graph.variable import Variable

THUNK = TensorType("bool", ())  # only `Force` reads it


class IfElse(Op):
    """(bool scalar, a, b) -> a or b, of one type. What only the other one needs is not computed.

    Both sides are ordinary inputs, so substitution and gradients see the whole graph. `function` moves
    them into a `Branch`.
    """

    on_host = True
    takes_half = True

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        return a


class Branch(Op, eq=False):
    """(bool scalar, *arguments) -> one of two lists of results, computed from `parameters`."""

    parameters: tuple[Variable, ...]
    if_true: tuple[Variable, ...]
    if_false: tuple[Variable, ...]
    on_host = True
    takes_half = True

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return [result.type for result in self.if_true]

    def __str__(self) -> str:
        return "IfElse"


class Defer(Op, eq=False):
    """(*arguments) -> a thunk, which computes `results` from `parameters` when a `Force` first asks.

    It holds what several branches may need, so that it is computed at most once.
    """

    parameters: tuple[Variable, ...]
    results: tuple[Variable, ...]
    on_host = True
    takes_half = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return THUNK

    def __str__(self) -> str:
        return self.name


class Force(Op):
    """A thunk -> one of its results."""

    number: int
    type: TensorType = field(repr=False)
    on_host = True
    takes_half = True

    def infer(self, thunk: TensorType) -> TensorType:
        return self.type
