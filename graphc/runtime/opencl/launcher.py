"""Queueing a Program's script, through the runtime."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import pyopencl as cl

from graphc.graph.errors import DeviceError
from graphc.runtime.executable import Tables
from graphc.runtime.library import DETAIL, address_of, library
from graphc.runtime.opencl import devices
from graphc.runtime.opencl.queue import Queue
from graphc.runtime.program import Program
from graphc.toolchain.opencl_compiler import built

_OFFSET_BITS = 44  # as in c/opencl.c
_FUNCTIONS = ("clSetKernelArg", "clEnqueueNDRangeKernel", "clEnqueueMapBuffer", "clEnqueueUnmapMemObject")

Place = tuple[Any, int]  # a buffer, and an offset into it


@cache
def _run() -> Any:
    # As the dynamic linker bound PyOpenCL: first what is preloaded, as oclgrind is, then its own loader.
    process, own = ctypes.CDLL(None), ctypes.CDLL(cl._cl.__file__)
    functions = [address_of(getattr(process, name, None) or own[name]) for name in _FUNCTIONS]
    library().graphc_start_opencl((ctypes.c_void_p * len(functions))(*functions))
    return library().graphc_python_queue_opencl


def compiled(queue: Queue, source: str) -> cl.Program:
    return built(
        queue.context, queue.device, source, devices.identity(queue.device), queue.limits.has_float64
    )


class Launcher:
    """A Program's kernels, for one queue. Make and use it while that is current."""

    def __init__(self, module: cl.Program | None, program: Program) -> None:
        self._program = program
        # One that is never launched may be only a part of another. The clock, which comes last, is no kernel.
        self._held = [cl.Kernel(module, name) if k.grids else None for name, k in program.kernels.items()]
        self.kernels = array("q", [kernel.int_ptr if kernel else 0 for kernel in (*self._held, None)])

    def __call__(self, queue: Queue, tables: Tables, given: Sequence[Place], arena: Arena) -> None:
        """`given` holds the bases before the cursors'."""
        pieces = [queue.allocate(size) for size in arena.sizes]
        buffers = [*pieces, *(buffer for buffer, _ in given)]
        context = array("q", [queue.commands.int_ptr, *(0 if b is None else b.int_ptr for b in buffers)])
        words = array("q", [(n << _OFFSET_BITS) + at for n, (_, at) in enumerate(given, len(pieces))])
        words.frombytes(bytes(8 * (self._program.bases - len(words) - len(arena.addresses))))
        words += arena.addresses
        words.frombytes(bytes(tables.nbytes))
        if outcome := _run()(tables.main, words.buffer_info()[0], context.buffer_info()[0]):
            cause = cl.status_code.to_string(-(outcome // DETAIL), "error %d")
            if cause in ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY"):
                raise MemoryError(cause)
            raise DeviceError(f"{queue.name} did not take a kernel: {cause}")


class Arena:
    """The intermediates at their planned offsets, in as few allocations as the device allows."""

    def __init__(self, program: Program, registers: Sequence[int], largest: int) -> None:
        places = [(registers[offset], registers[nbytes]) for offset, nbytes in program.intermediates]
        self.sizes: list[int] = []
        self.addresses, start = array("q", [0] * len(places)), 0
        for number, (offset, nbytes) in sorted(enumerate(places), key=lambda pair: pair[1]):
            if not self.sizes or offset + nbytes - start > largest:
                self.sizes.append(0)
                start = offset
            self.sizes[-1] = max(self.sizes[-1], offset + nbytes - start)
            self.addresses[number] = ((len(self.sizes) - 1) << _OFFSET_BITS) + offset - start
