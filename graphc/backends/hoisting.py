"""Doing once what does not change: before a loop's first step, or before the first of many calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from itertools import accumulate
from typing import TypeGuard

from graphc.backends.script import Item, Launch
from graphc.graph.sizes import Varying, hint
from graphc.plan.expr import Buffer

_MOST_KEPT = 2**28  # bytes, so that a large model does not take twice its memory


def worth_keeping(weights: Iterable[Buffer]) -> set[Buffer]:
    """Those that may have a packed copy from call to call: the smallest, up to a limit in all."""
    fixed = sorted((b for b in weights if isinstance(b.count, int)), key=lambda b: hint(b.nbytes))
    totals = accumulate(hint(buffer.nbytes) for buffer in fixed)
    return {buffer for buffer, total in zip(fixed, totals, strict=True) if total <= _MOST_KEPT}


def hoisted(
    script: Sequence[Item],
    unchanging: Set[Buffer],
    across_calls: bool = False,
    results: Set[Buffer] = frozenset(),
) -> tuple[list[Launch], list[Item]]:
    """The launches that prepare something from `unchanging` buffers alone, and the rest of the script."""
    before: list[Launch] = []
    rest: list[Item] = []
    known = set(unchanging)
    for item in script:
        if (
            is_prepared_from(item, known)
            and not (across_calls and _follows_sizes(item))
            and results.isdisjoint(item.written)
        ):
            known |= item.written
            before.append(item)
        else:
            rest.append(item)
    return before, rest


def is_prepared_from(item: Item, unchanging: Set[Buffer]) -> TypeGuard[Launch]:
    return isinstance(item, Launch) and item.prepares and set(item.buffers) - item.written <= unchanging


def _follows_sizes(launch: Launch) -> bool:
    return bool(launch.sizes) or any(isinstance(buffer.count, Varying) for buffer in launch.buffers)
