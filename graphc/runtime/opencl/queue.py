"""A command queue, graphc's own or a caller's, with the memory that calls on it use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from graphc.graph.errors import DeviceError, OutOfMemoryError
from graphc.runtime.opencl import devices

_ALWAYS_KEPT = 2**26  # idle bytes


class Queue:
    def __init__(self, given: cl.CommandQueue) -> None:
        self.given, self.context, self.device = given, given.context, given.device
        is_unordered = given.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.commands = cl.CommandQueue(self.context, self.device) if is_unordered else given
        self.name, self.limits = f"opencl:{devices.number_of(self.device)}", devices.limits_of(self.device)
        self.place = f"{self.name} in the context {self.context.int_ptr:#x}"  # as `Storage` files a copy
        self.pool, self._most_used = MemoryPool(ImmediateAllocator(self.commands)), 0
        self._lock = threading.RLock()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Threads take turns here, since a kernel holds its arguments."""
        devices.all_devices()  # which refuses a forked child
        with self._lock:
            try:
                yield
            except cl.MemoryError as error:
                raise MemoryError(f"{self.name} is out of memory ({error})") from None
            except cl.Error as error:
                raise DeviceError(f"{self.name}: {error}") from None

    def allocate(self, nbytes: int) -> Any:
        """It goes back to the pool when dropped. On one queue, its next user runs after its last."""
        pool, largest = self.pool, self.limits.largest_allocation
        if nbytes > largest:
            raise OutOfMemoryError(
                f"a buffer of {nbytes:,} bytes is needed, and {self.name} allows {largest:,} in one"
            )
        if pool.alloc_size(pool.bin_number(nbytes := max(1, nbytes))) > largest:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
        self._most_used = max(self._most_used, pool.active_bytes + nbytes)
        if pool.managed_bytes > _ALWAYS_KEPT + 3 * self._most_used:  # sizes that came and went have left it
            pool.free_held()
        return pool.allocate(nbytes)

    def follow(self, arrays: list[Any]) -> None:
        """What is queued from now on comes after these PyOpenCL arrays' events, and their queues' work."""
        events = [event for array in arrays for event in array.events]
        for other in self._others(arrays):
            events.append(cl.enqueue_marker(other))
            other.flush()
        if events:
            cl.enqueue_barrier(self.commands, events)

    def precede(self, arrays: list[Any]) -> cl.Event:
        """What their queues are given from now on comes after what this one holds, as the event does."""
        event = cl.enqueue_marker(self.commands)
        self.commands.flush()
        for other in self._others(arrays):
            cl.enqueue_barrier(other, [event])
        return event

    def _others(self, arrays: list[Any]) -> set[cl.CommandQueue]:
        return {self.given, *(array.queue for array in arrays if array.queue)} - {self.commands}


@cache
def own_queue(number: int) -> Queue:
    try:
        return Queue(cl.CommandQueue(cl.Context([devices.numbered(number)])))
    except cl.Error as error:
        raise DeviceError(f"opencl:{number} cannot be opened: {error}") from None


@lru_cache(8)  # which keeps those queues and their contexts alive
def callers_queue(owner: cl.CommandQueue | cl.Context) -> Queue:
    """A context stands in for the queue of an array that has none."""
    return Queue(cl.CommandQueue(owner) if isinstance(owner, cl.Context) else owner)
