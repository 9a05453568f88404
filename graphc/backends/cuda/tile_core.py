"""A product on the tile core: its operands staged in chunks, and its result transposed if need be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.backends.cuda.kernels import Chunked, Tiled, TransposeKernel
from graphc.backends.cuda.product import Product
from graphc.backends.cuda.rearranging import rearranging
from graphc.backends.cuda.staging import Stager, matrix_order, padded, trimmed, whole_vectors
from graphc.backends.cuda.tiles import BlockTile, ranked, vector_width
from graphc.graph.sizes import product, typical
from graphc.plan.expr import Buffer, Expr, Literal, Load, Store
from graphc.plan.index import Position, flatten
from graphc.plan.kernels import Contraction, Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.methods.direct import direct
from graphc.plan.operands import Operand
from graphc.plan.problems import ConvProblem, ProductProblem

_FEW = 2**10  # results, which are not worth a launch to store in a better order


def on_the_core(given: Product, tile: BlockTile | None = None, remark: str = "") -> list[Kernel] | None:
    """None if the operands cannot be put in chunks. Without `tile`, the rule chooses."""
    stager = Stager(given.problem.copies)
    left, right = _staged(given.problem, given.precision, stager)
    kernels = [
        _tiled(given, k, tile, remark) if isinstance(k, Contraction) else k
        for k in _lowered(given, replace(given.problem, left=left, right=right))
    ]
    return [*stager.commit(), *kernels] if any(isinstance(k, Tiled) for k in kernels) else None


def _tiled(given: Product, k: Contraction, tile: BlockTile | None, remark: str) -> Kernel:
    precision = given.precision
    left = Chunked.of(k.left.at(k.left.position), k.row, k.depth, precision)
    right = Chunked.of(k.right, k.column, k.depth, precision)
    if not (left and right):
        return k
    tile = tile or ranked(k, precision, given.target.processors)[0]
    method = f"{precision} {tile.name(precision)}" + " with atomics" * given.adds + remark
    return Tiled(replace(k, method=method), left, right, tile, precision)


def _staged(problem: ProductProblem, precision: str, stager: Stager) -> tuple[Operand, Operand]:
    """The operands, in vectors. An axis that is summed over keeps its padding; the others do not."""
    a, b, width = problem.left, problem.right, vector_width(precision)
    if not isinstance(problem, ConvProblem):
        rows, depth, columns, last = *a.shape[-2:], b.shape[-1], len(a.shape) - 1
        a, b = (stager.in_vectors(x, matrix_order(x), precision) for x in (a, b))
        if (a.shape[-1], b.shape[-2]) != (depth, depth):
            depth = whole_vectors(depth, width)
        return padded(trimmed(a, last - 1, rows), last, depth), padded(
            trimmed(b, last, columns), last - 1, depth
        )

    groups, order = problem.geometry.groups, problem.result_order

    def staged(x: Operand, groups: int = 1) -> Operand:
        return stager.in_vectors(x, order, precision, groups, line=len(order) - 1)

    if problem.kind == "forward":
        return staged(a, groups), staged(b)
    filters, g = b.shape[1] // groups, staged(b, groups)
    if problem.kind == "images":
        return padded(trimmed(staged(a), 1, a.shape[1]), 0, whole_vectors(filters, width), groups), g
    return staged(a, groups), trimmed(g, 1, filters, groups)


def _lowered(given: Product, staged: ProductProblem) -> Sequence[Kernel]:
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
