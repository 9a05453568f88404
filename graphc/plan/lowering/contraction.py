"""Matrix products, convolution and its weights' gradient, each as rows x depth times depth x columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from graphc.graph.sizes import Shape, Size, ceil_div, product
from graphc.graph.types import FLOATS, itemsize
from graphc.ops.conv import Conv, ConvGradWeights, Geometry
from graphc.ops.matmul import MatMul
from graphc.plan.expr import Buffer, Expr, Load, Named, Span, Store, cast, flat_axis
from graphc.plan.index import Axis, Index, Position, flatten, unflatten
from graphc.plan.kernels import Contraction, Factor, Kernel, Map
from graphc.plan.layout import channels_last
from graphc.plan.loops import Finish, cut, fold_kernels, in_parts
from graphc.plan.lowering.depthwise import Factors, across_groups, is_depthwise
from graphc.plan.lowering.registry import Access, Operand, Site, anchor
from graphc.plan.lowering.winograd import Winograd, tile_side
from graphc.plan.lowering.winograd_check import Filters, Maps
from graphc.settings import config

_Margins = Sequence[tuple[Size, Size]]


def _contract(site: Site, axes: Sequence[Axis], left: Factor, right: Expr, at: Position) -> list[Kernel]:
    batch, row, column, depth = axes
    device = site.device
    tiles = batch.extent * ceil_div(row.extent, device.tile) * ceil_div(column.extent, device.tile)
    parts = cut(depth.extent, tiles, device.tiles, device.depth)
    total = Named(right.dtype)

    def kernel(finish: Finish) -> Kernel:
        return Contraction(batch, row, column, depth, parts, left, right, total, finish(total))

    finish = partial(site.store, at)
    if site.adds:
        return [kernel(finish)]
    return in_parts(kernel, Span((batch, row), column), parts, "add", right.dtype, finish)


@anchor(MatMul, Access.REPEATED, costly=True)
def matmul(op: MatMul, site: Site) -> list[Kernel]:
    a, b = site.inputs
    # Integers wrap alike at any width, so two widths serve them all.
    dtype = site.dtype if site.dtype in FLOATS else f"uint{max(32, 8 * itemsize(site.dtype))}"
    batch, which = flat_axis("batch", site.shape[:-2])
    row, column = Axis("row", site.shape[-2]), Axis("column", site.shape[-1])
    depth = Axis("depth", a.shape[-1])
    left = Factor(
        lambda at, when: cast(a.at(at, when), dtype),
        a.shape,
        a.order,
        (*which, row.index, depth.index),
        [(0, 0)] * len(a.shape),
    )
    right = cast(b.at((*which, depth.index, column.index)), dtype)
    if int(row.extent) == 1 and isinstance(right, Load) and right.address.terms.get(depth) == 1:
        # Each weight is used once, so nothing beats reading them in order.
        vector, at = Buffer(dtype, batch.extent * depth.extent), batch.index * depth.extent + depth.index
        copy = Map(Span((batch,), depth), [Store(vector, at, left.at((*which, Index(), depth.index)))])

        def finish(total: Expr) -> list[Store]:
            return site.store((*which, Index(), column.index), total)

        body = Load(dtype, vector, at) * right
        return [
            copy,
            *fold_kernels(Span((batch,), column), Span((), depth), "add", body, finish, True, site.device),
        ]
    return _contract(site, (batch, row, column, depth), left, right, (*which, row.index, column.index))


def convolve(
    site: Site, filters: Shape, axes: Sequence[Axis], factors: Factors, at: Position
) -> list[Kernel]:
    group, *_, depth = axes
    if is_depthwise(int(group.extent), filters[1], filters[0] // group.extent):
        return across_groups(site, axes, factors, at)
    return _contract(site, axes, *factors(depth.index), at)


def feature_maps(x: Operand, position: Position, margins: _Margins) -> Factor:
    return Factor(x.at, x.shape, channels_last(len(x.shape)), position, [(0, 0), (0, 0), *margins])


def _patches(
    geometry: Geometry, x: Operand, kernel: Shape, lead: Position, out: Position, tap: Position
) -> Factor:
    """The image cell that filter position `tap` meets at output position `out`."""
    pads = geometry.pads(kernel)
    axes = zip(out, tap, geometry.stride, geometry.dilation, pads, strict=True)
    return feature_maps(
        x, (*lead, *(o * stride + t * gap - low for o, t, stride, gap, (low, _) in axes)), pads
    )


def in_filter(geometry: Geometry, kernel: Shape, tap: Sequence[Index]) -> Position:
    return tuple(t * -1 + (size - 1) if geometry.flip else t for t, size in zip(tap, kernel, strict=True))


def winograd_if_quicker(
    geometry: Geometry, site: Site, maps: Shape, channels: Size, kernel: Shape
) -> Winograd | None:
    plain = geometry.groups == 1 and {*geometry.stride, *geometry.dilation} == {1} and site.dtype == "float32"
    if not (plain and site.device.caches and config.winograd == "on"):
        return None
    side = tile_side(maps, channels, kernel)
    return Winograd(side, int(kernel[0]), maps, channels, site.device) if side else None


@anchor(Conv, Access.REPEATED, costly=True, stores_twice=True)
def conv(op: Conv, site: Site) -> list[Kernel]:
    (x, w), geometry = site.inputs, op.geometry
    kernel, channels = w.shape[2:], w.shape[1]
    group, column = Axis("batch", geometry.groups), Axis("column", w.shape[0] // geometry.groups)
    row, (n, *out) = flat_axis("row", (site.shape[0], *site.shape[2:]))
    depth, _ = flat_axis("depth", summed := (*kernel, channels))
    f = group.index * column.extent + column.index

    def factors(step: Index) -> tuple[Factor, Expr]:
        *tap, c = unflatten(step, summed)
        left = _patches(geometry, x, kernel, (n, group.index * channels + c), tuple(out), tuple(tap))
        return left, w.at((f, c, *in_filter(geometry, kernel, tap)))

    direct = convolve(site, w.shape, (group, row, column, depth), factors, (n, f, *out))
    if not (fast := winograd_if_quicker(geometry, site, site.shape, channels, kernel)):
        return direct
    images = Maps(x.at, x.shape, [low for low, _ in geometry.pads(kernel)])
    return fast.convolve(
        images,
        Filters(w.at, w.shape, 1),
        lambda at: w.at((*at[:2], *in_filter(geometry, kernel, at[2:]))),
        site.store,
        direct,
    )


@anchor(ConvGradWeights, Access.REPEATED, costly=True)
def conv_grad_weights(op: ConvGradWeights, site: Site) -> list[Kernel]:
    (x, g, *_), geometry, kernel = site.inputs, op.geometry, site.shape[2:]
    fast = winograd_if_quicker(geometry, site, g.shape, site.shape[1], kernel)
    count = product(site.shape)
    large = product(kernel) != 1 and isinstance(count, int) and count > 2**16
    if not (fast or (site.device.caches and large)):
        return _direct_grad_weights(geometry, site)
    # The gradient is first stored in the order that it is made in, which is not that of the weights.
    space = range(2, len(site.shape))
    gradient, order = Buffer(site.dtype, count), (0, *space, 1) if fast else (*space, 1, 0)

    def keep(at: Position, value: Expr, output: int = 0) -> list[Store]:
        return [Store(gradient, flatten(at, site.shape, order), value)]

    kernels = _direct_grad_weights(geometry, replace(site, store=keep))
    if fast:
        kernels = fast.weight_gradient(
            Maps(x.at, x.shape, [low for low, _ in geometry.pads(kernel)]),
            Maps(g.at, g.shape),
            lambda at, value: keep((*at[:2], *in_filter(geometry, kernel, at[2:])), value),
            kernels,
        )
    f, channel, (tap, cell) = Axis("f", site.shape[0]), Axis("c", site.shape[1]), flat_axis("tap", kernel)
    at = (f.index, channel.index, *cell)
    stores = site.store(at, Load(site.dtype, gradient, flatten(at, site.shape, order)))
    return [*kernels, Map(Span((f, channel) if fast else (channel, f), tap), stores)]


def _direct_grad_weights(geometry: Geometry, site: Site) -> list[Kernel]:
    x, g = site.inputs[:2]
    kernel, channels = site.shape[2:], site.shape[1]
    group, column = Axis("batch", geometry.groups), Axis("column", g.shape[1] // geometry.groups)
    row, (*tap, c) = flat_axis("row", (*kernel, channels))
    depth, _ = flat_axis("depth", summed := (g.shape[0], *g.shape[2:]))
    f = group.index * column.extent + column.index

    def factors(step: Index) -> tuple[Factor, Expr]:
        n, *out = unflatten(step, summed)
        left = _patches(geometry, x, kernel, (n, group.index * channels + c), tuple(out), tuple(tap))
        return left, g.at((n, f, *out))

    at = (f, c, *in_filter(geometry, kernel, tap))
    return convolve(site, site.shape, (group, row, column, depth), factors, at)
