"""Pooling and its gradients. All are gathers, so they fuse like any other pointwise op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from graphc.graph.sizes import Shape, ceil_div, equal, product
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply
from graphc.ops.pool import MaxPool, MaxPoolGrad, MaxPoolSelect, PoolOp, SumPool, SumPoolGrad, Windows
from graphc.ops.switches import AtSwitches, Switches, Ties, Unpool, UnpoolTies
from graphc.ops.windows import WindowCells
from graphc.plan.expr import (
    Call,
    Expr,
    Literal,
    both,
    call,
    cast,
    fold_window,
    in_range,
    integer,
    nearest,
    where,
)
from graphc.plan.index import Index, Position, flatten
from graphc.plan.lowering.registry import Access, pointwise_op
from graphc.plan.operands import Operand


def _never(node: Apply) -> bool:
    return False


def _by_overlap(node: Apply, position: int) -> Access:
    assert isinstance(node.op, PoolOp)
    overlap = any(size > stride for size, stride, _ in node.op.windows.axes())
    return Access.REPEATED if overlap else Access.ONCE


def _or_nan(holds: Expr | None, value: Expr) -> Expr:
    """By an addition, because GCC leaves a loop scalar if all its lanes select on one condition."""
    if holds and value.dtype in FLOATS:
        return value + where(holds, Literal(value.dtype, 0), Literal(value.dtype, float("nan")))
    return value


def _switch(windows: Windows, tap: Sequence[Index]) -> Expr:
    return cast(integer(flatten(tap, windows.size)), "int32")


def _over_cells(
    windows: Windows,
    at: Position,
    shape: Shape,
    combine: str,
    body: Callable[[Position, Expr | None, Expr], Expr],
) -> Expr:
    """Fold over the window at `at`. `body` gets a cell, whether it is the one meant, and its switch."""
    rank = windows.rank

    def visit(tap: Position) -> Expr:
        cell, inside = list(at[:-rank]), []
        for window, t, length, (_, stride, pad), after in zip(
            at[-rank:], tap, shape[-rank:], windows.axes(), windows.after, strict=True
        ):
            index = window * stride + t - pad
            inside.append(in_range(index, length, pad > 0, after > 0 or not windows.ignore_border))
            cell.append(nearest(index, length, inside[-1]))
        return body(tuple(cell), both(*inside), _switch(windows, tap))

    return fold_window(combine, windows.size, visit)


def _over_windows(
    windows: Windows,
    at: Position,
    pooled: Shape,
    dtype: str,
    body: Callable[[Position, Expr | None, Expr], Expr],
) -> Expr:
    """Sum over the windows near the cell at `at`. `body` gets one, whether it holds that, and the switch."""
    rank = windows.rank
    if equal(product(pooled), 0):
        return Literal(dtype, 0)

    def visit(back: Position) -> Expr:
        window, holds, tap = list(at[:-rank]), [], []
        for cell, b, count, (size, stride, pad) in zip(
            at[-rank:], back, pooled[-rank:], windows.axes(), strict=True
        ):
            last, within = divmod(cell + pad, stride)
            exists = in_range(last - b, count)
            tap.append(within + b * stride)
            holds += [exists, in_range(tap[-1], size, low=False)]
            window.append(nearest(last - b, count, exists))
        return body(tuple(window), both(*holds), _switch(windows, tap))

    return fold_window("add", [int(ceil_div(size, stride)) for size, stride, _ in windows.axes()], visit)


def _averaged(value: Expr, windows: Windows, mode: str, window: Position, shape: Shape) -> Expr:
    if mode == "sum":
        return value
    counts = []
    for index, length, (size, stride, pad), after in zip(
        window[-windows.rank :], shape[-windows.rank :], windows.axes(), windows.after, strict=True
    ):
        start, (low, high) = index * stride - pad, (pad, after) if mode == "average_inc_pad" else (0, 0)
        if windows.ignore_border and (low, high) == (pad, after):
            counts.append(integer(size))
        else:
            stop = call("minimum", integer(start + size), integer(length + high))
            counts.append(stop - call("maximum", integer(start), integer(-low)))
    return value / cast(reduce(Expr.__mul__, counts), value.dtype)


@pointwise_op(MaxPool, _by_overlap, cheap=_never)
def max_pool(op: MaxPool, at: Position, shape: Shape, x: Operand) -> Expr:
    # The cell nearest to one outside the image is in the same window, and counting it twice does no harm.
    return _over_cells(op.windows, at, x.shape, "maximum", lambda cell, *_: x.at(cell))


@pointwise_op(SumPool, _by_overlap, cheap=_never)
def sum_pool(op: SumPool, at: Position, shape: Shape, x: Operand) -> Expr:
    dtype = x.variable.dtype
    wide = "float64" if dtype in FLOATS and int(product(op.windows.size)) > 64 else dtype
    total = _over_cells(
        op.windows, at, x.shape, "add", lambda cell, inside, _: cast(where(inside, x.at(cell)), wide)
    )
    return _averaged(total, op.windows, op.mode, at, x.shape)


@pointwise_op(MaxPoolGrad, lambda node, position: Access.REPEATED if position else Access.SAME, cheap=_never)
def max_pool_grad(op: MaxPoolGrad, at: Position, shape: Shape, x: Operand, y: Operand, g: Operand) -> Expr:
    def share(window: Position, holds: Expr | None, switch: Expr) -> Expr:
        wins = call("eq", x.at(at), _or_nan(holds, y.at(window)))
        return where(wins if y.variable.dtype in FLOATS else both(holds, wins), g.at(window))

    return _over_windows(op.windows, at, y.shape, g.variable.dtype, share)


@pointwise_op(MaxPoolSelect, Access.REPEATED, cheap=_never)
def max_pool_select(
    op: MaxPoolSelect, at: Position, shape: Shape, x: Operand, y: Operand, z: Operand
) -> Expr:
    def share(cell: Position, inside: Expr | None, switch: Expr) -> Expr:
        return where(both(inside, call("eq", x.at(cell), y.at(at))), z.at(cell))

    return _over_cells(op.windows, at, x.shape, "add", share)


@pointwise_op(SumPoolGrad, Access.REPEATED, cheap=_never)
def sum_pool_grad(op: SumPoolGrad, at: Position, shape: Shape, g: Operand, *image: Operand) -> Expr:
    def share(window: Position, holds: Expr | None, switch: Expr) -> Expr:
        return where(holds, _averaged(g.at(window), op.windows, op.mode, window, shape))

    return _over_windows(op.windows, at, g.shape, g.variable.dtype, share)


@pointwise_op(Switches, lambda node, position: Access.SAME if position else Access.REPEATED, cheap=_never)
def switches(op: Switches, at: Position, shape: Shape, x: Operand, y: Operand) -> Expr:
    def candidate(cell: Position, inside: Expr | None, switch: Expr) -> Expr:
        wins = call("or", call("eq", x.at(cell), y.at(at)), call("isnan", x.at(cell)))
        none = Literal("int32", product(op.windows.size))
        return where(wins, where(inside, switch, none), none)

    return _over_cells(op.windows, at, x.shape, "minimum", candidate)


@pointwise_op(Unpool, Access.REPEATED, cheap=_never)
def unpool(op: Unpool, at: Position, shape: Shape, g: Operand, won: Operand, *image: Operand) -> Expr:
    def share(window: Position, holds: Expr | None, switch: Expr) -> Expr:
        return where(call("eq", won.at(window), where(holds, switch, Literal("int32", -1))), g.at(window))

    return _over_windows(op.windows, at, g.shape, g.variable.dtype, share)


def _bit(switch: Expr) -> Expr:
    return Call("int32", "bit", [switch])


@pointwise_op(Ties, lambda node, position: Access.SAME if position else Access.REPEATED, cheap=_never)
def ties(op: Ties, at: Position, shape: Shape, x: Operand, y: Operand) -> Expr:
    def mark(cell: Position, inside: Expr | None, switch: Expr) -> Expr:
        return where(call("eq", x.at(cell), y.at(at)), where(inside, _bit(switch)))

    return _over_cells(op.windows, at, x.shape, "or", mark)


@pointwise_op(UnpoolTies, Access.REPEATED, cheap=_never)
def unpool_ties(
    op: UnpoolTies, at: Position, shape: Shape, g: Operand, won: Operand, *image: Operand
) -> Expr:
    def share(window: Position, holds: Expr | None, switch: Expr) -> Expr:
        return where(cast(call("and", won.at(window), where(holds, _bit(switch))), "bool"), g.at(window))

    return _over_windows(op.windows, at, g.shape, g.variable.dtype, share)


@pointwise_op(AtSwitches, Access.REPEATED, cheap=_never)
def at_switches(op: AtSwitches, at: Position, shape: Shape, x: Operand, won: Operand) -> Expr:
    def share(cell: Position, inside: Expr | None, switch: Expr) -> Expr:
        return where(call("eq", won.at(at), switch), x.at(cell))

    return _over_cells(op.windows, at, x.shape, "add", share)


@pointwise_op(WindowCells, Access.REPEATED)
def window_cells(
    op: WindowCells, at: Position, shape: Shape, x: Operand, size: Operand, step: Operand, pad: Operand
) -> Expr:
    return integer(at[0]) * step.at() + integer(at[1]) - pad.at()
