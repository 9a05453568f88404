"""What CUDA adds to the GPU's generator: the tile core, attention in tiles, block scans and the libraries."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial
from typing import Any

from graphc.backends.cuda import attention
from graphc.backends.cuda.architectures import has_tensor_cores
from graphc.backends.cuda.block_scan import BlockScan, running_methods
from graphc.backends.cuda.kernels import LibraryCall, Tiled, TiledTogether
from graphc.backends.cuda.product import CudaProduct
from graphc.backends.cuda.radix_sort import RadixKernel
from graphc.backends.cuda.sorted_scatter import by_sorting
from graphc.backends.cuda.tile_core import on_the_core
from graphc.backends.gpu.contraction import Tile, epilogue_of, smallest_side, tile_count
from graphc.backends.gpu.generator import GpuGenerator, Tuned
from graphc.backends.gpu.product import PLAIN
from graphc.backends.gpu.vectors import Vectors
from graphc.backends.script import Launch
from graphc.graph.types import itemsize
from graphc.plan.expr import Buffer
from graphc.plan.kernels import Contraction, Kernel
from graphc.plan.problems import AttentionProblem, Method, Problem, RunningProblem, ScatterProblem
from graphc.plan.target import Target
from graphc.runtime.cuda.driver import PLAIN_SHARED_BYTES

_TENSOR_CORES = (
    'float32 products leave the tensor cores idle; precision="tf32" would use them, '
    'as PyTorch\'s convolutions do by default, and so would "mixed_bfloat16"'
)


class CudaGenerator(GpuGenerator):
    own_suffix = ".cu"
    product_type = CudaProduct
    has_coherent_blocks = True
    dynamic_shared_bytes = PLAIN_SHARED_BYTES
    most_parameters = 480  # of eight bytes, within the 4 KB that every driver allows

    def __init__(self, target: Target, tuned: Tuned | None = None) -> None:
        super().__init__(target, tuned)
        self.parallelism = replace(self.parallelism, joins_phases=True)
        self._has_tiles = self._has_block_scans = False
        self._warpgroup_shapes: set[tuple[str, int]] = set()

    def _module_context(self) -> dict[str, Any]:
        return {
            "has_tiles": self._has_tiles,
            "warpgroup_shapes": sorted(self._warpgroup_shapes),
            "has_block_scans": self._has_block_scans,
            "most_arrivals": self.parallelism.tasks,  # a fold with more groups of columns has one part
        }

    def methods(self, problem: Problem) -> Iterator[Method]:
        if isinstance(problem, RunningProblem):
            yield from running_methods(problem)
            return
        if isinstance(problem, ScatterProblem):
            yield by_sorting(problem)
        elif isinstance(problem, AttentionProblem):
            yield attention.in_tiles(problem, self.target)
        yield from super().methods(problem)

    def _by_rule(self, product: CudaProduct) -> Iterator[Method]:
        yield Method("the tile core", partial(on_the_core, product), int(product.suits_the_core()))
        yield Method(PLAIN, product.plainly)

    def _plain_tile(self, k: Contraction) -> Tile:
        """The smallest that covers the result."""
        heights = (64,) if itemsize(k.total.dtype) == 8 else (64, 128)  # within 48 KB of shared memory
        rows, columns = smallest_side(k.row.extent, heights), smallest_side(k.column.extent, (16, 32, 64))
        return Tile(rows, columns, 16, rows * columns // (4 * self.threads), 4)

    def launches(self, kernel: Kernel, unchanging: Set[Buffer]) -> Iterator[Launch]:
        match kernel:
            case Tiled():
                yield self._tiled(kernel)
            case TiledTogether(members):
                yield self._fused_horizontally([self._tiled(member, is_alone=False) for member in members])
            case attention.AttentionPass():
                self._has_tiles = True
                yield from kernel.launches(self)
            case LibraryCall():
                yield kernel.launch()
            case BlockScan() | RadixKernel():
                self._has_block_scans = True
                yield from kernel.launches(self)
            case _:
                yield from super().launches(kernel, unchanging)

    def _tiled(self, tiled: Tiled, is_alone: bool = True) -> Launch:
        k, tile, self._has_tiles = tiled.contraction, tiled.tile, True
        self._has_column_sums |= bool(k.tallies)
        if tile.warpgroups:
            self._warpgroup_shapes.add((tiled.precision, tile.columns))
        launch = self._emit(
            "tiled",
            k,
            tile_count(k, tile.rows, tile.columns),
            (tile.threads, 1),
            tile=tile,
            precision=tiled.precision,
            left=tiled.left.load,
            right=tiled.right.load,
            left_along_depth=tiled.left.along_depth,
            right_along_depth=tiled.right.along_depth,
            vectors=Vectors.of(k.column, k.stores),
            is_alone=is_alone,
            **epilogue_of(k),
        )
        is_slow = tiled.precision == "float32" and has_tensor_cores(self.target.architecture)
        return replace(
            launch, method=k.method, shared_bytes=tile.shared_bytes, advice=_TENSOR_CORES * is_slow
        )
