"""Work that sees many elements of a result: its pooling, or its sums down columns.

A method takes that into its own kernels where it can. Where it cannot, the result is stored, and
more kernels follow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, chain
from typing import Any

from graphc.graph.sizes import Size, atomic, ceil_div
from graphc.plan.expr import Buffer, Expr, Literal, Load, Span, Store, Tally, where
from graphc.plan.index import Axis, Index, Position, flatten, row_major
from graphc.plan.kernels import Contraction, Kernel, LoopKernel, Map
from graphc.plan.loops import Parallelism, map_kernel
from graphc.plan.methods.folds import Finish, fold_kernels
from graphc.plan.operands import Pooling, Sequel, Sums


def completed(kernels: Sequence[Kernel], sequel: Sequel | None, device: Parallelism) -> list[Kernel]:
    """`kernels`, with whatever of the sequel they have not done."""
    if isinstance(sequel, Pooling):
        results = {store.buffer for store in sequel.epilogue.body}
        is_done = any(store.buffer in results for k in _flat(kernels) for store in _stores(k))
        return [*kernels, *([] if is_done else sequel.apart())]
    tallying = [k for k in _flat(kernels) if any(isinstance(store, Tally) for store in _stores(k))]
    if not sequel or not tallying:
        return list(kernels)
    if not all(_can_tally(k, sequel) for k in tallying):
        return [*_rebuilt(kernels, tallying, lambda k: [replace(k, stores=_plain(k))]), *sequel.apart()]
    if all(any(k is own for k in kernels) for own in tallying):
        if len(tallying) == 1:
            return _rebuilt(kernels, tallying, lambda k: _summing(k, sequel, sequel.finish, device))
        if len(products := [k for k in tallying if isinstance(k, Contraction)]) == len(tallying):
            banded, totals = _in_bands(products, sequel, sequel.finish, device)
            return [*_rebuilt(kernels, tallying, lambda k: [banded.pop(0)]), *totals]
    return _in_instalments(kernels, tallying, sequel, device)


def _in_instalments(
    kernels: Sequence[Kernel], tallying: Sequence[Kernel], sums: Sums, device: Parallelism
) -> list[Kernel]:
    """Several kernels, or several turns of one, each add their share."""

    def so_far(column: Index) -> list[Expr]:
        return [Load(buffer.dtype, buffer, column) for buffer in sums.buffers]

    def keep(column: Index, totals: Sequence[Expr]) -> list[Store]:
        return [Store(buffer, column, total) for buffer, total in zip(sums.buffers, totals, strict=True)]

    def add(column: Index, *totals: Expr) -> list[Store]:
        return keep(column, list(map(Expr.__add__, so_far(column), totals)))

    def each_column(stores: Callable[[Position], Sequence[Store]]) -> Kernel:
        return map_kernel((sums.buffers[0].count,), (0,), stores)

    return [
        each_column(lambda at: keep(at[0], [Literal(buffer.dtype, 0) for buffer in sums.buffers])),
        *_rebuilt(kernels, tallying, lambda k: _summing(k, sums, add, device)),
        each_column(lambda at: sums.finish(at[0], *so_far(at[0]))),
    ]


def _columns(k: Map | Contraction) -> tuple[Axis, ...]:
    return (k.span.inner,) if isinstance(k, Map) else (k.batch, k.column)


def _can_tally(k: Kernel, sums: Sums) -> bool:
    if not isinstance(k, Map | Contraction):
        return False
    return all(store.address == row_major(_columns(k)) for store in k.stores if isinstance(store, Tally))


def _terms(k: Map | Contraction, sums: Sums) -> list[Expr]:
    return [
        reduce(Expr.__add__, (where(store.when, store.value) for store in k.stores if store.buffer is buffer))
        for buffer in sums.buffers
    ]


def _summing(k: Map | Contraction, sums: Sums, finish: Finish, device: Parallelism) -> list[Kernel]:
    """`finish` takes a column and its totals."""
    if isinstance(k, Contraction):
        return [*chain(*_in_bands([k], sums, finish, device))]
    (*outer, last), column = k.span.outer or [Axis("row", 1)], k.span.inner
    rows, totals = Span(tuple(outer), last), partial(finish, column.index)
    return fold_kernels(Span((), column), rows, "add", _terms(k, sums), totals, False, device, _plain(k))


def _in_bands(
    products: Sequence[Contraction], sums: Sums, finish: Finish, device: Parallelism
) -> tuple[list[Kernel], list[Kernel]]:
    """The products, which now also sum each band of their rows; and the kernels that add up all the bands."""
    *firsts, count = accumulate((ceil_div(k.row.extent, device.tally_rows) for k in products), initial=0)
    band, column = Axis("band", atomic(count)), Axis("i", sums.buffers[0].count)
    shape = (band.extent, column.extent)
    partials = [Buffer(x.dtype, band.extent * column.extent) for x in _terms(products[0], sums)]

    def banded(k: Contraction, first: Size) -> Kernel:
        own = flatten((divmod(k.row.index, device.tally_rows)[0] + first, row_major(_columns(k))), shape)
        tallies = [Tally(buffer, own, term) for buffer, term in zip(partials, _terms(k, sums), strict=True)]
        return replace(k, stores=_plain(k), tallies=tallies)

    loads = [Load(buffer.dtype, buffer, row_major((band, column))) for buffer in partials]
    totals = fold_kernels(
        Span((), column), Span((), band), "add", loads, partial(finish, column.index), False, device
    )
    return list(map(banded, products, firsts)), totals


def _stores(k: Kernel) -> Sequence[Store]:
    """Any kind of kernel that can hold an epilogue has it under this name."""
    return getattr(k, "stores", ())


def _plain(k: Kernel) -> list[Store]:
    return [store for store in _stores(k) if not isinstance(store, Tally)]


def _flat(kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    for k in kernels:
        yield from _flat(k.body) if isinstance(k, LoopKernel) else [k]


def _rebuilt(
    kernels: Sequence[Kernel], chosen: Sequence[Kernel], change: Callable[[Any], Sequence[Kernel]]
) -> list[Kernel]:
    new: list[Kernel] = []
    for k in kernels:
        if isinstance(k, LoopKernel):
            new.append(replace(k, body=_rebuilt(k.body, chosen, change)))
        else:
            new += change(k) if any(k is own for own in chosen) else [k]
    return new
