"""The CPU's methods for each problem. Cost rules choose, so a sum's order follows from the sizes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from graphc.backends.cpu.attention import in_tiles
from graphc.backends.cpu.bfloat16 import by_pairs, may_pair
from graphc.backends.cpu.radix_sort import by_radix
from graphc.graph.sizes import product
from graphc.plan.methods.direct import direct, weights_in_two_passes
from graphc.plan.methods.folds import in_memory_order
from graphc.plan.methods.merge_sort import by_merging
from graphc.plan.methods.patches import by_patches
from graphc.plan.methods.planes import by_planes
from graphc.plan.methods.query_blocks import by_query_blocks
from graphc.plan.methods.running import by_lines
from graphc.plan.methods.scatter import in_order
from graphc.plan.methods.winograd import by_winograd
from graphc.plan.problems import (
    AttentionProblem,
    Backend,
    ConvProblem,
    Method,
    Problem,
    ProductProblem,
    ReductionProblem,
    RunningProblem,
    ScatterProblem,
    SortProblem,
)
from graphc.plan.target import Target

_MANY_WEIGHTS = 2**16  # from which it pays to transpose their gradient in a pass of its own


def methods(problem: Problem, target: Target, backend: Backend) -> Iterator[Method]:
    if isinstance(problem, ReductionProblem):
        yield Method("in memory's order", partial(in_memory_order, problem))
    elif isinstance(problem, RunningProblem):
        yield Method("by lines", partial(by_lines, problem, problem.parallelism.tasks))
    elif isinstance(problem, ScatterProblem):
        yield from in_order(problem)
    elif isinstance(problem, SortProblem):
        yield Method("radix sort", partial(by_radix, problem, target.flags.threads))
        yield Method("merge sort", partial(by_merging, problem))
    elif isinstance(problem, AttentionProblem):
        yield in_tiles(problem, target)
        yield Method("blocks of queries", partial(by_query_blocks, problem, backend))
    elif isinstance(problem, ProductProblem):
        yield from _of_product(problem, target)


def _of_product(problem: ProductProblem, target: Target) -> Iterator[Method]:
    plain = by_pairs if may_pair(problem, target) else direct
    if isinstance(problem, ConvProblem):
        yield by_planes(problem)
        if problem.kind == "images":
            yield by_patches(problem)
        if target.flags.winograd:
            yield from by_winograd(problem)
        if problem.kind == "weights" and product(problem.kernel) != 1:
            many = isinstance(count := product(problem.shape), int) and count > _MANY_WEIGHTS
            yield Method("two passes", partial(weights_in_two_passes, problem, False, plain), int(many))
    yield Method("direct", partial(plain, problem))
