"""Slices, joins, gathers and scatters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

from graphc.graph.sizes import Shape, Size, argument, equal, product
from graphc.graph.variable import Apply
from graphc.ops import indexing as ops
from graphc.ops.shape import Join
from graphc.plan.expr import Expr, Store, as_index, both, call, cast, in_range, integer, where
from graphc.plan.index import Index, Position
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.registry import Access, Site, pointwise_op, template_op
from graphc.plan.operands import Epilogue, Operand
from graphc.plan.problems import ScatterProblem

MOST_SPECIALISED_PARTS = 8  # of a concatenation


def _ranges(
    key: ops.Key, bounds: Sequence[Operand], shape: Shape, lengths: Shape
) -> Iterator[tuple[Index, Any]]:
    """Per axis, the first position and the step: a size, an expression of data, or None for an int."""
    remaining = iter(lengths)
    for part, size in zip(ops.fill_in(key, bounds), shape, strict=True):
        if isinstance(part, int):
            yield Index(offset=part + size if part < 0 else part), None
            continue
        length = next(remaining)
        start, step = (_bound(b) for b in (part.start, 1 if part.step is None else part.step))
        if isinstance(start, Expr) or isinstance(step, Expr):
            yield as_index(_first_position(start, _as_expr(step), size, length)), step
        else:
            yield Index(offset=ops.resolve(slice(start, None, step), size)[0]), step


def _bound(bound: Operand | int | None) -> Expr | Size | None:
    if not isinstance(bound, Operand):
        return bound
    return cast(bound.at(), "int64") if bound.size is None else bound.size


def _as_expr(value: Any) -> Expr:
    return value if isinstance(value, Expr) else integer(value)


def _first_position(start: Any, step: Expr, size: Size, length: Size) -> Expr:
    """Python's clamping, narrowed to the starts from which `length` steps stay inside the axis."""
    zero, reach = integer(0), integer(length - 1) * step
    if start is None:
        return where(call("lt", step, zero), integer(size - 1))
    low, high = zero - call("minimum", reach, zero), integer(size - 1) - call("maximum", reach, zero)
    return call("clip", _from_the_end(_as_expr(start), size), low, high)


def _from_the_end(index: Expr, size: Size) -> Expr:
    return index + where(call("lt", index, integer(0)), integer(size))


def _first_once(node: Apply, position: int) -> Access:
    return Access.REPEATED if position else Access.ONCE


@pointwise_op(ops.Slice, _first_once)
def read_slice(op: ops.Slice, at: Position, shape: Shape, x: Operand, *bounds: Operand) -> Expr:
    return x.at(sliced(op.key, at, shape, x.shape, bounds))


def sliced(key: ops.Key, at: Position, shape: Shape, whole: Shape, bounds: Sequence[Operand]) -> Position:
    """Where an element of a slice lies in the whole."""
    along = iter(at)
    position = []
    for first, step in _ranges(key, bounds, whole, shape):
        if isinstance(step, Expr):
            first += as_index(integer(next(along)) * step)
        elif step is not None:
            first += next(along) * step
        position.append(first)
    return tuple(position)


@pointwise_op(
    ops.SetSlice, lambda node, position: (Access.SAME, Access.ONCE, Access.REPEATED)[min(position, 2)]
)
def write_slice(
    op: ops.SetSlice, at: Position, shape: Shape, x: Operand, y: Operand, *bounds: Operand
) -> Expr:
    if equal(product(y.shape), 0):
        return x.at(at)
    position: list[Index] = []
    conditions: list[Expr | None] = []
    for index, (first, step) in zip(at, _ranges(op.key, bounds, shape, y.shape), strict=True):
        offset = index - first
        if step is None:
            if offset.below(0) or offset.at_least(1):
                return x.at(at)
            conditions.append(in_range(offset, 1))
            continue
        if step in (1, -1):
            offset *= step
        else:
            conditions.append(call("eq", call("mod", integer(offset), _as_expr(step)), integer(0)))
            offset = as_index(call("int_div", integer(offset), _as_expr(step)))
        if offset.below(0) or offset.at_least(y.shape[len(position)]):
            return x.at(at)
        conditions.append(in_range(offset, y.shape[len(position)]))
        position.append(offset)
    inside = both(*conditions)
    old, new = x.at(at), y.at(position, inside)
    return where(inside, old + new if op.add else new, old)


@template_op(Join, Access.ONCE)
def join(op: Join, site: Site) -> list[Kernel]:
    def stores(part: Operand, start: Size, at: Position) -> list[Store]:
        return site.store((*at[: op.axis], at[op.axis] + start, *at[op.axis + 1 :]), part.at(at))

    kernels: list[Kernel] = []
    start: Size = 0
    for number, part in enumerate(site.inputs):
        # With the offset as an argument, a long list of like parts compiles to one kernel.
        offset = argument(number, start) if len(site.inputs) > MOST_SPECIALISED_PARTS else start
        if site.builder.schedule.homes.get(part.variable) is not site.node:
            kernels.append(map_kernel(part.shape, site.order, partial(stores, part, offset)))
        start += part.shape[op.axis]
    return kernels


def as_int64(value: Expr, too_large: Size) -> Expr:
    """A uint64 is capped at `too_large`, so that it cannot wrap round into range."""
    if value.dtype == "uint64":
        value = call("minimum", value, cast(integer(too_large), "uint64"))
    return cast(value, "int64")


def checked_index(value: Expr, size: Size, from_the_end: bool = True) -> tuple[Index, Expr]:
    """A position that is safe whatever `value` is, and whether `value` was out of range."""
    value = as_int64(value, size)
    wanted = _from_the_end(value, size) if from_the_end else value
    safe = call("clip", wanted, integer(0), integer(size - 1))
    return as_index(safe, size), call("neq", safe, wanted)


def _lookup(indices: Sequence[Operand], at: Position, shape: Shape) -> tuple[Position, Expr]:
    longest = [max(lengths) for lengths in zip(*(index.shape for index in indices), strict=True)]

    def broadcast(index: Operand) -> Expr:
        return index.at(
            [i if equal(n, m) else Index() for i, n, m in zip(at, index.shape, longest, strict=True)]
        )

    checked = [checked_index(broadcast(index), size) for index, size in zip(indices, shape, strict=False)]
    return tuple(index for index, _ in checked), reduce(partial(call, "or"), (bad for _, bad in checked))


@template_op(ops.Gather, Access.REPEATED, checks_data=True)
def gather(op: ops.Gather, site: Site) -> list[Kernel]:
    x, *indices = site.inputs
    rank = len(indices[0].shape)

    def stores(at: Position) -> list[Store]:
        source, bad = _lookup(indices, at[:rank], x.shape)
        return [site.fail(bad), *site.store(at, x.at(source + at[rank:]))]

    return [map_kernel(site.shape, site.order, stores)]


@template_op(ops.Scatter, Access.ONCE, has_epilogue=False, checks_data=True)
def scattering(op: ops.Scatter, site: Site, in_place: bool = False) -> list[Kernel]:
    """`index_check` comes before these."""
    x, y, *indices = site.inputs
    problem = ScatterProblem(
        table=x,
        values=y,
        entries=y.shape[: len(indices[0].shape)],
        targets=x.shape[: len(indices)],
        target=lambda at: _lookup(indices, at, x.shape)[0],
        add=op.add,
        wide_dtype=op.wide_dtype(site.dtype),
        in_place=in_place,
        epilogue=Epilogue.of(site.store, site.shape, site.order, site.dtype),
        parallelism=site.device,
    )
    return site.solved(problem)


def index_check(site: Site) -> list[Kernel]:
    x, y, *indices = site.inputs
    rank = len(indices[0].shape)
    if equal(product(y.shape), 0):
        return []
    return [map_kernel(y.shape[:rank], range(rank), lambda at: [site.fail(_lookup(indices, at, x.shape)[1])])]
