"""Problems, which say what to compute; methods, which say how; and the one chooser between methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, Self

from graphc.graph.sizes import Shape, Size, Varying, atomic, equal
from graphc.graph.tape import nearby_values
from graphc.graph.types import FLOATS
from graphc.graph.variable import Variable
from graphc.ops.conv import Geometry
from graphc.plan.expr import Buffer, Expr, Write, call
from graphc.plan.expr import Literal as Number
from graphc.plan.index import Axis, Position
from graphc.plan.kernels import Kernel, LoopKernel
from graphc.plan.layout import channels_last
from graphc.plan.loops import Parallelism
from graphc.plan.operands import Epilogue, Operand, Sequel


class Copy(NamedTuple):
    """An operand in the form that a method needs."""

    buffer: Buffer
    source: Variable | None  # the leaf that it is made from, if from one alone and by moving elements
    write: Write  # of an element of that leaf


Copies = dict[Hashable, Copy]  # of operands, which later problems of the same segment or loop body may use


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The shape and the dtype are those of its result."""

    epilogue: Epilogue
    parallelism: Parallelism
    sequel: Sequel | None = None

    @property
    def shape(self) -> Shape:
        return self.epilogue.shape

    @property
    def dtype(self) -> str:
        return self.epilogue.dtype

    def storing(self, write: Write, shape: Shape | None = None) -> Self:
        """The same problem, with another epilogue and no sequel."""
        shape = self.shape if shape is None else shape
        return replace(self, epilogue=Epilogue.of(write, shape, self.epilogue.order, self.dtype), sequel=None)


@dataclass(frozen=True, kw_only=True)
class ReductionProblem(Problem):
    """The terms at each position in `extents`, each combined over `axes`."""

    terms: Callable[[Position], Sequence[Expr]]
    extents: Shape
    order: Sequence[int]  # in which to visit them, if memory does not say
    axes: Sequence[int]
    combine: str

    @property
    def rounds(self) -> bool:
        """Whether the order of its terms changes the bits."""
        return self.dtype in FLOATS and self.combine in ("add", "mul")


@dataclass(frozen=True, kw_only=True)
class RunningProblem(Problem):
    """At each position, the terms up to there along `axis`, combined."""

    term: Callable[[Position], Expr]
    order: Sequence[int]  # in which to visit the terms
    axis: int
    combine: str

    @property
    def length(self) -> Size:
        return self.shape[self.axis]

    @property
    def may_overflow(self) -> bool:
        """Whether a part of a line could, where no run from the line's start does."""
        return self.combine == "mul" and self.dtype in FLOATS


@dataclass(frozen=True, kw_only=True)
class ScatterProblem(Problem):
    """`table`, where the row at each entry's `target` has taken, or added, that entry's row of `values`."""

    table: Operand
    values: Operand
    entries: Shape  # the leading axes of the values
    targets: Shape  # those of the table
    target: Callable[[Position], Position]  # in range, whatever the indices are
    add: bool
    wide_dtype: str  # for very many terms
    in_place: bool  # the result already holds the table

    @property
    def columns(self) -> Shape:
        return self.shape[len(self.targets) :]


@dataclass(frozen=True, kw_only=True)
class SortProblem(Problem):
    """The positions that put `axis` in ascending order; only the first, if the result is shorter."""

    operand: Operand
    axis: int


@dataclass(frozen=True, kw_only=True)
class ProductProblem(Problem):
    name: str
    left: Operand
    right: Operand
    copies: Copies
    unchanging: Sequence[bool] = ()  # whether each operand is mostly the same from call to call
    in_loop: bool = False

    @property
    def result_order(self) -> tuple[int, ...]:
        """The order of axes that comes naturally."""
        return tuple(range(len(self.shape)))


@dataclass(frozen=True, kw_only=True)
class GemmProblem(ProductProblem):
    """`left @ right`, over any leading axes."""


@dataclass(frozen=True, kw_only=True)
class ConvProblem(ProductProblem):
    """The operands are (images, filters), (filters, maps) and (images, maps) for the three kinds."""

    kind: Literal["forward", "images", "weights"]
    geometry: Geometry

    @property
    def kernel(self) -> Shape:
        return {"forward": self.right.shape, "images": self.left.shape, "weights": self.shape}[self.kind][2:]

    @property
    def has_unchanging_filters(self) -> bool:
        return self.kind != "weights" and any(self.unchanging[self.kind == "forward" :][:1])

    @property
    def windowed(self) -> Operand:
        """The operand that a window slides over."""
        return self.right if self.kind == "images" else self.left

    @property
    def result_order(self) -> tuple[int, ...]:
        return channels_last(len(self.shape))


class Formula(NamedTuple):
    """What becomes of an element at a position among attention's scores, and what of its gradient."""

    value: Callable[[Position, Expr], Expr]
    slope: Callable[[Position, Expr], Expr]
    may_mask: bool


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    """`weights(softmax(scores(q @ k.T))) @ v`. The other results are each query's top score and sum."""

    q: Operand
    k: Operand
    v: Operand
    scores: Formula
    weights: Formula
    others: tuple[Epilogue, Epilogue]

    def ceiling(self, at: Position) -> Expr | None:
        """No score is above it, if it is not NaN. There is none without a mask.

        A score that is -inf for a product of 0 is so for any. One that is a number for NaN is constant.
        """
        if not self.scores.may_mask:
            return None
        of_zero, of_nan = (self.scores.value(at, Number(self.dtype, x)) for x in (0, math.nan))
        return call("switch", call("eq", of_zero, Number(self.dtype, -math.inf)), of_zero, of_nan)


@dataclass(frozen=True, kw_only=True)
class AttentionGradProblem(AttentionProblem):
    """The result is q's gradient, and the others are those of k and v."""

    g: Operand
    top: Operand
    total: Operand
    mean_slope: Operand


class Method(NamedTuple):
    name: str
    kernels: Callable[[], Sequence[Kernel] | None]  # None if it turns out not to apply
    suits: Size = 1  # its cost rule: 1 at sizes for which it beats the methods listed after it, else 0


class Backend(Protocol):
    """All that planning knows of a device."""

    @property
    def parallelism(self) -> Parallelism: ...

    def methods(self, problem: Problem) -> Iterable[Method]:
        """In order of preference. The last must always suit."""


def _is_sampled(size: Size) -> bool:
    return isinstance(size, Varying) and bool(size.family and size.family.samples)


def choose(methods: Iterable[Method]) -> list[Kernel]:
    """The kernels of the first method that suits.

    Which one that is may depend on sizes that vary. Then each that wins at nearby sizes is planned, inside a
    loop of one step or none. So the choice follows from a call's sizes alone, and crossing from one method
    to another costs no compilation.

    A guard keeps out the sizes at which another would win. A family with samples has none for that: a method
    that wins at no sample leaves its sizes to those after it.
    """
    chosen: list[tuple[Size, Sequence[Kernel]]] = []
    is_open: Size = 1
    for method in methods:
        wins = atomic(is_open * method.suits)
        if _is_sampled(wins):
            if isinstance(method.suits, Varying) and nearby_values(wins) == {0}:
                continue
        elif nearby_values(wins) == {0} and equal(wins, 0):
            continue
        if (kernels := method.kernels()) is None:
            continue
        chosen.append((wins, kernels))
        is_open = atomic(is_open - wins)
        if not _is_sampled(is_open) and nearby_values(is_open) == {0} and equal(is_open, 0):
            break
    equal(is_open, 0)  # for its guard: no call is left without a method
    if len(chosen) == 1:
        return list(chosen[0][1])
    return [LoopKernel(Axis("step", wins), [], own, None) for wins, own in chosen]
