"""Positions in tensors: sums of multiples of loop axes, with just enough algebra to cancel reshapes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from graphc.graph.sizes import Shape, Size, atomic, divide_exactly, equal, never_negative

Bounds: TypeAlias = tuple[Size, Size] | None  # least and greatest value, if known

_as_if_fixed = ContextVar("as_if_fixed", default=False)


@contextmanager
def as_if_fixed() -> Iterator[None]:
    """Inside, a division cancels wherever it would if every size were compiled in. That takes guards."""
    token = _as_if_fixed.set(True)
    try:
        yield
    finally:
        _as_if_fixed.reset(token)


def _quotient(size: Size, divisor: Size) -> Size | None:
    exact = divide_exactly(size, divisor)
    return size // divisor if exact is None and _as_if_fixed.get() and equal(size % divisor, 0) else exact


class Axis:
    """A loop variable, from 0 to below `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        self.name = name
        self.extent = extent
        self.axes = frozenset([self])
        self.bounds: Bounds = (0, extent - 1)

    @property
    def index(self) -> Index:
        return Index() if self.extent == 1 else Index({self: 1})


@dataclass(frozen=True)
class Division:
    """`of // by` or `of % by`. Wherever the result is used, `of` is not negative."""

    of: Index
    by: Size
    remainder: bool

    @property
    def axes(self) -> frozenset[Axis]:
        return self.of.axes

    @property
    def bounds(self) -> Bounds:
        if self.of.bounds is None or not never_negative(self.of.bounds[0]):
            return None
        if self.remainder:
            return 0, self.by - 1
        count = divide_exactly(self.of.bounds[1] + 1, self.by)
        return 0, self.of.bounds[1] // self.by if count is None else count - 1


@dataclass(frozen=True)
class Computed:
    """A position that comes from data: an integer expression that is known to be safe to index with."""

    value: Any  # an Expr; that module builds on this one
    bounds: Bounds = None

    @property
    def axes(self) -> frozenset[Axis]:
        axes: frozenset[Axis] = self.value.axes
        return axes


Term: TypeAlias = Axis | Division | Computed


class Index:
    """`offset + sum(term * factor)`. Terms keep the order they came in, so printed code is repeatable."""

    def __init__(self, terms: dict[Term, Size] | None = None, offset: Size = 0) -> None:
        self.terms = {term: factor for term, factor in (terms or {}).items() if factor != 0}
        self.offset = offset
        self._hash = hash((frozenset(self.terms.items()), offset))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.offset, self.terms) == (other.offset, other.terms)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(term.axes for term in self.terms))

    @cached_property
    def bounds(self) -> Bounds:
        low = high = self.offset
        for term, factor in self.terms.items():
            bounds, rising = term.bounds, never_negative(factor)
            if bounds is None or not (rising or never_negative(-factor)):
                return None
            low += factor * bounds[not rising]
            high += factor * bounds[rising]
        return low, high

    def at_least(self, low: Size) -> bool:
        return self.bounds is not None and never_negative(self.bounds[0] - low)

    def below(self, high: Size) -> bool:
        return self.bounds is not None and never_negative(high - 1 - self.bounds[1])

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Index(terms, self.offset + other.offset)

    def __mul__(self, factor: Size) -> Index:
        return Index({term: own * factor for term, own in self.terms.items()}, self.offset * factor)

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __divmod__(self, divisor: Size) -> tuple[Index, Index]:
        if equal(divisor, 0):
            return Index(), Index()  # a position in an empty tensor, which no loop reaches
        exact = {term: _quotient(factor, divisor) for term, factor in self.terms.items()}
        offset = _quotient(self.offset, divisor)
        whole = Index({term: factor for term, factor in exact.items() if factor is not None}, offset or 0)
        rest = self - whole * divisor
        bounds = rest.bounds if _as_if_fixed.get() else None
        if not (bounds[0] >= 0 if bounds else rest.at_least(0)):
            whole, rest = Index(), self
        elif bounds[1] < divisor if bounds else rest.below(divisor):
            return whole, rest
        elif not rest.terms:
            return whole + rest.offset // divisor, rest - rest.offset // divisor * divisor
        return whole + Index({Division(rest, divisor, False): 1}), Index({Division(rest, divisor, True): 1})

    def nested(self) -> Iterator[Index]:
        """This index, and every one that it divides."""
        yield self
        for term in self.terms:
            if isinstance(term, Division):
                yield from term.of.nested()


Position: TypeAlias = tuple[Index, ...]


def strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Element strides of a dense tensor whose axes lie in memory in `order`, outermost first."""
    result: list[Size] = [0] * len(shape)
    stride: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        result[axis] = stride
        stride = stride * atomic(shape[axis])
    return tuple(result)


def flatten(position: Sequence[Index], shape: Shape, order: Sequence[int] | None = None) -> Index:
    """The offset of `position` in a dense tensor."""
    steps = zip(position, strides(shape, order), strict=True)
    return recombined(sum((index * stride for index, stride in steps), Index()))


def recombined(flat: Index) -> Index:
    """`x // n * n + x % n` comes out as `x`."""
    while True:
        for term, factor in flat.terms.items():
            if isinstance(term, Division) and term.remainder:
                quotient = Division(term.of, term.by, False)
                if flat.terms.get(quotient) == factor * term.by:
                    flat = flat - Index({term: factor, quotient: factor * term.by}) + term.of * factor
                    break
        else:
            return flat


def row_major(axes: Sequence[Axis]) -> Index:
    """The offset in a buffer that has an element for each point of the loops over `axes`."""
    return flatten([axis.index for axis in axes], tuple(axis.extent for axis in axes))


def probed(shape: Shape) -> tuple[list[Axis], Position]:
    """A loop per axis, and the position that they are at: for asking where a tensor's elements lie."""
    axes = [Axis("probe", size) for size in shape]
    return axes, tuple(axis.index for axis in axes)


def unflatten(flat: Index, shape: Sequence[Size]) -> Position:
    """The row-major position that has offset `flat`."""
    position = [Index()] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in axes[:0:-1]:
        flat, position[axis] = divmod(flat, atomic(shape[axis]))
    if axes:
        position[axes[0]] = flat
    return tuple(position)
