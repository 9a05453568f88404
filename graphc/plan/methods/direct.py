"""The plain method: rows x depth times depth x columns. A convolution is such a product implicitly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.sizes import Shape, Size, ceil_div, equal, product
from graphc.graph.types import FLOATS, itemsize
from graphc.plan.expr import Buffer, Expr, Load, Named, Span, Store, cast, flat_axis
from graphc.plan.index import Axis, Index, Position, flatten, unflatten
from graphc.plan.kernels import Contraction, Factor, Kernel, Map, SplitK, Window
from graphc.plan.layout import channels_last
from graphc.plan.loops import Parallelism, cut, single
from graphc.plan.methods.depthwise import Factors, across_groups, is_depthwise
from graphc.plan.methods.folds import Finish, fold_kernels, with_split_k
from graphc.plan.methods.phases import Phase, in_image, phases_of, sources
from graphc.plan.methods.sequels import completed
from graphc.plan.operands import Operand, Pooling
from graphc.plan.problems import ConvProblem, ProductProblem

_Margins = Sequence[tuple[Size, Size]]


def direct(problem: ProductProblem) -> list[Kernel]:
    if not isinstance(problem, ConvProblem):
        kernels = _matmul(problem)
    elif problem.kind == "images":
        phases, device = phases_of(problem), problem.parallelism
        share = replace(device, tiles=device.tiles // len(phases)) if device.joins_phases else device
        kernels = [
            kernel for phase in phases for kernel in _images(replace(problem, parallelism=share), phase)
        ]
    else:
        kernels = _pooled(problem) or _forward(problem) if problem.kind == "forward" else _weights(problem)
    return completed(kernels, problem.sequel, problem.parallelism)


def _split_k(device: Parallelism, batch: Axis, row: Axis, column: Axis, depth: Axis) -> SplitK:
    tiles = batch.extent * ceil_div(row.extent, device.tile) * ceil_div(column.extent, device.tile)
    return cut(depth.extent, tiles, device.tiles, device.depth)


def _groups_in_a_vector(problem: ProductProblem, group: Axis, column: Axis) -> int:
    """How many; or 0 if there are too few, or each has enough columns to fill a tile by itself."""
    lanes = problem.parallelism.vector_bytes // itemsize(problem.dtype)
    is_grouped = isinstance(problem, ConvProblem) and problem.dtype in FLOATS and 0 < lanes <= group.extent
    return lanes if is_grouped and 0 < column.extent < max(lanes, 5) else 0


def _contract(
    problem: ProductProblem, axes: Sequence[Axis], left: Factor, right: Expr, at: Position
) -> list[Kernel]:
    batch, row, column, depth = axes
    lanes = _groups_in_a_vector(problem, batch, column)
    apart = Axis("batch", ceil_div(batch.extent, 8 * lanes)) if lanes else batch
    split_k, total = _split_k(problem.parallelism, apart, row, column, depth), Named(right.dtype)
    method = "groups side by side" if lanes else ""

    def kernel(finish: Finish) -> Kernel:
        return Contraction(
            batch, row, column, depth, split_k, left, right, total, finish(total), method, bool(lanes)
        )

    finish = partial(problem.epilogue.stores, at)
    if problem.epilogue.adds:
        return [kernel(finish)]
    return with_split_k(kernel, Span((batch, row), column), split_k, "add", [right.dtype], finish)


def _matmul(problem: ProductProblem) -> list[Kernel]:
    a, b, dtype = problem.left, problem.right, DTYPE_TABLE[problem.dtype].accumulator
    batch, which = flat_axis("batch", problem.shape[:-2])
    row, column = Axis("row", problem.shape[-2]), Axis("column", problem.shape[-1])
    depth = Axis("depth", a.shape[-1])
    left = Factor(
        lambda at, when: cast(a.at(at, when), dtype),
        a.shape,
        a.order,
        (*which, row.index, depth.index),
        [(0, 0)] * len(a.shape),
    )
    right = cast(b.at((*which, depth.index, column.index)), dtype)
    if equal(row.extent, 1) and isinstance(right, Load) and right.address.terms.get(depth) == 1:
        # Each weight is used once, so nothing beats reading them in order.
        vector, at = Buffer(dtype, batch.extent * depth.extent), batch.index * depth.extent + depth.index
        copy = Map(Span((batch,), depth), [Store(vector, at, left.at((*which, Index(), depth.index)))])
        finish = partial(problem.epilogue.stores, (*which, Index(), column.index))
        kept, body = Span((batch,), column), Load(dtype, vector, at) * right
        return [copy, *fold_kernels(kept, Span((), depth), "add", [body], finish, True, problem.parallelism)]
    return _contract(problem, (batch, row, column, depth), left, right, (*which, row.index, column.index))


def _convolve(
    problem: ProductProblem, filters: Shape, axes: Sequence[Axis], factors: Factors, at: Position
) -> list[Kernel]:
    group, _, column, depth = axes
    is_narrow = is_depthwise(int(group.extent), filters[1], filters[0] // group.extent)
    if is_narrow and not _groups_in_a_vector(problem, group, column):
        return across_groups(problem, axes, factors, at)
    return _contract(problem, axes, *factors(depth.index), at)


def feature_maps(x: Operand, position: Position, margins: _Margins) -> Factor:
    return Factor(x.at, x.shape, channels_last(len(x.shape)), position, [(0, 0), (0, 0), *margins])


def _window(problem: ConvProblem, lead: Position, out: Sequence[Index], tap: Sequence[Index]) -> Factor:
    """The image cell that filter position `tap` meets at output position `out`."""
    geometry = problem.geometry
    pads = geometry.pads(problem.kernel)
    axes = zip(out, tap, geometry.stride, geometry.dilation, pads, strict=True)
    cell = (o * stride + t * gap - low for o, t, stride, gap, (low, _) in axes)
    return feature_maps(problem.left, (*lead, *cell), pads)


def mirrored(kernel: Shape, tap: Sequence[Index]) -> Position:
    return tuple(t * -1 + (size - 1) for t, size in zip(tap, kernel, strict=True))


def in_filter(problem: ConvProblem, tap: Sequence[Index]) -> Position:
    return mirrored(problem.kernel, tap) if problem.geometry.flip else tuple(tap)


def _forward_factors(
    problem: ConvProblem, row: Axis, n: Index, out: Position
) -> tuple[list[Axis], Factors, Index]:
    """The contraction's axes and factors, and its filter."""
    w, groups = problem.right, problem.geometry.groups
    group, column, channels = Axis("batch", groups), Axis("column", w.shape[0] // groups), w.shape[1]
    depth, _ = flat_axis("depth", summed := (*problem.kernel, channels))
    f = group.index * column.extent + column.index

    def factors(step: Index) -> tuple[Factor, Expr]:
        *tap, c = unflatten(step, summed)
        left = _window(problem, (n, group.index * channels + c), out, tap)
        return left, w.at((f, c, *in_filter(problem, tap)))

    return [group, row, column, depth], factors, f


def _forward(problem: ConvProblem) -> list[Kernel]:
    row, (n, *out) = flat_axis("row", (problem.shape[0], *problem.shape[2:]))
    axes, factors, f = _forward_factors(problem, row, n, tuple(out))
    return _convolve(problem, problem.right.shape, axes, factors, (n, f, *out))


def _pooled(problem: ConvProblem) -> list[Kernel] | None:
    """The cells of each pooling window are neighbouring rows, whose totals the epilogue sees together."""
    pooling, device = problem.sequel, problem.parallelism
    if not isinstance(pooling, Pooling) or problem.geometry.groups != 1:
        return None
    (batch, _, *size), cells = pooling.epilogue.shape, len(pooling.epilogue.totals)
    row, (n, *parts) = flat_axis("row", (batch, *size, *pooling.window))
    out = tuple(
        i * side + cell for i, side, cell in zip(parts, pooling.window, parts[len(size) :], strict=False)
    )
    (group, _, column, depth), factors, f = _forward_factors(problem, row, n, out)
    if cells not in device.windows or _split_k(device, group, row, column, depth).axis.extent != 1:
        return None
    window, (n, *place) = flat_axis("window", (batch, *size))
    totals, (left, right) = [Named(problem.dtype) for _ in range(cells)], factors(depth.index)
    k = Contraction(group, row, column, depth, single(depth.extent), left, right, totals[0], ())
    return [
        replace(k, stores=pooling.epilogue.stores((n, f, *place), *totals), window=Window(window, totals))
    ]


def _images(problem: ConvProblem, phase: Sequence[Phase]) -> list[Kernel]:
    """A gather, so it is repeatable."""
    w, g, groups = problem.left, problem.right, problem.geometry.groups
    group, column, filters = Axis("batch", groups), Axis("column", w.shape[1]), w.shape[0] // groups
    row, (n, *cell) = flat_axis("row", (problem.shape[0], *(p.cells for p in phase)))
    depth, _ = flat_axis("depth", summed := (*(p.taps for p in phase), filters))
    margins = [p.margins(size) for p, size in zip(phase, g.shape[2:], strict=True)]

    def factors(step: Index) -> tuple[Factor, Expr]:
        *back, k = unflatten(step, summed)
        f, (out, tap) = group.index * filters + k, sources(phase, cell, back)
        return feature_maps(g, (n, f, *out), margins), w.at((f, column.index, *in_filter(problem, tap)))

    at = (n, group.index * column.extent + column.index, *in_image(phase, cell))
    return _convolve(problem, w.shape, (group, row, column, depth), factors, at)


def _weights(problem: ConvProblem) -> list[Kernel]:
    g, groups, channels = problem.right, problem.geometry.groups, problem.shape[1]
    group, column = Axis("batch", groups), Axis("column", g.shape[1] // groups)
    row, (*tap, c) = flat_axis("row", (*problem.kernel, channels))
    depth, _ = flat_axis("depth", summed := (g.shape[0], *g.shape[2:]))
    f = group.index * column.extent + column.index

    def factors(step: Index) -> tuple[Factor, Expr]:
        n, *out = unflatten(step, summed)
        return _window(problem, (n, group.index * channels + c), out, tap), g.at((n, f, *out))

    at = (f, c, *in_filter(problem, tap))
    return _convolve(problem, problem.shape, (group, row, column, depth), factors, at)


def weights_in_two_passes(
    problem: ConvProblem, filters_outermost: bool, first: Callable[[ConvProblem], list[Kernel]] = direct
) -> list[Kernel]:
    """`first` stores the gradient in the order that it is made in, which is not that of the weights."""
    shape, space = problem.shape, range(2, len(problem.shape))
    gradient, order = (
        Buffer(problem.dtype, product(shape)),
        (0, *space, 1) if filters_outermost else (*space, 1, 0),
    )
    kernels = first(problem.storing(lambda at, value: [Store(gradient, flatten(at, shape, order), value)]))
    f, channel, (tap, cell) = Axis("f", shape[0]), Axis("c", shape[1]), flat_axis("tap", problem.kernel)
    at = (f.index, channel.index, *cell)
    stores = problem.epilogue.stores(at, Load(problem.dtype, gradient, flatten(at, shape, order)))
    return [*kernels, Map(Span((f, channel) if filters_outermost else (channel, f), tap), stores)]
