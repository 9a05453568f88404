"""Products on the plain template, which takes any dtype and any operands, in tiles of any shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphc.backends.gpu.columns import float32_factors
from graphc.graph.sizes import Size, ceil_div, hint
from graphc.plan.expr import Expr, Load, Store
from graphc.plan.index import Axis
from graphc.plan.kernels import Contraction, Native


class Tile(NamedTuple):
    """A block's share of the result, the depth of a stage, and a thread's share of the block's."""

    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns)

    def shared_bytes(self, itemsize: int) -> int:
        """Two stages, whose place the sums take on their way out."""
        stages = 2 * self.depth * ((self.rows + self.columns) * itemsize + 32)
        return max(stages, self.rows * (self.columns + 1) * itemsize)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth} tiles, {self.own_rows}x{self.own_columns} a thread"


@dataclass(frozen=True)
class OfContraction(Native):
    """A Contraction, with what its template needs besides."""

    contraction: Contraction

    @property
    def axes(self) -> Sequence[Axis]:
        return self.contraction.axes

    @property
    def stores(self) -> Sequence[Store]:
        return self.contraction.stores


@dataclass(frozen=True)
class InTiles(OfContraction):
    tile: Tile


def smallest_side(extent: Size, options: Sequence[int]) -> int:
    """That covers `extent`, or else the largest."""
    return next((side for side in options if isinstance(extent, int) and extent <= side), options[-1])


def tile_count(k: Contraction, rows: int, columns: int) -> Size:
    return k.jobs * ceil_div(k.row.extent, rows) * ceil_div(k.column.extent, columns)


def is_contiguous_along(axis: Axis, items: Iterable[Expr | Store]) -> bool:
    """Whether the shortest stride of the first access that moves with `axis` belongs to it."""
    for item in items:
        if isinstance(item, Load | Store) and axis in item.address.axes:
            terms = item.address.terms
            return axis in min(terms, key=lambda term: abs(hint(terms[term]))).axes
    return False


def epilogue_of(k: Contraction) -> dict[str, Any]:
    """What a template needs to know to store the result."""
    return {"stores_along_rows": is_contiguous_along(k.seen.axis, k.stores), "factors": float32_factors}
