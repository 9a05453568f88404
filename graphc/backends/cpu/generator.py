"""The decisions behind the C templates: how each kernel is cut into tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

from graphc.backends.codegen import Generator
from graphc.backends.cpu import bands, contraction, side_by_side, transposing, vectors
from graphc.backends.cpu.attention import TiledAttention
from graphc.backends.cpu.methods import methods
from graphc.backends.cpu.radix_sort import RadixSort
from graphc.backends.script import Item, Launch, launches_in
from graphc.graph.sizes import Size, ceil_div, minimum, product
from graphc.graph.types import itemsize
from graphc.plan.expr import Buffer, Load, Span
from graphc.plan.kernels import (
    Columns,
    Contraction,
    Custom,
    Kernel,
    Lattice,
    Map,
    Rows,
    Running,
    ScatterKernel,
    is_empty,
)
from graphc.plan.loops import Parallelism
from graphc.plan.problems import Method, Problem
from graphc.plan.target import Target
from graphc.runtime.library import SCRATCH_BYTES

_TASK = 8192  # elements: enough to hide the cost of taking a task
_LEAST_TASK = _TASK >> 6
_LINES = 16  # that a running total takes side by side


class CGenerator(Generator):
    templates = Path(__file__).with_name("templates")
    suffix = ".c"
    stops_at_checks = reads_strides = True
    parallelism = Parallelism(
        tasks=32,
        elements=16384,
        columns=256,
        tiles=32,
        tile=96,
        depth=2048,
        tally_rows=48,
        windows=range(2, 17),
        pieces=8,
    )

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.parallelism = replace(self.parallelism, vector_bytes=target.vector_bytes)
        self._tiles: set[contraction.RegisterTile] = set()
        self._sort_keys: set[int] = set()  # their bits

    def methods(self, problem: Problem) -> Iterator[Method]:
        return methods(problem, self.target, self)

    def source(self, counts: Sequence[Size]) -> str:
        sizes = {"vector_bytes": self.target.vector_bytes, "scratch_bytes": SCRATCH_BYTES}
        return self._module(
            "module.c.j2",
            index_bits=self.index_bits,
            tiles=sorted(self._tiles),
            sort_keys=sorted(self._sort_keys),
            **sizes,
        )

    def arranged(self, script: Sequence[Item]) -> Sequence[Item]:
        return list(bands.banded(script, self.target.flags.threads))

    def launches(self, kernel: Kernel, unchanging: Set[Buffer]) -> Iterator[Launch]:
        match kernel:
            case Map() if not is_empty(kernel):
                yield replace(self._map(kernel), method=kernel.method)
            case Rows():
                yield self._rows(kernel)
            case Columns():
                k = transposing.by_runs(kernel)
                elements = k.kept.size * (k.reduced.size + 1) * (1 + len(k.alongside))
                yield self._by_lines("columns", k, k.kept, self.parallelism.columns, elements)
            case Running(lines=lines):
                yield self._by_lines("running", kernel, lines, _LINES, lines.size * kernel.along.extent)
            case Contraction(side_by_side=True):
                yield from self._side_by_side(kernel, unchanging)
            case Contraction():
                yield from self._contraction(kernel, contraction.right_reads_only(kernel, unchanging))
            case ScatterKernel():
                yield self.emit("scatter", kernel, minimum(8, ceil_div(kernel.column.extent, 64)))
            case TiledAttention():
                yield replace(self._attention(kernel), method="tiles with a running softmax")
            case RadixSort():
                self._sort_keys.add(8 * itemsize(kernel.keys.dtype))
                yield self.emit("sort", kernel, kernel.tasks, count=product(a.extent for a in kernel.lines))
            case Lattice():
                yield self.emit("ctc_lattice", kernel, kernel.example.extent)
            case Custom():
                elements = sum(buffer.count for buffer, _ in (*kernel.inputs, *kernel.outputs))
                yield self.custom(kernel, minimum(kernel.item.extent, ceil_div(elements + 1, _TASK)))

    def _by_lines(
        self, template: str, k: Columns | Running, lines: Span, width: int, elements: Size
    ) -> Launch:
        """A kernel that takes `width` neighbouring lines at a time through each part of their length."""
        count = product(axis.extent for axis in (*lines.outer, k.split_k.axis))
        count *= ceil_div(lines.inner.extent, width)
        return self.emit(template, k, minimum(count, ceil_div(elements, _TASK)), count=count, WIDTH=width)

    def _map(self, k: Map) -> Launch:
        points, length = k.span.size, k.span.inner.extent
        each = max(_LEAST_TASK, _TASK >> (vectors.work(k.stores) // 12).bit_length())
        tasks = ceil_div(points, each)
        if k.blocked and (found := transposing.with_turned_loads(k)):
            return self.emit("transposing_map", found[0], tasks, turned=found[1])
        if k.blocked:
            return self.emit("blocked_map", k, tasks)
        whole_runs = bool(k.span.outer) and isinstance(length, int) and length <= _TASK
        least: Size = length if whole_runs else 0
        if not k.span.outer and isinstance(length, int) and length > each:
            least = each // 2
        stride = vectors.stride(k.stores, k.span.inner, least, points, self.target)
        launch = self.emit(
            "map", k, tasks, whole_runs=whole_runs, stride=stride, retried=vectors.is_retried(k.stores)
        )
        if stride and not whole_runs:
            return launch  # a band could be shorter than the stride
        divided = k.span.outer if whole_runs else k.axes
        return replace(launch, shares=bands.shares(divided, k.stores, points, each))

    def _rows(self, k: Rows) -> Launch:
        count = product(axis.extent for axis in k.axes)
        points = count * (k.length + sum(sweep.span.size for sweep in k.sweeps) // 2 + 16)
        strides = [
            vectors.stride(own, span.inner, span.inner.extent, points, self.target) for span, own in k.sweeps
        ]
        launch = self.emit(
            "rows",
            k,
            minimum(count, ceil_div(points, _TASK)),
            count=count,
            strides=strides,
            LANES=self.target.vector_bytes // 4,
        )
        stores = [*k.stores, *(store for sweep in k.sweeps for store in sweep.stores)]
        return replace(launch, shares=bands.shares(k.axes, stores, points, _TASK))

    def _attention(self, k: TiledAttention) -> Launch:
        self._tiles |= {k.tile, *(side.tile for side in (k.keys, k.values) if side.sums)}
        if k.slope:
            return self.emit("attention_gradient", k, k.batch.extent * k.parts)
        return self.emit("attention", k, k.batch.extent * ceil_div(k.query.extent, k.tile.columns))

    def _side_by_side(self, given: Contraction, unchanging: Set[Buffer]) -> Iterator[Launch]:
        copies, tasks, context = side_by_side.copies_and_context(given, self.target)
        yield from launches_in(self.script(copies, set(unchanging)))
        k, band = context.pop("out"), self.parallelism.tally_rows
        context |= contraction.epilogue(k) | {"band": band, "ROWS": side_by_side.ROWS}
        yield replace(self.emit("side_by_side", k, tasks, **context), method=k.method)

    def _contraction(self, given: Contraction, repeated: bool) -> Iterator[Launch]:
        """With `repeated`, the right operand is packed by a launch that need not run again."""
        copies, k = contraction.prepared(
            given, self.target, may_swap=not (repeated or given.window or given.tallies)
        )
        tile, left = contraction.choose_tile(k, self.target), k.left.at(())
        assert isinstance(left, Load)
        self._tiles.add(tile)
        packed = contraction.as_panels(k, tile)
        if not packed and (repeated or contraction.is_worth_packing_once(k)):
            across = ceil_div(k.column.extent, tile.columns)
            buffer = Buffer(tile.dtype, k.batch.extent * across * k.depth.extent * tile.columns)
            tasks, transposed = k.batch.extent * across, contraction.is_transposed(k)
            packing = self.emit("panels", k, tasks, tile=tile, packed=buffer, transposed=transposed)
            yield replace(packing, prepares=True)
            first = k.batch.index * (across * tile.columns) + k.column.index
            packed = Load(tile.dtype, buffer, first * k.depth.extent)
        for copy in copies:
            yield from self.launches(copy, frozenset())
        band = self.parallelism.tally_rows if k.tallies else len(k.seen.totals)
        tall, wide = contraction.blocks(k, tile, self.target.flags.threads, band)
        tasks = ceil_div(k.row.extent, tall) * ceil_div(k.column.extent, wide) * k.jobs
        context = contraction.operands(k, left, tile) | contraction.epilogue(k)
        launch = self.emit(
            "contraction", k, tasks, tile=tile, tall=tall, wide=wide, band=band, packed=packed, **context
        )
        yield replace(launch, method=k.method)
