"""A convolution's gradient for its images. Every form is a gather, so it is repeatable."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from graphc.graph.sizes import Size, atomic, ceil_div, derived, maximum, product
from graphc.ops.conv import ConvGradInput, Geometry
from graphc.plan.expr import Buffer, Expr, Literal, Load, Named, Span, Store, flat_axis
from graphc.plan.index import Axis, Index, Position, flatten, unflatten
from graphc.plan.kernels import Contraction, Factor, Kernel, Map
from graphc.plan.loops import Turns, largest_divisor, single
from graphc.plan.lowering.contraction import convolve, feature_maps, in_filter, winograd_if_quicker
from graphc.plan.lowering.depthwise import MOST_UNROLLED, vectorisable
from graphc.plan.lowering.registry import Access, Site, anchor
from graphc.plan.lowering.winograd_check import Filters, Maps

_LEAST_WORK = 2**24  # multiply-adds, from which the form matters
_MOST_PATCH_CELLS = 2**18  # at a time, so that they stay in cache


class _Phase(NamedTuple):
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


def _phases(image: Size, kernel: Size, stride: int, dilation: int, pad: Size) -> list[_Phase]:
    common = math.gcd(stride, dilation)
    period, phases = stride // common, []
    for first in range(stride):
        aligned = [k for k in range(period) if (first + int(pad) - k * dilation) % stride == 0]
        tap = aligned[0] if aligned else 0
        taps = ceil_div(kernel - tap, period) if aligned else 0
        shift, cells = (first + pad - tap * dilation) // stride, ceil_div(image - first, stride)
        phases.append(_Phase(first, stride, cells, tap, period, taps, shift, dilation // common))
    return phases


def _sources(
    phase: Sequence[_Phase], cell: Sequence[Index], back: Sequence[Index]
) -> tuple[Position, Position]:
    """The output, and the filter position, of a cell's term number `back`."""
    out = tuple(q + p.shift - t * p.gap for p, q, t in zip(phase, cell, back, strict=True))
    return out, tuple(t * p.period + p.first_tap for p, t in zip(phase, back, strict=True))


def _in_image(phase: Sequence[_Phase], cell: Sequence[Index]) -> Position:
    return tuple(q * p.stride + p.first for p, q in zip(phase, cell, strict=True))


@anchor(ConvGradInput, Access.REPEATED, costly=True, stores_twice=True)
def conv_grad_input(op: ConvGradInput, site: Site) -> list[Kernel]:
    """A strided one is a dense product per phase, with no work on zeros."""
    (w, g, *_), geometry = site.inputs, op.geometry
    kernel = w.shape[2:]
    lows = [low for low, _ in geometry.pads(kernel)]
    per_axis = map(_phases, site.shape[2:], kernel, geometry.stride, geometry.dilation, lows)
    phases = list(itertools.product(*per_axis))
    if site.device.caches and geometry.groups == 1 and _patches_are_quicker(site, phases):
        return _by_patches(geometry, site, phases)
    direct = [k for phase in phases for k in _direct(geometry, site, phase)]
    if not (fast := winograd_if_quicker(geometry, site, site.shape, w.shape[0], kernel)):
        return direct
    mirrored = replace(geometry, flip=not geometry.flip)
    maps = Maps(g.at, g.shape, [size - 1 - low for size, low in zip(kernel, lows, strict=True)])
    return fast.convolve(
        maps,
        Filters(w.at, w.shape, 0),
        lambda at: w.at((at[1], at[0], *in_filter(mirrored, kernel, at[2:]))),
        site.store,
        direct,
    )


def _direct(geometry: Geometry, site: Site, phase: Sequence[_Phase]) -> list[Kernel]:
    w, g = site.inputs[:2]
    kernel, filters = w.shape[2:], w.shape[0] // geometry.groups
    group, column = Axis("batch", geometry.groups), Axis("column", w.shape[1])
    row, (n, *cell) = flat_axis("row", (site.shape[0], *(p.cells for p in phase)))
    depth, _ = flat_axis("depth", summed := (*(p.taps for p in phase), filters))
    margins = [p.margins(size) for p, size in zip(phase, g.shape[2:], strict=True)]

    def factors(step: Index) -> tuple[Factor, Expr]:
        *back, k = unflatten(step, summed)
        f, (out, tap) = group.index * filters + k, _sources(phase, cell, back)
        left = feature_maps(g, (n, f, *out), margins)
        return left, w.at((f, column.index, *in_filter(geometry, kernel, tap)))

    at = (n, group.index * column.extent + column.index, *_in_image(phase, cell))
    return convolve(site, w.shape, (group, row, column, depth), factors, at)


def _patches_are_quicker(site: Site, phases: Sequence[Sequence[_Phase]]) -> bool:
    """The direct form multiplies the zeros around small maps, and few channels leave its lanes idle."""
    (filters, channels, *kernel), (batch, _, *outputs) = (map(int, x.shape) for x in site.inputs[:2])
    terms = [math.prod(int(p.taps) for p in phase) for phase in phases]
    cells = [math.prod(int(p.cells) for p in phase) for phase in phases]
    lanes = max(10, -(-channels // 8) * 8)
    direct = batch * sum(map(math.prod, zip(terms, cells, strict=True))) * filters * lanes
    patch_cells = math.prod(outputs) * math.prod(kernel) * channels
    fits = max(terms) <= MOST_UNROLLED and patch_cells <= 32 * _MOST_PATCH_CELLS
    # Storing a patch's cell and adding it in are worth 40 multiply-adds.
    return fits and direct >= _LEAST_WORK and batch * patch_cells * (filters + 40) < 0.8 * direct


def _images_at_once(batch: int, each: int) -> int:
    return largest_divisor(batch, _MOST_PATCH_CELLS // each)


def _by_patches(geometry: Geometry, site: Site, phases: Sequence[Sequence[_Phase]]) -> list[Kernel]:
    """One product gives each output's patch of the image. Each cell then adds up those that cover it."""
    w, g = site.inputs[:2]
    (filters, channels, *kernel), (batch, _, *outputs) = w.shape, g.shape
    images = derived(_images_at_once, batch, product((*outputs, *kernel, channels)))
    lots, shape = Turns(batch // images), tuple(map(atomic, (images, *outputs, *kernel, channels)))
    patches = Buffer(site.dtype, product(shape))

    row, (n, *out) = flat_axis("row", (images, *outputs))
    column, (*tap, c) = flat_axis("column", (*kernel, channels))
    depth, total = Axis("depth", filters), Named(site.dtype)
    weights, slot = Buffer(site.dtype, filters * column.extent), depth.index * column.extent + column.index
    turn = Map(
        Span((depth,), column),
        [Store(weights, slot, w.at((depth.index, c, *in_filter(geometry, tuple(kernel), tap))))],
    )
    left = replace(
        feature_maps(g, (n, depth.index, *out), [(0, 0)] * len(outputs)),
        read=lambda at, when: g.at((lots.index * images + at[0], *at[1:]), when),
        shape=(images, *g.shape[1:]),
    )
    keep = Store(patches, row.index * column.extent + column.index, total)
    right = Load(site.dtype, weights, slot)
    spread = Contraction(
        Axis("batch", 1), row, column, depth, single(filters), left, right, total, [keep], "patches"
    )

    def gather(phase: Sequence[_Phase]) -> Map:
        where, (n, *cell) = flat_axis("cell", (images, *(p.cells for p in phase)))
        channel = Axis("i", channels)
        margins = [p.margins(size) for p, size in zip(phase, outputs, strict=True)]

        def term(back: Sequence[int]) -> Expr:
            out, tap = _sources(phase, cell, [Index(offset=t) for t in back])

            def read(at: Position, when: Expr | None) -> Expr:
                return Load(site.dtype, patches, flatten((n, *at, *tap, channel.index), shape))

            return vectorisable(Factor(read, tuple(outputs), (), out, margins), channel)

        terms = list(map(term, np.ndindex(*(int(p.taps) for p in phase)))) or [Literal(site.dtype, 0)]
        at = (lots.index * images + n, channel.index, *_in_image(phase, cell))
        return Map(Span((where,), channel), site.store(at, reduce(Expr.__add__, terms)))

    return [turn, *lots.of(spread, *map(gather, phases))]
