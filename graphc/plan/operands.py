"""The two ends of a kernel: its operands, with their prologues, and its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from graphc.graph.sizes import Shape, Size
from graphc.graph.types import HALVES
from graphc.graph.variable import Variable
from graphc.ops.shape import DimShuffle
from graphc.plan.expr import Buffer, Call, Expr, Load, Named, Store, both, cast
from graphc.plan.index import Axis, Index, Position, flatten, probed
from graphc.plan.kernels import Kernel
from graphc.plan.loops import Probe, by_stride
from graphc.plan.substitution import substituted


@dataclass(frozen=True)
class Operand:
    """An input, whose elements are expressions: `x.at(position)` is a strided load, through its prologue."""

    variable: Variable
    shape: Shape
    order: Sequence[int]  # of its axes, outermost first, in which it is best visited
    size: Size | None  # its value, if it is arithmetic on shapes
    reader: Callable[[Variable, Position, Expr | None], Expr]
    guard: Expr | None

    def at(self, position: Sequence[Index] = (), when: Expr | None = None) -> Expr:
        """Where `when` is false the position may be out of range, and the result is not to be used."""
        clamped = tuple(
            Index() if size == 1 else index for index, size in zip(position, self.shape, strict=True)
        )
        return self.reader(self.variable, clamped, both(self.guard, when))

    def memory_order(self, default: Sequence[int] | None = None) -> list[int]:
        """Its axes that are longer than 1, from the longest stride to the shortest."""
        return Probe(self.shape, lambda at: [self.at(at)]).order(default or range(len(self.shape)))

    def untransposed(self) -> tuple[Variable, list[int]]:
        """What it is a transposition of, and which of its own axes each axis of that is."""
        x = self.variable
        op = x.owner.op if x.owner else None
        if x.owner and isinstance(op, DimShuffle) and len(op.kept) == x.ndim == x.owner.inputs[0].ndim:
            return x.owner.inputs[0], list(map(op.order.index, range(x.ndim)))
        return x, list(range(x.ndim))


def is_dense(access: Load | Store, at: Position, shape: Shape, order: Sequence[int] | None) -> bool:
    condition = access.guard if isinstance(access, Load) else access.when
    plain = access.buffer.aligned and not condition
    return plain and access.address == flatten(at, shape, order)


class BiasEpilogue(NamedTuple):
    """One that only stores densely, perhaps after adding a vector along the innermost axis."""

    result: Buffer
    bias: Buffer | None


@dataclass(frozen=True)
class Epilogue:
    """What becomes of a result: `body` holds all that was fused behind it, for the `totals` at `axes`.

    There is one total, but for sums that are taken together and for the cells of a pooling window.
    """

    axes: Sequence[Axis]
    totals: Sequence[Named]
    body: Sequence[Store]
    order: Sequence[int]  # of the axes, in which the plan would like them visited

    @classmethod
    def of(
        cls, write: Callable[..., Sequence[Store]], shape: Shape, order: Sequence[int], *dtypes: str
    ) -> Epilogue:
        (axes, at), totals = probed(shape), list(map(Named, dtypes))
        return cls(axes, totals, write(at, *totals), order)

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    @property
    def dtype(self) -> str:
        return self.totals[0].dtype

    @property
    def adds(self) -> bool:
        """Atomically, so the parts of a split-K need no combining."""
        return any(store.adds for store in self.body)

    def stores(self, at: Position, *values: Expr) -> list[Store]:
        totals = {total: cast(value, total.dtype) for total, value in zip(self.totals, values, strict=True)}
        return substituted(self.body, dict(zip(self.axes, at, strict=True)), totals)

    @cached_property
    def stored_order(self) -> list[int]:
        moving = by_stride(self.axes, self.body, self.order)
        return [axis for axis in self.order if axis not in moving] + moving

    def as_bias(self, order: Sequence[int]) -> BiasEpilogue | None:
        """If it is that simple, with the result in `order`."""
        at, inner, (store, *others) = tuple(axis.index for axis in self.axes), order[-1], self.body
        if others or not is_dense(store, at, self.shape, order):
            return None
        value = store.value
        if isinstance(value, Call) and value.function == "cast" and value.dtype in HALVES:
            (value,) = value.arguments
        match value:
            case Call(function="add", arguments=[Load() as load, x] | [x, Load() as load]) if (
                x in self.totals
            ):
                is_vector = is_dense(load, (at[inner],), (self.shape[inner],), None)
                return BiasEpilogue(store.buffer, load.buffer) if is_vector else None
        return BiasEpilogue(store.buffer, None) if value in self.totals else None


@dataclass(frozen=True)
class Pooling:
    """A convolution's epilogue for each window of its maps. If a method applies it, no map is stored."""

    window: tuple[int, ...]
    epilogue: Epilogue
    apart: Callable[[], Sequence[Kernel]]  # the same work, from stored maps


@dataclass(frozen=True)
class Sums:
    """Sums down a result's columns. Its epilogue holds a `Tally` into each of `buffers`."""

    buffers: Sequence[Buffer]
    tallies: Callable[
        [Mapping[Variable, Expr], Position], Sequence[Store]
    ]  # from what the epilogue has computed
    finish: Callable[..., Sequence[Store]]  # of a column and its totals
    apart: Callable[[], Sequence[Kernel]]  # the same work, from the stored result


Sequel: TypeAlias = Pooling | Sums
