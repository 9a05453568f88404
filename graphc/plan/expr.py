"""Scalar expressions over indices. Every fused op becomes one, and one printer makes C or CUDA of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.sizes import Size, atomic, product
from graphc.graph.traversal import postorder
from graphc.graph.types import FLOATS, HALVES, converted, itemsize
from graphc.ops.elemwise import scalar_op
from graphc.plan.index import Axis, Computed, Index, Position, unflatten

_MOST_UNROLLED = 16


@dataclass(eq=False)
class Buffer:
    """A run of memory. The plan decides where it lies; kernels only take a pointer to it."""

    dtype: str
    count: Size
    aligned: bool = True  # to 16 bytes. A loop's view of a row may not be.
    on_lines: bool = False  # it starts on a line of the cache, as a step's own scratch does

    @property
    def nbytes(self) -> Size:
        return self.count * itemsize(self.dtype)


@dataclass(frozen=True)
class Span:
    """A loop in two levels: `inner` runs over neighbouring addresses, and `outer` over all the rest."""

    outer: tuple[Axis, ...]
    inner: Axis

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.outer, self.inner)

    @property
    def size(self) -> Size:
        return product(axis.extent for axis in self.axes)


@dataclass(eq=False)
class Expr:
    dtype: str
    axes: frozenset[Axis] = field(init=False)  # the loop variables that it depends on

    def __post_init__(self) -> None:
        parts: list[Expr | Index] = [*self.operands(), *self.indices()]
        self.axes = frozenset().union(*(part.axes for part in parts))

    def operands(self) -> Sequence[Expr]:
        return ()

    def indices(self) -> Sequence[Index]:
        return ()

    def __add__(self, other: Expr) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Expr) -> Expr:
        return call("sub", self, other)

    def __mul__(self, other: Expr) -> Expr:
        return call("mul", self, other)

    def __truediv__(self, other: Expr) -> Expr:
        return call("true_div", self, other)


@dataclass(eq=False)
class Literal(Expr):
    value: Any


@dataclass(eq=False)
class Named(Expr):
    """A value that the kernel's template computes. It has an axis so that it is scoped like a loop's."""

    def __post_init__(self) -> None:
        self.axis = Axis("named", 0)
        self.axes = self.axis.axes


@dataclass(eq=False)
class IndexValue(Expr):
    index: Index

    def indices(self) -> Sequence[Index]:
        return [self.index]


@dataclass(eq=False)
class NotNegative(IndexValue):
    """Whether the index is at least zero."""


@dataclass(eq=False)
class Load(Expr):
    """`buffer[address]`; or zero, with no access to memory, where `guard` is false."""

    buffer: Buffer
    address: Index
    guard: Expr | None = None

    def operands(self) -> Sequence[Expr]:
        return [self.guard] if self.guard else []

    def indices(self) -> Sequence[Index]:
        return [self.address]


@dataclass(eq=False)
class Call(Expr):
    """A function of `graphc.ops.scalar`, on arguments that already have its working dtypes.

    Or else "cast", or one that only kernels use, such as "multiply_add" (see `backends/spelling.py`).
    """

    function: str
    arguments: Sequence[Expr]

    def operands(self) -> Sequence[Expr]:
        return self.arguments


@dataclass(eq=False)
class Fold(Expr):
    """`body` combined over the flat positions [start, stop) of `span`.

    With `row`, the axes that a `Rows` kernel loops over, the work is spread over vector lanes or threads.
    Without, it is a plain loop.
    """

    combine: str
    body: Expr
    span: Span
    start: Index
    stop: Index
    row: Sequence[Axis] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = self.axes.difference(self.span.axes).union(self.row or ())

    def operands(self) -> Sequence[Expr]:
        return [self.body]

    def indices(self) -> Sequence[Index]:
        return [self.start, self.stop]


@dataclass(eq=False)
class Bisect(Fold):
    """The first position in [start, stop) where `body` is false, or `stop`. It is true before that only."""


@dataclass(eq=False)
class Store:
    """`buffer[address] = value`, if `when` holds."""

    buffer: Buffer
    address: Index
    value: Expr
    when: Expr | None = None
    adds: bool = False  # atomically, to what is there

    def operands(self) -> Sequence[Expr]:
        return [self.value, self.when] if self.when else [self.value]

    def indices(self) -> Sequence[Index]:
        return [self.address]


@dataclass(eq=False)
class Tally(Store):
    """Adds `value` to a sum that many points share. `methods/sequels.py` fixes the order of the terms."""


Read: TypeAlias = Callable[[Position], Expr]
Write: TypeAlias = Callable[[Position, Expr], Sequence[Store]]


def parts(item: Expr | Store) -> Iterator[Expr]:
    """The expressions directly under `item`, with those that its indices are computed from."""
    yield from item.operands()
    for index in item.indices():
        yield from (t.value for part in index.nested() for t in part.terms if isinstance(t, Computed))


def walk(roots: Iterable[Expr | Store]) -> list[Expr | Store]:
    return postorder(roots, parts)


def cast(x: Expr, dtype: str) -> Expr:
    """A half is converted only from and to float32."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Literal) and dtype not in HALVES:
        source = DTYPE_TABLE[x.dtype].compute
        with np.errstate(all="ignore"):
            return Literal(dtype, converted(np.array(x.value, source), dtype).item())
    if (half := as_half(x)) and half.dtype == dtype:
        return half
    if (x.dtype in HALVES or dtype in HALVES) and "float32" not in (x.dtype, dtype):
        x = cast(x, "float32")
    return Call(dtype, "cast", [x])


def as_half(x: Expr) -> Expr | None:
    """The half that `x` was widened from, if any."""
    is_widened = isinstance(x, Call) and x.function == "cast" and x.arguments[0].dtype in HALVES
    return x.operands()[0] if is_widened else None


def call(function: str, *arguments: Expr) -> Expr:
    working, result = scalar_op(function).signature(*(x.dtype for x in arguments))
    if function == "switch" or working[-1] not in HALVES:
        return Call(result, function, list(map(cast, arguments, working)))
    return cast(call(function, *(cast(x, "float32") for x in arguments)), result)


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    """`a * b + c` in float32, with one rounding where the processor can."""
    return Call(a.dtype, "multiply_add", [a, b, c])


def exp_negative(x: Expr) -> Expr:
    """`exp` of a float that the caller knows not to be positive."""
    return Call(x.dtype, "exp_negative", [x])


def integer(value: Index | Size) -> Expr:
    index = Index() + value
    fixed = not index.terms and isinstance(index.offset, int)
    return Literal("int64", index.offset) if fixed else IndexValue("int64", index)


def as_index(value: Expr, extent: Size | None = None) -> Index:
    """An expression as a position. With `extent`, the caller promises that it lies in [0, extent)."""
    if isinstance(value, Literal):
        return Index(offset=int(value.value))
    return Index({Computed(value, None if extent is None else (0, extent - 1)): 1})


def both(*conditions: Expr | None) -> Expr | None:
    """The conjunction, where None stands for a condition that always holds."""
    given = [condition for condition in conditions if condition]
    return reduce(lambda a, b: call("and", a, b), given) if given else None


def in_range(index: Index, extent: Size, low: bool = True, high: bool = True) -> Expr | None:
    """Whether `0 <= index < extent`, testing only the sides that are asked for and can fail."""
    return both(
        NotNegative("bool", index) if low and not index.at_least(0) else None,
        NotNegative("bool", index * -1 + (extent - 1)) if high and not index.below(extent) else None,
    )


def in_each_lane(condition: Expr | None, lanes: Axis) -> Expr | None:
    """The same condition. GCC 12 leaves a loop scalar if it selects on one that all lanes share."""
    return condition and in_range(
        lanes.index - as_index(where(condition, integer(lanes.extent))), 0, low=False
    )


def nearest(index: Index, size: Size, inside: Expr | None) -> Index:
    """The nearest position in the axis. Loads from it need no guard, which keeps them vectorisable."""
    return as_index(call("clip", integer(index), integer(0), integer(size - 1)), size) if inside else index


def where(condition: Expr | None, value: Expr, otherwise: Expr | None = None) -> Expr:
    """`value` where the condition holds, else `otherwise`, which defaults to zero."""
    if condition is None:
        return value
    return call("switch", condition, value, otherwise or Literal(value.dtype, 0))


def neutral(combine: str, dtype: str) -> Literal:
    """The value that a fold starts from."""
    if combine not in ("maximum", "minimum"):
        return Literal(dtype, int(combine in ("mul", "and")))
    if dtype in FLOATS:
        lowest, highest = -np.inf, np.inf
    elif dtype == "bool":
        lowest, highest = 0, 1
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return Literal(dtype, highest if combine == "minimum" else lowest)


def fold(combine: str, body: Expr, span: Span, row: Sequence[Axis] | None = None) -> Fold:
    return Fold(body.dtype, combine, body, span, Index(), Index(offset=span.size), row)


def bisect(extent: Size, start: Index, stop: Index, before: Callable[[Index], Expr]) -> Expr:
    """The first position in [start, stop), a part of [0, extent), that `before` denies."""
    axis = Axis("probe", extent)
    return Bisect("int64", "", before(axis.index), Span((), axis), start, stop, None)


def fold_window(combine: str, shape: Sequence[int], body: Callable[[Position], Expr]) -> Expr:
    """`body` combined over a window. A small one is written out, so that the loop around it vectorises."""
    if int(product(shape)) <= _MOST_UNROLLED:
        cells = (body(tuple(Index(offset=i) for i in cell)) for cell in np.ndindex(*shape))
        return reduce(lambda a, b: call(combine, a, b), cells)
    cell, position = flat_axis("cell", shape)
    return fold(combine, body(position), Span((), cell))


def flat_axis(name: str, shape: Sequence[Size]) -> tuple[Axis, Position]:
    """One loop over all of `shape`, and the position that it is at."""
    axis = Axis(name, product(map(atomic, shape)))
    return axis, unflatten(axis.index, shape)
