"""Uploading batches on a stream of their own, while calls go on.

A call holds the GPU's lock until its kernels have run, and those fill the default stream. So what needs
either is done by `next_slot`, between calls. `upload` needs them only if a batch outgrows its slot.
"""

from __future__ import annotations

import gc
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from graphc.graph.errors import OutOfMemoryError
from graphc.graph.types import Array
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.driver import NON_BLOCKING
from graphc.runtime.cuda.foreign import BorrowedArray
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.lifetimes import ExitGuard, in_use, never_destroy
from graphc.runtime.cuda.memory import Allocation, Workspace
from graphc.runtime.cuda.pinning import MOST_PINNED, pieces, pin
from graphc.runtime.cuda.streams import after_our_work

MOST_AHEAD = 2  # batches
# Two more are for the batch in use, and the one before it, which a loop's variables still hold. A training
# step's state has two places, so the step meets eight sets of addresses at most, and keeps a graph for each.
_SLOTS = MOST_AHEAD + 2

# The memory of one batch, by the arrays' positions. Each has its own, so keeping the labels keeps no images.
Slot: TypeAlias = dict[int, Allocation]

_idle: dict[Gpu, list[Uploader]] = defaultdict(list)


class Uploader:
    """Serves one loop at a time. The next epoch's gets the same memory, so its graphs still fit."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, gpu.driver.Stream(NON_BLOCKING)
        self._staging = Workspace(gpu.driver, gpu.pool, gpu.wait)  # only its pinned memory is used
        self._slots = deque(Slot() for _ in range(_SLOTS))
        self._copying = threading.RLock()
        never_destroy(self)
        ExitGuard(self._copying)
        gpu.pool.reserves.add(self)

    @classmethod
    def take(cls, gpu: Gpu) -> Uploader:
        with gpu.current():
            uploader = _idle[gpu].pop() if _idle[gpu] else cls(gpu)
            # The last loop's variables may still hold a batch, so that slot goes last.
            uploader._slots = deque(sorted(uploader._slots, key=lambda slot: bool(in_use(slot))))
        return uploader

    def give_back(self) -> None:
        _idle[self._gpu].append(self)

    def release(self) -> None:
        """A batch that is in use, or on its way, holds its own memory."""
        for slot in self._slots:
            slot.clear()

    def next_slot(self) -> Slot:
        """Memory that may be overwritten from now on. What the user has kept is left to them."""
        with self._gpu.current():
            slot = self._slots[0]
            self._slots.rotate(-1)
            sizes = {position: slot.pop(position).size for position in in_use(slot)}
            with suppress(self._gpu.driver.MemoryError):  # `upload` reports it, in its turn
                for position, size in sizes.items():
                    slot[position] = self._gpu.pool.take(size)
            after_our_work(self._gpu, [self._stream.handle])  # which may still read what has been dropped
        return slot

    def upload(self, slot: Slot, arrays: Sequence[Array]) -> list[CudaArray]:
        """Returns when they have arrived, so no stream has to wait for them."""
        gpu, staged = self._gpu, min(sum(x.nbytes for x in arrays), MOST_PINNED)
        blocks = slot.copy()
        small = {n: x.nbytes for n, x in enumerate(arrays) if n not in blocks or blocks[n].size < x.nbytes}
        if small or staged > self._staging.pinned.size:
            blocks |= self._grow(slot, small, staged)
        with gpu.alongside(self._copying):
            try:
                self._copy(arrays, blocks)
            finally:
                self._stream.synchronize()
        return [
            BorrowedArray(gpu, x.shape, x.dtype.name, blocks[n].address, blocks[n])
            for n, x in enumerate(arrays)
        ]

    def _grow(self, slot: Slot, sizes: dict[int, int], staged: int) -> Slot:
        with (gpu := self._gpu).current():
            for _ in range(2):
                with suppress(gpu.driver.MemoryError):
                    self._staging.grow(0, staged)
                    slot.update(blocks := {n: gpu.pool.take(size) for n, size in sizes.items()})
                    after_our_work(gpu, [self._stream.handle])  # the pool's memory may have work queued on it
                    return blocks
                gc.collect()  # dropped functions may hold enough
                gpu.workspace.release()
            needed, free, total = (n / 2**20 for n in (sum(sizes.values()), *gpu.driver.mem_get_info()))
        raise OutOfMemoryError(
            f"{gpu.name} is out of memory: a prefetched batch needs {needed:.2f} MiB more, "
            f"and {free:.2f} MiB of {total:.2f} MiB are free.\n"
            f"  Hint: use a smaller batch. {_SLOTS} are on the GPU at once, and all those that you keep."
        )

    def _copy(self, arrays: Sequence[Array], blocks: Slot) -> None:
        pinned, offset = self._staging.pinned, 0
        for position, x in enumerate(arrays):
            address = blocks[position].address
            for part in pieces(x, pinned.size) if x.size else ():
                if offset + part.nbytes > pinned.size:
                    self._stream.synchronize()
                    offset = 0
                pin(part, pinned, offset, partial(self._send, address - offset))
                address, offset = address + part.nbytes, offset + part.nbytes

    def _send(self, base: int, start: int, stop: int) -> None:
        self._gpu.driver.memcpy_htod_async(base + start, self._staging.pinned[start:stop], self._stream)
