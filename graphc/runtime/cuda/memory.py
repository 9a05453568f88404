"""Reusing device memory, since the driver is slow to allocate and waits for the GPU to free.

PyCUDA has a pool too, but it aborts the process when a block is dropped while no context is current,
and a shared variable's block can be dropped anywhere. Take memory only while the context is current.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc.graph.types import Array
from graphc.runtime.cuda.lifetimes import Keeper

_SPARES = 2
_ALWAYS_KEPT = 2**26  # idle bytes


def _rounded(nbytes: int) -> int:
    step = 1 << max(0, nbytes.bit_length() - 4)  # eight sizes per doubling, so like sizes share blocks
    return max(1, -(-nbytes // step) * step)


class Allocation:
    """Goes back to where it came from when dropped. With one stream, its next user runs after its last."""

    def __init__(self, address: int, size: int, home: MemoryPool | Reserve) -> None:
        self.address, self.size, self._home = address, size, home

    def __del__(self) -> None:
        self._home.give(self.address, self.size)


class MemoryPool:
    """It lends addresses, and keeps PyCUDA's objects to itself, so that none dies elsewhere."""

    def __init__(self, driver: Any, wait: Callable[[], None]) -> None:
        self._driver, self._wait = driver, wait
        self._allocations: dict[int, Any] = {}  # by address
        self._idle: dict[int, list[int]] = defaultdict(list)  # addresses, by size
        self.held_bytes = self._most_used = 0
        self.reserves: weakref.WeakSet[Any] = weakref.WeakSet()  # each can `release` what it holds

    def take(self, nbytes: int) -> Allocation:
        return Allocation(self.allocation(size := _rounded(nbytes)), size, self)

    def give(self, address: int, size: int) -> None:
        self._idle[size].append(address)

    def allocation(self, size: int) -> int:
        if idle := self._idle.get(size):
            return idle.pop()
        idle_bytes = sum(each * len(addresses) for each, addresses in list(self._idle.items()))
        if idle_bytes > max(_ALWAYS_KEPT, 2 * self._most_used):  # sizes that came and went have left it
            self._free_idle()
            idle_bytes = 0
        try:
            allocation = self._driver.mem_alloc(size)
        except self._driver.MemoryError:
            self.release()
            allocation, idle_bytes = self._driver.mem_alloc(size), 0
        self._allocations[address := int(allocation)] = allocation
        self.held_bytes += size
        self._most_used = max(self._most_used, self.held_bytes - idle_bytes)
        return address

    def free(self, address: int, size: int) -> None:
        self._wait()  # the driver does not promise to
        self.held_bytes -= size
        self._allocations.pop(address).free()

    def release(self) -> None:
        """Give the driver back all that is idle."""
        # A `Reserve` comes last, since the others give their blocks back to it.
        for reserve in sorted(self.reserves, key=lambda each: isinstance(each, Reserve)):
            reserve.release()
        self._free_idle()

    def _free_idle(self) -> None:
        for size, addresses in list(self._idle.items()):
            while addresses:
                self.free(addresses.pop(), size)


class Reserve:
    """The blocks of one output. It gets the same few call after call, so a recorded graph still fits."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool, self._size = pool, 0
        self._idle: list[tuple[int, int]] = []
        pool.reserves.add(self)

    def take(self, nbytes: int) -> Allocation:
        self._size = size = _rounded(nbytes)
        while self._idle:
            address, own = self._idle.pop()
            if own == size:
                return Allocation(address, size, self)
            self._pool.give(address, own)
        return Allocation(self._pool.allocation(size), size, self)

    def give(self, address: int, size: int) -> None:
        if size == self._size and len(self._idle) < _SPARES:
            self._idle.append((address, size))
        else:
            self._pool.give(address, size)

    def release(self) -> None:
        self._size = 0
        while self._idle:
            self._pool.give(*self._idle.pop())

    __del__ = release


class Workspace:
    """What a call needs only while it runs: device memory, and pinned host memory. All plans share it."""

    def __init__(self, driver: Any, pool: MemoryPool, wait: Callable[[], None]) -> None:
        self._driver, self._pool = driver, pool
        self.generation = 0  # changes whenever either has moved
        self.address = self._size = 0
        self.pinned: Array = np.empty(0, "uint8")
        self._viewed = Keeper(wait)  # a traceback may hold a view of pinned memory that has been replaced

    def release(self) -> None:
        self._release_device()
        self._release_pinned()

    def grow(self, on_device: int, pinned: int) -> None:
        if on_device > self._size:
            self._release_device()
            self.address = self._pool.allocation(size := _rounded(on_device))
            self._size = size
        if pinned > self.pinned.size:
            self._release_pinned()
            self.pinned = self._driver.pagelocked_empty(_rounded(pinned), "uint8")
            self._viewed[self.generation] = self.pinned

    def _release_device(self) -> None:
        self.generation += 1
        address, size, self.address, self._size = self.address, self._size, 0, 0
        if size:
            self._pool.free(address, size)

    def _release_pinned(self) -> None:
        self.generation += 1
        self.pinned = np.empty(0, "uint8")
        self._viewed.drop_unused()
