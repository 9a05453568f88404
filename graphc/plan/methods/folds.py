"""Reductions: along rows or down columns, and in parts if there are too few results to keep a device busy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from graphc.graph.sizes import Size, ceil_div, is_below, maximum, product
from graphc.plan.expr import Buffer, Expr, Fold, Load, Named, Span, Store, walk
from graphc.plan.index import Axis, Index, row_major
from graphc.plan.kernels import Columns, Kernel, Map, Rows, SplitK, Total
from graphc.plan.loops import Parallelism, Probe, cut, single
from graphc.plan.problems import Method, ReductionProblem, choose
from graphc.plan.substitution import substituted

Finish: TypeAlias = Callable[..., Sequence[Store]]  # of a total for each term


def in_memory_order(problem: ReductionProblem) -> list[Kernel]:
    """Where the order changes the bits, the loops are the same whichever sizes have been seen to vary."""
    axes, others = problem.axes, [axis for axis in range(len(problem.extents)) if axis not in problem.axes]
    probe = Probe(problem.extents, problem.terms, problem.rounds)
    order = probe.order(problem.order)
    kept, kept_at = probe.span("i", [axis for axis in order if axis in others])
    reduced, reduced_at = probe.span("r", [axis for axis in order if axis in axes])
    at = probe.position(kept_at | reduced_at)
    finish = partial(problem.epilogue.stores, tuple(at[axis] for axis in others))
    along_rows = not order or order[-1] in axes
    return fold_kernels(
        kept, reduced, problem.combine, problem.terms(at), finish, along_rows, problem.parallelism
    )


def fold_kernels(
    kept: Span,
    reduced: Span,
    combine: str,
    terms: Sequence[Expr],
    finish: Finish,
    along_rows: bool,
    device: Parallelism,
    alongside: Sequence[Store] = (),
) -> list[Kernel]:
    """Fold each term over `reduced` at each point of `kept`. Down columns, stores can be made `alongside`."""
    if along_rows:
        split_k = cut(reduced.size, kept.size, device.tasks, device.elements)
    else:
        blocks = product(axis.extent for axis in kept.outer) * ceil_div(kept.inner.extent, device.columns)
        grain = max(1, device.elements // device.columns // max(1, len(alongside)))
        split_k = cut(reduced.size, blocks, device.tasks, grain)
    kernel = partial(_fold_kernel, kept, reduced, split_k, combine, terms, along_rows, alongside)
    return with_split_k(kernel, kept, split_k, combine, [term.dtype for term in terms], finish, along_rows)


def with_split_k(
    kernel: Callable[[Finish], Kernel],
    kept: Span,
    split_k: SplitK,
    combine: str,
    dtypes: Sequence[str],
    finish: Finish,
    along_rows: bool = False,
) -> list[Kernel]:
    """`kernel`; and if it works in parts, a second one that combines them before `finish`."""
    if split_k.axis.extent == 1:
        return [kernel(finish)]
    partials = [Buffer(dtype, kept.size * split_k.axis.extent) for dtype in dtypes]

    def address(part: Axis) -> Index:
        return row_major((*kept.axes, part) if along_rows else (part, *kept.axes))

    def keep(*totals: Expr) -> list[Store]:
        return [Store(own, address(split_k.axis), total) for own, total in zip(partials, totals, strict=True)]

    again = Axis("r", split_k.axis.extent)
    loads = [Load(own.dtype, own, address(again)) for own in partials]
    whole = _fold_kernel(kept, Span((), again), single(again.extent), combine, loads, along_rows, (), finish)
    return [kernel(keep), whole]


def _fold_kernel(
    kept: Span,
    reduced: Span,
    split_k: SplitK,
    combine: str,
    terms: Sequence[Expr],
    along_rows: bool,
    alongside: Sequence[Store],
    finish: Finish,
) -> Kernel:
    if not along_rows:
        totals = [Total(term, Named(term.dtype)) for term in terms]
        return Columns(kept, reduced, split_k, combine, totals, finish(*(t.named for t in totals)), alongside)
    (start, stop), axes = split_k.bounds(reduced.size), (*kept.axes, split_k.axis)
    return Rows(
        axes, split_k.length, finish(*(Fold(x.dtype, combine, x, reduced, start, stop, axes) for x in terms))
    )


def row_kernels(k: Rows, across: Axis | None, device: Parallelism) -> list[Kernel]:
    """`k`, unless its rows are few and long, or neighbours in memory lie along the row axis `across`."""
    if across:
        return _in_passes(k, across, device)
    length: Size = reduce(maximum, [k.length, *(sweep.span.size for sweep in k.sweeps)])
    is_few = is_below(8 * product(axis.extent for axis in k.axes), device.tasks + 1)
    passes = Method(
        "passes", partial(_in_passes, k, None, device), is_few * is_below(2 * device.elements, length)
    )
    return choose([passes, Method("rows", lambda: [k])])


def _in_passes(k: Rows, across: Axis | None, device: Parallelism) -> list[Kernel]:
    """A reduction for each fold, and then a map for each set of stores."""
    inner = across or (k.axes[-1] if k.axes else Axis("row", 1))
    rows = Span(tuple(axis for axis in k.axes if axis is not inner), inner)
    kernels: list[Kernel] = []
    known: dict[Expr, Expr] = {}

    def keep(load: Load, total: Expr) -> list[Store]:
        return [Store(load.buffer, load.address, total)]

    for fold in walk([*k.stores, *(store for sweep in k.sweeps for store in sweep.stores)]):
        if isinstance(fold, Fold) and fold.row is not None:
            terms = substituted([fold.body], {}, known)
            known[fold] = load = Load(fold.dtype, Buffer(fold.dtype, rows.size), row_major(rows.axes))
            kernels += fold_kernels(
                rows, fold.span, fold.combine, terms, partial(keep, load), not across, device
            )
    if k.stores:
        kernels.append(Map(rows, substituted(k.stores, {}, known)))
    for span, stores in k.sweeps:
        whole = (
            Span((*rows.outer, *span.axes), inner) if across else Span((*rows.axes, *span.outer), span.inner)
        )
        kernels.append(Map(whole, substituted(stores, {}, known)))
    return kernels
