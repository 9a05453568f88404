"""The decisions behind the CUDA templates: methods, grids, and which way threads run through memory."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from graphc import cuda_templates
from graphc.backends.codegen import NAME, Generator
from graphc.backends.cuda import attention, columns, recurrence
from graphc.backends.cuda.architectures import has_tensor_cores
from graphc.backends.cuda.block_scan import BlockScan, running_methods
from graphc.backends.cuda.horizontal_fusion import SmallMap, fused_horizontally
from graphc.backends.cuda.kernels import LibraryCall, Tiled, TiledTogether, TransposeKernel
from graphc.backends.cuda.lattice import lattice_launches
from graphc.backends.cuda.product import Product
from graphc.backends.cuda.radix_sort import RadixKernel
from graphc.backends.cuda.sorted_scatter import by_sorting
from graphc.backends.cuda.tile_core import on_the_core
from graphc.backends.cuda.vectors import Vectors
from graphc.backends.printer import LARGEST_NARROW
from graphc.backends.script import Item, Launch
from graphc.backends.spelling import storage_name
from graphc.graph.sizes import Size, atomic, ceil_div, hint, is_below, minimum, product, select
from graphc.graph.types import itemsize
from graphc.plan.expr import Buffer, Expr, Load, Store, walk
from graphc.plan.index import Axis
from graphc.plan.kernels import (
    Contraction,
    Custom,
    Kernel,
    Lattice,
    Map,
    Rows,
    Running,
    ScatterKernel,
)
from graphc.plan.loops import Parallelism
from graphc.plan.methods.folds import in_memory_order
from graphc.plan.methods.merge_sort import by_merging
from graphc.plan.methods.query_blocks import by_query_blocks
from graphc.plan.methods.scatter import in_order
from graphc.plan.problems import (
    AttentionProblem,
    Method,
    Problem,
    ProductProblem,
    ReductionProblem,
    RunningProblem,
    ScatterProblem,
    SortProblem,
)
from graphc.plan.target import Target

_THREADS = 256
_SMALL = 2**16  # elements, which keep the GPU busy for less time than their launch takes
_TENSOR_CORES = (
    'float32 products leave the tensor cores idle; precision="tf32" would use them, '
    'as PyTorch\'s convolutions do by default, and so would "mixed_bfloat16"'
)

Tuned = Callable[[Product], Method | None]


def _fit(extent: Size, options: tuple[int, ...]) -> int:
    return next((side for side in options if isinstance(extent, int) and extent <= side), options[-1])


def _transpose_sides(k: TransposeKernel) -> tuple[int, int]:
    """A short axis is taken whole, so that the tile's lines follow each other in memory."""

    def side(own: Size, other: Size) -> int:
        if isinstance(own, int) and own <= (128 if isinstance(other, int) and other <= 32 else 63):
            return own
        return 32 * max(1, 32 // other) if isinstance(other, int) else 32

    return side(k.read.extent, k.written.extent), side(k.written.extent, k.read.extent)


def _lanes_for(length: Size) -> Size:
    """Threads per row: about four elements each within a warp, and the whole block for a long row."""
    doublings = sum(lanes * is_below(4 * lanes, length) for lanes in (1, 2, 4, 8, 16))
    return select(is_below(1024, length), _THREADS, 1 + doublings)


def _owners_for(entries: Size) -> Size:
    """An odd number, so that targets at even spacing still spread out."""
    return atomic(minimum(251, entries // 4) // 2 * 2 + 1)


def _contiguous_along(axis: Axis, items: Iterable[Expr | Store]) -> bool:
    """Whether the shortest stride of the first access that moves with `axis` belongs to it."""
    for item in items:
        if isinstance(item, Load | Store) and axis in item.address.axes:
            terms = item.address.terms
            return axis in min(terms, key=lambda term: abs(hint(terms[term]))).axes
    return False


def _is_small(count: Size) -> bool:
    return isinstance(count, int) and count <= _SMALL


class CudaGenerator(Generator):
    templates = Path(cuda_templates.__file__).parent
    suffix = ".cu"
    unsigned_ranges = True

    def __init__(self, target: Target, tuned: Tuned | None = None) -> None:
        super().__init__(target)
        self.parallelism = Parallelism(
            tasks=8 * target.processors,
            elements=4096,
            columns=32,
            tiles=4 * target.processors,
            tile=96,
            depth=512,
            tally_rows=32,
            windows=(2, 4, 8, 16),
            joins_phases=True,
        )
        self._tuned = tuned
        self._has_tiles = self._has_column_sums = self._has_block_scans = False
        self._warpgroup_shapes: set[tuple[str, int]] = set()
        self._items: list[Size] = []  # of a user's template, which may have more than any tensor has elements

    @classmethod
    @cache
    def fingerprint(cls) -> str:
        """Changes with the templates, whose timings then no longer hold."""
        paths = sorted([*cls.templates.glob("*.j2"), *cls.templates.glob("*.cuh")])
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()

    def source(self, counts: Sequence[Size]) -> str:
        # A GPU divides 64-bit integers slowly.
        is_narrow = all(count < LARGEST_NARROW for count in dict.fromkeys([*counts, *self._items]))
        self.index_bits, self._items = 32 if is_narrow else 64, []
        return self._module(
            index_bits=self.index_bits,
            has_tiles=self._has_tiles,
            warpgroup_shapes=sorted(self._warpgroup_shapes),
            has_block_scans=self._has_block_scans,
            has_column_sums=self._has_column_sums,
            most_arrivals=self.parallelism.tasks,  # a fold with more groups of columns has one part
        )

    def methods(self, problem: Problem) -> Iterator[Method]:
        if isinstance(problem, ReductionProblem):
            yield Method("in memory's order", partial(in_memory_order, problem))
        elif isinstance(problem, RunningProblem):
            yield from running_methods(problem)
        elif isinstance(problem, ScatterProblem):
            yield by_sorting(problem)
            yield from in_order(problem)
        elif isinstance(problem, SortProblem):
            yield Method("merge sort", partial(by_merging, problem))
        elif isinstance(problem, AttentionProblem):
            yield attention.in_tiles(problem, self.target)
            yield Method("blocks of queries", partial(by_query_blocks, problem, self))
        elif isinstance(problem, ProductProblem):
            yield from self._of_product(problem)

    def _of_product(self, problem: ProductProblem) -> Iterator[Method]:
        yield Method("rows", partial(recurrence.by_rows, problem))
        product = Product(problem, self.target)
        if problem.dtype != "float32" or not product.contractions:
            yield Method("direct", lambda: product.plain)
            return
        if tuned := self._tuned and self._tuned(product):
            yield tuned
        yield Method("the tile core", partial(on_the_core, product), int(product.suits_the_core()))
        yield Method("the plain template", product.plainly)

    def joined(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        return recurrence.joined(columns.joined(kernels))

    def arranged(self, script: Sequence[Item]) -> Sequence[Item]:
        return fused_horizontally(script, self._fused_horizontally)

    def launches(self, kernel: Kernel, unchanging: Set[Buffer]) -> Iterator[Launch]:
        match kernel:
            case Map():
                yield self._map(kernel)
            case TransposeKernel(read=read, written=written):
                sides = _transpose_sides(kernel)
                blocks = ceil_div(read.extent, sides[0]) * ceil_div(written.extent, sides[1])
                yield self._emit("transpose", kernel, blocks * kernel.batch.extent, sides=sides)
            case Rows():
                count = product(axis.extent for axis in kernel.axes)
                lanes = _lanes_for(kernel.length)
                block = (lanes, _THREADS // lanes)
                yield self._emit("rows", kernel, ceil_div(count, block[1]), block, count=count, lanes=lanes)
            case columns.ColumnFolds():
                self._has_column_sums = True
                yield from kernel.launches(self)
            case recurrence.Phases():
                yield from kernel.launches(self)
            case Running():
                yield self._emit(
                    "running", kernel, ceil_div(kernel.lines.size * kernel.split_k.axis.extent, _THREADS)
                )
            case Contraction():
                yield self._contraction(kernel)
            case Tiled():
                yield self._tiled(kernel)
            case TiledTogether(members):
                yield self._fused_horizontally([self._tiled(member, is_alone=False) for member in members])
            case attention.AttentionPass():
                self._has_tiles = True
                yield from kernel.launches(self)
            case LibraryCall():
                yield kernel.launch()
            case ScatterKernel():
                owners = _owners_for(kernel.entry.extent)
                yield self._emit(
                    "scatter", kernel, owners * ceil_div(kernel.column.extent, 32), (32, 1), owners=owners
                )
            case Lattice():
                yield from lattice_launches(kernel, self)
            case BlockScan() | RadixKernel():
                self._has_block_scans = True
                yield from kernel.launches(self)
            case Custom():
                self._items.append(kernel.item.extent)
                yield self.custom(
                    kernel, ceil_div(kernel.item.extent, _THREADS), (_THREADS, 1), THREADS=_THREADS
                )

    def _emit(
        self,
        template: str,
        kernel: Kernel,
        blocks: Size,
        block: tuple[Size, Size] = (_THREADS, 1),
        **context: Any,
    ) -> Launch:
        return self.emit(template, kernel, blocks, block, THREADS=_THREADS, **context)

    def _map(self, k: Map) -> Launch:
        few = isinstance(k.span.size, int) and k.span.size < 4 * _THREADS
        vectors = None if few else Vectors.of(k.span.inner, k.stores)
        launch = self._emit(
            "map", k, ceil_div(k.span.size, _THREADS * (4 if vectors else 1)), vectors=vectors
        )
        small = _is_small(k.span.size) and all(_is_small(buffer.count) for buffer in launch.buffers)
        return SmallMap(**vars(launch)) if small else launch

    def _fused_horizontally(self, launches: Sequence[Launch]) -> Launch:
        buffers: list[Buffer] = list(dict.fromkeys(buffer for each in launches for buffer in each.buffers))
        pointers = {buffer: f"p{number}" for number, buffer in enumerate(buffers)}
        parameters = [f"{storage_name(buffer.dtype)}* {name}" for buffer, name in pointers.items()]
        stops, members = list(accumulate(each.tasks for each in launches)), []
        varying = {stop: f"stop{n}" for n, stop in enumerate(stops) if not isinstance(stop, int)}
        edges = [0, *(stop if isinstance(stop, int) else varying[stop] for stop in stops)]
        for number, each in enumerate(launches):
            sizes = {f"s{number}_{i}": ctype for i, (ctype, _) in enumerate(each.sizes)}
            parameters += [f"{ctype} {name}" for name, ctype in sizes.items()]
            arguments = [*map(pointers.__getitem__, each.buffers), *sizes]
            members.append(
                {
                    "function": each.function,
                    "arguments": arguments,
                    "start": edges[number],
                    "stop": edges[number + 1],
                }
            )
        parameters += [f"u32 {name}" for name in varying.values()]
        first = launches[0]
        bounds = first.block[0] if isinstance(first, SmallMap) else f"{first.block[0]}, 1"
        text = self._render("horizontal", name=NAME, parameters=parameters, members=members, bounds=bounds)
        return Launch(
            self._named("horizontal", text),
            buffers,
            [*(size for each in launches for size in each.sizes), *(("u32", stop) for stop in varying)],
            stops[-1],
            first.block,
            first.method,
            written=frozenset().union(*(each.written for each in launches)),
            shared_bytes=first.shared_bytes,
            advice=first.advice,
        )

    def _contraction(self, k: Contraction) -> Launch:
        """The plain template takes any dtype and any operands. Its tile is the smallest that covers them."""
        heights = (64,) if itemsize(k.total.dtype) == 8 else (64, 128)  # within 48 KB of shared memory
        rows, width = _fit(k.row.extent, heights), _fit(k.column.extent, (16, 32, 64))
        left = k.left.at(k.left.position)
        launch = self._emit(
            "contraction",
            k,
            _tiles(k, rows, width),
            tile={"rows": rows, "columns": width},
            left=left,
            left_along_depth=_contiguous_along(k.depth, walk([left])),
            right_along_depth=_contiguous_along(k.depth, walk([k.right])),
            **self._epilogue(k),
        )
        return replace(launch, method=k.method)

    def _epilogue(self, k: Contraction) -> dict[str, Any]:
        self._has_column_sums |= bool(k.tallies)
        return {
            "stores_along_rows": _contiguous_along(k.seen.axis, k.stores),
            "factors": columns.float32_factors,
        }

    def _tiled(self, tiled: Tiled, is_alone: bool = True) -> Launch:
        k, tile, self._has_tiles = tiled.contraction, tiled.tile, True
        if tile.warpgroups:
            self._warpgroup_shapes.add((tiled.precision, tile.columns))
        launch = self._emit(
            "tiled",
            k,
            _tiles(k, tile.rows, tile.columns),
            (tile.threads, 1),
            tile=tile,
            precision=tiled.precision,
            left=tiled.left.load,
            right=tiled.right.load,
            left_along_depth=tiled.left.along_depth,
            right_along_depth=tiled.right.along_depth,
            vectors=Vectors.of(k.column, k.stores),
            is_alone=is_alone,
            **self._epilogue(k),
        )
        is_slow = tiled.precision == "float32" and has_tensor_cores(self.target.architecture)
        return replace(
            launch, method=k.method, shared_bytes=tile.shared_bytes, advice=_TENSOR_CORES * is_slow
        )


def _tiles(k: Contraction, rows: int, columns: int) -> Size:
    return k.jobs * ceil_div(k.row.extent, rows) * ceil_div(k.column.extent, columns)
