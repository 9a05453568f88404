"""Kernels with more buffers than a device allows arguments, as a sum of a hundred tensors has.

The smallest travel in a *bundle*: one buffer for each dtype, with a slot for each of them. They are copied
into it before the launch, and those that it writes are copied back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from graphc.backends.script import Launch
from graphc.graph.sizes import Size, hint, maximum
from graphc.plan.expr import Buffer, Load, Span, Store
from graphc.plan.index import Axis
from graphc.plan.kernels import Map

POINTER_BYTES, SIZE_BYTES = 16, 8  # a pointer is a buffer and an offset


class Bundle(NamedTuple):
    buffer: Buffer
    pitch: Size
    members: Sequence[Buffer]

    def copy(self, member: Buffer, back: bool) -> Map:
        i = Axis("i", member.count)
        own, slot = (member, i.index), (self.buffer, i.index + self.members.index(member) * self.pitch)
        target, source = (own, slot) if back else (slot, own)
        return Map(Span((), i), [Store(*target, Load(member.dtype, *source))])


@dataclass(frozen=True)
class Bundled(Launch):
    before: Sequence[Map] = ()
    after: Sequence[Map] = ()


def bundles_for(launch: Launch, parameter_bytes: int) -> list[Bundle]:
    room = parameter_bytes - SIZE_BYTES * len(launch.sizes)
    if POINTER_BYTES * len(launch.buffers) <= room:
        return []
    room -= (POINTER_BYTES + SIZE_BYTES) * len({buffer.dtype for buffer in launch.buffers})
    excess = sorted(launch.buffers, key=lambda buffer: -hint(buffer.nbytes))[max(0, room // POINTER_BYTES) :]
    bundles = []
    for dtype, group in groupby(sorted(excess, key=lambda buffer: buffer.dtype), lambda buffer: buffer.dtype):
        members = list(group)
        pitch = reduce(maximum, dict.fromkeys(buffer.count for buffer in members))
        bundles.append(Bundle(Buffer(dtype, len(members) * pitch), pitch, members))
    return bundles


def bundled(launch: Launch, bundles: Sequence[Bundle]) -> Bundled:
    """The bundles follow its other buffers, and their pitches its sizes."""
    homes = {member: bundle for bundle in bundles for member in bundle.members}
    own = replace(
        launch,
        buffers=[*(b for b in launch.buffers if b not in homes), *(bundle.buffer for bundle in bundles)],
        sizes=[*launch.sizes, *(("i64", bundle.pitch) for bundle in bundles)],
        written=frozenset(homes[b].buffer if b in homes else b for b in launch.written),
    )
    before = [bundle.copy(member, back=False) for member, bundle in homes.items()]
    after = [bundle.copy(member, back=True) for member, bundle in homes.items() if member in launch.written]
    return Bundled(**vars(own), before=before, after=after)
