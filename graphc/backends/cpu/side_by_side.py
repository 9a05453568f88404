"""A convolution of many narrow groups on the CPU. Each lane of a vector works on a group of its own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from graphc.graph.sizes import Size, atomic, ceil_div, product
from graphc.graph.types import itemsize
from graphc.plan.expr import Buffer, Load, Store
from graphc.plan.index import Axis, Index, Position, flatten, row_major
from graphc.plan.kernels import Contraction, Kernel, Prepared
from graphc.plan.loops import map_kernel
from graphc.plan.substitution import substituted
from graphc.plan.target import Target

ROWS = 48  # of a task's block
_BLOCK_BYTES = 512  # of one of its rows


def copies_and_context(k: Contraction, target: Target) -> tuple[list[Kernel], Size, dict[str, Any]]:
    """The copies that put neighbouring groups side by side, the count of tasks, and the context."""
    dtype, groups, columns = k.total.dtype, int(k.batch.extent), int(k.column.extent)
    lanes, copies = target.vector_bytes // itemsize(dtype), list[Kernel]()
    left, right = _left(k, copies), _right(k, copies)
    vectors = ceil_div(groups, lanes)
    each = ceil_div(vectors, ceil_div(vectors, max(1, _BLOCK_BYTES // target.vector_bytes // columns)))
    tile_columns = next(n for n in (4, 3, 2, 1) if columns % n == 0)
    most, rows = min(12, target.vector_registers * 3 // 4 // tile_columns), k.row.extent
    heights = (
        range(3, most + 1)
        if isinstance(rows, int) and rows <= ROWS
        else [n for n in (3, 4, 6, 8) if n <= most]
    )
    tile_rows = min(
        heights, key=lambda n: ceil_div(rows if isinstance(rows, int) else ROWS, n) * (max(n, 6) + 1)
    )

    def parts(index: Index) -> tuple[Index, Index]:
        by_depth = Index({term: factor for term, factor in index.terms.items() if k.depth in term.axes})
        return index - by_depth, by_depth

    sides = zip(k.left.position, k.left.shape, k.left.inside(k.left.position), strict=True)
    channel = Axis("column", groups * columns)
    flat = dict(zip((k.batch, k.column), divmod(channel.index, columns), strict=True))
    stores, tallies = substituted(k.stores, flat, {}), substituted(k.tallies, flat, {})
    context = {
        "tile": {
            "rows": tile_rows,
            "columns": tile_columns,
            "lanes": lanes,
            "vectors": each,
        },
        "left": left.buffer,
        "address": parts(left.address - k.batch.index),
        "edges": [(*parts(index), size) for index, size, inside in sides if inside],
        "right": right,
        "given": k,
        "out": replace(k, column=channel, stores=stores, tallies=tallies),
    }
    return copies, ceil_div(rows, ROWS) * ceil_div(vectors, each) * k.split_k.axis.extent, context


def _left(k: Contraction, copies: list[Kernel]) -> Load:
    """Its feature maps, with the groups innermost. The margins are left out."""
    left, groups = k.left, k.batch.extent
    load = left.read(left.position, None)
    if isinstance(load, Load) and not load.guard and _steps_by_one(load.address, k):
        return load
    (images, _, *size), (image, channel, *cell) = left.shape, left.position
    each = channel.terms.get(k.batch, 0)  # the filters' count, which is fixed even where the maps' varies
    shape = tuple(map(atomic, (images, *size, each, groups)))
    buffer = Buffer(k.total.dtype, product(shape))

    def stores(at: Position) -> list[Store]:
        return [
            Store(buffer, flatten(at, shape), left.read((at[0], at[-1] * each + at[-2], *at[1:-2]), None))
        ]

    copies.append(map_kernel(shape, range(len(shape)), stores))
    return Load(
        buffer.dtype, buffer, flatten((image, *cell, channel - k.batch.index * each, k.batch.index), shape)
    )


def _steps_by_one(address: Index, k: Contraction) -> bool:
    others = (address - k.batch.index).terms
    return not any(k.batch in term.axes or {k.row, k.depth} <= term.axes for term in others)


def _right(k: Contraction, copies: list[Kernel]) -> Buffer:
    """One with the axes depth, column and group."""
    axes = k.depth, k.column, k.batch
    if isinstance(k.right, Load) and not k.right.guard and k.right.address == row_major(axes):
        return k.right.buffer
    shape = tuple(axis.extent for axis in axes)
    store = Store(Buffer(k.total.dtype, product(shape)), row_major(axes), k.right)
    copy = map_kernel(shape, range(3), lambda at: substituted([store], dict(zip(axes, at, strict=True)), {}))
    copies.append(Prepared(copy))
    return store.buffer
