"""A stable sort of small natural numbers, eight bits at a time. No block waits for another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from graphc.backends.codegen import Generator
from graphc.backends.cuda.block_scan import BlockScan, in_tiles
from graphc.backends.script import Launch
from graphc.graph.sizes import Size, argument, ceil_div
from graphc.plan.expr import Buffer, Expr, Fold, Load, Named, Span, Store, cast, integer
from graphc.plan.index import Axis, Index
from graphc.plan.kernels import Kernel, Native
from graphc.plan.loops import Parallelism

_BITS = 8
_DIGITS = 2**_BITS  # and threads
_ITEMS = 8  # of a tile, for each thread
_FEW_TILES = 32  # up to here, each block adds up the counts itself, which saves a launch


class Keyed(NamedTuple):
    """For each place in a list: the key that is there, and the place that it came from."""

    key: Callable[[Index], Expr]
    entry: Callable[[Index], Expr]


@dataclass(frozen=True)
class RadixKernel(Native):
    """Works on the digit of each key that starts at bit `shift`, with a block for each tile of places."""

    place: Axis
    tile: Axis
    key: Expr  # of place
    shift: Size

    @property
    def axes(self) -> Sequence[Axis]:
        return [self.place]

    def launches(self, generator: Generator) -> Iterator[Launch]:
        template = "radix_count" if isinstance(self, RadixCount) else "radix_move"
        launch = generator.emit(template, self, self.tile.extent, (_DIGITS, 1), DIGITS=_DIGITS, ITEMS=_ITEMS)
        yield replace(launch, method="radix sort")


@dataclass(frozen=True)
class RadixCount(RadixKernel):
    counts: Buffer  # [tiles, digits]


@dataclass(frozen=True)
class RadixMove(RadixKernel):
    entry: Expr  # of place
    digit: Axis
    in_earlier_tiles: Expr  # of tile and digit: how many keys have that digit
    in_all_tiles: Expr
    keys: Buffer
    entries: Buffer


def radix_sorted(
    key: Callable[[Index], Expr], count: Size, limit: Size, device: Parallelism
) -> tuple[list[Kernel], Keyed]:
    """Kernels that sort `count` keys from [0, limit), and their result."""
    key_dtype, entry_dtype = ("int32" if size < 2**31 else "int64" for size in (limit, count))
    so_far = Keyed(lambda at: cast(key(at), key_dtype), lambda at: cast(integer(at), entry_dtype))
    place, digit = Axis("place", count), Axis("digit", _DIGITS)
    tile = Axis("tile", ceil_div(count, _DIGITS * _ITEMS))
    kernels: list[Kernel] = []
    for bit in range(0, 63, _BITS):
        if limit <= 2**bit:
            break
        common = place, tile, so_far.key(place.index), argument("shift", bit)  # so later passes share code
        counts = Buffer(entry_dtype, tile.extent * _DIGITS)
        keys, entries = Buffer(key_dtype, count), Buffer(entry_dtype, count)
        summing, earlier, whole = _summed(counts, tile, digit, device)
        move = RadixMove(*common, so_far.entry(place.index), digit, earlier, whole, keys, entries)
        kernels += [RadixCount(*common, counts), *summing, move]
        so_far = Keyed(partial(Load, key_dtype, keys), partial(Load, entry_dtype, entries))
    return kernels, so_far


def _summed(counts: Buffer, tile: Axis, digit: Axis, device: Parallelism) -> tuple[list[Kernel], Expr, Expr]:
    """Any kernels that it takes, and a digit's count in the tiles before this one and in all."""

    def load(buffer: Buffer, row: Index) -> Load:
        return Load(buffer.dtype, buffer, row * _DIGITS + digit.index)

    other, end = Axis("other", tile.extent), Index(offset=tile.extent)
    term = load(counts, other.index)
    if isinstance(tile.extent, int) and tile.extent <= _FEW_TILES:
        up_to = partial(Fold, counts.dtype, "add", term, Span((), other), Index())
        return [], up_to(tile.index, None), up_to(end, None)
    running, total, lines = Buffer(counts.dtype, counts.count), Named("int64"), Span((), digit)
    store = Store(running, term.address, cast(total, running.dtype))
    scan = BlockScan(lines, other, in_tiles(lines, other, device), "add", cast(term, "int64"), total, [store])
    return [scan], load(running, tile.index) - load(counts, tile.index), load(running, end - 1)
