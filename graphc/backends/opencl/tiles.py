"""The tiles that fit an OpenCL device, and the rule that chooses among them."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from graphc.backends.gpu.contraction import InTiles, Tile
from graphc.backends.gpu.product import Product
from graphc.graph.sizes import typical
from graphc.graph.types import itemsize
from graphc.plan.kernels import Contraction, Kernel
from graphc.plan.target import Target

_MOST_SHARED_BYTES = 72 * 2**10  # a processor has far more, but only its cache is quick


def fitting(target: Target, width: int) -> list[Tile]:
    """For elements of `width` bytes. A thread's columns are four, or one of a processor's wide vectors.

    A processor puts its threads' sums away at each barrier, so it gets deep stages.
    """
    lanes = max(4, min(16, target.vector_bytes // width))
    sides = product(
        (32, 64, 128), (16, 32, 64), (16,) if lanes == 4 else (16, 32, 64), (1, 2, 4, 8), (lanes,)
    )
    return [
        tile
        for tile in map(Tile._make, sides)
        if tile.threads <= min(target.block_threads, tile.depth * tile.columns)
        and tile.shared_bytes(width) <= min(target.shared_bytes, _MOST_SHARED_BYTES)
    ]


def ranked(k: Contraction, target: Target) -> list[Tile]:
    """The likely quickest first. The order does not follow a size that varies."""
    rows, columns, depth, jobs = map(typical, (k.row.extent, k.column.extent, k.split_k.length, k.jobs))

    def cost(tile: Tile) -> float:
        """In multiply-adds. A global load or a barrier counts as 16, and a local load as 2."""
        blocks = jobs * -(-rows // tile.rows) * -(-columns // tile.columns)
        work = tile.rows * tile.columns * tile.depth * max(1, -(-depth // tile.depth))
        each = (
            1
            + 2 / tile.own_rows
            + 2 / tile.own_columns
            + 16 / tile.rows
            + 16 / tile.columns
            + 16 / tile.depth
        )
        return -(-blocks // target.processors) * work * each

    return sorted(fitting(target, itemsize(k.total.dtype)), key=cost)


class OpenClProduct(Product):
    def usual_tile(self) -> str:
        return str(ranked(self.contractions[0], self.target)[0])

    def in_tiles(self, tile: Tile | None = None, remark: str = "") -> list[Kernel]:
        """Without `tile`, the rule chooses."""

        def tiled(k: Contraction) -> Kernel:
            own = tile or ranked(k, self.target)[0]
            return InTiles(replace(k, method=f"{own}{remark}"), own)

        return [tiled(k) if isinstance(k, Contraction) else k for k in self.plain]
