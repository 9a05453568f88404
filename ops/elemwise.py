"""The op that applies one scalar function to every element."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import field
from typing import Any

from graphc.graph import sizes
from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape, Size, differ, simplest
from graphc.graph.types import HALVES, Array, TensorType, converted
from graphc.graph.variable import Apply, Variable
from graphc.ops.constants import as_variable
from graphc.ops.shape import BROADCAST_HINT, pad_left, sum_to

# From the inputs' dtypes: the dtype that each is converted to first, and the result's.
Signature = Callable[..., tuple[tuple[str, ...], str]]

SCALAR_OPS: dict[str, Elemwise] = {}

_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "int_div": lambda a, b: 0 if not sizes.differ(b, 0) and sizes.is_concrete(b) else a // b,
    "mod": lambda a, b: 0 if not sizes.differ(b, 0) and sizes.is_concrete(b) else a - a // b * b,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
}


class Pointwise(Op):
    """Each output element depends only on the same element of each input, after broadcasting."""

    def signature(self, *dtypes: str) -> tuple[tuple[str, ...], str]:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> TensorType:
        flags = map(all, zip(*(x.broadcastable for x in inputs), strict=True))
        return TensorType(self.signature(*(x.dtype for x in inputs))[1], flags)

    def shape(self, *inputs: Known) -> Shape:
        return broadcast_shape(*inputs)


def broadcast_shape(*inputs: Known) -> Shape:
    shape: list[Size] = []
    for axis in range(inputs[0].variable.ndim):
        first, *others = [x for x in inputs if not x.variable.broadcastable[axis]] or inputs[:1]
        size = first.shape[axis]
        for other in others:
            if differ(size, other.shape[axis]):
                raise ShapeError(
                    f"axis {axis} has length {size} in {first}, but {other.shape[axis]} in {other}",
                    BROADCAST_HINT if 1 in (size, other.shape[axis]) else "",
                )
            size = simplest(size, other.shape[axis])
        shape.append(size)
    return tuple(shape)


class Elemwise(Pointwise):
    """One row of the table in `graphc.ops.scalar`. Calling it converts and broadcasts its arguments."""

    function: str
    arity: int = field(compare=False)
    typing: Signature = field(compare=False)
    numpy: Callable[..., Any] = field(compare=False)
    slopes: Callable[..., Gradients] | None = field(compare=False)  # of (g, out, *inputs); None: all zero
    commutative: bool = field(compare=False, default=False)

    def __post_init__(self) -> None:
        SCALAR_OPS[self.function] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return scalar_op, (self.function,)

    def __call__(self, *inputs: Any) -> Variable:
        if len(inputs) != self.arity:
            raise GraphTypeError(f"{self.name} takes {self.arity} arguments, got {len(inputs)}")
        variables = [as_variable(x) for x in inputs]
        ndim = max(x.ndim for x in variables)
        return super().__call__(*(pad_left(x, ndim) for x in variables))

    def signature(self, *dtypes: str) -> tuple[tuple[str, ...], str]:
        try:
            return self.typing(*dtypes)
        except GraphTypeError as error:
            raise GraphTypeError(f"{self.name} {error}, got {' and '.join(dtypes)}") from None

    def reference(self, *inputs: Array) -> Any:
        working, _ = self.signature(*(x.dtype.name for x in inputs))
        return self.numpy(*(x.astype(dtype, copy=False) for x, dtype in zip(inputs, working, strict=True)))

    def terms(self, node: Apply, g: Variable) -> Gradients:
        """The gradients, before they are summed over the axes that an input is repeated along."""
        if self.slopes is None:
            return []
        working, _ = self.signature(*(x.dtype for x in node.inputs))
        return self.slopes(g, node.out, *map(cast, node.inputs, working))

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [term and sum_to(term, x) for term, x in zip(self.terms(node, g), node.inputs, strict=False)]

    def size_rule(self, node: Apply) -> Callable[..., Size] | None:
        if node.out.ndim or node.out.dtype != "int64" or self.function not in _ON_SIZES:
            return None
        return lambda *inputs: _ON_SIZES[self.function](*(x.size for x in inputs))

    @property
    def name(self) -> str:
        return self.function

    def __str__(self) -> str:
        return self.function

    __repr__ = __str__


def scalar_op(name: str) -> Elemwise:
    return SCALAR_OPS[name]


class Cast(Pointwise):
    dtype: str
    takes_half = True

    def signature(self, *dtypes: str) -> tuple[tuple[str, ...], str]:
        return (self.dtype,), self.dtype

    def reference(self, x: Array) -> Array:
        return converted(x, self.dtype)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        """As in Theano, a gradient keeps the precision that it was computed in, unless that is a half."""
        return [cast(g, "float32") if g.dtype in HALVES else g]

    def size_rule(self, node: Apply) -> Callable[..., Size] | None:
        return (lambda x: x.size) if not node.out.ndim and self.dtype == "int64" else None


class Identity(Pointwise):
    """Its input, as a new variable. Subclasses change only the gradient."""

    takes_half = True

    def signature(self, *dtypes: str) -> tuple[tuple[str, ...], str]:
        return dtypes, dtypes[0]

    def reference(self, x: Array) -> Array:
        return x

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g]


def cast(x: Variable, dtype: str) -> Variable:
    return x if x.dtype == dtype else Cast(dtype)(x)
