"""Rules that make pooling do less work, and keep less for its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from graphc.graph.op import Op
from graphc.graph.origin import inherit
from graphc.graph.patterns import Node
from graphc.graph.variable import Apply, Variable
from graphc.ops.pool import MaxPool, MaxPoolGrad, PoolOp, SumPool, SumPoolGrad, Windows
from graphc.ops.scalar import rectify, rectify_grad, relu, relu_grad, relu_mask
from graphc.ops.shape import sizes_of
from graphc.ops.switches import FirstMaxPool, Switches, Ties, Unpool, UnpoolTies
from graphc.rewrite.stages import SPECIALISE

_MOST_CELLS = 16  # that one result reads. From there on, a pass for each axis is quicker.
_WIDE = Windows((5, 5), (1, 1), (2, 2), True)


def _apart(windows: Windows, first: int) -> tuple[Windows, Windows]:
    """The windows along one axis, and those along all the others."""

    def only(along_first: bool) -> Windows:
        def kept(values: Sequence[int], otherwise: int) -> tuple[int, ...]:
            return tuple(n if (axis == first) == along_first else otherwise for axis, n in enumerate(values))

        uneven = windows.uneven and kept(windows.uneven, 0)
        size, stride, pad = kept(windows.size, 1), kept(windows.stride, 1), kept(windows.pad, 0)
        return replace(windows, size=size, stride=stride, pad=pad, uneven=uneven)

    return only(True), only(False)


def _separable(node: Apply, backwards: bool = False) -> tuple[Windows, Windows] | None:
    """The two passes of a large window."""
    assert isinstance(node.op, PoolOp)
    windows = node.op.windows
    long = [axis for axis, size in enumerate(windows.size) if size > 1]
    reach = [-(-size // stride) for size, stride, _ in windows.axes()]
    if len(long) < 2 or math.prod(reach if backwards else windows.size) <= _MOST_CELLS:
        return None
    # Switches that are taken apart need the last axis first, so that the first of equal cells wins.
    # Otherwise an outer axis is better, since vectors then run along the inner one.
    return _apart(windows, long[-1] if math.prod(reach) > _MOST_CELLS else long[0])


@SPECIALISE.rule(Node(MaxPool, "x"), example=lambda x: MaxPool(_WIDE)(x))
@SPECIALISE.rule(Node(SumPool, "x"), example=lambda x: SumPool(_WIDE, "sum")(x))
def pool_each_axis(node: Apply, x: Variable) -> Variable | None:
    """Equal up to rounding."""
    if not (parts := _separable(node)):
        return None
    assert isinstance(node.op, PoolOp)
    first, rest = (replace(node.op, windows=windows) for windows in parts)
    return rest(first(x))


@SPECIALISE.rule(Node(SumPoolGrad), example=lambda x: SumPoolGrad(_WIDE, "sum")(x, *sizes_of(x)))
def spread_along_each_axis(node: Apply) -> Variable | None:
    """Equal up to rounding."""
    if not (parts := _separable(node, backwards=True)):
        return None
    assert isinstance(node.op, SumPoolGrad)
    (g, *image), (first, rest) = node.inputs, (SumPoolGrad(windows, node.op.mode) for windows in parts)
    axes = zip(first.windows.size, image, sizes_of(g)[-len(image) :], strict=True)
    return first(rest(g, *(pooled if size > 1 else whole for size, whole, pooled in axes)), *image)


@SPECIALISE.rule(
    Node(MaxPoolGrad, "x", Node(MaxPool, Node(MaxPool, "x", bind="first"), bind="rest"), "g"),
    example=lambda x: MaxPoolGrad(_WIDE)(x, MaxPool(_WIDE)(x), x),
)
def reach_maxima_along_each_axis(
    node: Apply, x: Variable, first: Apply, rest: Apply, g: Variable
) -> Variable | None:
    """Equal up to rounding."""
    if not (parts := _separable(node, backwards=True)) or (first.op, rest.op) != tuple(map(MaxPool, parts)):
        return None
    return MaxPoolGrad(parts[0])(x, first.out, MaxPoolGrad(parts[1])(first.out, rest.out, g))


@SPECIALISE.rule(
    Node(Unpool), example=lambda x: Unpool(_WIDE)(x, Switches(_WIDE)(x, FirstMaxPool(_WIDE)(x)), *sizes_of(x))
)
def unpool_each_axis(node: Apply) -> Variable | None:
    """Equal up to rounding. Switches are always those of the image's own maxima."""
    g, switches, *_ = node.inputs
    if not (switches.owner and isinstance(switches.owner.op, Switches) and (parts := _separable(node, True))):
        return None
    x = switches.owner.inputs[0]
    first = FirstMaxPool(parts[0]).apply(x)
    rest = FirstMaxPool(parts[1]).apply(first.out)
    return first.op.grad(first, *rest.op.grad(rest, g))[0]


_TILES = Windows((2, 2), (2, 2), (0, 0), True)


def _gradient_example(x: Variable, pool: type[MaxPool], activation: Op | None = None) -> Variable:
    pooled = pool(_TILES).apply(active := activation(x) if activation else x)
    (g,) = pooled.op.grad(pooled, pooled.out)
    assert g
    return activation.grad(active.owner, g)[0] if activation and active.owner else g  # type: ignore[return-value]


@SPECIALISE.rule(Node(MaxPool, Node(relu, "x", bind="active")), example=lambda x: MaxPool(_TILES)(relu(x)))
@SPECIALISE.rule(
    Node(MaxPool, Node(rectify, "x", bind="active")), example=lambda x: MaxPool(_TILES)(rectify(x))
)
def rectify_after_pooling(node: Apply, x: Variable, active: Apply) -> Variable:
    """Exact, but for the sign of a zero."""
    pooled = node.op(x)
    with inherit(active.origin):
        return active.op(pooled)


@SPECIALISE.rule(
    Node(rectify_grad, Node(Unpool, bind="unpool"), Node(rectify, "x")),
    example=lambda x: _gradient_example(x, FirstMaxPool, rectify),
)
@SPECIALISE.rule(
    Node(relu_grad, Node(Unpool, bind="unpool"), Node(relu_mask, "x")),
    example=lambda x: _gradient_example(x, MaxPool, relu),
)
def gate_before_unpooling(node: Apply, x: Variable, unpool: Apply) -> Variable | None:
    """Exact. Only a window's maxima get a gradient, so the pooled value gives the slope without x."""
    g, switches, *image = unpool.inputs
    if not (found := switches.owner) or not isinstance(found.op, Switches | Ties):
        return None
    (active, pooled), is_torch = (y.owner for y in found.inputs), node.op == rectify_grad
    if not (pooled and pooled.op in (rectify, relu) and (top := pooled.inputs[0]).owner):
        return None
    if not isinstance(top.owner.op, MaxPool) or top.owner.inputs[0] is not x:
        return None
    if not active or active.op != (rectify if is_torch else relu) or active.inputs[0] is not x:
        return None
    if isinstance(found.op, Switches) and not is_torch:  # the first of its zeros may be a negative x
        return None
    gated = node.op(g, rectify(top) if is_torch else relu_mask(top))
    with inherit(found.origin):
        switches = found.op(x, top)
    with inherit(unpool.origin):
        return unpool.op(gated, switches, *image)


@SPECIALISE.rule(Node(MaxPoolGrad, "x", "y", "g"), example=lambda x: _gradient_example(-x, MaxPool))
def keep_only_the_ties(node: Apply, x: Variable, y: Variable, g: Variable) -> Variable | None:
    """Exact. A bit for each cell takes the place of the image."""
    assert isinstance(node.op, MaxPoolGrad)
    windows = node.op.windows
    if (
        windows.size != windows.stride
        or math.prod(windows.size) > _MOST_CELLS
        or not x.owner
        or x.type != g.type
    ):
        return None
    return UnpoolTies(windows)(g, Ties(windows)(x, y), *sizes_of(x)[-windows.rank :])
