"""Reductions, and their running forms."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.graph.sizes import product
from graphc.ops.reduce import Argmax, Cumulative, LogSumExp, Mean, Recurrence, Reduce, widest
from graphc.plan.expr import (
    Buffer,
    Expr,
    Fold,
    Literal,
    Load,
    Named,
    Span,
    Store,
    call,
    cast,
    flat_axis,
    fold,
    integer,
    neutral,
    where,
)
from graphc.plan.index import Axis, Index, Position, row_major
from graphc.plan.kernels import Kernel, Map, Rows, Running
from graphc.plan.loops import Probe, cut, single
from graphc.plan.lowering.registry import Access, Site, template_op
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import ReductionProblem


@template_op(Reduce, Access.ONCE)
def reduce(op: Reduce, site: Site) -> list[Kernel]:
    (x,) = site.inputs
    dtype = op.accumulator(x.variable.dtype)

    def store(at: Position, value: Expr) -> list[Store]:
        if isinstance(op, Mean):
            value /= cast(integer(product(x.shape[axis] for axis in op.axes)), dtype)
        return site.store(at, value)

    problem = ReductionProblem(
        read=lambda at: cast(x.at(at), dtype),
        extents=x.shape,
        order=x.order,
        axes=op.axes,
        combine=op.combine,
        epilogue=Epilogue.of(store, site.shape, site.order, dtype),
        parallelism=site.device,
    )
    return site.solved(problem)


@template_op(Cumulative, Access.REPEATED)
def cumulative(op: Cumulative, site: Site) -> list[Kernel]:
    """A long line is cut into parts. Their totals come first, so that each part knows where it starts."""
    (x,), wide, device = site.inputs, widest(site.dtype), site.device
    probe = Probe(x.shape, lambda at: site.store(at, x.at(at)))
    lines, line_at = probe.span("i", [axis for axis in x.order if axis != op.axis])
    along = Axis("along", x.shape[op.axis])
    split_k = cut(along.extent, lines.size, device.tasks, device.elements // device.columns)
    at = probe.position(line_at | {op.axis: along.index})
    body, total = cast(x.at(at), wide), Named(wide)
    initial: Expr = neutral(op.combine, wide)
    kernels: list[Kernel] = []
    if split_k.axis.extent != 1:
        totals, earlier = Buffer(wide, lines.size * split_k.axis.extent), Axis("earlier", split_k.axis.extent)
        own = Fold(wide, op.combine, body, Span((), along), *split_k.bounds(along.extent), None)
        span = Span((split_k.axis, *lines.outer), lines.inner)
        kernels.append(Map(span, [Store(totals, row_major(span.axes), own)]))
        before = Load(wide, totals, row_major((earlier, *lines.axes)))
        initial = Fold(wide, op.combine, before, Span((), earlier), Index(), split_k.axis.index, None)
    update = call(op.combine, total, body)
    return [*kernels, Running(lines, along, split_k, initial, update, total, site.store(at, total))]


@template_op(Recurrence, Access.ONCE)
def recurrence(op: Recurrence, site: Site) -> list[Kernel]:
    a, b = site.inputs
    probe = Probe(a.shape, lambda at: site.store(at, a.at(at) + b.at(at)))
    lines, line_at = probe.span("i", [axis for axis in a.order if axis != op.axis])
    along, total = Axis("along", a.shape[op.axis]), Named(site.dtype)
    at = probe.position(line_at | {op.axis: along.index})
    zero = Literal(site.dtype, 0)
    carries = call("and", call("gt", integer(along.index), integer(0)), call("neq", a.at(at), zero))
    update = where(carries, a.at(at) * total) + b.at(at)
    return [Running(lines, along, single(along.extent), zero, update, total, site.store(at, total))]


class RowLoop:
    """The loops of a `Rows` kernel that runs along some axes of `x`, for ops that need several folds."""

    def __init__(self, x: Operand, axes: Sequence[int]) -> None:
        others = [axis for axis in x.order if axis not in axes]
        self.row, row_at = flat_axis("row", [x.shape[axis] for axis in others])
        self.column, column_at = flat_axis("column", [x.shape[axis] for axis in axes])
        along: dict[int, Index] = dict(zip([*others, *axes], row_at + column_at, strict=True))
        self.span = Span((), self.column)
        self.axes: list[Axis] = [self.row]
        self.at: Position = tuple(along[axis] for axis in range(len(x.shape)))
        self.row_at: Position = tuple(along[axis] for axis in sorted(others))

    def fold(self, combine: str, body: Expr) -> Expr:
        return fold(combine, body, self.span, self.axes)

    def total(self, body: Expr) -> Expr:
        return cast(self.fold("add", cast(body, "float64")), body.dtype)


@template_op(Argmax, Access.REPEATED)
def argmax(op: Argmax, site: Site) -> list[Kernel]:
    loop = RowLoop(site.inputs[0], op.axes)
    value = site.inputs[0].at(loop.at)
    wins = call("or", call("eq", value, loop.fold("maximum", value)), call("isnan", value))
    first = loop.fold("minimum", where(wins, integer(loop.column.index), integer(loop.column.extent)))
    return [Rows(loop.axes, loop.column.extent, site.store(loop.row_at, first))]


@template_op(LogSumExp, Access.REPEATED)
def log_sum_exp(op: LogSumExp, site: Site) -> list[Kernel]:
    loop = RowLoop(site.inputs[0], op.axes)
    value = site.inputs[0].at(loop.at)
    top = loop.fold("maximum", value)
    shift = where(call("isinf", top), Literal(top.dtype, 0), top)
    result = call("log", loop.total(call("exp", value - shift))) + shift
    return [Rows(loop.axes, loop.column.extent, site.store(loop.row_at, result))]
