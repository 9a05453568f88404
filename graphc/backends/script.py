"""What a device is told to do: launches of compiled functions, and the loops around them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphc.graph.sizes import Size, hint
from graphc.plan.expr import Buffer
from graphc.plan.kernels import Cursor


@dataclass(frozen=True)
class Shares:
    """Of a launch whose tasks each take an equal share of `rows`, however many tasks there are."""

    rows: Size
    points: Size
    task_points: int  # that make a worthwhile task
    written: frozenset[Buffer]
    stray: frozenset[Buffer]  # of which a task touches more than its own share


@dataclass(frozen=True)
class Launch:
    function: str
    buffers: Sequence[Buffer]
    sizes: Sequence[tuple[str, Size]]  # the C type and the value
    tasks: Size  # on a GPU, blocks
    block: tuple[Size, Size] = (1, 1)
    method: str = ""  # for the printed plan, where there was a choice
    shares: Shares | None = None
    written: frozenset[Buffer] = frozenset()
    shared_bytes: Size = 0  # on a GPU, of dynamic shared memory
    prepares: bool = False  # it only packs an operand, into a buffer that nothing else writes
    advice: str = ""  # for the printed plan: a setting that would make it quicker
    external: Hashable = None  # in place of a function: a library's routine, which the device looks up


@dataclass(frozen=True)
class Banded:
    """Launches that run as one, whose task takes a band of rows through them all; if `tasks` is not 0."""

    body: Sequence[Launch]
    tasks: Size


@dataclass(frozen=True)
class Repeat:
    """A `Loop`, with launches for its body."""

    count: Size
    cursors: Sequence[Cursor]
    body: Sequence[Item]
    stop: Buffer | None


@dataclass(frozen=True)
class StatusCheck:
    """The run may end here if the status word is set."""

    failed: Buffer


Item: TypeAlias = Launch | Banded | Repeat | StatusCheck


def launches_in(script: Sequence[Item], idle: bool = True) -> Iterator[Launch]:
    """Every launch, once. Without `idle`, not those of a method that the planned sizes do not choose."""
    for item in script:
        if isinstance(item, Launch):
            yield item
        elif isinstance(item, Banded) or (isinstance(item, Repeat) and (idle or hint(item.count))):
            yield from launches_in(item.body, idle)


def launches_of_a_call(script: Sequence[Item], times: int = 1) -> Iterator[tuple[Launch, int]]:
    """Each with how often it runs at the planned sizes, if no loop stops early."""
    for item in script:
        if isinstance(item, Launch) and (item.external or hint(item.tasks)):
            yield item, times
        elif isinstance(item, Banded | Repeat):
            yield from launches_of_a_call(
                item.body, times * hint(item.count) if isinstance(item, Repeat) else times
            )


def touched(item: Item) -> dict[Buffer, None]:
    if isinstance(item, Launch | StatusCheck):
        return dict.fromkeys(item.buffers if isinstance(item, Launch) else [item.failed])
    cursors = () if isinstance(item, Banded) else item.cursors
    inner = [buffer for part in item.body for buffer in touched(part)]
    return dict.fromkeys([*(cursor.buffer for cursor in cursors), *inner])
