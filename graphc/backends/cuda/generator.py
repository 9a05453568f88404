"""The decisions behind the CUDA templates: methods, grids, and which way threads run through memory."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from graphc import cuda_templates
from graphc.backends.codegen import NAME, Generator, pieces
from graphc.backends.cuda.horizontal_fusion import SmallMap, joined
from graphc.backends.cuda.kernels import LibraryCall, LibraryLaunch, Staging, Tiled, Transpose
from graphc.backends.cuda.products import Product
from graphc.backends.cuda.staging import Copies
from graphc.backends.cuda.tiles import PLAIN_SHARED_BYTES
from graphc.backends.cuda.vectors import Vectors
from graphc.backends.printer import LARGEST_NARROW
from graphc.backends.script import Item, Launch, Repeat
from graphc.backends.spelling import storage_name
from graphc.graph.sizes import Size, derived, product
from graphc.graph.types import itemsize
from graphc.ops.conv import ConvOp
from graphc.ops.matmul import MatMul
from graphc.plan.expr import Buffer, Expr, Load, Store, walk
from graphc.plan.index import Axis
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
)
from graphc.plan.loops import Parallelism
from graphc.plan.lowering import Anchor, Site
from graphc.settings import config

_THREADS = 256
_SMALL = 2**16  # elements, which keep the GPU busy for less time than their launch takes
_STATE_BYTES = 24  # of shared memory, for each of CTC's states

Choose = Callable[[Product, Copies], Sequence[Kernel]]


def usable_precision(precision: str, architecture: str) -> str:
    """Tensor cores take TF32 and bfloat16 from sm_80 on."""
    return precision if int(architecture.removeprefix("sm_").rstrip("af")) >= 80 else "float32"


def by_rule(product: Product, copies: Copies) -> Sequence[Kernel]:
    return (product.suits_the_core() and product.on_the_core(copies)) or product.plainly()


def _fit(extent: Size, options: tuple[int, ...]) -> int:
    return next((side for side in options if isinstance(extent, int) and extent <= side), options[-1])


def _transpose_sides(k: Transpose) -> tuple[int, int]:
    """A short axis is taken whole, so that the tile's lines follow each other in memory."""

    def side(own: Size, other: Size) -> int:
        if isinstance(own, int) and own <= (128 if isinstance(other, int) and other <= 32 else 63):
            return own
        return 32 * max(1, 32 // other) if isinstance(other, int) else 32

    return side(k.read.extent, k.written.extent), side(k.written.extent, k.read.extent)


def _lanes_for(length: int) -> int:
    """Threads per row: about four elements each within a warp, and the whole block for a long row."""
    return _THREADS if length > 1024 else min(32, 1 << (max(length - 1, 0) // 4).bit_length())


def _owners_for(entries: int) -> int:
    return min(251, entries // 4) | 1  # odd, so that targets at even spacing still spread out


def _contiguous_along(axis: Axis, items: Iterable[Expr | Store]) -> bool:
    """Whether the shortest stride of the first access that moves with `axis` belongs to it."""
    for item in items:
        if isinstance(item, Load | Store) and axis in item.address.axes:
            terms = item.address.terms
            return axis in min(terms, key=lambda term: abs(int(terms[term]))).axes
    return False


def _is_small(count: Size) -> bool:
    return isinstance(count, int) and count <= _SMALL


class CudaGenerator(Generator):
    templates = Path(cuda_templates.__file__).parent
    language = "cuda"
    suffix = ".cu"
    unsigned_ranges = True
    parallelism = Parallelism(tasks=1024, elements=4096, columns=32, tiles=512, tile=96, depth=512)

    def __init__(self, precision: str = "float32", choose: Choose = by_rule) -> None:
        super().__init__()
        self._precision, self._choose = precision, choose
        self._copies: dict[int, Copies] = {}
        self._has_tiles = False
        self._most_items = 0  # of a user's template, which may have more than any tensor has elements

    @classmethod
    @cache
    def fingerprint(cls) -> str:
        """Changes with the templates, whose timings then no longer hold."""
        paths = sorted([*cls.templates.glob("*.j2"), *cls.templates.glob("*.cuh")])
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()

    def index_bits(self, largest: int) -> int:
        # A GPU divides 64-bit integers slowly.
        return 32 if max(largest, self._most_items) < LARGEST_NARROW else 64

    def source(self, index_bits: int, **context: Any) -> str:
        return super().source(index_bits, has_tiles=self._has_tiles)

    def lower(self, anchor: Anchor, site: Site) -> Sequence[Kernel]:
        if site.dtype != "float32" or not isinstance(site.node.op, MatMul | ConvOp):
            return super().lower(anchor, site)
        whole = Product(anchor, site, self._precision, config.atomics == "on")
        # A loop's body may never run, so it has copies of its own.
        copies = self._copies.setdefault(id(site.builder), {})
        return self._choose(whole, copies) if whole.contractions else whole.plain

    def loop(self, k: Loop) -> list[Item]:
        """Weights that no step changes are staged before the first."""
        fixed = k.unchanging
        before = [kernel for kernel in k.body if isinstance(kernel, Staging) and kernel.sources <= fixed]
        body = [kernel for kernel in k.body if not any(kernel is early for early in before)]
        loop = Repeat(int(k.step.extent), k.cursors, self.script(body), k.stop)
        return [Repeat(min(1, loop.count), k.cursors, self.script(before), None), loop] if before else [loop]

    def arranged(self, script: Sequence[Item]) -> Sequence[Item]:
        return joined(script, self._together)

    def launches(self, kernel: Kernel) -> Iterator[Launch]:
        match kernel:
            case Map():
                yield self._map(kernel)
            case Staging():
                yield from self.launches(kernel.copy)
            case Transpose(read=read, written=written):
                sides = _transpose_sides(kernel)
                blocks = pieces(read.extent, sides[0]) * pieces(written.extent, sides[1])
                yield self._emit("transpose", kernel, blocks * int(kernel.batch.extent), sides=sides)
            case Rows():
                count = product(axis.extent for axis in kernel.axes)
                lanes = derived(_lanes_for, kernel.length)
                block = (int(lanes), _THREADS // int(lanes))
                yield self._emit("rows", kernel, pieces(count, block[1]), block, count=count, lanes=lanes)
            case Columns():
                blocks = pieces(kernel.kept.size, 32) * int(kernel.parts.axis.extent)
                yield self._emit("columns", kernel, blocks, (32, _THREADS // 32))
            case Running():
                yield self._emit(
                    "running", kernel, pieces(kernel.lines.size * kernel.parts.axis.extent, _THREADS)
                )
            case Contraction():
                yield self._contraction(kernel)
            case Tiled():
                yield self._tiled(kernel)
            case LibraryCall():
                yield LibraryLaunch.of(kernel)
            case Scatter():
                owners = derived(_owners_for, kernel.entry.extent)
                yield self._emit(
                    "scatter", kernel, int(owners) * pieces(kernel.column.extent, 32), (32, 1), owners=owners
                )
            case Lattice():
                wanted = _STATE_BYTES * int(2 * kernel.place.extent + 1)
                shared = wanted if wanted <= PLAIN_SHARED_BYTES else 0
                launch = self._emit("ctc_lattice", kernel, int(kernel.example.extent), in_shared=bool(shared))
                yield replace(launch, shared_bytes=shared)
            case Custom():
                self._most_items = max(self._most_items, int(kernel.item.extent))
                yield self.custom(
                    kernel, pieces(kernel.item.extent, _THREADS), (_THREADS, 1), THREADS=_THREADS
                )

    def _emit(
        self,
        template: str,
        kernel: Kernel,
        blocks: int,
        block: tuple[int, int] = (_THREADS, 1),
        **context: Any,
    ) -> Launch:
        return self.emit(template, kernel, blocks, block, THREADS=_THREADS, **context)

    def _map(self, k: Map) -> Launch:
        few = isinstance(k.span.size, int) and k.span.size < 4 * _THREADS
        vectors = None if few else Vectors.of(k.span.inner, k.stores)
        launch = self._emit("map", k, pieces(k.span.size, _THREADS * (4 if vectors else 1)), vectors=vectors)
        small = _is_small(k.span.size) and all(_is_small(buffer.count) for buffer in launch.buffers)
        return SmallMap(**vars(launch)) if small else launch

    def _together(self, maps: Sequence[Launch]) -> Launch:
        buffers: list[Buffer] = list(dict.fromkeys(buffer for each in maps for buffer in each.buffers))
        pointers = {buffer: f"p{number}" for number, buffer in enumerate(buffers)}
        parameters = [f"{storage_name(buffer.dtype)}* {name}" for buffer, name in pointers.items()]
        stops, members = list(accumulate(each.tasks for each in maps)), []
        for number, (each, stop) in enumerate(zip(maps, stops, strict=True)):
            sizes = {f"s{number}_{i}": ctype for i, (ctype, _) in enumerate(each.sizes)}
            parameters += [f"{ctype} {name}" for name, ctype in sizes.items()]
            arguments = [*map(pointers.__getitem__, each.buffers), *sizes]
            members.append(
                {"function": each.function, "arguments": arguments, "start": stop - each.tasks, "stop": stop}
            )
        text = self._render("together", name=NAME, parameters=parameters, members=members, THREADS=_THREADS)
        return Launch(
            self._named("together", text),
            buffers,
            [size for each in maps for size in each.sizes],
            stops[-1],
            (_THREADS, 1),
            written=frozenset().union(*(each.written for each in maps)),
        )

    def _contraction(self, k: Contraction) -> Launch:
        """The plain template takes any dtype and any operands. Its tile is the smallest that covers them."""
        heights = (64,) if itemsize(k.total.dtype) == 8 else (64, 128)  # within 48 KB of shared memory
        rows, columns = _fit(k.row.extent, heights), _fit(k.column.extent, (16, 32, 64))
        left = k.left.at(k.left.position)
        launch = self._emit(
            "contraction",
            k,
            _tiles(k, rows, columns),
            tile={"rows": rows, "columns": columns},
            left=left,
            left_along_depth=_contiguous_along(k.depth, walk([left])),
            right_along_depth=_contiguous_along(k.depth, walk([k.right])),
            stores_along_rows=_contiguous_along(k.row, k.stores),
        )
        return replace(launch, method=k.method)

    def _tiled(self, tiled: Tiled) -> Launch:
        k, tile, self._has_tiles = tiled.contraction, tiled.tile, True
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
            stores_along_rows=_contiguous_along(k.row, k.stores),
        )
        return replace(launch, method=k.method, shared_bytes=tile.shared_bytes)


def _tiles(k: Contraction, rows: int, columns: int) -> int:
    return int(k.jobs) * pieces(k.row.extent, rows) * pieces(k.column.extent, columns)
