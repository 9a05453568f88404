"""Operands as row-major buffers, for code that has no prologue: a loop's body, or a user's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.graph.sizes import Size
from graphc.plan.expr import Buffer, Load, Store
from graphc.plan.index import flatten, probed
from graphc.plan.kernels import Map
from graphc.plan.loops import map_kernel
from graphc.plan.operands import Operand


class Stored(NamedTuple):
    buffer: Buffer
    start: Size
    stride: Size  # from one row to the next


def already_dense(x: Operand, by_rows: bool = False) -> Stored | None:
    """Where `x` lies, if that is in row-major order. With `by_rows`, only each `x[i]` has to be."""
    (axes, at), lead = probed(x.shape), int(by_rows)
    load = x.at(at)
    if not isinstance(load, Load) or load.guard:
        return None
    rest = load.address - flatten(at[lead:], x.shape[lead:])
    if not set(rest.terms) <= set(axes[:lead]):
        return None
    return Stored(load.buffer, rest.offset, sum(rest.terms.values()))


def dense_copy(x: Operand, buffer: Buffer, order: Sequence[int]) -> Map:
    """Writes `x` to the start of `buffer`, visiting its axes in `order`."""
    return map_kernel(x.shape, order, lambda at: [Store(buffer, flatten(at, x.shape), x.at(at))])
