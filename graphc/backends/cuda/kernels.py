"""The kinds of kernel that only CUDA has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.backends.cuda.libraries import RoutineKey
from graphc.backends.cuda.tiles import BlockTile
from graphc.backends.gpu.contraction import OfContraction
from graphc.backends.gpu.vectors import bare_load, is_wide, operand_dtype, vector_width
from graphc.backends.script import Launch
from graphc.graph.sizes import Size, is_multiple
from graphc.plan.expr import Buffer, Expr, Load
from graphc.plan.index import Axis
from graphc.plan.kernels import Native


@dataclass(frozen=True)
class Chunked:
    """An operand that the tile core can copy in chunks of 16 bytes."""

    load: Load
    along_depth: bool

    @classmethod
    def of(cls, value: Expr, side: Axis, depth: Axis, precision: str) -> Chunked | None:
        load, width = bare_load(value), vector_width(precision)
        if not load or load.dtype != operand_dtype(precision):
            return None
        if is_multiple(depth.extent, width) and is_wide(load, depth, width):
            return cls(load, True)
        return cls(load, False) if is_wide(load, side, width) else None


@dataclass(frozen=True)
class Tiled(OfContraction):
    left: Chunked
    right: Chunked
    tile: BlockTile
    precision: str


@dataclass(frozen=True)
class TiledTogether(Native):
    """Products with one tile that do not depend on each other, as one launch."""

    members: Sequence[Tiled]


@dataclass(frozen=True)
class LibraryCall(Native):
    key: RoutineKey
    sizes: Sequence[Size]  # as its descriptor's `resized` takes them
    workspace_bytes: Size
    left: Buffer
    right: Buffer
    result: Buffer
    bias: Buffer | None
    method: str

    def launch(self) -> Launch:
        workspace = Buffer("uint8", self.workspace_bytes)
        buffers = [self.left, self.right, self.result, workspace, *filter(None, [self.bias])]
        written = frozenset([self.result, workspace])
        sizes = [("i64", size) for size in (self.workspace_bytes, *self.sizes)]
        return Launch("", buffers, sizes, 0, method=self.method, written=written, external=self.key)
