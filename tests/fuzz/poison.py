"""Filling all memory that a call may take to be uninitialised: outputs, arenas and scratch.

Otherwise a dropped or partial write can find zeros there, or the right answer from the call before.
"""

import ctypes
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np

from graphc.runtime.cpu import workspace
from graphc.runtime.cpu.executable import CpuRunner
from graphc.runtime.cuda.memory import MemoryPool, Reserve, Workspace
from graphc.runtime.cuda.spares import Spares
from graphc.runtime.library import SCRATCH_BYTES, library
from tests.fuzz import sanitisers

NAN = 0xFF  # in both float types. It survives a product with zero.
HUGE = 0x7B  # about 1e36 or 1e286. It shows where a NaN is expected, or would be lost in a comparison.
_MOST_THREADS = 256  # as in pool.c


@contextmanager
def poisoned(byte):
    def fill(array):
        array.reshape(-1).view("uint8").fill(byte)
        return array

    def cpu_call(call, runner, *arguments, **named):
        table = (ctypes.c_void_p * _MOST_THREADS).in_dll(library(), "graphc_worker_scratch")
        for scratch in filter(None, table):
            ctypes.memset(scratch, byte, SCRATCH_BYTES)
        outputs = [(lambda make=make: fill(make()), *rest) for make, *rest in runner._outputs]
        with patch.object(runner, "_outputs", outputs):
            return call(runner, *arguments, **named)

    def cpu_arena(take, runner):
        fill((memory := take(runner)).arena)
        return memory

    def host_memory(take, *arguments):
        return fill(take(*arguments))

    def fill_gpu(address, size):
        import pycuda.driver

        if size:
            pycuda.driver.memset_d8(address, byte, size)

    def gpu_block(take, source, size):
        fill_gpu((block := take(source, size)).address, size)
        return block

    def gpu_spare(take, spares, shapes):
        for storage in spare.storages if (spare := take(spares, shapes)) else ():
            array = next(iter(storage.copies.values()))
            fill_gpu(array.address, array.nbytes)
        return spare

    def gpu_workspace(grow, space, on_device, pinned):
        grow(space, on_device, pinned)
        fill_gpu(space.address, on_device)
        fill(space.pinned[:pinned])

    def opencl_buffer(allocate, queue, size):
        buffer = allocate(queue, size)
        queues.cl.enqueue_fill_buffer(queue.commands, buffer, np.uint8(byte), 0, max(1, size))
        return buffer

    hooks = [(CpuRunner, "__call__", cpu_call), (workspace, "take", host_memory)]
    hooks += [
        (MemoryPool, "take", gpu_block),
        (Reserve, "take", gpu_block),
        (Spares, "take", gpu_spare),
        (Workspace, "grow", gpu_workspace),
    ]
    if find_spec("pyopencl"):
        from graphc.runtime.opencl import queue as queues

        hooks.append((queues.Queue, "allocate", opencl_buffer))
    if not sanitisers.fenced:  # that arena comes filled, and its gaps may not be touched
        hooks.append((CpuRunner, "_take_memory", cpu_arena))
    with ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), hook)))
        yield


def _around(function, hook):
    return lambda *arguments, **named: hook(function, *arguments, **named)
