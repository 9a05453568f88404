"""Doing once what does not change: before a loop's first step, or before the first of many calls."""

from __future__ import annotations

from collections.abc import Sequence, Set

from graphc.backends.script import Item, Launch
from graphc.graph.sizes import Varying
from graphc.plan.expr import Buffer


def hoisted(
    script: Sequence[Item], unchanging: Set[Buffer], across_calls: bool = False
) -> tuple[list[Launch], list[Item]]:
    """The launches that pack an operand from `unchanging` buffers alone, and the rest of the script."""
    before: list[Launch] = []
    rest: list[Item] = []
    for item in script:
        if (
            isinstance(item, Launch)
            and item.prepares
            and set(item.buffers) - item.written <= unchanging
            and not (across_calls and _follows_sizes(item))
        ):
            before.append(item)
        else:
            rest.append(item)
    return before, rest


def _follows_sizes(launch: Launch) -> bool:
    return bool(launch.sizes) or any(isinstance(buffer.count, Varying) for buffer in launch.buffers)
