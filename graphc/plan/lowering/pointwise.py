"""Elementwise ops and views, each as an expression for one element."""

from __future__ import annotations

from graphc.graph.sizes import Shape, equal
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply
from graphc.ops.checks import Check, Lengths
from graphc.ops.elemwise import Elemwise, Pointwise
from graphc.ops.hoisting import Spare
from graphc.ops.indexing import Mask
from graphc.ops.recomputation import Again
from graphc.ops.shape import Alloc, Arange, DimShuffle, Rebroadcast, Reshape, Stretch, Unstretch
from graphc.plan.expr import Expr, Literal, Span, Store, call, cast, flat_axis, fold, integer
from graphc.plan.index import Index, Position, flatten, unflatten
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.registry import Access, Site, pointwise_op, template_op
from graphc.plan.operands import Operand

_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "sqr", "maximum", "minimum", "clip", "switch"}
_DIVISIONS = {"true_div", "inv", "sqrt"}
_ARITHMETIC |= {"rectify", "rectify_grad", *_DIVISIONS}


def broadcasting(node: Apply, position: int) -> Access:
    return Access.SAME if node.inputs[position].broadcastable == node.out.broadcastable else Access.REPEATED


def _is_cheap(node: Apply) -> bool:
    """A division for each channel would be made again at each of its pixels. One for all is made once."""
    is_repeated = any(node.out.broadcastable) and not all(node.out.broadcastable)
    if node.op.name in _DIVISIONS and is_repeated:
        return False
    return node.op.name in _ARITHMETIC or node.out.dtype == "bool"


@pointwise_op(Elemwise, broadcasting, cheap=_is_cheap)
def elemwise(op: Elemwise, at: Position, shape: Shape, *inputs: Operand) -> Expr:
    return call(op.function, *(x.at(at) for x in inputs))


@pointwise_op(Pointwise, Access.SAME)  # Cast and Identity: every result is converted to its output's dtype
@pointwise_op(Rebroadcast, Access.SAME)
@pointwise_op(Mask, Access.SAME)
@pointwise_op(Alloc, Access.REPEATED)
@pointwise_op(Again, lambda node, position: Access.REPEATED if position else Access.SAME)
def same_element(op: object, at: Position, shape: Shape, x: Operand, *sizes: Operand) -> Expr:
    return x.at(at)


@template_op(Check, Access.ONCE, checks_data=True)
def check(op: Check, site: Site) -> list[Kernel]:
    x, holds = site.inputs
    return [
        map_kernel((), (), lambda at: [site.fail(call("invert", holds.at()))]),
        map_kernel(site.shape, site.order, lambda at: site.store(at, x.at(at))),
    ]


@template_op(Lengths, Access.ONCE, checks_data=True)
def lengths(op: Lengths, site: Site) -> list[Kernel]:
    x, most = site.inputs

    def stores(at: Position) -> list[Store]:
        bad = call("or", call("lt", x.at(at), integer(0)), call("gt", x.at(at), most.at()))
        return [site.fail(bad), *site.store(at, x.at(at))]

    return [map_kernel(site.shape, site.order, stores)]


@pointwise_op(Stretch, Access.REPEATED)
def stretch(op: Stretch, at: Position, shape: Shape, x: Operand, *sizes: Operand) -> Expr:
    return x.at([i if equal(n, m) else Index() for i, n, m in zip(at, x.shape, shape, strict=True)])


@pointwise_op(Unstretch, Access.ONCE)
def unstretch(op: Unstretch, at: Position, shape: Shape, g: Operand, *sizes: Operand) -> Expr:
    summed = [axis for axis, size in enumerate(shape) if not equal(size, g.shape[axis])]
    if not summed:
        return g.at(at)
    cell, along = flat_axis("cell", [g.shape[axis] for axis in summed])
    term = g.at([along[summed.index(axis)] if axis in summed else i for axis, i in enumerate(at)])
    return fold("add", cast(term, "float64"), Span((), cell))


@pointwise_op(Spare, Access.ONCE)
def spare(op: Spare, at: Position, shape: Shape, x: Operand, steps: Operand) -> Expr:
    return x.at(at) if all(map(equal, shape, x.shape)) else Literal(x.variable.dtype, 0)


def _shuffled(op: DimShuffle, at: Position, before: Shape, after: Shape) -> Position:
    return tuple(at[axis] if isinstance(axis, int) else Index() for axis in op.order)


@pointwise_op(DimShuffle, Access.REARRANGED, forward=_shuffled)
def dimshuffle(op: DimShuffle, at: Position, shape: Shape, x: Operand) -> Expr:
    return x.at([at[op.order.index(axis)] if axis in op.order else Index() for axis in range(len(x.shape))])


def _reshaped(op: Reshape, at: Position, before: Shape, after: Shape) -> Position:
    return unflatten(flatten(at, before), after)


@pointwise_op(Reshape, Access.REARRANGED, forward=_reshaped)
def reshape(op: Reshape, at: Position, shape: Shape, x: Operand, *sizes: Operand) -> Expr:
    return x.at(_reshaped(op, at, shape, x.shape))


@pointwise_op(Arange, Access.REPEATED)
def arange(op: Arange, at: Position, shape: Shape, start: Operand, stop: Operand, step: Operand) -> Expr:
    if start.size is not None and step.size is not None:
        return integer(at[0] * step.size + start.size)
    wide = "float64" if start.variable.dtype in FLOATS or step.variable.dtype in FLOATS else "int64"
    return cast(start.at(), wide) + cast(integer(at[0]), wide) * cast(step.at(), wide)
