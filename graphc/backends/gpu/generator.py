"""The decisions behind the GPU's templates: methods, grids, and which way threads run through memory."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

from graphc import cuda_templates
from graphc.backends.codegen import NAME, Generator, Parameters
from graphc.backends.gpu import columns, recurrence, runs
from graphc.backends.gpu.contraction import (
    InTiles,
    Tile,
    epilogue_of,
    is_contiguous_along,
    tile_count,
)
from graphc.backends.gpu.horizontal_fusion import SmallMap, fused_horizontally
from graphc.backends.gpu.lattice import lattice_launches
from graphc.backends.gpu.product import Product
from graphc.backends.gpu.rearranging import TransposeKernel
from graphc.backends.gpu.vectors import Vectors
from graphc.backends.printer import LARGEST_NARROW
from graphc.backends.script import Item, Launch
from graphc.backends.spelling import storage_name
from graphc.graph.sizes import Size, atomic, ceil_div, is_below, minimum, product, select
from graphc.plan.expr import Buffer, walk
from graphc.plan.kernels import Contraction, Custom, Kernel, Lattice, Map, Rows, Running, ScatterKernel
from graphc.plan.loops import Parallelism
from graphc.plan.methods.folds import in_memory_order
from graphc.plan.methods.merge_sort import by_merging
from graphc.plan.methods.query_blocks import by_query_blocks
from graphc.plan.methods.running import by_lines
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

_THREADS = 256  # of a block, where any number would do
_SMALL = 2**16  # elements, which keep the GPU busy for less time than their launch takes
_ENTRY = re.compile("\x02(.*)\x02")  # marks a kernel's head, which is known once its parameters are

Tuned = Callable[[Any], Method | None]  # of a `Product`


def _entry(*bounds: object) -> str:
    """The head of a kernel, with its opening brace. `bounds` are CUDA's launch bounds."""
    return f"\x02{', '.join(map(str, bounds))}\x02"


def _owners_for(entries: Size) -> Size:
    """An odd number, so that targets at even spacing still spread out."""
    return atomic(minimum(251, entries // 4) // 2 * 2 + 1)


def _is_small(count: Size) -> bool:
    return isinstance(count, int) and count <= _SMALL


class GpuGenerator(Generator):
    """A dialect adds its own methods, and its module's and kernels' heads."""

    templates = Path(cuda_templates.__file__).parent
    suffix = ".cu"
    unsigned_ranges = True
    own_suffix: ClassVar[str]  # of the templates that differ between the dialects
    product_type: ClassVar[type[Product]]
    has_coherent_blocks: ClassVar[bool]  # a block may read what another of the same launch has stored
    dynamic_shared_bytes: ClassVar[int] = 0
    most_parameters: int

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
        )
        self.threads = min(_THREADS, target.block_threads)
        self._tuned = tuned
        self._has_column_sums = False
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
        context = {"index_bits": self.index_bits, "has_column_sums": self._has_column_sums}
        return self._module(f"module{self.own_suffix}.j2", **context, **self._module_context())

    def _module_context(self) -> dict[str, Any]:
        raise NotImplementedError

    def methods(self, problem: Problem) -> Iterator[Method]:
        if isinstance(problem, ReductionProblem):
            yield Method("in memory's order", partial(in_memory_order, problem))
        elif isinstance(problem, RunningProblem):
            device = problem.parallelism
            workers = 1 if problem.may_overflow else device.tasks * device.columns
            yield Method("by lines", partial(by_lines, problem, workers))
        elif isinstance(problem, ScatterProblem):
            yield from in_order(problem)
        elif isinstance(problem, SortProblem):
            yield Method("merge sort", partial(by_merging, problem))
        elif isinstance(problem, AttentionProblem):
            yield Method("blocks of queries", partial(by_query_blocks, problem, self))
        elif isinstance(problem, ProductProblem):
            yield Method("rows", partial(recurrence.by_rows, problem, self.target))
            product = self.product_type(problem, self.target)
            if problem.dtype != "float32" or not product.contractions:
                yield Method("direct", lambda: product.plain)
                return
            if tuned := self._tuned and self._tuned(product):
                yield tuned
            yield from self._by_rule(product)

    def _by_rule(self, product: Any) -> Iterable[Method]:
        """For a float32 product that has not been tuned."""
        raise NotImplementedError

    def _plain_tile(self, k: Contraction) -> Tile:
        raise NotImplementedError

    def joined(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        return recurrence.joined(columns.joined(kernels, self.has_coherent_blocks), self.has_coherent_blocks)

    def arranged(self, script: Sequence[Item]) -> Sequence[Item]:
        return fused_horizontally(script, self._fused_horizontally, self.most_parameters)

    def launches(self, kernel: Kernel, unchanging: Set[Buffer]) -> Iterator[Launch]:
        threads = self.threads
        match kernel:
            case Map():
                yield self._map(kernel)
            case TransposeKernel():
                yield from kernel.launches(self, threads)
            case Rows():
                count, lanes = product(axis.extent for axis in kernel.axes), self._lanes_for(kernel.length)
                block = (lanes, threads // lanes)
                yield self._emit("rows", kernel, ceil_div(count, block[1]), block, count=count, lanes=lanes)
            case columns.ColumnFolds():
                self._has_column_sums = True
                yield from kernel.launches(self)
            case recurrence.Phases():
                yield from kernel.launches(self)
            case Running():
                lines = kernel.lines.size * kernel.split_k.axis.extent
                yield self._emit("running", kernel, ceil_div(lines, threads))
            case Contraction():
                yield self._contraction(kernel, self._plain_tile(kernel))
            case InTiles(contraction, tile):
                yield self._contraction(contraction, tile)
            case ScatterKernel():
                owners = _owners_for(kernel.entry.extent)
                blocks = owners * ceil_div(kernel.column.extent, 32)
                yield self._emit("scatter", kernel, blocks, (32, 1), owners=owners)
            case Lattice():
                yield from lattice_launches(kernel, self, self.dynamic_shared_bytes)
            case Custom():
                self._items.append(kernel.item.extent)
                yield self.custom(
                    kernel, ceil_div(kernel.item.extent, threads), (threads, 1), THREADS=threads
                )

    def _emit(
        self,
        template: str,
        kernel: Kernel,
        blocks: Size,
        block: tuple[Size, Size] | None = None,
        **context: Any,
    ) -> Launch:
        return self.emit(
            template, kernel, blocks, block or (self.threads, 1), THREADS=self.threads, **context
        )

    def _fill(self, file: str, context: dict[str, Any]) -> str:
        return super()._fill(file, context | {"entry": _entry, "has_float64": self.target.has_float64})

    def _defined(self, launch: Launch, text: str, parameters: Parameters) -> Launch:
        return super()._defined(launch, self._with_head(text, parameters=parameters), parameters)

    def _with_head(self, text: str, **context: Any) -> str:
        def head(mark: re.Match[str]) -> str:
            return self._fill(
                f"entry{self.own_suffix}.j2", context | {"name": NAME, "bounds": mark[1]}
            ).rstrip()

        return _ENTRY.sub(head, text)

    def _lanes_for(self, length: Size) -> Size:
        """Threads per row: about four elements each within a warp, and the whole block for a long row."""
        doublings = sum(lanes * is_below(4 * lanes, length) for lanes in (1, 2, 4, 8, 16))
        return select(is_below(1024, length), self.threads, 1 + doublings)

    def _map(self, k: Map) -> Launch:
        few = isinstance(k.span.size, int) and k.span.size < 4 * self.threads
        vectors = None if few else Vectors.of(k.span.inner, k.stores)
        blocks = ceil_div(k.span.size, self.threads * (4 if vectors else 1))
        launch = self._emit("map", k, blocks, vectors=vectors)
        small = _is_small(k.span.size) and all(_is_small(buffer.count) for buffer in launch.buffers)
        return SmallMap(**vars(launch)) if small and type(launch) is Launch else launch

    def _fused_horizontally(self, launches: Sequence[Launch]) -> Launch:
        buffers: list[Buffer] = list(dict.fromkeys(buffer for each in launches for buffer in each.buffers))
        pointers = {buffer: f"p{number}" for number, buffer in enumerate(buffers)}
        parameters = [(f"{storage_name(buffer.dtype)}*", name) for buffer, name in pointers.items()]
        stops, members = list(accumulate(each.tasks for each in launches)), []
        varying = {stop: f"stop{n}" for n, stop in enumerate(stops) if not isinstance(stop, int)}
        edges = [0, *(stop if isinstance(stop, int) else varying[stop] for stop in stops)]
        for number, each in enumerate(launches):
            sizes = [(ctype, f"s{number}_{i}") for i, (ctype, _) in enumerate(each.sizes)]
            parameters += sizes
            arguments = [*map(pointers.__getitem__, each.buffers), *(name for _, name in sizes)]
            members.append((each.function, arguments, edges[number], edges[number + 1]))
        parameters += [("u32", name) for name in varying.values()]
        first = launches[0]
        bounds = [first.block[0]] if isinstance(first, SmallMap) else [first.block[0], 1]
        text = self._render("horizontal", members=members, bounds=bounds)
        launch = Launch(
            "horizontal",
            buffers,
            [*(size for each in launches for size in each.sizes), *(("u32", stop) for stop in varying)],
            stops[-1],
            first.block,
            first.method,
            written=frozenset().union(*(each.written for each in launches)),
            shared_bytes=first.shared_bytes,
            advice=first.advice,
        )
        return self._defined(launch, text, parameters)

    def _contraction(self, k: Contraction, tile: Tile) -> Launch:
        left = k.left.at(k.left.position)
        self._has_column_sums |= bool(k.tallies)
        launch = self._emit(
            "contraction",
            k,
            tile_count(k, tile.rows, tile.columns),
            (tile.threads, 1),
            tile=tile,
            left=left,
            left_along_depth=is_contiguous_along(k.depth, walk([left])),
            right_along_depth=is_contiguous_along(k.depth, walk([k.right])),
            runs=runs,
            **epilogue_of(k),
        )
        return replace(launch, method=k.method)
