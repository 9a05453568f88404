"""Queueing a Program's script on a stream, through the runtime."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Hashable, Sequence
from ctypes import POINTER, c_bool, c_int64, c_void_p
from functools import cache
from typing import Any, TypeAlias

from graphc.graph.errors import DeviceError
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.executable import Tables
from graphc.runtime.library import DETAIL, DRIVER_FAILED, EXTERNAL_FAILED, GRID_TOO_LARGE, library
from graphc.runtime.program import Program

# Queues a library's routine, given the stream and the addresses of its buffers.
External: TypeAlias = Callable[[int, Sequence[int]], None]
_CALLBACK = ctypes.CFUNCTYPE(c_bool, c_int64, POINTER(c_int64), c_void_p)


@cache
def _queue() -> Any:
    library().graphc_start_cuda(driver.function("cuLaunchKernel"), driver.function("cuMemcpyDtoH_v2"))
    return library().graphc_python_queue_cuda


class Launcher:
    """Make and use it while the GPU is current."""

    def __init__(
        self, gpu: Gpu, program: Program, image: bytes, find: Callable[[Hashable], External]
    ) -> None:
        self.program, self._gpu, self._queue = program, gpu, _queue()
        self._module = gpu.module(image) if program.kernels else None
        self.kernels = array("q")
        for name, kernel in program.kernels.items():
            assert self._module
            # One that is never launched may be only a part of another.
            self.kernels.append(self._module.kernel(name, kernel.shared_bytes) if kernel.grids else 0)
        externals, errors = list(map(find, program.externals)), list[BaseException]()

        def call(number: int, addresses: Any, stream: int | None) -> bool:
            try:
                externals[number](stream or 0, addresses)
            except BaseException as error:  # it cannot pass through C
                errors.append(error)
            return not errors

        self._callback, self._errors = _CALLBACK(call), errors

    def __call__(self, tables: Tables, script: bytes, given: Sequence[int], stream: Any) -> None:
        """`script` is one of `tables`, and `given` holds the bases before the cursors'.

        A stream of None is the default one.
        """
        words = array("q", given)
        words.frombytes(bytes(tables.nbytes))
        self._errors.clear()
        outcome = self._queue(script, words.buffer_info()[0], stream and stream.handle, self._callback)
        detail, kind = divmod(outcome, DETAIL)
        if kind == DRIVER_FAILED:
            driver.check("cuLaunchKernel", detail)
        if kind == EXTERNAL_FAILED:
            raise self._errors.pop()
        if kind == GRID_TOO_LARGE:
            name, kernel = list(self.program.kernels.items())[detail]
            blocks = max(tables.registers[n] for n in kernel.grids)
            raise DeviceError(
                f"the kernel {name} needs {blocks:,} blocks of threads, and {self._gpu.name} "
                f"takes {self._gpu.most_blocks:,} at most; split the work into smaller calls"
            )
