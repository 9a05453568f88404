"""Products by AVX-512's dot product of bfloat16 pairs, which does two steps of the depth in one.

A pair travels as the bits of one float32. So the product is an ordinary one of half the depth, but for the
instruction in its micro-kernel.
"""

from __future__ import annotations

from dataclasses import replace

from graphc.graph.sizes import ceil_div, is_multiple
from graphc.plan.expr import Call, Expr, as_half, cast, in_range, nearest, where
from graphc.plan.index import Position, probed
from graphc.plan.kernels import Contraction, Kernel
from graphc.plan.methods.direct import direct
from graphc.plan.operands import Operand
from graphc.plan.problems import ConvProblem, ProductProblem
from graphc.plan.target import Target

_SHORTEST = 8  # summed axis, and side of a product, that is worth the pairing


def may_pair(problem: ProductProblem, target: Target) -> bool:
    """If the precision allows it, or if the factors are bfloat16 already."""
    if not target.has_bfloat16 or problem.dtype != "float32":
        return False
    halves = (as_half(x.at(probed(x.shape)[1])) for x in (problem.left, problem.right))
    if target.flags.precision != "mixed_bfloat16" and not all(x and x.dtype == "bfloat16" for x in halves):
        return False
    summed = problem.left.shape[_summed_axes(problem)[0]]
    if isinstance(problem, ConvProblem):
        return problem.geometry.groups == 1 and summed >= (2 if problem.kind == "weights" else _SHORTEST)
    return all(size >= _SHORTEST for size in (summed, *problem.shape[-2:]))


def by_pairs(problem: ProductProblem) -> list[Kernel]:
    left, right = map(_paired, (problem.left, problem.right), _summed_axes(problem))
    return [
        replace(k, paired=True, method="pairs of bfloat16") if isinstance(k, Contraction) else k
        for k in direct(replace(problem, left=left, right=right))
    ]


def _summed_axes(problem: ProductProblem) -> tuple[int, int]:
    if isinstance(problem, ConvProblem):
        return {"forward": (1, 1), "images": (0, 1), "weights": (0, 0)}[problem.kind]
    return len(problem.shape) - 1, len(problem.shape) - 2


def _paired(x: Operand, axis: int) -> Operand:
    length = x.shape[axis]

    def read(_: object, at: Position, when: Expr | None) -> Expr:
        def element(which: int) -> Expr:
            index = at[axis] * 2 + which
            exists = in_range(index, length, low=False) if which and not is_multiple(length, 2) else None
            place = (*at[:axis], nearest(index, length, exists), *at[axis + 1 :])
            return where(exists, cast(x.at(place, when), "bfloat16"))

        return Call("float32", "bfloat16_pair", [element(0), element(1)])

    return replace(
        x, shape=(*x.shape[:axis], ceil_div(length, 2), *x.shape[axis + 1 :]), reader=read, guard=None
    )
