"""Running neighbouring kernels a band of rows at a time.

Layer norm makes three passes over each row. If a task takes a few rows through all three, they are read
from memory once, and no thread waits in between. Nothing is compiled for this: a kernel can do any equal
share of its loop, so it is enough to know that a share touches only the same share of each buffer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from graphc.backends.script import Banded, Item, Launch, Repeat, Shares
from graphc.graph.sizes import (
    Size,
    ceil_div,
    equal,
    gcd,
    hint,
    is_below,
    is_zero,
    largest_divisor,
    maximum,
    minimum,
    select,
)
from graphc.plan.expr import Load, Store, walk
from graphc.plan.index import Axis

_BAND = 16384  # points, so that a band stays in the second-level cache
# All buffers of a run are alive together, so a long run of large ones would cost memory.
_LONGEST, _MOST_POINTS = 16, 2**25


def shares(axes: Sequence[Axis], stores: Sequence[Store], points: Size, task_points: int) -> Shares | None:
    """For a kernel whose tasks divide the loop over `axes` evenly."""
    if not (lead := next((axis for axis in axes if axis.extent != 1), None)):
        return None

    def is_own(access: Load | Store) -> bool:
        pitch = access.address.terms.get(lead, 0)
        rest = access.address - lead.index * pitch
        covered, count = pitch * lead.extent, access.buffer.count
        # To count as stray is safe at any size, so that answer needs no guard.
        return (
            rest.at_least(0) and rest.below(pitch) and hint(covered) == hint(count) and equal(covered, count)
        )

    accesses = [item for item in walk(stores) if isinstance(item, Load | Store)]
    stray = frozenset(access.buffer for access in accesses if not is_own(access))
    return Shares(lead.extent, points, task_points, frozenset(store.buffer for store in stores), stray)


def banded(script: Sequence[Item], threads: int) -> Iterator[Item]:
    run: list[Launch] = []
    for item in script:
        if isinstance(item, Launch) and _can_join([*run, item]) and _bands([*run, item], threads) != 0:
            run.append(item)
            continue
        yield from _joined(run, threads)
        run = [item] if isinstance(item, Launch) else []
        if not run:
            yield replace(item, body=list(banded(item.body, threads))) if isinstance(item, Repeat) else item
    yield from _joined(run, threads)


def _joined(run: Sequence[Launch], threads: int) -> Sequence[Item]:
    return [Banded(run, _bands(run, threads))] if len(run) > 1 else run


def _can_join(run: Sequence[Launch]) -> bool:
    parts = [launch.shares for launch in run if launch.shares]
    if (
        len(parts) < len(run)
        or len(run) > _LONGEST
        or sum(hint(part.points) for part in parts) > _MOST_POINTS
    ):
        return False
    if len(run) > 1 and not any(set(run[-1].buffers) & set(launch.buffers) for launch in run[:-1]):
        return False
    written = frozenset().union(*(part.written for part in parts))
    return not any(part.stray & written for part in parts)


def _bands(run: Sequence[Launch], threads: int) -> Size:
    """How many to cut the run into; or 0 if that would leave threads idle."""
    parts = [launch.shares for launch in run if launch.shares]
    rows = reduce(gcd, dict.fromkeys(part.rows for part in parts))
    cached = maximum(4 * threads, reduce(maximum, dict.fromkeys(part.points for part in parts)) // _BAND)
    grain = math.lcm(*(part.task_points for part in parts))
    wanted = minimum(
        ceil_div(sum(part.points * (grain // part.task_points) for part in parts), grain), cached
    )
    count = largest_divisor(rows, wanted)
    is_even = is_below(threads - 1, count) * (is_zero(count % threads) + is_below(8, count))
    return select(is_zero(is_below(wanted - 1, count) + is_even), 0, count)
