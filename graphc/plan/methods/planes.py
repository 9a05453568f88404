"""Depthwise convolution of maps that come and go as planes, like an image that is blurred.

Vectors run along the rows, which spares changing the layout twice.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from graphc.graph.sizes import Size, atomic, equal, is_below, product
from graphc.graph.types import FLOATS
from graphc.plan.expr import Buffer, Expr, Load, Span, Store, cast, flat_axis, multiply_add
from graphc.plan.index import Axis, Index, Position, flatten, row_major, unflatten
from graphc.plan.kernels import Kernel, Map
from graphc.plan.methods.depthwise import MOST_UNROLLED
from graphc.plan.methods.direct import feature_maps, in_filter, mirrored
from graphc.plan.methods.folds import fold_kernels
from graphc.plan.methods.sequels import completed
from graphc.plan.problems import ConvProblem, Method

_NARROWEST = 16
_MOST_SUMS = 9  # that go down a column together

_Padded = Callable[[Position, Position], Expr]  # a plane's element, at a cell plus a tap


def by_planes(problem: ConvProblem) -> Method:
    geometry, x, is_weights = problem.geometry, problem.windowed, problem.kind == "weights"
    maps, last = problem.right.shape if is_weights else problem.shape, len(x.shape) - 1
    order = problem.right.memory_order() if is_weights else problem.epilogue.stored_order
    suits = (
        problem.dtype in FLOATS
        and set(geometry.stride) == {1}
        and x.memory_order()[-1:] == order[-1:] == [last]
        and equal(x.shape[1], geometry.groups)
        and equal(maps[1], geometry.groups)
        and 0 < product(problem.kernel) <= (_MOST_SUMS if is_weights else MOST_UNROLLED)
    )
    kernels = partial(_weights if is_weights else _maps, problem)
    return Method("planes", kernels, is_below(_NARROWEST - 1, maps[-1]) if suits else 0)


def _padded(
    problem: ConvProblem, plane: Axis, which: Position, size: tuple[Size, ...]
) -> tuple[Map, _Padded]:
    """A copy of the windowed operand with the margins that results of this `size` reach into."""
    x, kernel, gaps = problem.windowed, problem.kernel, problem.geometry.dilation
    reach = [(n - 1) * gap for n, gap in zip(kernel, gaps, strict=True)]
    lows = [low for low, _ in problem.geometry.pads(kernel)]
    if problem.kind == "images":
        lows = [n - low for n, low in zip(reach, lows, strict=True)]
    axes = [Axis("i", atomic(n + more)) for n, more in zip(size, reach, strict=True)]
    shape = (plane.extent, *(axis.extent for axis in axes))
    buffer = Buffer(problem.dtype, product(shape))
    at = (*which, *(axis.index - low for axis, low in zip(axes, lows, strict=True)))
    value = feature_maps(x, at, [(1, 1)] * len(size)).at(at)

    def read(cell: Position, tap: Position) -> Expr:
        place = (i + t * gap for i, t, gap in zip(cell, tap, gaps, strict=True))
        return Load(buffer.dtype, buffer, flatten((plane.index, *place), shape))

    return Map(Span((plane, *axes[:-1]), axes[-1]), [Store(buffer, row_major((plane, *axes)), value)]), read


def _maps(problem: ConvProblem) -> list[Kernel]:
    (plane, which), kernel = flat_axis("plane", problem.shape[:2]), tuple(map(int, problem.kernel))
    copy, read = _padded(problem, plane, which, problem.shape[2:])
    axes, is_forward = [Axis("i", n) for n in problem.shape[2:]], problem.kind == "forward"
    cell, filters = tuple(axis.index for axis in axes), problem.right if is_forward else problem.left

    def factors(offsets: tuple[int, ...]) -> tuple[Expr, Expr]:
        tap = tuple(Index(offset=n) for n in offsets)
        own = in_filter(problem, tap if is_forward else mirrored(kernel, tap))
        return read(cell, tap), filters.at((which[1], Index(), *own))

    def line(before: tuple[int, ...]) -> Expr:
        """Each has a chain of its own, so that the processor can overlap them."""
        (a, b), *rest = (factors((*before, n)) for n in range(kernel[-1]))
        return reduce(lambda total, pair: multiply_add(pair[0], pair[1], total), rest, a * b)

    stores = problem.epilogue.stores(
        (*which, *cell), reduce(Expr.__add__, map(line, np.ndindex(kernel[:-1])))
    )
    whole = Map(Span((plane, *axes[:-1]), axes[-1]), stores, method="planes")
    return completed([copy, whole], problem.sequel, problem.parallelism)


def _weights(problem: ConvProblem) -> list[Kernel]:
    """Sums down each column of a plane for all the taps together, and then along the rest."""
    g, device = problem.right, problem.parallelism
    (plane, which), (tap, offsets) = flat_axis("plane", g.shape[:2]), flat_axis("tap", problem.kernel)
    copy, read = _padded(problem, plane, which, g.shape[2:])
    (row, rows), column = flat_axis("r", g.shape[2:-1]), Axis("i", g.shape[-1])
    shape, cell = (plane.extent, tap.extent, column.extent), (*rows, column.index)
    shares, slope = Buffer(problem.dtype, product(shape)), g.at((*which, *cell))
    taps = [unflatten(Index(offset=n), problem.kernel) for n in range(int(tap.extent))]

    def keep(*totals: Expr) -> list[Store]:
        places = (flatten((plane.index, Index(offset=n), column.index), shape) for n in range(len(taps)))
        return list(map(partial(Store, shares), places, totals))

    terms = [read(cell, own) * slope for own in taps]
    columns = fold_kernels(Span((plane,), column), Span((), row), "add", terms, keep, False, device)
    image, channel, along = Axis("r", g.shape[0]), Axis("i", g.shape[1]), Axis("r", column.extent)
    share = cast(Load(shares.dtype, shares, row_major((image, channel, tap, along))), "float64")
    finish = partial(problem.epilogue.stores, (channel.index, Index(), *in_filter(problem, offsets)))
    totals = fold_kernels(Span((channel,), tap), Span((image,), along), "add", [share], finish, True, device)
    return completed([copy, *columns, *totals], problem.sequel, device)
