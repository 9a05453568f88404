"""Reductions, and their running forms."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from graphc.graph.sizes import product
from graphc.ops.reduce import Argmax, Cumulative, LogSumExp, Mean, Recurrence, Reduce, widest
from graphc.plan.expr import Expr, Literal, Named, Store, call, cast, integer, where
from graphc.plan.index import Axis, Position, probed
from graphc.plan.kernels import Kernel, Running
from graphc.plan.loops import Probe, single
from graphc.plan.lowering.registry import Access, FoldRule, Site, fold_of, template_op
from graphc.plan.methods.rows import RowLoop
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import ReductionProblem, RunningProblem


def reduce(op: Any, site: Site) -> list[Kernel]:
    """For any op with a fold rule."""
    rule, x = fold_of(op), site.inputs[0]
    assert rule

    def store(at: Position, total: Expr) -> list[Store]:
        return site.store(at, rule.result(op, total, *site.inputs))

    dtype = rule.term(op, probed(x.shape)[1], *site.inputs).dtype
    problem = ReductionProblem(
        terms=lambda at: [rule.term(op, at, *site.inputs)],
        extents=x.shape,
        order=x.order,
        axes=op.axes,
        combine=rule.combine(op),
        epilogue=Epilogue.of(store, site.shape, site.order, dtype),
        parallelism=site.device,
    )
    return site.solved(problem)


def _widened(op: Reduce, at: Position, x: Operand) -> Expr:
    return cast(x.at(at), op.accumulator(x.variable.dtype))


def _averaged(op: Reduce, total: Expr, x: Operand) -> Expr:
    count = integer(product(x.shape[axis] for axis in op.axes))
    return total / cast(count, total.dtype) if isinstance(op, Mean) else total


template_op(Reduce, Access.ONCE, fold=FoldRule(attrgetter("combine"), _widened, _averaged))(reduce)


@template_op(Cumulative, Access.REPEATED)
def cumulative(op: Cumulative, site: Site) -> list[Kernel]:
    (x,), wide = site.inputs, widest(site.dtype)
    problem = RunningProblem(
        term=lambda at: cast(x.at(at), wide),
        order=x.order,
        axis=op.axis,
        combine=op.combine,
        epilogue=Epilogue.of(site.store, site.shape, site.order, site.dtype),
        parallelism=site.device,
    )
    return site.solved(problem)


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


@template_op(Argmax, Access.REPEATED)
def argmax(op: Argmax, site: Site) -> list[Kernel]:
    loop = RowLoop(site.inputs[0], op.axes, site.device)
    value = site.inputs[0].at(loop.at)
    wins = call("or", call("eq", value, loop.fold("maximum", value)), call("isnan", value))
    narrow = "uint32" if loop.column.extent < 2**31 else "int64"
    place, none = (cast(integer(index), narrow) for index in (loop.column.index, loop.column.extent))
    first = loop.fold("minimum", where(wins, place, none))
    return loop.kernels(site.store(loop.row_at, first))


@template_op(LogSumExp, Access.REPEATED)
def log_sum_exp(op: LogSumExp, site: Site) -> list[Kernel]:
    loop = RowLoop(site.inputs[0], op.axes, site.device)
    value = site.inputs[0].at(loop.at)
    top = loop.fold("maximum", value)
    shift = where(call("isinf", top), Literal(top.dtype, 0), top)
    result = call("log", loop.total(call("exp", value - shift))) + shift
    return loop.kernels(site.store(loop.row_at, result))
