"""Queueing a Program's script on a stream, through the runtime."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Hashable, Sequence
from ctypes import POINTER, c_bool, c_int64, c_void_p
from functools import cache
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from graphc.graph.errors import DeviceError
from graphc.runtime.cuda import driver
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.executable import Tables
from graphc.runtime.library import DETAIL, DRIVER_FAILED, EXTERNAL_FAILED, FOLDER, GRID_TOO_LARGE, library
from graphc.runtime.program import TICK, Program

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
        self,
        gpu: Gpu,
        program: Program,
        image: bytes,
        find: Callable[[Hashable, Sequence[int]], External | None],
    ) -> None:
        self.program, self._gpu, self._queue = program, gpu, _queue()
        self._module = gpu.module(image) if program.kernels else None
        self.kernels = array("q")
        for name, kernel in program.kernels.items():
            assert self._module
            # One that is never launched may be only a part of another.
            self.kernels.append(self._module.kernel(name, kernel.shared_bytes) if kernel.grids else 0)
        if program.is_timed:
            self._clock = gpu.module(gpu.compiled((FOLDER / "clock.cu").read_text()))
            self.kernels.append(self._clock.kernel(TICK, 0))
        self._find, self._errors = find, list[BaseException]()
        # These hold the routines, which have to outlive the graphs that are recorded from their tables.
        self._callbacks: WeakKeyDictionary[Tables, Any] = WeakKeyDictionary()

    def routines(self, registers: Sequence[int]) -> list[External] | None:
        """The libraries' routines for one call's sizes, or None if any is not to be had."""
        found = []
        for key, sizes in self.program.externals:
            if not (routine := self._find(key, [registers[n] for n in sizes])):
                return None
            found.append(routine)
        return found

    def _callback(self, tables: Tables) -> Any:
        """A shape's first call makes it. That is never recorded, so no library plans during a capture."""
        externals, errors = self.routines(tables.registers), self._errors
        if externals is None:
            raise DeviceError("a library no longer offers a routine that the plan calls")

        def call(number: int, addresses: Any, stream: int | None) -> bool:
            try:
                externals[number](stream or 0, addresses)
            except BaseException as error:  # it cannot pass through C
                errors.append(error)
            return not errors

        return _CALLBACK(call)

    def __call__(self, tables: Tables, script: bytes, given: Sequence[int], stream: Any) -> None:
        """`script` is one of `tables`, and `given` holds the bases before the cursors'.

        A stream of None is the default one.
        """
        words = array("q", given)
        words.frombytes(bytes(tables.nbytes))
        if (callback := self._callbacks.get(tables)) is None:
            callback = self._callbacks[tables] = self._callback(tables)
        self._errors.clear()
        outcome = self._queue(script, words.buffer_info()[0], stream and stream.handle, callback)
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
