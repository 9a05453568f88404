"""How a contraction runs on the CPU: its tile and tasks, and which operands are swapped or copied."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphc.backends.cpu.transposing import runs_of
from graphc.backends.cpu.vectors import is_retried
from graphc.graph.sizes import (
    Size,
    atomic,
    ceil_div,
    gcd,
    is_below,
    is_multiple,
    largest_divisor,
    maximum,
    minimum,
    product,
    select,
)
from graphc.graph.types import itemsize
from graphc.plan.expr import Buffer, Expr, Load, Store, parts, walk
from graphc.plan.index import Axis, Computed, Index, Position, flatten
from graphc.plan.kernels import Contraction, Factor, Map
from graphc.plan.loops import Probe, map_kernel
from graphc.plan.substitution import substituted
from graphc.plan.target import Target

# A task's sums, and its chunks of both operands, fit a second-level cache of 512 KiB together.
_MOST_ROWS, _ROW_BYTES = 192, 512
_FEW_CHANNELS = 8
_LEAST_WORK = 2**17  # multiply-adds worth waking another thread for


@dataclass(frozen=True, order=True)
class RegisterTile:
    """The block of a contraction's output that stays in registers: `rows` by `vectors` vectors."""

    dtype: str
    rows: int
    vectors: int
    lanes: int
    paired: bool = False

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def most_rows(self) -> int:
        return _MOST_ROWS // self.rows * self.rows

    @property
    def most_panels(self) -> int:
        return max(1, _ROW_BYTES // (self.columns * itemsize(self.dtype)))

    @property
    def name(self) -> str:
        return f"tile_{self.dtype}_{self.rows}x{self.columns}" + "_paired" * self.paired


def choose_tile(k: Contraction, target: Target) -> RegisterTile:
    """The tile that takes the fewest cycles, edges included. It never changes the result's bits."""
    dtype, rows, columns = k.total.dtype, k.row.extent, k.column.extent
    lanes, registers = target.vector_bytes // itemsize(dtype), target.vector_registers
    # Each row takes a general register for its pointer; the vectors of the right operand take their own.
    shapes = [(r, v) for v in (1, 2, 3, 4) for r in (12, 8, 6, 4) if (r + 1) * v < registers]

    def cycles(shape: tuple[int, int]) -> float:
        r, v = shape
        down = -(-rows // r) if isinstance(rows, int) else 960 / r
        across = -(-columns // (v * lanes)) if isinstance(columns, int) else 12 / v
        # Two multiply-adds or two loads a cycle, a floor from their latency, and a little for each load.
        # Rows that lie a power of two apart share a set of the cache, which holds eight.
        return down * across * (max(r * v / 2, (r + v) / 2, 4.6) + (r + v) / 16 + (r > 8) * (v == 1) * 2)

    return RegisterTile(dtype, *min(shapes, key=cycles), lanes, k.paired)


def blocks(k: Contraction, tile: RegisterTile, most_threads: int, band: int) -> tuple[Size, Size]:
    """A task's rows and columns: as many as the cache holds, but few enough to share the work out.

    No task ends within a `band` of rows.
    """
    grain = math.lcm(tile.rows, band)
    rows, columns, jobs = k.row.extent, k.column.extent, k.jobs
    tall, wide = (maximum(1, ceil_div(size, side)) for size, side in ((rows, grain), (columns, tile.columns)))
    down, across = ceil_div(tall, tile.most_rows // grain), ceil_div(wide, tile.most_panels)
    threads = minimum(most_threads, maximum(1, rows * columns * k.split_k.length * jobs // _LEAST_WORK))

    def evened(cuts: Size, beside: Size, most: Size) -> Size:
        """More cuts, until the threads get equally many tasks, or so many that it does not matter."""
        step = threads // gcd(threads, beside)
        return minimum(
            most, maximum(cuts, minimum(ceil_div(cuts, step) * step, ceil_div(8 * threads, beside)))
        )

    # Cutting the columns costs nothing, if it comes out even; cutting the rows packs the right operand again.
    more = evened(across, jobs * down, wide)
    across = select(is_below(8 * down, tall), maximum(across, largest_divisor(wide, more)), more)
    down = evened(down, jobs * across, tall)
    across = evened(across, jobs * down, wide)
    return atomic(ceil_div(tall, down) * grain), atomic(ceil_div(wide, across) * tile.columns)


def prepared(k: Contraction, target: Target, may_swap: bool) -> tuple[list[Map], Contraction]:
    """Any copy that is needed, and `k` with a left operand that is a plain load."""
    left, copies = k.left.at(k.left.position), []
    if may_swap and _is_better_swapped(k, left, target):
        k, left = replace(k, row=k.column, column=k.row, right=left), k.right
    elif not _separable(left, k.row, k.depth):
        copy, left = _padded_copy(k)
        copies.append(copy)
    return copies, replace(k, left=Factor.of(left))


def is_worth_packing_once(k: Contraction) -> bool:
    """Whether each block of rows would otherwise gather the right operand for itself."""
    several_blocks = not isinstance(k.row.extent, int) or k.row.extent > _MOST_ROWS
    return several_blocks and not _runs_along(k.right, k.column)


def is_transposed(k: Contraction) -> bool:
    """Whether the right operand lies along the depth."""
    return not _runs_along(k.right, k.column) and _runs_along(k.right, k.depth)


def right_reads_only(k: Contraction, buffers: Collection[Buffer]) -> bool:
    read = [x.buffer for x in walk([k.right]) if isinstance(x, Load)]
    return bool(read) and all(buffer in buffers for buffer in read)


def operands(k: Contraction, left: Load, tile: RegisterTile) -> dict[str, Any]:
    """How contraction.c.j2 is to read them."""
    by_depth = Index({term: factor for term, factor in left.address.terms.items() if k.depth in term.axes})
    by_row, pitch, columns = left.address - by_depth, by_depth.terms.get(k.depth), k.column.extent
    panels = -(-columns // tile.columns) if isinstance(columns, int) else tile.most_panels
    plain = isinstance(k.right, Load) and not any(parts(k.right))
    # Steps of a kilobyte or a multiple of it keep landing in the same few sets of the cache.
    crowded = isinstance(pitch, int) and pitch * itemsize(tile.dtype) % 1024 == 0
    rows_adjoin = [(t, f) for t, f in by_row.terms.items() if k.row in t.axes] == [(k.row, 1)]
    return {
        "left": left.buffer,
        "by_row": by_row,
        "by_depth": by_depth,
        "left_is_copied": panels >= 4 and crowded and rows_adjoin,
        "right_is_streamed": plain and _runs_along(k.right, k.column) and k.column in k.right.axes,
        "transposed": is_transposed(k),
        "panels": min(tile.most_panels, panels),
    }


def epilogue(k: Contraction) -> dict[str, Any]:
    """How epilogue.c.j2 is to make its stores."""
    runs = None if k.tallies else runs_of(k.seen.axis, k.stores)
    return {
        "streamed": [] if k.window else _streamed(k),
        "runs": runs,
        "stores": substituted(k.stores, runs.position, {}) if runs else k.stores,
        "retried": is_retried(k.stores),
    }


def as_panels(k: Contraction, tile: RegisterTile) -> Load | None:
    """If the right operand is one aligned panel for each product as it lies: where that starts."""
    if not isinstance(k.right, Load) or k.right.guard or k.column.extent != tile.columns:
        return None
    start = k.right.address - k.depth.index * tile.columns - k.column.index
    is_aligned = all(is_multiple(size, tile.lanes) for size in (start.offset, *start.terms.values()))
    return (
        replace(k.right, address=start)
        if is_aligned and start.axes <= {k.batch} and k.right.buffer.on_lines
        else None
    )


def _is_better_swapped(k: Contraction, left: Expr, target: Target) -> bool:
    """Whether the rows should go along the vectors, as in `x @ weights.T` for a small batch."""
    if any(any(margin) for margin in k.left.margins) or not _separable(k.right, k.column, k.depth):
        return False
    # A size that varies must not decide by its value, or the source would change with it.
    depth, rows, columns = (
        a.extent if isinstance(a.extent, int) else _MOST_ROWS for a in (k.depth, k.row, k.column)
    )

    def cycles(rows: int, columns: int, right: Expr, column: Axis) -> float:
        lanes = target.vector_bytes // itemsize(k.total.dtype)
        gathered = 0 if _runs_along(right, column) else depth * columns
        scattered = sum(store.address.terms.get(column) != 1 for store in k.stores) * rows * columns
        return rows * depth * -(-columns // lanes) / 2 + 2 * gathered + 2 * scattered

    return cycles(columns, rows, left, k.row) < 0.9 * cycles(rows, columns, k.right, k.column)


def _separable(operand: Expr, row: Axis, depth: Axis) -> bool:
    """Whether the micro-kernel can read it where it lies, at a row's offset plus a depth's offset."""
    if not isinstance(operand, Load) or operand.guard:
        return False
    return not any({row, depth} <= term.axes for term in operand.address.terms)


def _runs_along(operand: Expr, axis: Axis) -> bool:
    loads = (item for item in walk([operand]) if isinstance(item, Load) and axis in item.axes)
    return all(load.address.terms.get(axis) == 1 for load in loads)


def _padded_copy(k: Contraction) -> tuple[Map, Load]:
    """The left operand with its margins written out and its prologue applied, once per element.

    Each group's channels lie by themselves, so that its tasks use the whole cache.
    """
    left, dtype, inner = k.left, k.total.dtype, k.left.order[-1]
    lows, sizes = (
        [low for low, _ in left.margins],
        [n + sum(m) for n, m in zip(left.shape, left.margins, strict=True)],
    )
    each = left.position[inner].terms.get(k.batch, 0)
    group = k.batch if each != 0 else Axis("group", 1)
    sizes[inner] = each if each != 0 else sizes[inner]
    shape, order = tuple(map(atomic, (*sizes, group.extent))), [len(sizes), *_order_of_copy(left)]
    buffer = Buffer(dtype, product(shape))

    def shifted(at: Position, own_group: Index, sign: int) -> Position:
        moved = [index + sign * low for index, low in zip(at, lows, strict=True)]
        moved[inner] -= own_group * (sign * each)
        return tuple(moved)

    def stores(at: Position) -> list[Store]:
        return [Store(buffer, flatten(at, shape, order), left.at(shifted(at[:-1], at[-1], -1)))]

    own = (*shifted(left.position, group.index, 1), group.index)
    return map_kernel(shape, order, stores), Load(dtype, buffer, flatten(own, shape, order))


def _order_of_copy(left: Factor) -> Sequence[int]:
    """An image with too few channels for a vector keeps its own."""
    channels = left.shape[left.order[-1]]
    if not (isinstance(channels, int) and channels < _FEW_CHANNELS and any(left.margins[-1])):
        return left.order
    moving = Probe(left.shape, lambda at: [left.at(at)]).order(left.order)
    return [*(axis for axis in left.order if axis not in moving), *moving]


def _streamed(k: Contraction) -> list[Load | Store]:
    """What the epilogue reads or writes a row at a time, which is worth fetching early."""
    items = (x for x in walk(k.stores) if isinstance(x, Load | Store) and k.row in x.address.axes)
    plain = (
        x
        for x in items
        if x.address.terms.get(k.column) == 1
        and not any(isinstance(t, Computed) for i in x.address.nested() for t in i.terms)
    )
    return list({(x.buffer, x.address): x for x in plain}.values())
