"""Which sizes of a range no Program serves yet.

They are kept as boxes. A Program's guards are run on whole boxes by interval arithmetic, and a box that they
cut is split until each part passes or fails. So every size is accounted for, and few are visited.
"""

from __future__ import annotations

import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphc.graph import sizes, tape
from graphc.graph.tape import Instruction
from graphc.graph.traversal import postorder
from graphc.graph.types import Array

_MOST_BOXES = 2**22
_AT_ONCE = 2**12  # boxes
_NEAR = 4  # instructions
_FEW = 6  # conditions

# The least and the most in each box. Floats do not overflow, and are exact for any size that fits in memory.
Interval: TypeAlias = tuple[Any, Any]
Test: TypeAlias = tuple[Any, int, int]  # a comparison of two registers


class TooManyBoxes(Exception):
    pass


class Varies(NamedTuple):
    """In place of a free size: the axis of the boxes that it comes from."""

    number: int


class Gaps:
    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._boxes = np.array(ranges, "float64").reshape(1, len(ranges), 2)

    def __bool__(self) -> bool:
        return bool(len(self._boxes))

    def __contains__(self, point: Sequence[int]) -> bool:
        return bool(((self._boxes[..., 0] <= point) & (point <= self._boxes[..., 1])).all(axis=1).any())

    def sample(self) -> tuple[int, ...]:
        """The middle of the largest, on a logarithmic scale, as a Program serves sizes around its own."""
        widths = np.log((self._boxes[..., 1] + 2) / (self._boxes[..., 0] + 1))
        box = self._boxes[widths.prod(axis=1).argmax()]
        return tuple(map(int, _middle(box[:, 0], box[:, 1])))

    def remove(self, code: Sequence[Instruction], free: Sequence[int | Varies]) -> None:
        """Take out the sizes that `code` binds. `free` gives its first registers."""
        guards, kept, visited = _Guards(code, free), [self._boxes[:0]], 0
        waiting = [(self._boxes, guards.tests)]
        while waiting:
            boxes, tests = waiting.pop()
            if len(boxes) > _AT_ONCE:
                waiting += [(half, tests) for half in np.array_split(boxes, 2)]
                continue
            if (visited := visited + len(boxes)) > _MOST_BOXES:
                raise TooManyBoxes
            fails, axis, undecided = guards.judge(boxes, tests)
            kept.append(boxes[fails])
            if (is_cut := ~fails & (axis >= 0)).any():
                waiting.append((_halves(boxes[is_cut], axis[is_cut]), undecided))
        self._boxes = np.concatenate(kept)


def _middle(least: Array, most: Array) -> Array:
    middle: Array = np.floor(np.sqrt((least + 1) * (most + 1))) - 1
    return np.clip(middle, least, np.maximum(least, most - 1))


def _halves(boxes: Array, axis: Array) -> Array:
    rows, lower, upper = np.arange(len(boxes)), boxes.copy(), boxes.copy()
    lower[rows, axis, 1] = _middle(boxes[rows, axis, 0], boxes[rows, axis, 1])
    upper[rows, axis, 0] = lower[rows, axis, 1] + 1
    return np.concatenate([lower, upper])


class _Conditions:
    """The registers that follow from a few conditions alone, such as which method wins.

    Their values have holes that an interval cannot show, so each case is tried.
    """

    def __init__(self, code: Sequence[Instruction], first: int) -> None:
        self._code = dict(enumerate(code, first))
        self._of: dict[int, frozenset[int]] = {}
        for register, (formula, operands) in self._code.items():
            if not formula:
                self._of[register] = frozenset()
            elif formula in (operator.add, operator.mul, sizes.below) and self._of.keys() >= set(operands):
                self._of[register] = self._of[operands[0]] | self._of[operands[1]]
            elif formula is sizes.below:
                self._of[register] = frozenset([register])

    def always(self, test: Callable[[int, int], bool], left: int, right: int) -> bool:
        if not self._of.keys() >= {left, right} or len(own := self._of[left] | self._of[right]) > _FEW:
            return False
        between = [n for n, of in self._of.items() if of <= own and n not in own and n <= max(left, right)]
        for case in itertools.product((0, 1), repeat=len(own)):
            values = dict(zip(own, case, strict=True))
            for n in between:
                formula, operands = self._code[n]
                values[n] = formula(*(values[x] for x in operands)) if formula else operands[0]
            if not test(values[left], values[right]):
                return False
        return True


class _Guards:
    """The instructions of `bind` that can refuse, with those that they need."""

    def __init__(self, code: Sequence[Instruction], free: Sequence[int | Varies]) -> None:
        self._free = free
        # The axes of the boxes that each register depends on.
        self._axes = [frozenset([size.number] if isinstance(size, Varies) else []) for size in free]
        zero, tests = -1, list[Test]()
        for formula, operands in code:
            self._axes.append(frozenset().union(*(self._axes[n] for n in operands if formula)))
            if formula in _TESTS:
                tests.append((formula, operands[0], operands[1]))
            elif formula is operator.floordiv:
                tests.append((operator.ne, operands[1], zero))
            elif formula is math.gcd:
                tests += [(operator.ge, n, zero) for n in operands]
        conditions = _Conditions(code, len(free))
        self.tests = tuple(test for test in dict.fromkeys(tests) if not conditions.always(*test))
        self._code = dict(enumerate(code, len(free)))
        self._terms = {n: own for n, own in self._code.items() if own.formula in (operator.add, operator.mul)}
        self._constants = {n: own.operands[0] for n, own in self._code.items() if not own.formula}
        self._needed_by, self._shared = cache(self._needed), cache(self._shared_by)

    def _needed(self, tests: Sequence[Test]) -> list[int]:
        def operands(register: int) -> list[int]:
            formula, own = self._code[register]
            return [n for n in own if formula and n in self._code]

        return sorted(postorder([n for _, *pair in tests for n in pair if n in self._code], operands))

    def _shared_by(self, total: int) -> tuple[int, list[int]] | None:
        """A register on both sides of a sum or quotient that is monotonic in it.

        Such is `b` in `b + c * (a - b)`, and in `(a + b - 1) // b` if it is positive. With it come
        the instructions between the two. Taking each side's extremes apart would lose too much.
        """
        formula, (first, second) = self._code[total]
        is_sum = formula is operator.add
        left, right = self._below(first, _NEAR), self._below(second, _NEAR * is_sum)
        if not (common := left & right - self._constants.keys()):
            return None
        degrees = {(shared := max(common)): 1}
        for n in sorted(n for n in {*left, *right, total} if n > shared and n in self._terms):
            formula, operands = self._terms[n]
            if degree := (max if formula is operator.add else sum)([degrees.get(x, 0) for x in operands]):
                degrees[n] = degree
        is_linear = degrees.get(total if is_sum else first) == 1
        return (shared, list(degrees | {total: 1})[1:]) if is_linear else None

    def _below(self, register: int, depth: int) -> set[int]:
        operands = self._terms[register].operands if depth and register in self._terms else ()
        return {register}.union(*(self._below(n, depth - 1) for n in operands))

    def _interval(self, register: int, values: dict[int, Interval]) -> Interval:
        formula, (left, right) = self._code[register]
        if formula is operator.add and (shared := self._shared(register)):
            return self._at_ends(values, *shared)
        least, most = plain = _RULES[formula](values[left], values[right])
        if formula is not operator.floordiv:
            return plain
        if shared := self._shared(register):
            least, most = (
                np.where(values[right][0] > 0, *pair)
                for pair in zip(self._at_ends(values, *shared), plain, strict=True)
            )
        if (divisor := self._code.get(right)) and divisor.formula is math.gcd and left in divisor.operands:
            least = np.where(values[left][0] > 0, np.maximum(1, least), least)
        return least, most

    def _at_ends(self, values: dict[int, Interval], shared: int, between: Sequence[int]) -> Interval:
        ends = []
        for end in values[shared]:
            own = {shared: (end, end)}
            for n in between:
                formula, operands = self._code[n]
                own[n] = _RULES[formula](*(own.get(x) or values[x] for x in operands))
            ends.append(own[between[-1]])
        return np.minimum(ends[0][0], ends[1][0]), np.maximum(ends[0][1], ends[1][1])

    def judge(self, boxes: Array, tests: Sequence[Test]) -> tuple[Array, Array, tuple[Test, ...]]:
        """Whether all of each box fails; the axis to split it along, or -1; and the tests that are left."""
        values: dict[int, Interval] = {-1: (np.float64(0),) * 2}
        for n, size in enumerate(self._free):
            values[n] = (
                tuple(boxes[:, size.number].T) if isinstance(size, Varies) else (np.float64(size),) * 2
            )
        with np.errstate(all="ignore"):
            for register in self._needed_by(tests):
                formula, operands = self._code[register]
                if not formula:
                    values[register] = (np.float64(operands[0]),) * 2
                elif formula is sizes.times_float:
                    (factor,) = struct.unpack("d", struct.pack("q", self._constants[operands[1]]))
                    values[register] = tuple(np.floor(_product(values[operands[0]], (factor, factor))))
                else:
                    values[register] = self._interval(register, values)
        fails, axis = np.zeros(len(boxes), bool), np.full(len(boxes), -1)
        widths = (boxes[..., 1] + 1) / (boxes[..., 0] + 1)
        holds = []
        for test, left, right in tests:
            always, sometimes = _TESTS[test](values[left], values[right])
            fails |= ~sometimes
            holds.append(always)
            if (is_open := sometimes & ~always & (axis < 0)).any():
                own = np.array(sorted(self._axes[left] | (self._axes[right] if right >= 0 else set())), int)
                axis[is_open] = own[widths[is_open][:, own].argmax(axis=1)]
        return fails, axis, tuple(t for t, own in zip(tests, holds, strict=True) if not (own | fails).all())


def _less(a: Interval, b: Interval) -> Interval:
    return a[1] < b[0], a[0] < b[1]


def _equal(a: Interval, b: Interval) -> Interval:
    return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def _negated(truth: Interval) -> Interval:
    return ~truth[1], ~truth[0]


def _extremes(formula: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    corners = [formula(x, y) for x in a for y in b]
    return reduce(np.minimum, corners), reduce(np.maximum, corners)


def _sum(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def _product(a: Interval, b: Interval) -> Interval:
    return _extremes(operator.mul, a, b)


def _quotient(a: Interval, b: Interval) -> Interval:
    has_zero, largest = (b[0] <= 0) & (b[1] >= 0), np.maximum(abs(a[0]), abs(a[1]))
    least, most = _extremes(np.floor_divide, a, b)
    return np.where(has_zero, -largest, least), np.where(has_zero, largest, most)


def _divisor(formula: Callable[[Any, Any], Any]) -> Callable[[Interval, Interval], Interval]:
    """For a formula that is not monotonic. Of positive operands it is from 1 to the smaller."""

    def rule(a: Interval, b: Interval) -> Interval:
        a_least, a_most, b_least, b_most = np.broadcast_arrays(*a, *b)
        a_bound, b_bound = np.where(a_least > 0, a_most, np.inf), np.where(b_least > 0, b_most, np.inf)
        most = np.array(np.minimum(np.minimum(a_bound, b_bound), np.maximum(1, np.maximum(a_most, b_most))))
        least = np.array((a_least > 0) | (b_least > 0), "float64")
        at = (a_least == a_most) & (b_least == b_most)
        least[at] = most[at] = formula(a_least[at].astype("int64"), b_least[at].astype("int64"))
        return least, most

    return rule


def _divisor_up_to(count: Array, most: Array) -> Array:
    found = np.maximum(1, np.minimum(count, most))
    waiting = np.flatnonzero(count % found)
    while waiting.size:
        found[waiting] -= 1
        waiting = waiting[count[waiting] % found[waiting] > 0]
    return found


# Each gives whether the test holds in all of a box, and whether it may hold anywhere in it.
_TESTS: dict[Any, Callable[[Interval, Interval], Interval]] = {
    operator.eq: _equal,
    operator.ne: lambda a, b: _negated(_equal(a, b)),
    operator.lt: _less,
    operator.ge: lambda a, b: _negated(_less(a, b)),
}
_RULES: dict[Any, Callable[[Interval, Interval], Interval]] = {
    operator.add: _sum,
    tape.wrapping_add: _sum,
    operator.mul: _product,
    tape.wrapping_mul: _product,
    operator.floordiv: _quotient,
    min: lambda a, b: (np.minimum(a[0], b[0]), np.minimum(a[1], b[1])),
    max: lambda a, b: (np.maximum(a[0], b[0]), np.maximum(a[1], b[1])),
    sizes.below: lambda a, b: tuple(1.0 * truth for truth in _less(a, b)),
    math.gcd: _divisor(np.gcd),
    sizes.divisor_up_to: _divisor(_divisor_up_to),
}
