"""The second place for a function's state. A GPU writes new values beside the old ones, and they swap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.graph.shared import SharedVariable, Storage, concurrent_reads, new_version
from graphc.runtime.cuda.memory import MemoryPool


class StateBuffers(NamedTuple):
    storages: list[Storage]
    addresses: list[int]
    shapes: list[tuple[int, ...]]


class Spares:
    """Hands a call the storage that the call before it replaced, so that a training step makes no objects."""

    def __init__(self, pool: MemoryPool, variables: Sequence[SharedVariable]) -> None:
        self._variables = variables
        self.release()
        pool.reserves.add(self)

    def release(self) -> None:
        self._spare: StateBuffers | None = None
        self._made: StateBuffers | None = None  # by the last call

    def take(self, shapes: list[tuple[int, ...]]) -> StateBuffers | None:
        spare, self._spare = self._spare, None
        if not spare or (spare.shapes is not shapes and spare.shapes != shapes):
            return None
        reads = concurrent_reads()
        return None if reads and any(map(reads.get, spare.storages)) else spare

    def renew(self, new: StateBuffers, place: str) -> StateBuffers | None:
        """Just before `new` is committed. Returns the present state, if no one else has had a hand in it."""
        made, self._made, version = self._made, new, new_version()
        for storage in new.storages:
            storage.version = version
            if len(storage.copies) > 1:
                storage.copies = {place: storage.copies[place]}
        return made if made and made.storages == [variable.storage for variable in self._variables] else None

    def keep(self, replaced: StateBuffers | None) -> None:
        """Not before the commit: an interrupted call leaves that state in use."""
        self._spare = replaced
