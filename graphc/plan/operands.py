"""The two ends of a kernel: its operands, with their prologues, and its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from graphc.graph.sizes import Shape, Size
from graphc.graph.variable import Variable
from graphc.ops.shape import DimShuffle
from graphc.plan.expr import Buffer, Call, Expr, Literal, Load, Named, Store, Write, both
from graphc.plan.index import Index, Position, flatten, probed
from graphc.plan.loops import Probe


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
    plain = access.buffer.aligned and access.buffer.dtype == "float32" and not condition
    return plain and access.address == flatten(at, shape, order)


class BiasEpilogue(NamedTuple):
    """One that only stores densely, perhaps after adding a vector along the innermost axis."""

    result: Buffer
    bias: Buffer | None


@dataclass(frozen=True)
class Epilogue:
    """What becomes of each element of a result: all the ops that were fused behind it, and their stores."""

    stores: Write
    shape: Shape
    order: Sequence[int]  # of the axes, in which the plan would like them visited
    dtype: str
    adds: bool = False  # atomically, so the parts of a split-K need no combining

    @cached_property
    def stored_order(self) -> list[int]:
        probe = Probe(self.shape, lambda at: self.stores(at, Literal(self.dtype, 0)))
        moving = probe.order(self.order, Store)
        return [axis for axis in self.order if axis not in moving] + moving

    def as_bias(self, order: Sequence[int]) -> BiasEpilogue | None:
        """If it is that simple, with the result in `order`."""
        (_, at), total, inner = probed(self.shape), Named(self.dtype), order[-1]
        store, *others = self.stores(at, total)
        if others or not is_dense(store, at, self.shape, order):
            return None
        match store.value:
            case Call(function="add", arguments=[Load() as load, x] | [x, Load() as load]) if x is total:
                is_vector = is_dense(load, (at[inner],), (self.shape[inner],), None)
                return BiasEpilogue(store.buffer, load.buffer) if is_vector else None
        return BiasEpilogue(store.buffer, None) if store.value is total else None
