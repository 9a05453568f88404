"""Keeping the gradient of what was not selected at zero.

`switch`, a clamp or an index leaves some elements out of the cost. Their gradient is zero, but a slope
further back may be infinite, as in `switch(x > 0, log(x), 0)`, and zero times that is NaN. So a gradient
travels with a mask of the elements that count, and is masked again after each slope. A zero that comes from
arithmetic has no mask: the gradient of `sqrt(x) ** 2` at 0 is NaN, since 0 would be wrong.

A mask is a graph like any other, so one that meets no slope is never computed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from graphc.graph.op import Gradients, Op
from graphc.graph.patterns import uniform_value
from graphc.graph.variable import Apply, Variable
from graphc.ops.attention import Attention
from graphc.ops.constants import constant, like
from graphc.ops.elemwise import Elemwise, cast
from graphc.ops.indexing import Gather, Range, Scatter, SetSlice, Slice
from graphc.ops.markers import GradClip, GradScale
from graphc.ops.matmul import MatMul
from graphc.ops.normalisation import BatchNorm
from graphc.ops.python import Undefined
from graphc.ops.reduce import LogSumExp, Reduce, Sum
from graphc.ops.scalar import add, and_, divide, invert, mul, or_, rectify_grad, relu_grad, sub, switch
from graphc.ops.shape import (
    DimShuffle,
    Join,
    Rebroadcast,
    alloc,
    filled_like,
    pad_left,
    rebroadcast,
    restore_axes,
    sizes_of,
    sum_to,
)
from graphc.ops.softmax import DenseCrossEntropy, LogSoftmax, Softmax, SoftmaxCrossEntropy


class GradientMask(NamedTuple):
    """An element counts where all of these hold. They are kept apart since the coarser travel further."""

    whole: Variable | None = None  # a scalar, which passes every op
    rows: Variable | None = None  # chose rows or columns, so it passes a product or a softmax
    elements: Variable | None = None

    def apply(self, g: Variable) -> Variable:
        condition = _all(self)
        return switch(condition, g, 0) if condition is not None else g

    def conditions(self, ndim: int) -> list[Variable]:
        return [pad_left(condition, ndim) for condition in self if condition is not None]

    def narrowed(self, condition: Variable | None, x: Variable) -> GradientMask:
        """With one more condition on the elements of `x`."""
        if condition is None:
            return self
        flags = tuple(map(bool.__or__, condition.broadcastable, x.broadcastable))
        condition = rebroadcast(condition, flags)
        if all(flags):
            return self._replace(whole=_all([self.whole, condition.dimshuffle()]))
        if flags != x.broadcastable:
            return self._replace(rows=_all([self.rows, condition]))
        return self._replace(elements=_all([self.elements, condition]))

    def moved(self, move: Callable[[Variable], Variable], x: Variable) -> GradientMask:
        """The mask of `x`, to whose elements `move` takes a condition."""
        rows = None if self.rows is None else move(self.rows)
        return GradientMask(self.whole, rows).narrowed(
            None if self.elements is None else move(self.elements), x
        )


class Term(NamedTuple):
    """A part of a gradient, which is zero outside its mask."""

    value: Variable
    mask: GradientMask = GradientMask()

    @property
    def variables(self) -> list[Variable]:
        return [x for x in (self.value, *self.mask) if x is not None]

    def replaced(self, new: Mapping[Variable, Variable]) -> Term:
        return Term(new[self.value], GradientMask(*(None if x is None else new[x] for x in self.mask)))


# From seeds and targets to the targets' gradients.
Backpropagate = Callable[[Sequence[tuple[Variable, Term]], Collection[Variable]], dict[Variable, Term | None]]


def _all(conditions: Iterable[Variable | None]) -> Variable | None:
    given = [condition for condition in conditions if condition is not None]
    return reduce(and_, given) if given else None


def total(terms: Sequence[Term]) -> Term:
    """An element counts in the sum if it does in any term."""
    masks = list(dict.fromkeys(term.mask for term in terms))

    def either(level: int) -> Variable | None:
        conditions = [_all(mask[: level + 1]) for mask in masks]
        if any(x is None for x in conditions) or all(mask[level] is None for mask in masks):
            return None
        return reduce(or_, conditions)

    mask = masks[0] if len(masks) == 1 else GradientMask(*map(either, range(len(GradientMask._fields))))
    return Term(reduce(add, (term.value for term in terms)), mask)


def terms_through(
    node: Apply, given: Sequence[Term | None], rule: Callable[..., Gradients]
) -> Iterable[Term | None]:
    """What the outputs' gradients add to the first inputs'. `rule` is the op's `grad`, or stands for it."""
    op, first = node.op, given[0]
    if first and isinstance(op, Elemwise):
        return _through_slopes(node, op, first)
    if first and isinstance(op, MatMul):
        whole, rows, elements = first.mask
        rows = _all([rows, elements]) if any(node.out.broadcastable[-2:]) else rows  # a vector has only rows
        if rows is not None:
            return _through_product(node, first.value, whole, rows)
    if first and isinstance(op, Attention):
        return _through_attention(node, op, first)
    values = rule(node, *(term and term.value for term in given))
    if first and not any(given[1:]):
        return (None if g is None else _masked(node, number, first, g) for number, g in enumerate(values))
    return under_common_mask(values, given)


def under_common_mask(values: Gradients, given: Sequence[Term | None]) -> list[Term | None]:
    """With the mask that passes every op, if all that were `given` have the same."""
    wholes = {term.mask.whole for term in given if term}
    mask = GradientMask(wholes.pop() if len(wholes) == 1 else None)
    return [None if g is None else _remasked(g, mask) for g in values]


def _remasked(g: Variable, mask: GradientMask) -> Term:
    is_undefined = g.owner and isinstance(g.owner.op, Undefined)  # the caller looks for that
    return Term(g) if is_undefined else Term(mask.apply(g), mask)


def _selection(g: Variable) -> Variable | None:
    """The condition under which a gradient rule made `g` other than zero, if that is its last step."""
    if not (node := g.owner):
        return None
    if node.op in (rectify_grad, relu_grad):
        return node.inputs[1] > 0
    if node.op == switch:
        condition, a, b = node.inputs
        if uniform_value(b) == 0:
            return cast(condition, "bool")
        if uniform_value(a) == 0:
            return invert(cast(condition, "bool"))
    return None


def _keeps_zeros(node: Apply, number: int) -> bool:
    """Whether the slope for an input is a finite number, whatever the data."""
    if node.op == mul or (node.op == divide and number == 0):
        factor = uniform_value(node.inputs[1 - number])
        return bool(factor) and math.isfinite(factor)
    return node.op in (add, sub) or node.op.name == "neg"


def _through_slopes(node: Apply, op: Elemwise, given: Term) -> Iterator[Term | None]:
    for number, (x, g) in enumerate(zip(node.inputs, op.terms(node, given.value), strict=False)):
        if g is None:
            yield None
            continue
        selection = None if g is given.value else _selection(g)
        if selection is None and not _keeps_zeros(node, number):
            g = given.mask.apply(g)
        repeated = [axis for axis, flag in enumerate(x.broadcastable) if flag]
        mask = given.mask.narrowed(selection, node.out)
        yield Term(sum_to(g, x), mask.moved(partial(_any, axes=repeated), x))


def _any(condition: Variable, axes: Iterable[int]) -> Variable:
    varying = [axis for axis in axes if not condition.broadcastable[axis]]
    return condition.any(varying, keepdims=True) if varying else condition


def _through_product(node: Apply, given: Variable, whole: Variable | None, rows: Variable) -> Iterator[Term]:
    """A row of the left factor that does not count must stay out of the right one's gradient, and so on."""
    last = node.out.ndim - 1
    masks = [
        GradientMask(whole, None if rows.broadcastable[kept] else _any(rows, [summed]))
        for kept, summed in ((last - 1, last), (last, last - 1))
    ]
    factors = [rebroadcast(m.apply(x), x.broadcastable) for m, x in zip(masks, node.inputs, strict=True)]
    for mask, g in zip(masks, node.op.grad(node.with_inputs(factors), given), strict=True):
        assert g
        yield Term(mask.apply(g), mask)


def _through_attention(node: Apply, op: Attention, given: Term) -> Iterator[Term]:
    """As through its products. A query or a key that does not count stays out of the others' gradients."""
    (q, k, *others), (out, top, total), last = node.inputs, node.outputs, node.out.ndim - 1
    whole, rows, _ = given.mask
    counts = None if rows is None or rows.broadcastable[last - 1] else _any(rows, [last])
    padding = (c.swapaxes(-1, -2) for c in op.conditions(node) if c.broadcastable[-2:] == (True, False))
    masks = [GradientMask(whole, counts), GradientMask(whole, _all(padding)), GradientMask(whole)]
    if counts is not None:
        out, top, total = (
            switch(counts, out, 0),
            switch(counts, top, like(math.inf, top)),
            switch(counts, total, 1),
        )
    q, k = (
        rebroadcast(GradientMask(rows=m.rows).apply(x), x.broadcastable)
        for m, x in zip(masks, (q, k), strict=False)
    )
    for mask, g in zip(masks, op.gradients([q, k, *others], given.value, out, top, total), strict=True):
        yield Term(mask.apply(g), mask)


def _masked(node: Apply, number: int, given: Term, g: Variable) -> Term:
    """`g` is what the op's own rule made of `given`, for one input."""
    op, x, mask = node.op, node.inputs[number], given.mask

    def moved_back(condition: Variable) -> Variable:
        ones = alloc(cast(condition, "float32"), sizes_of(node.out))
        count = op.grad(node, rebroadcast(ones, node.out.broadcastable))[number]
        assert count
        return count > 0

    def flagged(condition: Variable) -> Variable:
        """`unbroadcast` leaves an axis at length 1."""
        return rebroadcast(condition, list(map(operator.or_, condition.broadcastable, x.broadcastable)))

    if g is given.value or _steers_only(op):
        return Term(g, mask.moved(flagged if isinstance(op, Rebroadcast) else lambda condition: condition, x))
    if isinstance(op, DimShuffle):
        return Term(g, mask.moved(partial(op.undone, x=x), x))
    if isinstance(op, Gather) and mask.rows is None and mask.elements is None:
        return Term(g, mask.narrowed(_gathered(x, node.inputs[1:]), x))
    if op.is_view or isinstance(op, Gather | Join | SetSlice | Scatter):
        if mask.elements is None and _leaves_out(node, number):
            mask = mask._replace(elements=filled_like(node.out, True, "bool"))
        return Term(g, mask.moved(moved_back, x))
    if isinstance(op, Reduce | LogSumExp):
        mask = mask.moved(lambda condition: restore_axes(condition, op.axes), x)
        if (selection := _selection(g)) is not None:
            return Term(g, mask.narrowed(selection, x))
        return Term(g if isinstance(op, Sum) else mask.apply(g), mask)
    if op.selects and (selection := _selection(g)) is not None:
        return Term(g, GradientMask(mask.whole).narrowed(selection, x))
    if isinstance(op, SoftmaxCrossEntropy | DenseCrossEntropy) and not getattr(op, "as_index", False):
        # Most classifiers can ignore a label. Passing that mask on would cost each of their layers a pass.
        g = mask.moved(lambda condition: restore_axes(condition, [x.ndim - 1]), x).apply(g)
        return Term(g, GradientMask(mask.whole))
    if isinstance(op, Softmax | LogSoftmax) and mask.rows is not None:
        return _remasked(g, GradientMask(mask.whole, _any(mask.rows, [op.axis])))
    if isinstance(op, BatchNorm) and number == 0 and mask.rows is not None:
        return _remasked(g, GradientMask(mask.whole, _any(mask.rows, op.axes)))
    return _remasked(g, GradientMask(mask.whole))


def _steers_only(op: Op) -> bool:
    """Whether the op changes only the gradient, and leaves a zero as it is."""
    return isinstance(op, GradScale) or (isinstance(op, GradClip) and op.low <= 0 <= op.high)


def _gathered(x: Variable, indices: Sequence[Variable]) -> Variable:
    """Where these indices reach `x`. It is broadcast along the axes that are taken whole."""
    zeros = alloc(constant(0, dtype="float32"), sizes_of(x)[: len(indices)])
    counts = Scatter(add=True)(zeros, filled_like(Gather()(zeros, *indices), 1), *indices)
    return restore_axes(counts > 0, range(len(indices), x.ndim))


def _leaves_out(node: Apply, number: int) -> bool:
    """Whether some of an input's elements may not reach the output."""
    op = node.op
    if isinstance(op, Slice):
        return any(part not in (Range(), Range(step=-1)) for part in op.key)
    return isinstance(op, Gather) or (isinstance(op, SetSlice | Scatter) and number == 0 and not op.add)
