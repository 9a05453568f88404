"""What is known of shapes with no call. Each size is an int, or a symbol that equal sizes share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sympy

from graphc.graph.evaluate import output_shapes
from graphc.graph.op import Known, no_data
from graphc.graph.types import INTEGERS
from graphc.graph.variable import Apply, Variable
from graphc.onnx.writing.builder import Value
from graphc.ops.conv import Conv
from graphc.ops.elemwise import Pointwise
from graphc.ops.hoisting import Spare
from graphc.ops.indexing import Gather
from graphc.ops.matmul import MatMul
from graphc.ops.scan import Scan


def new_length() -> Any:
    return sympy.Dummy(integer=True, nonnegative=True)


def unknown_shape(x: Variable) -> tuple[Any, ...]:
    return tuple(1 if flag else new_length() for flag in x.broadcastable)


def _plain(size: Any) -> Any:
    """A formula becomes a new symbol, or they would grow with the depth of the graph."""
    if isinstance(size, int | sympy.Integer):
        return int(size)
    return size if size.is_Symbol and size.is_nonnegative else new_length()


def _known(variable: Variable, value: Value) -> Known:
    size = value.size if value.number is None else value.number
    if size is None and not variable.ndim and variable.dtype in INTEGERS:
        size = sympy.Dummy(integer=True)
    return Known(variable, value.dims, no_data, size)


def shapes_of(node: Apply, inputs: Sequence[Value]) -> list[tuple[Any, ...]] | None:
    """By the op's shape rule; None if that does not hold for all calls. It raises if no sizes can fit."""
    op = node.op
    # Their rules take a symbol to be neither 0 nor 1.
    if op.on_host or isinstance(op, Scan | Spare) or (isinstance(op, Gather) and len(inputs) > 2):
        return None
    known = list(map(_known, node.inputs, inputs))
    sizes = [x.size for x in known if x.variable in op.sized_by(node)]
    if any(size is None or isinstance(size, float) for size in sizes):
        return None
    return [tuple(map(_plain, shape)) for shape in output_shapes(node, known)]


def size_from(node: Apply, inputs: Sequence[Value]) -> Any:
    """The value of a node that is arithmetic on sizes, if it is a number or a short formula of known sign."""
    if not (rule := node.op.size_rule(node)):
        return None
    known = list(map(_known, node.inputs, inputs))
    if not all(
        type(x.size) is int or hasattr(x.size, "is_Symbol") for x in known[: len(node.op.reads(node))]
    ):
        return None
    size: Any = rule(*known)
    if isinstance(size, int | sympy.Integer):
        return int(size) if abs(size) < 2**63 else None
    return size if size.is_nonnegative and size.is_polynomial() and size.count_ops() < 4 else None


def must_agree(node: Apply, inputs: Sequence[Value]) -> Iterator[Sequence[Any]]:
    """Groups of sizes that are equal in any call that succeeds."""
    op = node.op
    if isinstance(op, Conv):
        yield inputs[0].dims[1], inputs[1].dims[1] * op.geometry.groups
    elif isinstance(op, MatMul):
        yield inputs[0].dims[-1], inputs[1].dims[-2]
    elif isinstance(op, Pointwise):
        for axis in range(node.out.ndim):
            yield [
                x.dims[axis] for v, x in zip(node.inputs, inputs, strict=True) if not v.broadcastable[axis]
            ]
