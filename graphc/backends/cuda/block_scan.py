"""Running sums and products by whole blocks, for lines that are contiguous or few."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from graphc.backends.codegen import Generator
from graphc.backends.script import Launch
from graphc.graph.sizes import atomic, ceil_div, is_below, maximum, minimum, product, select
from graphc.graph.types import FLOATS
from graphc.plan.expr import Buffer, Expr, Named, Span, Store
from graphc.plan.index import Axis
from graphc.plan.kernels import Kernel, Native, SplitK
from graphc.plan.loops import Parallelism, Probe, cut
from graphc.plan.methods.running import by_lines, line_loops
from graphc.plan.problems import Method, RunningProblem

_THREADS = 256  # at most
_ITEMS = 8  # of a tile, for each thread
_TILE = _THREADS * _ITEMS
_SHORT = 64  # terms, up to which a line would leave most of even one warp's tile empty


@dataclass(frozen=True)
class BlockScan(Native):
    """Along each line, `total` is the terms so far, combined in 64 bits; and `stores` follow."""

    lines: Span
    along: Axis
    split_k: SplitK
    combine: str
    term: Expr
    total: Named
    stores: Sequence[Store]
    begins: Expr | None = None  # where this holds, a sum starts again

    @property
    def axes(self) -> Sequence[Axis]:
        return (*self.lines.axes, self.along)

    def launches(self, generator: Generator) -> Iterator[Launch]:
        is_float, parts = self.total.dtype in FLOATS, self.split_k.axis.extent
        kind = "SegmentSum" if self.begins else {"add": "Sum", "mul": "Product"}[self.combine]
        run_bytes = 16 if self.begins or (is_float and self.combine == "mul") else 8
        warps = atomic(minimum(_THREADS // 32, ceil_div(self.along.extent, 32 * _ITEMS)))
        warp_bytes = 32 * _ITEMS * run_bytes * (128 + run_bytes) // 128
        emit = partial(
            generator.emit,
            "block_scan",
            self,
            block=(32 * warps, 1),
            run=f"{kind}<{'f64' if is_float else 'u64'}>",
            run_bytes=run_bytes,
            totals=None if parts == 1 else Buffer("uint64", self.lines.size * parts * (run_bytes // 8)),
            THREADS=_THREADS,
            ITEMS=_ITEMS,
        )
        if parts != 1:
            launch = emit(self.lines.size * (parts - 1), totals_only=True)
            yield replace(launch, shared_bytes=warps * warp_bytes)
        yield replace(emit(self.lines.size * parts, totals_only=False), shared_bytes=warps * warp_bytes)


def in_tiles(lines: Span, along: Axis, device: Parallelism) -> SplitK:
    """Parts of whole tiles, as many as it takes to keep the card busy."""
    tiles = cut(maximum(1, ceil_div(along.extent, _TILE)), lines.size, device.tasks, 1)
    return SplitK(tiles.axis, tiles.length * _TILE)


def running_methods(problem: RunningProblem) -> Iterator[Method]:
    device, axis = problem.parallelism, problem.axis
    # Only a block scan can cut a product of floats into parts with no risk that one of them overflows.
    may_overflow = problem.may_overflow
    lines = product(size for other, size in enumerate(problem.shape) if other != axis)
    is_few = is_below(lines, device.tasks if may_overflow else device.columns)
    order = Probe(problem.shape, lambda at: [problem.term(at)], fixed=True).order(problem.order)
    is_long_run = is_below(_SHORT, problem.length) if order[-1:] == [axis] else 0
    yield Method("block scans", partial(_by_blocks, problem), select(is_few, 1, is_long_run))
    threads = device.tasks * (1 if may_overflow else device.columns)
    yield Method("by lines", partial(by_lines, problem, threads))


def _by_blocks(problem: RunningProblem) -> list[Kernel]:
    lines, along, at = line_loops(problem)
    term, split_k = problem.term(at), in_tiles(lines, along, problem.parallelism)
    stores = problem.epilogue.stores(at, total := Named(term.dtype))
    return [BlockScan(lines, along, split_k, problem.combine, term, total, stores)]
