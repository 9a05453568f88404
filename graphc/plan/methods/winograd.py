"""Winograd's method for each pass of a convolution, with the direct one for data that it does not suit."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from graphc.graph.sizes import Shape, Size, equal, is_zero
from graphc.plan.expr import Expr, Store
from graphc.plan.index import Position
from graphc.plan.kernels import Kernel
from graphc.plan.methods.direct import direct, in_filter, mirrored, weights_in_two_passes
from graphc.plan.methods.toom_cook import POINTS
from graphc.plan.methods.winograd_check import Filters, Maps
from graphc.plan.methods.winograd_kernels import Winograd, quickest_side
from graphc.plan.problems import ConvProblem, Method


def by_winograd(problem: ConvProblem) -> Iterator[Method]:
    """A method for each side of tile."""
    geometry, kernel = problem.geometry, problem.kernel
    if geometry.groups != 1 or {*geometry.stride, *geometry.dilation} != {1} or problem.dtype != "float32":
        return
    if len(kernel) != 2 or not any(equal(kernel[0], taps) and equal(kernel[1], taps) for taps in (3, 5)):
        return
    taps = int(kernel[0])
    best = quickest_side(*_maps_and_channels(problem), taps, problem.has_unchanging_filters)
    for side in (side for side in POINTS if side > taps):
        yield Method(
            f"Winograd, side {side}", partial(_kernels, problem, side), is_zero((best - side) * (best - side))
        )


def _maps_and_channels(problem: ConvProblem) -> tuple[Shape, Size]:
    if problem.kind == "weights":
        return problem.right.shape, problem.shape[1]
    return problem.shape, problem.windowed.shape[1]


def _kernels(problem: ConvProblem, side: int) -> list[Kernel]:
    a, b, kernel = problem.left, problem.right, problem.kernel
    fast = Winograd(side, int(kernel[0]), *_maps_and_channels(problem), problem)
    lows = [low for low, _ in problem.geometry.pads(kernel)]

    def weight_gradient(kept: ConvProblem) -> list[Kernel]:
        def result(at: Position, value: Expr) -> list[Store]:
            return list(kept.epilogue.stores((*at[:2], *in_filter(problem, at[2:])), value))

        return fast.weight_gradient(Maps(a.at, a.shape, lows), Maps(b.at, b.shape), result, direct(kept))

    if problem.kind == "weights":
        return weights_in_two_passes(problem, True, weight_gradient)
    if problem.kind == "forward":
        return fast.convolve(
            Maps(a.at, a.shape, lows),
            Filters(b.at, b.shape, 1),
            lambda at: b.at((*at[:2], *in_filter(problem, at[2:]))),
            problem,
            direct(problem),
        )
    return fast.convolve(
        Maps(b.at, b.shape, [size - 1 - low for size, low in zip(kernel, lows, strict=True)]),
        Filters(a.at, a.shape, 0),
        lambda at: a.at((at[1], at[0], *in_filter(problem, mirrored(kernel, at[2:])))),
        problem,
        direct(problem),
    )
