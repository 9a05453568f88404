"""The ops behind what users define: a Python function, and a gradient of their own for a subgraph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphc.graph.errors import GraphTypeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.types import FLOATS, Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.shape import filled_like


class DisconnectedType:
    """In an op's `grad`, `DisconnectedType()()` stands for an input that the outputs do not depend on."""

    def __call__(self) -> NoGradient:
        return NoGradient()


class NoGradient:
    """What a user's `grad` may return for an input: zero, or with a reason, an error if it is needed."""

    def __init__(self, reason: str = "") -> None:
        self.reason, self.type = reason, None if reason else DisconnectedType()


class Undefined(Op):
    """Stands for a gradient that does not exist. `grad` raises an error if it needs one."""

    reason: str
    takes_half = True

    def infer(self, x: TensorType) -> TensorType:
        return x


def _or_zeros(variables: Sequence[Variable], grads: Gradients) -> list[Variable]:
    pairs = zip(variables, grads, strict=True)
    return [g or filled_like(x, 0, x.dtype if x.dtype in FLOATS else "floatX") for x, g in pairs]


def _own_gradients(
    op: Any, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Gradients
) -> Gradients:
    results = op.L_op(list(inputs), list(outputs), _or_zeros(outputs, grads))
    results = [results] if isinstance(results, Variable) else list(results)
    if len(results) != len(inputs):
        raise ValueError(f"the grad of {op} returned {len(results)} terms for {len(inputs)} inputs")
    terms: list[Variable | None] = []
    for position, (x, term) in enumerate(zip(inputs, results, strict=True)):
        if isinstance(term, NoGradient):
            term = Undefined(term.reason)(x) if term.reason else None
        elif term is not None and not (isinstance(term, Variable) and term.ndim == x.ndim):
            raise GraphTypeError(f"the grad of {op} returned {term!r} for input {position}, of type {x.type}")
        terms.append(term)
    return terms


class Performed(Op):
    """Runs the `perform` of a user's op."""

    op: Any
    input_types: tuple[TensorType, ...]
    output_types: tuple[TensorType, ...]
    on_host = True
    takes_half = True

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return list(self.output_types)

    def stand_in(self) -> Any:
        """For the `node` that the user's methods take."""
        inputs, outputs = ([t() for t in types] for types in (self.input_types, self.output_types))
        return SimpleNamespace(op=self.op, inputs=inputs, outputs=outputs)

    def reference(self, *inputs: Array) -> list[Array]:
        storage: list[list[Any]] = [[None] for _ in self.output_types]
        self.op.perform(self.stand_in(), list(inputs), storage)
        results = [np.array(cell[0]) for cell in storage]  # copies: the op may reuse its own arrays
        for position, (result, type) in enumerate(zip(results, self.output_types, strict=True)):
            if not np.can_cast(result.dtype, type.dtype, "same_kind") or result.ndim != type.ndim:
                got = "nothing" if storage[position][0] is None else f"{result.dtype} of shape {result.shape}"
                raise GraphTypeError(f"output {position} is declared {type}, but perform stored {got}")
        return results

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        if not hasattr(self.op, "connection_pattern"):
            return node.inputs
        return [x for x, row in zip(node.inputs, self.op.connection_pattern(node), strict=True) if any(row)]

    def grad(self, node: Apply, *grads: Variable | None) -> Gradients:
        return _own_gradients(self.op, node.inputs, node.outputs, grads)

    def plain_grad(self, node: Apply, *grads: Variable | None) -> Gradients:
        if not hasattr(self.op, "R_op"):
            return self.grad(node, *grads)
        return _by_tangents(self.op.R_op, node.inputs, node.outputs, grads)

    @property
    def name(self) -> str:
        return str(self.op)

    def __str__(self) -> str:
        return self.name


class Block(Op):
    """(*results, *arguments) -> results. A subgraph's results, whose gradient its owner may take over."""

    takes_half = True

    # Asked only when a gradient is taken, since its `grad` may be assigned at any time.
    owner: Any = field(metadata={"planned": False})
    results: int

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return list(inputs[: self.results])

    def shape(self, *inputs: Known) -> list[Shape]:
        return [x.shape for x in inputs[: self.results]]

    def reference(self, *inputs: Array) -> list[Array]:
        return list(inputs[: self.results])

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[: self.results]

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return (
            node.inputs if self.owner.has_own_gradient() or hasattr(self.owner, "R_op") else self.reads(node)
        )

    def grad(self, node: Apply, *grads: Variable | None) -> Gradients:
        if not self.owner.has_own_gradient():
            return grads
        return [
            *[None] * self.results,
            *_own_gradients(self.owner, node.inputs[self.results :], node.outputs, grads),
        ]

    def plain_grad(self, node: Apply, *grads: Variable | None) -> Gradients:
        if not (rule := getattr(self.owner, "R_op", None)):
            return grads
        return [*[None] * self.results, *_by_tangents(rule, node.inputs[self.results :], node.outputs, grads)]

    def __str__(self) -> str:
        return str(self.owner)


@dataclass(frozen=True, eq=False)
class _Tangents:
    """Owns a block from (*output gradients, *inputs) to input gradients. Its transpose is a user's `R_op`."""

    rule: Callable[..., Any]
    outputs: int

    def has_own_gradient(self) -> bool:
        return True

    def L_op(self, arguments: list[Variable], results: list[Variable], tangents: list[Variable]) -> list[Any]:
        inputs = arguments[self.outputs :]
        return [*self.rule(inputs, tangents), *[None] * len(inputs)]


def _by_tangents(
    rule: Callable[..., Any], inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Gradients
) -> Gradients:
    """Stand-ins for gradients. `Rop` only transposes them, and never uses their values."""
    zeros = _or_zeros(inputs, [None] * len(inputs))
    return (
        Block(_Tangents(rule, len(outputs)), len(inputs))
        .apply(*zeros, *_or_zeros(outputs, grads), *inputs)
        .outputs
    )
