"""NumPy's broadcasting, in a graph where only flagged axes broadcast."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from graphc.graph.sizes import Size
from graphc.graph.variable import Variable
from graphc.onnx.reading.facts import Facts
from graphc.ops.scalar import maximum, minimum
from graphc.ops.shape import alloc, pad_left, stretch


class _Axis(NamedTuple):
    size: Size
    scalar: Variable


class Broadcasting:
    """A free length, such as an input's, may turn out to be 1, so a call decides whether it is repeated.

    One that is worked out from others never is. Exporters reach one length by different sums, and a repeat
    that is only possible would keep attention from being fused. If it were needed, the call would fail.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._covers: dict[Size, frozenset[Size]] = {}  # the lengths that one was broadcast from

    def aligned(self, tensors: Sequence[Variable], own_axes: int = 0) -> list[Variable]:
        """With one rank, and each axis flagged or of the common length, but for the last `own_axes`."""
        rank = max(x.ndim for x in tensors)
        padded = [pad_left(self._facts.settled(x), rank) for x in tensors]
        shapes = [self._facts.shape(x)[: rank - own_axes] for x in padded]
        if all(len({*sizes} - {1}) <= 1 for sizes in zip(*shapes, strict=True)):
            return padded
        axes = [self._axes(x) for x in padded]
        common = [self._common(column) for column in zip(*axes, strict=True)][: rank - own_axes]
        results = []
        for x, own in zip(padded, axes, strict=True):
            wanted = [a if a.size == 1 else b for a, b in zip(own, common + own[len(common) :], strict=True)]
            results.append(self._stretched(x, wanted, self._may_differ))
        return results

    def expanded(self, x: Variable, sizes: Sequence[Variable]) -> Variable:
        """`x`, broadcast against a tensor of that shape."""
        x = pad_left(x, max(x.ndim, len(sizes)))
        axes, wanted = self._axes(x), [self._asked(size) for size in sizes]
        wanted = axes[: x.ndim - len(sizes)] + wanted
        return self._stretched(x, list(map(self._expansion, axes, wanted)), operator.ne)

    def _expansion(self, own: _Axis, asked: _Axis) -> _Axis:
        """Nothing later would notice a repeat that was left out here, so any length may need one."""
        are_open = not (isinstance(own.size, int) or isinstance(asked.size, int))
        return asked if are_open and not self._is_free(own.size) else self._common([own, asked])

    def _asked(self, scalar: Variable) -> _Axis:
        size = self._facts.size(scalar)
        return _Axis(self._facts.unknown() if size is None else self._facts.length(size), scalar)

    def _axes(self, x: Variable) -> list[_Axis]:
        return list(map(_Axis, self._facts.shape(x), self._facts.sizes_of(x)))

    def _common(self, axes: Sequence[_Axis]) -> _Axis:
        longer = [axis for axis in axes if axis.size != 1] or axes[:1]
        if fixed := [axis for axis in longer if isinstance(axis.size, int)]:
            return fixed[0]
        if derived := [axis for axis in longer if not self._is_free(axis.size)]:
            return derived[0]
        covers = {axis: self._covers.get(axis.size, frozenset([axis.size])) for axis in longer}
        every = frozenset().union(*covers.values())
        if whole := [axis for axis in longer if covers[axis] == every]:
            return whole[0]
        self._covers[size := self._facts.named(every)] = every
        scalars = [axis.scalar for axis in longer]
        return _Axis(size, reduce(maximum, scalars) * minimum(reduce(minimum, scalars), 1))

    def _is_free(self, size: Size) -> bool:
        return self._facts.sources(size) == {size}

    def _may_differ(self, old: Size, new: Size) -> bool:
        if old == new or isinstance(old, int):
            return old != new
        return self._is_free(old) and (self._is_free(new) or old not in self._facts.sources(new))

    def _stretched(
        self, x: Variable, wanted: Sequence[_Axis], differ: Callable[[Size, Size], bool]
    ) -> Variable:
        pairs = list(zip(self._axes(x), wanted, strict=True))
        if not (changed := [old.size for old, new in pairs if differ(old.size, new.size)]):
            return x
        axes = [new if differ(old.size, new.size) else old for old, new in pairs]
        repeat = alloc if all(isinstance(size, int) for size in changed) else stretch
        return self._facts.declare(repeat(x, [axis.scalar for axis in axes]), [axis.size for axis in axes])
