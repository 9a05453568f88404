"""The decisions behind the C templates: how each kernel is cut into tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphc.backends.codegen import Generator, pieces
from graphc.backends.cpu import bands, contraction, vectors
from graphc.backends.script import Item, Launch, Repeat
from graphc.graph.sizes import Size, ceil_div, product
from graphc.plan.expr import Buffer, Load, Span
from graphc.plan.kernels import (
    Columns,
    Contraction,
    Custom,
    Kernel,
    Lattice,
    Loop,
    Map,
    Rows,
    Running,
    Scatter,
    is_empty,
)
from graphc.plan.loops import Parallelism
from graphc.runtime.cpu.workspace import SCRATCH_BYTES
from graphc.toolchain.host import host

_TASK = 8192  # elements: enough to hide the cost of taking a task
_LEAST_TASK = _TASK >> 6
_LINES = 16  # that a running total takes side by side


class CGenerator(Generator):
    templates = Path(__file__).with_name("templates")
    language = "c"
    suffix = ".c"
    updates_in_place = True
    parallelism = Parallelism(
        tasks=32, elements=16384, columns=64, tiles=32, tile=96, depth=2048, caches=True
    )

    def __init__(self) -> None:
        super().__init__()
        self._tiles: set[contraction.Tile] = set()

    def source(self, index_bits: int, **context: Any) -> str:
        sizes = {"vector_bytes": host().vector_bytes, "scratch_bytes": SCRATCH_BYTES}
        return super().source(index_bits, tiles=sorted(self._tiles), **sizes)

    def arranged(self, script: Sequence[Item]) -> Sequence[Item]:
        return list(bands.banded(script))

    def loop(self, k: Loop) -> list[Item]:
        """Weights that no step changes are packed before the first."""
        fixed = k.unchanging
        before: list[Item] = []
        body: list[Item] = []
        for kernel in k.body:
            if isinstance(kernel, Contraction) and contraction.right_reads_only(kernel, fixed):
                packing, *rest = self._contraction(kernel, repeated=True)
                before.append(packing)
                body += rest
            else:
                body += self.script([kernel])
        loop = Repeat(int(k.step.extent), k.cursors, body, k.stop)
        return [replace(loop, count=min(1, loop.count), body=before), loop] if before else [loop]

    def launches(self, kernel: Kernel) -> Iterator[Launch]:
        match kernel:
            case Map() if not is_empty(kernel):
                yield self._map(kernel)
            case Rows():
                yield self._rows(kernel)
            case Columns(kept=kept):
                elements = kept.size * (kernel.reduced.size + 1)
                yield self._side_by_side("columns", kernel, kept, self.parallelism.columns, elements)
            case Running(lines=lines):
                yield self._side_by_side("running", kernel, lines, _LINES, lines.size * kernel.along.extent)
            case Contraction():
                yield from self._contraction(kernel)
            case Scatter():
                yield self.emit("scatter", kernel, min(8, pieces(kernel.column.extent, 64)))
            case Lattice():
                yield self.emit("ctc_lattice", kernel, int(kernel.example.extent))
            case Custom():
                elements = sum(int(buffer.count) for buffer, _ in (*kernel.inputs, *kernel.outputs))
                yield self.custom(kernel, min(int(kernel.item.extent), pieces(elements + 1, _TASK)))

    def _side_by_side(
        self, template: str, k: Columns | Running, lines: Span, width: int, elements: Size
    ) -> Launch:
        """A kernel that takes `width` neighbouring lines at a time through each part of their length."""
        count = product(axis.extent for axis in (*lines.outer, k.parts.axis))
        count *= ceil_div(lines.inner.extent, width)
        return self.emit(template, k, min(int(count), pieces(elements, _TASK)), count=count, WIDTH=width)

    def _map(self, k: Map) -> Launch:
        points, length = k.span.size, k.span.inner.extent
        each = max(_LEAST_TASK, _TASK >> (vectors.work(k.stores) // 12).bit_length())
        tasks = pieces(points, each)
        if k.blocked:
            return self.emit("blocked_map", k, tasks)
        whole_runs = bool(k.span.outer) and isinstance(length, int) and length <= _TASK
        least: Size = length if whole_runs else 0
        if not k.span.outer and isinstance(length, int) and tasks > 1:
            least = each // 2
        stride = vectors.stride(k.stores, k.span.inner, least, points)
        launch = self.emit("map", k, tasks, whole_runs=whole_runs, stride=stride)
        if stride and not whole_runs:
            return launch  # a band could be shorter than the stride
        divided = k.span.outer if whole_runs else k.axes
        return replace(launch, shares=bands.shares(divided, k.stores, int(points), int(points) / each))

    def _rows(self, k: Rows) -> Launch:
        count = product(axis.extent for axis in k.axes)
        points = count * (k.length + 16)
        stride = vectors.stride(k.element_stores, k.span.inner, k.span.size, points) if k.span else None
        launch = self.emit(
            "rows",
            k,
            min(int(count), pieces(points, _TASK)),
            count=count,
            stride=stride,
            LANES=host().vector_bytes // 4,
        )
        stores = [*k.stores, *k.element_stores]
        return replace(launch, shares=bands.shares(k.axes, stores, int(points), int(points) / _TASK))

    def _contraction(self, given: Contraction, repeated: bool = False) -> Iterator[Launch]:
        """With `repeated`, the first launch packs the right operand, and need not run again."""
        copies, k = contraction.prepared(given, may_swap=not repeated)
        tile, left = contraction.choose_tile(k.total.dtype, k.row.extent, k.column.extent), k.left.at(())
        assert isinstance(left, Load)
        self._tiles.add(tile)
        packed = None
        if repeated or contraction.is_worth_packing_once(k):
            panels = k.batch.extent * ceil_div(k.column.extent, tile.columns)
            packed = Buffer(tile.dtype, panels * k.depth.extent * tile.columns)
            yield self.emit("panels", k, int(panels), tile=tile, packed=packed)
        for copy in copies:
            yield from self.launches(copy)
        tall, wide = contraction.blocks(k, tile)
        tasks = pieces(k.row.extent, tall) * pieces(k.column.extent, wide) * int(k.jobs)
        context = contraction.operands(k, left, tile)
        launch = self.emit("contraction", k, tasks, tile=tile, tall=tall, wide=wide, packed=packed, **context)
        yield replace(launch, method=k.method)
