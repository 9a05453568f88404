"""Running neighbouring kernels a band of rows at a time.

Layer norm makes three passes over each row. If a task takes a few rows through all three, they are read
from memory once, and no thread waits in between. Nothing is compiled for this: a kernel can do any equal
share of its loop, so it is enough to know that a share touches only the same share of each buffer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphc.backends.script import Banded, Item, Launch, Repeat, Shares
from graphc.plan.expr import Load, Store, walk
from graphc.plan.index import Axis
from graphc.toolchain.host import thread_count

_BAND = 16384  # points, so that a band stays in the second-level cache
# All buffers of a run are alive together, so a long run of large ones would cost memory.
_LONGEST, _MOST_POINTS = 16, 2**25


def shares(axes: Sequence[Axis], stores: Sequence[Store], points: int, work: float) -> Shares | None:
    """For a kernel whose tasks divide the loop over `axes` evenly."""
    if not (lead := next((axis for axis in axes if axis.extent != 1), None)):
        return None

    def is_own(access: Load | Store) -> bool:
        pitch = access.address.terms.get(lead, 0)
        rest = access.address - lead.index * pitch
        fills = int(pitch * lead.extent) == int(access.buffer.count)
        return fills and rest.at_least(0) and rest.below(pitch)

    accesses = [item for item in walk(stores) if isinstance(item, Load | Store)]
    stray = frozenset(access.buffer for access in accesses if not is_own(access))
    return Shares(int(lead.extent), points, work, frozenset(store.buffer for store in stores), stray)


def banded(script: Sequence[Item]) -> Iterator[Item]:
    run: list[Launch] = []
    for item in script:
        if isinstance(item, Launch) and _bands([*run, item]):
            run.append(item)
            continue
        yield from _joined(run)
        run = [item] if isinstance(item, Launch) else []
        if not run:
            yield replace(item, body=list(banded(item.body))) if isinstance(item, Repeat) else item
    yield from _joined(run)


def _joined(run: Sequence[Launch]) -> Sequence[Item]:
    return [Banded(run, _bands(run))] if len(run) > 1 else run


def _bands(run: Sequence[Launch]) -> int:
    """How many to cut the run into; or 0 if that would be wrong, or would leave threads idle."""
    parts = [launch.shares for launch in run if launch.shares]
    if len(parts) < len(run) or len(run) > _LONGEST or sum(part.points for part in parts) > _MOST_POINTS:
        return 0
    if len(run) > 1 and not any(set(run[-1].buffers) & set(launch.buffers) for launch in run[:-1]):
        return 0
    written = frozenset().union(*(part.written for part in parts))
    if any(part.stray & written for part in parts):
        return 0
    threads, rows = thread_count(), math.gcd(*(part.rows for part in parts))
    cached = max(4 * threads, max(part.points for part in parts) // _BAND)
    wanted = min(math.ceil(sum(part.work for part in parts)), cached)
    count = next(n for n in range(min(wanted, rows), 0, -1) if rows % n == 0)
    return count if count == wanted or (count >= threads and (count % threads == 0 or count > 8)) else 0
