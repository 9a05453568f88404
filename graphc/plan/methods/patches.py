"""A convolution's gradient for its images as one product and a gather, which is known as col2im."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from graphc.graph.sizes import Size, atomic, ceil_div, is_below, largest_divisor, maximum, product
from graphc.plan.expr import Buffer, Expr, Literal, Load, Named, Span, Store, flat_axis
from graphc.plan.index import Axis, Index, Position, flatten
from graphc.plan.kernels import Contraction, Factor, Kernel, Map
from graphc.plan.loops import Turns, single
from graphc.plan.methods.depthwise import MOST_UNROLLED, vectorisable
from graphc.plan.methods.direct import feature_maps, in_filter
from graphc.plan.methods.phases import Phase, in_image, phases_of, sources
from graphc.plan.problems import ConvProblem, Method

_LEAST_WORK = 2**24  # multiply-adds, from which the form matters
_MOST_PATCH_CELLS = 2**18  # at a time, so that they stay in cache


def by_patches(problem: ConvProblem) -> Method:
    phases = phases_of(problem)
    return Method("patches", partial(_kernels, problem, phases), _is_quicker(problem, phases))


def _is_quicker(problem: ConvProblem, phases: Sequence[Sequence[Phase]]) -> Size:
    """The direct form multiplies the zeros around small maps, and few channels leave its lanes idle."""
    (filters, channels, *kernel), (batch, _, *outputs) = problem.left.shape, problem.right.shape
    terms = [product(p.taps for p in phase) for phase in phases]
    if problem.geometry.groups != 1 or any(count > MOST_UNROLLED for count in terms):
        return 0
    cells = [product(p.cells for p in phase) for phase in phases]
    lanes = maximum(10, ceil_div(channels, 8) * 8)
    direct = batch * sum(map(product, zip(terms, cells, strict=True))) * filters * lanes
    patch_cells = product((*outputs, *kernel, channels))
    fits = is_below(patch_cells, 32 * _MOST_PATCH_CELLS + 1)
    # Storing a patch's cell and adding it in are worth 40 multiply-adds.
    saves = is_below(5 * batch * patch_cells * (filters + 40), 4 * direct)
    return fits * is_below(_LEAST_WORK - 1, direct) * saves


def _kernels(problem: ConvProblem, phases: Sequence[Sequence[Phase]]) -> list[Kernel]:
    """One product gives each output's patch of the image. Each cell then adds up those that cover it."""
    w, g = problem.left, problem.right
    (filters, channels, *kernel), (batch, _, *outputs) = w.shape, g.shape
    images = largest_divisor(batch, _MOST_PATCH_CELLS // maximum(1, product((*outputs, *kernel, channels))))
    lots, shape = Turns(batch // images), tuple(map(atomic, (images, *outputs, *kernel, channels)))
    patches = Buffer(problem.dtype, product(shape))

    row, (n, *out) = flat_axis("row", (images, *outputs))
    column, (*tap, c) = flat_axis("column", (*kernel, channels))
    depth, total = Axis("depth", filters), Named(problem.dtype)
    weights, slot = Buffer(problem.dtype, filters * column.extent), depth.index * column.extent + column.index
    transpose = Map(
        Span((depth,), column),
        [Store(weights, slot, w.at((depth.index, c, *in_filter(problem, tap))))],
    )
    left = replace(
        feature_maps(g, (n, depth.index, *out), [(0, 0)] * len(outputs)),
        read=lambda at, when: g.at((lots.index * images + at[0], *at[1:]), when),
        shape=(images, *g.shape[1:]),
    )
    keep = Store(patches, row.index * column.extent + column.index, total)
    right = Load(problem.dtype, weights, slot)
    spread = Contraction(
        Axis("batch", 1), row, column, depth, single(filters), left, right, total, [keep], "patches"
    )

    def gather(phase: Sequence[Phase]) -> Map:
        where, (n, *cell) = flat_axis("cell", (images, *(p.cells for p in phase)))
        channel = Axis("i", channels)
        margins = [p.margins(size) for p, size in zip(phase, outputs, strict=True)]

        def term(back: Sequence[int]) -> Expr:
            out, tap = sources(phase, cell, [Index(offset=t) for t in back])

            def read(at: Position, when: Expr | None) -> Expr:
                return Load(problem.dtype, patches, flatten((n, *at, *tap, channel.index), shape))

            return vectorisable(Factor(read, tuple(outputs), (), out, margins), channel)

        terms = list(map(term, np.ndindex(*(int(p.taps) for p in phase)))) or [Literal(problem.dtype, 0)]
        at = (lots.index * images + n, channel.index, *in_image(phase, cell))
        return Map(Span((where,), channel), problem.epilogue.stores(at, reduce(Expr.__add__, terms)))

    return [transpose, *lots.of(spread, *map(gather, phases))]
