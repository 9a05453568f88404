"""Winograd's convolution, for 3 x 3 and 5 x 5 filters at stride 1 (Lavin and Gray, 2015).

Tiles of the image and the filters are taken to the values of polynomials at a few points. There a
convolution is one matrix product per point, with up to four times fewer multiplications.

    forward:          y  = At [ (G w Gt) * (Bt x B) ] A       also the input's gradient, with other filters
    weight gradient:  dw = Gt [ (A dy At) * (Bt x B) ] G

It does not suit all data, so `winograd_check.py` chooses between it and the direct kernels at each call.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphc.graph.sizes import (
    Shape,
    Size,
    atomic,
    ceil_div,
    is_below,
    is_zero,
    largest_divisor,
    maximum,
    minimum,
    product,
    select,
)
from graphc.plan.expr import (
    Buffer,
    Expr,
    Literal,
    Load,
    Named,
    Read,
    Span,
    Store,
    Tally,
    Write,
    both,
    cast,
    flat_axis,
    in_each_lane,
    in_range,
    nearest,
)
from graphc.plan.index import Axis, Index, flatten
from graphc.plan.kernels import Contraction, Factor, Kernel, Map, Prepared
from graphc.plan.loops import Turns, single
from graphc.plan.methods.sequels import completed
from graphc.plan.methods.toom_cook import POINTS, Grid, Matrix, combined, matrices, transform, transposed
from graphc.plan.methods.winograd_check import AccuracyCheck, Filters, Maps
from graphc.plan.operands import Pooling
from graphc.plan.problems import ConvProblem

_DTYPE = "float32"
_LEAST_WORK = 2**26  # multiply-adds. Below this, exact ties and a quick compilation are worth more.
_WAIT = 14  # multiply-adds, in the time that one weight takes to come from memory
_MOST_IN_FLIGHT = 2**21  # transformed elements, so that they stay in the last-level cache


def quickest_side(maps: Shape, channels: Size, taps: int, are_kept: bool) -> Size:
    """The side of the input tiles that is quickest for these feature maps; 0 if direct is.

    Filters that `are_kept` from call to call cost no transform, but still have to come from memory.
    """
    batch, filters, height, width = maps
    pairs = channels * filters
    direct = batch * height * width * taps * taps * pairs

    def cost(side: int) -> Size:
        """In multiply-adds: the products, then what the transforms of maps and filters are worth."""
        tiles = batch * product(ceil_div(size, side - taps + 1) for size in (height, width))
        products = (maximum(tiles, _WAIT) + 2 if are_kept else tiles + 24) * pairs
        return atomic(10 * side * side * (products + tiles * 40 * (channels + filters)))

    best: Size = 0
    least = atomic(
        8 * direct if are_kept else 7 * (direct + taps * taps * 24 * pairs)
    )  # that packs the filters too
    for side in (side for side in POINTS if side > taps):
        best, least = select(is_below(cost(side), least), side, best), minimum(cost(side), least)
    return select(is_below(direct, _LEAST_WORK), 0, best)


def _holds_windows(step: int, pooling: Pooling) -> bool:
    return all(step % side == 0 for side in pooling.window)


def _block_width(count: Size) -> Size:
    width = count
    for option in (32, 48, 64):
        width = select(is_zero(count % option), option, width)
    return width


def _pitch(count: Size) -> Size:
    """An odd number of cache lines, so that rows this far apart spread over the sets of a cache."""
    return atomic((ceil_div(count, 16) // 2 * 2 + 1) * 16)


class _Planes:
    """A (rows, columns) matrix for each point."""

    def __init__(self, side: int, rows: Size, columns: Size, spread: bool = True) -> None:
        self.side, self._row = side, _pitch(columns) if spread else columns
        self._plane = _pitch(rows * self._row)
        self.buffer = Buffer(_DTYPE, self._plane * side * side, on_lines=True)

    def address(self, point: Index | int, row: Index, column: Index) -> Index:
        return (Index() + point) * self._plane + row * self._row + column

    def load(self, point: Index | int, row: Index, column: Index) -> Load:
        return Load(_DTYPE, self.buffer, self.address(point, row, column))

    def grid(self, row: Index, column: Index) -> Grid:
        return [
            [self.load(i * self.side + j, row, column) for j in range(self.side)] for i in range(self.side)
        ]

    def stores(self, row: Index, column: Index, grid: Grid) -> list[Store]:
        values = (value for line in grid for value in line)
        return [Store(self.buffer, self.address(n, row, column), value) for n, value in enumerate(values)]


class Winograd:
    """For a convolution whose output has the shape `maps`.

    To keep what is transformed in cache, either the images go through a few at a time, or the filters do.
    """

    def __init__(self, side: int, taps: int, maps: Shape, channels: Size, problem: ConvProblem) -> None:
        device, are_kept = problem.parallelism, problem.has_unchanging_filters
        self.side, self.taps, self.step, self.device = side, taps, side - taps + 1, device
        self.are_kept, self.check = are_kept, AccuracyCheck(maps, self.step, taps, device)
        self.a, self.g, self.bt = matrices(side, taps)
        (batch, self.filters, *self.size), self.channels = maps, channels
        if isinstance(pooling := problem.sequel, Pooling) and _holds_windows(self.step, pooling):
            # No tile may lie past the last window.
            self.size = [n * side for n, side in zip(pooling.epilogue.shape[2:], pooling.window, strict=True)]
        grid = [atomic(ceil_div(size, self.step)) for size in self.size]
        each = grid[0] * grid[1] * side * side * (channels + self.filters)
        # Enough that going through the transformed filters again for each lot costs little.
        in_flight = maximum(_MOST_IN_FLIGHT, 4 * side * side * channels * self.filters)
        images = largest_divisor(batch, in_flight // each)
        self.lots = Turns(batch // images)
        self.tile, (image, *self.corner) = flat_axis("tile", (images, *grid))
        self.image = self.lots.index * images + image
        self.width = _block_width(self.filters)
        blocks = self.filters // self.width
        if self.lots.count == 1 and not are_kept:
            self.blocks = largest_divisor(
                blocks, _MOST_IN_FLIGHT // 2 // (side * side * channels * self.width)
            )
            self.filter_lots = Turns(blocks // self.blocks)
        else:
            self.blocks, self.filter_lots = blocks, Turns(1)
        self.first_filter = self.filter_lots.index * (self.blocks * self.width)

    def _lines(self, axis: int, length: Size, count: int, low: Size) -> list[tuple[Index, Expr | None]]:
        """A tile's rows or columns: the nearest that exists, and whether that is the one meant."""
        wanted = [self.corner[axis] * self.step + offset - low for offset in range(count)]
        return [(nearest(index, length, inside := in_range(index, length)), inside) for index in wanted]

    def _tiles(self, x: Maps, matrix: Matrix) -> tuple[Map, _Planes]:
        channel, planes = Axis("i", x.shape[1]), _Planes(self.side, self.tile.extent, x.shape[1])
        rows, columns = (self._lines(a, x.shape[2 + a], len(matrix[0]), x.low[a]) for a in (0, 1))

        def masked(value: Expr, inside: Expr | None) -> Expr:
            return value * cast(inside, _DTYPE) if inside else value  # a select would not vectorise

        lines = [
            [masked(x.read((self.image, channel.index, i, j)), inside) for j, inside in columns]
            for i, _ in rows
        ]
        across = [
            [masked(combined(weights, line), inside) for line, (_, inside) in zip(lines, rows, strict=True)]
            for weights in matrix
        ]
        grid = [[combined(weights, line) for line in across] for weights in matrix]
        return Map(Span((self.tile,), channel), planes.stores(self.tile.index, channel.index, grid)), planes

    def _filters(self, weight: Read) -> tuple[list[Kernel], _Planes]:
        """Those of one block lie together, so that both their transform and the product stream."""
        block, channel = Axis("block", self.blocks), Axis("channel", self.channels)
        lane = Axis("i", self.width)
        tap, cell = flat_axis("tap", (self.taps, self.taps))
        shape = (self.blocks, self.channels, tap.extent, self.width)
        transposed = Buffer(_DTYPE, math.prod(shape))

        def address(number: Index) -> Index:
            return flatten((block.index, channel.index, number, lane.index), shape)

        value = weight((self.first_filter + block.index * self.width + lane.index, channel.index, *cell))
        transpose = Map(
            Span((block, channel, tap), lane), [Store(transposed, address(tap.index), value)], blocked=True
        )
        numbers = [[Index(offset=i * self.taps + j) for j in range(self.taps)] for i in range(self.taps)]
        grid = transform(self.g, [[Load(_DTYPE, transposed, address(n)) for n in line] for line in numbers])
        u = _Planes(self.side, self.blocks * self.channels, self.width, spread=False)
        stores = u.stores(block.index * self.channels + channel.index, lane.index, grid)
        return [transpose, Map(Span((block, channel), lane), stores)], u

    def _product(self, axes: Sequence[Axis], left: Load, right: Load, out: Load, add: bool = False) -> Kernel:
        (batch, row, column, depth), total = axes, Named(_DTYPE)
        stores = [Store(out.buffer, out.address, total + out if add else total)]
        parts, method = single(depth.extent), f"Winograd F({self.step}, {self.taps})"
        return Contraction(batch, row, column, depth, parts, Factor.of(left), right, total, stores, method)

    def convolve(
        self, x: Maps, w: Filters, weight: Read, problem: ConvProblem, direct: Sequence[Kernel]
    ) -> list[Kernel]:
        """`weight` reads `w` at (filter, channel, *tap), in the order of a cross-correlation."""
        factor = self.check.of_convolution(x, w, self.are_kept)
        (to_points, u), (split, v), tile = self._filters(weight), self._tiles(x, self.bt), self.tile
        m = _Planes(self.side, tile.extent, self.filters)
        batch, (point, block) = flat_axis("batch", (self.side**2, self.blocks))
        channel, lane = Axis("depth", self.channels), Axis("column", self.width)
        product = self._product(
            (batch, tile, lane, channel),
            v.load(point, tile.index, channel.index),
            u.load(point, block * self.channels + channel.index, lane.index),
            m.load(point, tile.index, self.first_filter + block * self.width + lane.index),
        )
        f = Axis("i", self.filters)
        y = transform(transposed(self.a), m.grid(tile.index, f.index))
        y = [
            [value * factor((self.image, *self.corner), i, j) for j, value in enumerate(line)]
            for i, line in enumerate(y)
        ]
        join = Map(Span((tile,), f), self._stores(y, f, problem))
        kept, to_points = (list(map(Prepared, to_points)), []) if self.are_kept else ([], to_points)
        if self.lots.count == 1:
            kernels = [split, *self.filter_lots.of(*to_points, product), join]
        else:
            kernels = [*to_points, *self.lots.of(split, product, join)]
        return [*kept, *self.check.either(completed(kernels, problem.sequel, self.device), direct)]

    def _stores(self, y: Grid, f: Axis, problem: ConvProblem) -> list[Store]:
        """For each cell of a tile, or for each pooling window in it."""
        epilogue, (tall, wide), sequel = problem.epilogue, (1, 1), problem.sequel
        if isinstance(sequel, Pooling) and _holds_windows(self.step, sequel):
            epilogue, (tall, wide) = sequel.epilogue, sequel.window

        def lines(axis: int, side: int) -> Iterator[tuple[int, Index, Expr | None]]:
            """Those past the edge come first, and go to the last that exists, which then gets its own."""
            for offset in reversed(range(self.step // side)):
                index, length = self.corner[axis] * (self.step // side) + offset, epilogue.shape[2 + axis]
                yield offset * side, nearest(index, length, exists := in_range(index, length)), exists

        stores: list[Store] = []
        for (i, row, in_rows), (j, column, in_columns) in itertools.product(lines(0, tall), lines(1, wide)):
            totals = [value for line in y[i : i + tall] for value in line[j : j + wide]]
            counts = in_each_lane(both(in_rows, in_columns), f)
            own = epilogue.stores((self.image, f.index, row, column), *totals)
            stores += [replace(store, when=counts) if isinstance(store, Tally) else store for store in own]
        return stores

    def weight_gradient(self, x: Maps, g: Maps, result: Write, direct: Sequence[Kernel]) -> list[Kernel]:
        """`result` takes (filter, channel, *tap)."""
        self.check.of_weight_gradient(x, g)
        (split_x, v), (split_g, z), tile = self._tiles(x, self.bt), self._tiles(g, self.a), self.tile
        point, row = Axis("batch", self.side**2), Axis("row", self.blocks * self.width)
        channel = Axis("i", self.channels)
        u, f = _Planes(self.side, row.extent, self.channels), self.first_filter + row.index
        product = self._product(
            (point, row, channel, tile),
            z.load(point.index, tile.index, f),
            v.load(point.index, tile.index, channel.index),
            u.load(point.index, row.index, channel.index),
            add=self.lots.count != 1,
        )
        w = transform(transposed(self.g), u.grid(row.index, channel.index))
        taps = [(i, j) for i in range(self.taps) for j in range(self.taps)]
        stores = [
            s for i, j in taps for s in result((f, channel.index, Index(offset=i), Index(offset=j)), w[i][j])
        ]
        join = Map(Span((row,), channel), stores)
        if self.lots.count == 1:
            kernels = [split_x, split_g, *self.filter_lots.of(product, join)]
        else:
            every = Axis("i", u.buffer.count)
            clear = Map(Span((), every), [Store(u.buffer, every.index, Literal(_DTYPE, 0))])
            kernels = [clear, *self.lots.of(split_x, split_g, product), join]
        return self.check.either(kernels, direct)
