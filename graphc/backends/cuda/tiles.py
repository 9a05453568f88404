"""The shapes that the tile core comes in, and the rule that chooses among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.backends.gpu.vectors import vector_width
from graphc.graph.sizes import typical
from graphc.plan.kernels import Contraction
from graphc.runtime.cuda.driver import PLAIN_SHARED_BYTES


class BlockTile(NamedTuple):
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stages: int
    chunks: int = 4  # of 16 bytes, along the depth of a stage
    warpgroups: bool = False  # it multiplies by wgmma, and a warp's share is that of the epilogue

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        """The stages, whose place the sums take on their way out."""
        stages = self.stages * (self.rows + self.columns) * self.chunks * 16
        if self.warpgroups:  # with room to start on 1,024 bytes
            return max(stages, self.rows * (self.columns + 8) * 4) + 1024
        return max(stages, self.threads * (self.warp_columns + 8) * 4)

    def depth(self, precision: str) -> int:
        return self.chunks * vector_width(precision)

    def name(self, precision: str) -> str:
        kind = "wgmma tiles" if self.warpgroups else "tiles"
        return f"{self.rows}x{self.columns}x{self.depth(precision)} {kind} in {self.stages} stages"


_NARROW = (
    BlockTile(128, 64, 64, 32, 4),
    BlockTile(64, 128, 64, 32, 4),
    BlockTile(64, 64, 32, 32, 4),
    BlockTile(128, 32, 32, 32, 4),
    BlockTile(32, 64, 32, 32, 4),
)
# Tensor cores need no registers for a stage's values, which leaves room for twice the sums.
_ON_TENSOR_CORES = (
    BlockTile(128, 128, 64, 64, 3),
    BlockTile(128, 128, 64, 64, 3, chunks=8),
    BlockTile(256, 64, 64, 64, 4),
    BlockTile(256, 128, 64, 64, 4),
)
# No card has yet confirmed these, so only the autotuner takes one, after it has checked the result.
WARPGROUP_TILES = tuple(
    BlockTile(rows, columns, 32, columns // 2, stages, chunks=8, warpgroups=True)
    for rows, columns, stages in ((128, 128, 3), (128, 256, 4), (256, 128, 4), (128, 64, 4), (256, 64, 4))
)


def tiles(precision: str) -> tuple[BlockTile, ...]:
    if precision == "float32":
        return (BlockTile(128, 128, 64, 32, 3), *_NARROW)
    # In TF32, a convolution with the deep stage runs out of registers on sm_80.
    return (*(tile for tile in _ON_TENSOR_CORES if precision != "tf32" or tile.chunks == 4), *_NARROW)


def ranked(
    k: Contraction,
    precision: str,
    processors: int,
    shared_bytes: int = PLAIN_SHARED_BYTES,
    among: Sequence[BlockTile] = (),
) -> list[BlockTile]:
    """The tiles that fit, the likely quickest first. The order does not follow a size that varies."""
    rows, columns, jobs = map(typical, (k.row.extent, k.column.extent, k.jobs))
    copying = 16 if precision == "float32" else 64  # multiply-adds, in the time that one element takes

    def cost(tile: BlockTile) -> int:
        blocks = jobs * -(-rows // tile.rows) * -(-columns // tile.columns)
        each = tile.rows * tile.columns + copying * (tile.rows + tile.columns)
        return -(-blocks // processors) * each

    return sorted((tile for tile in among or tiles(precision) if tile.shared_bytes <= shared_bytes), key=cost)
