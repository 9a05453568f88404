"""Horizontal fusion: small maps as one launch. An optimiser has one for each bias, and each is brief."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from graphc.backends.script import Item, Launch, Repeat, touched
from graphc.plan.expr import Buffer

Join = Callable[[Sequence[Launch]], Launch]


@dataclass(frozen=True)
class SmallMap(Launch):
    """A launch that may join others."""


def _written(item: Item) -> set[Buffer]:
    return set(item.written if isinstance(item, Launch) else touched(item))


def fused_horizontally(script: Sequence[Item], join: Join, most_parameters: int) -> list[Item]:
    """A small map waits until something needs it. Those that nothing needs, such as updates, go last."""
    later_touched: set[Buffer] = set()
    later_written: set[Buffer] = set()
    needed: list[Item] = []
    last: list[Launch] = []
    for item in reversed(script):
        if isinstance(item, SmallMap) and _is_free(item, later_touched, later_written):
            last.append(item)
        elif isinstance(item, Repeat):
            needed.append(replace(item, body=fused_horizontally(item.body, join, most_parameters)))
        else:
            needed.append(item)
        later_touched.update(touched(item))
        later_written |= _written(item)
    return list(_batched([*needed[::-1], *last[::-1]], join, most_parameters))


def _is_free(item: Item, others_touch: set[Buffer], others_write: set[Buffer]) -> bool:
    return others_touch.isdisjoint(_written(item)) and others_write.isdisjoint(touched(item))


def _batched(script: Sequence[Item], join: Join, most_parameters: int) -> Iterator[Item]:
    waiting: list[Launch] = []
    used: set[Buffer] = set()
    written: set[Buffer] = set()
    parameters = 0
    for item in script:
        own = len(item.buffers) + len(item.sizes) if isinstance(item, SmallMap) else 0
        if waiting and (not _is_free(item, used, written) or parameters + own > most_parameters):
            yield join(waiting) if len(waiting) > 1 else waiting[0]
            waiting, used, written, parameters = [], set(), set(), 0
        if isinstance(item, SmallMap):
            waiting.append(item)
            used.update(item.buffers)
            written |= item.written
            parameters += own
        else:
            yield item
    if waiting:
        yield join(waiting) if len(waiting) > 1 else waiting[0]
