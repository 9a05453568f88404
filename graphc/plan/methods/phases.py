"""A strided convolution's gradient for its images, as a dense problem for each phase: no work on zeros."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from graphc.graph.sizes import Size, ceil_div, equal, maximum
from graphc.plan.index import Index, Position
from graphc.plan.problems import ConvProblem


class Phase(NamedTuple):
    """Along one axis: the image cells `first + stride * q`, which all meet the same filter positions.

    Cell q gets filter position `first_tap + period * t` from output `q + shift - gap * t`.
    """

    first: int
    stride: int
    cells: Size
    first_tap: int
    period: int
    taps: Size
    shift: Size
    gap: int

    def margins(self, outputs: Size) -> tuple[Size, Size]:
        low, high = (self.taps - 1) * self.gap - self.shift, self.cells + self.shift - outputs
        return maximum(0, low), maximum(0, high)


def _along(image: Size, kernel: Size, stride: int, dilation: int, pad: Size) -> list[Phase]:
    common = math.gcd(stride, dilation)
    period, phases = stride // common, []
    for first in range(stride):
        aligned = [k for k in range(period) if equal((first + pad - k * dilation) % stride, 0)]
        tap = aligned[0] if aligned else 0
        taps = ceil_div(kernel - tap, period) if aligned else 0
        shift, cells = (first + pad - tap * dilation) // stride, ceil_div(image - first, stride)
        phases.append(Phase(first, stride, cells, tap, period, taps, shift, dilation // common))
    return phases


def sources(
    phase: Sequence[Phase], cell: Sequence[Index], back: Sequence[Index]
) -> tuple[Position, Position]:
    """The output, and the filter position, of a cell's term number `back`."""
    out = tuple(q + p.shift - t * p.gap for p, q, t in zip(phase, cell, back, strict=True))
    return out, tuple(t * p.period + p.first_tap for p, t in zip(phase, back, strict=True))


def in_image(phase: Sequence[Phase], cell: Sequence[Index]) -> Position:
    return tuple(q * p.stride + p.first for p, q in zip(phase, cell, strict=True))


def phases_of(problem: ConvProblem) -> list[Sequence[Phase]]:
    geometry, kernel = problem.geometry, problem.kernel
    lows = [low for low, _ in geometry.pads(kernel)]
    per_axis = map(_along, problem.shape[2:], kernel, geometry.stride, geometry.dilation, lows)
    return list(itertools.product(*per_axis))
