"""Reductions: along rows or down columns, and in parts if there are too few results to keep a device busy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.graph.sizes import ceil_div, product
from graphc.plan.expr import Buffer, Expr, Fold, Load, Named, Span, Store
from graphc.plan.index import Axis, Index, row_major
from graphc.plan.kernels import Columns, Kernel, Rows, SplitK
from graphc.plan.loops import Parallelism, Probe, cut, single
from graphc.plan.problems import ReductionProblem

Finish = Callable[[Expr], Sequence[Store]]


def in_memory_order(problem: ReductionProblem) -> list[Kernel]:
    """Where the order changes the bits, the loops are the same whichever sizes have been seen to vary."""
    axes, others = problem.axes, [axis for axis in range(len(problem.extents)) if axis not in problem.axes]
    probe = Probe(problem.extents, lambda at: [problem.read(at)], problem.rounds)
    order = probe.order(problem.order)
    kept, kept_at = probe.span("i", [axis for axis in order if axis in others])
    reduced, reduced_at = probe.span("r", [axis for axis in order if axis in axes])
    at = probe.position(kept_at | reduced_at)
    return fold_kernels(
        kept,
        reduced,
        problem.combine,
        problem.read(at),
        lambda total: problem.epilogue.stores(tuple(at[axis] for axis in others), total),
        along_rows=not order or order[-1] in axes,
        device=problem.parallelism,
    )


def fold_kernels(
    kept: Span, reduced: Span, combine: str, body: Expr, finish: Finish, along_rows: bool, device: Parallelism
) -> list[Kernel]:
    """Fold `body` over `reduced` at each point of `kept`, and hand each total to `finish`."""
    if along_rows:
        split_k = cut(reduced.size, kept.size, device.tasks, device.elements)
    else:
        blocks = product(axis.extent for axis in kept.outer) * ceil_div(kept.inner.extent, device.columns)
        split_k = cut(reduced.size, blocks, device.tasks, device.elements // device.columns)
    return with_split_k(
        lambda each: _fold_kernel(kept, reduced, split_k, combine, body, each, along_rows),
        kept,
        split_k,
        combine,
        body.dtype,
        finish,
        along_rows,
    )


def with_split_k(
    kernel: Callable[[Finish], Kernel],
    kept: Span,
    split_k: SplitK,
    combine: str,
    dtype: str,
    finish: Finish,
    along_rows: bool = False,
) -> list[Kernel]:
    """`kernel`; and if it works in parts, a second one that combines them before `finish`."""
    if split_k.axis.extent == 1:
        return [kernel(finish)]
    partial = Buffer(dtype, kept.size * split_k.axis.extent)

    def address(part: Axis) -> Index:
        return row_major((*kept.axes, part) if along_rows else (part, *kept.axes))

    again = Axis("r", split_k.axis.extent)
    load = Load(dtype, partial, address(again))
    return [
        kernel(lambda total: [Store(partial, address(split_k.axis), total)]),
        _fold_kernel(kept, Span((), again), single(again.extent), combine, load, finish, along_rows),
    ]


def _fold_kernel(
    kept: Span, reduced: Span, split_k: SplitK, combine: str, body: Expr, finish: Finish, along_rows: bool
) -> Kernel:
    if not along_rows:
        total = Named(body.dtype)
        return Columns(kept, reduced, split_k, combine, body, total, finish(total))
    start, stop = split_k.bounds(reduced.size)
    axes = (*kept.axes, split_k.axis)
    return Rows(axes, split_k.length, finish(Fold(body.dtype, combine, body, reduced, start, stop, axes)))
