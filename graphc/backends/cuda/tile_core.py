"""A product on the tile core: its operands staged in chunks, and its result transposed if need be."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from graphc.backends.cuda.kernels import Chunked, Tiled, TiledTogether
from graphc.backends.cuda.product import CudaProduct
from graphc.backends.cuda.tiles import BlockTile, ranked
from graphc.backends.gpu.rearranging import TransposeKernel, rearranging
from graphc.backends.gpu.staging import Stager, matrix_order, padded, trimmed, whole_vectors
from graphc.backends.gpu.vectors import vector_width
from graphc.graph.sizes import product, typical
from graphc.plan.expr import Buffer, Expr, Literal, Load, Store
from graphc.plan.index import Axis, Position, flatten
from graphc.plan.kernels import Contraction, Kernel, is_empty
from graphc.plan.loops import map_kernel
from graphc.plan.methods.direct import direct
from graphc.plan.operands import Operand
from graphc.plan.problems import ConvProblem, ProductProblem

_FEW = 2**10  # results, which are not worth a launch to store in a better order
_MOST_PHASES = 9  # in one launch, which keeps its parameters within 4 KB


def on_the_core(given: CudaProduct, tile: BlockTile | None = None, remark: str = "") -> list[Kernel] | None:
    """None if the operands cannot be put in chunks. Without `tile`, the rule chooses."""
    stager, rounded = (
        Stager(given.problem.copies),
        bool(tile and tile.warpgroups and given.precision == "tf32"),
    )
    if rounded and isinstance(given.problem, ConvProblem) and given.problem.kind == "weights":
        return None  # wgmma cannot transpose TF32
    left, right = _staged(given.problem, given.precision, stager, rounded)
    kernels = _lowered(given, replace(given.problem, left=left, right=right))
    products = [k for k in kernels if isinstance(k, Contraction) and not is_empty(k)]
    if products and not tile:
        phases = Axis("batch", products[0].batch.extent * len(products))
        tile = ranked(replace(products[0], batch=phases), given.precision, given.target.processors)[0]
    tiled = [_tiled(given, k, tile, remark) if tile and isinstance(k, Contraction) else k for k in kernels]
    found = [k for k in tiled if isinstance(k, Tiled)]
    if not found or (rounded and not all(k.right.along_depth for k in found)):
        return None
    return [*stager.commit(), *_phases_together(tiled)]


def _tiled(given: CudaProduct, k: Contraction, tile: BlockTile, remark: str) -> Kernel:
    precision = given.precision
    left = Chunked.of(k.left.at(k.left.position), k.row, k.depth, precision)
    right = Chunked.of(k.right, k.column, k.depth, precision)
    if not (left and right):
        return k
    method = f"{precision} {tile.name(precision)}" + " with atomics" * given.adds + remark
    return Tiled(replace(k, method=method), left, right, tile, precision)


def _phases_together(kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    """The longest sums go first, so that the card does not end up waiting for them."""
    for is_tiled, run in groupby((k for k in kernels if not is_empty(k)), lambda k: isinstance(k, Tiled)):
        own: list[Any] = list(run)
        if is_tiled and len(own) > 1:
            own.sort(key=lambda k: -typical(k.contraction.depth.extent))
            own = [TiledTogether(own[n : n + _MOST_PHASES]) for n in range(0, len(own), _MOST_PHASES)]
        yield from own


def _staged(
    problem: ProductProblem, precision: str, stager: Stager, rounded: bool
) -> tuple[Operand, Operand]:
    """The operands, in vectors. An axis that is summed over keeps its padding; the others do not.

    With `rounded`, the contraction's right operand is a copy in TF32 that runs along the depth.
    """
    a, b, width = problem.left, problem.right, vector_width(precision)
    if not isinstance(problem, ConvProblem):
        rows, depth, columns, last = *a.shape[-2:], b.shape[-1], len(a.shape) - 1
        along_depth = [*range(last - 1), last, last - 1]
        a = stager.in_vectors(a, matrix_order(a), precision)
        b = stager.in_vectors(b, along_depth if rounded else matrix_order(b), precision, rounded=rounded)
        if (a.shape[-1], b.shape[-2]) != (depth, depth):
            depth = whole_vectors(depth, width)
        return padded(trimmed(a, last - 1, rows), last, depth), padded(
            trimmed(b, last, columns), last - 1, depth
        )

    groups, order = problem.geometry.groups, problem.result_order

    def staged(x: Operand, groups: int = 1, order: Sequence[int] = order, rounded: bool = False) -> Operand:
        return stager.in_vectors(x, order, precision, groups, len(order) - 1, rounded)

    if problem.kind == "forward":
        return staged(a, groups), staged(b, rounded=rounded)
    filters, g = b.shape[1] // groups, staged(b, groups)
    if problem.kind == "images" and rounded:
        return staged(a, groups, (*range(1, len(order)), 0), rounded), g
    if problem.kind == "images":
        return padded(trimmed(staged(a), 1, a.shape[1]), 0, whole_vectors(filters, width), groups), g
    return staged(a, groups), trimmed(g, 1, filters, groups)


def _lowered(given: CudaProduct, staged: ProductProblem) -> Sequence[Kernel]:
    """The direct method. A result that is stored in another order is transposed by a kernel behind."""
    epilogue, shape, order, dtype = staged.epilogue, staged.shape, staged.result_order, staged.dtype
    if isinstance(staged, ConvProblem) and staged.kind == "weights":
        shape = (shape[0], staged.left.shape[1] // staged.geometry.groups, *shape[2:])
        order = (*range(2, len(shape)), 1, 0)
    made = Buffer(dtype, product(shape))

    def keep(at: Position, value: Expr, adds: bool = given.adds) -> list[Store]:
        return [Store(made, flatten(at, shape, order), value, adds=adds)]

    after = rearranging(
        staged.shape, lambda at: Load(dtype, made, flatten(at, shape, order)), epilogue.stores
    )
    # The core itself can store along its rows, but the kernel that combines a split-K cannot.
    is_whole = given.contractions[0].split_k.axis.extent == 1
    along_rows = given.problem.epilogue.stored_order[-1] == order[-2] and is_whole
    needs_none = along_rows or not isinstance(after, TransposeKernel) or typical(made.count) <= _FEW
    if needs_none and shape == staged.shape and not given.adds:
        return direct(staged)
    clear = map_kernel(shape, order, lambda at: keep(at, Literal(dtype, 0), adds=False))
    kernels = direct(staged.storing(keep, shape))
    return [*([clear] if given.adds else []), *kernels, after]
