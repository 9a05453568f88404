"""Sorting on the CPU: a line at a time in each task, by the bytes of its keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.graph.sizes import Size, ceil_div, minimum, product
from graphc.graph.types import itemsize
from graphc.plan.expr import Buffer, Expr, Named, Store
from graphc.plan.index import Axis, probed
from graphc.plan.kernels import Kernel, Native
from graphc.plan.problems import SortProblem

_LEAST_TASK = 2048  # elements


@dataclass(frozen=True)
class RadixSort(Native):
    """At each `place` in a line's ascending order, `stores` of the `position` along it that comes there."""

    lines: Sequence[Axis]
    along: Axis
    value: Expr
    place: Axis
    position: Named
    stores: Sequence[Store]
    tasks: Size
    keys: Buffer  # a line for each task
    entries: Buffer  # two lines for each task

    @property
    def axes(self) -> Sequence[Axis]:
        return *self.lines, self.place


def by_radix(problem: SortProblem, threads: int) -> list[Kernel] | None:
    x, axis, epilogue = problem.operand, problem.axis, problem.epilogue
    if x.shape[axis] >= 2**32:  # a position shares a word with half of a key
        return None
    axes, at = probed(x.shape)
    lines, along = [axes[own] for own in x.order if own != axis], axes[axis]
    place, position = Axis("place", problem.shape[axis]), Named("int64")
    count = product(line.extent for line in lines)
    tasks = minimum(minimum(count, 2 * threads), ceil_div(count * along.extent, _LEAST_TASK))
    keys = Buffer("uint64" if itemsize(x.variable.dtype) == 8 else "uint32", tasks * along.extent)
    stores = epilogue.stores((*at[:axis], place.index, *at[axis + 1 :]), position)
    entries = Buffer("uint64", 2 * keys.count)
    return [RadixSort(lines, along, x.at(at), place, position, stores, tasks, keys, entries)]
