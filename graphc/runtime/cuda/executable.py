"""One call on a GPU: arguments in through pinned memory, one graph launch, one wait, and results out."""

from __future__ import annotations

import gc
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graphc.backends.program import STATUS_BYTES, Commit, FailedStep, NoRoom, Program
from graphc.graph.shared import Storage, Stored, dense
from graphc.graph.types import Array, itemsize
from graphc.plan.memory import ALIGNMENT
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher, can_be_recorded
from graphc.runtime.cuda.memory import Reserve
from graphc.runtime.cuda.replay import Replays

_MOST_PINNED = 2**28  # bytes of one array. Pinned memory is scarce, so a larger one is copied the slow way.
_PIECE = 2**21  # bytes that start on their way while the next are being pinned


class _Transfers:
    """Where one call's arguments, status and results lie: alike in pinned memory, and on the device."""

    def __init__(self) -> None:
        self.size = 0

    def place(self, nbytes: int) -> int:
        offset, self.size = self.size, self.size + -(-nbytes // ALIGNMENT) * ALIGNMENT
        return offset


class CudaExecutable:
    def __init__(self, gpu: Gpu, program: Program, launcher: Launcher, reserves: Sequence[Reserve]) -> None:
        self._gpu, self._program, self._launcher, self._reserves = gpu, program, launcher, reserves
        self._replays = Replays(gpu) if can_be_recorded(program.script) else None
        self._output_bytes = [math.prod(shape) * itemsize(dtype) for shape, dtype in program.outputs]

    def __call__(
        self, inputs: Sequence[Array | Storage], returned: int, into: Sequence[Any], commit: Commit
    ) -> list[Stored]:
        gpu = self._gpu
        for x in inputs:
            if isinstance(x, Storage) and gpu.name not in x.copies:
                x.host()  # now, since two threads that each held one GPU would wait for the other's
        with gpu.current():
            for _ in range(2):
                try:
                    return self._call(inputs, returned, into)
                except (gpu.driver.MemoryError, MemoryError):
                    pass
                gc.collect()  # dropped functions may hold enough
                # Another plan may have left the workspace far larger than this one needs.
                gpu.workspace.release()
                gpu.pool.release()
            raise NoRoom(self._program, gpu.name, *gpu.driver.mem_get_info())

    def _call(self, inputs: Sequence[Array | Storage], returned: int, into: Sequence[Any]) -> list[Stored]:
        gpu, program, transfers = self._gpu, self._program, _Transfers()
        # Each of these is an array on the device, or an offset among the transfers.
        sources = [
            self._resident(x)
            if isinstance(x, Storage) or x.nbytes > _MOST_PINNED
            else transfers.place(x.nbytes)
            for x in inputs
        ]
        status = transfers.place(STATUS_BYTES * len(program.checked_steps))
        targets: list[Any] = [self._aligned(array, fill=False) for array in into]
        targets = targets or [
            transfers.place(nbytes) if number < returned and nbytes <= _MOST_PINNED else self._output(number)
            for number, nbytes in enumerate(self._output_bytes)
        ]
        gpu.workspace.grow(transfers.size + program.arena_bytes, transfers.size)
        start, pinned = gpu.workspace.address, gpu.workspace.pinned
        places = (start + x if isinstance(x, int) else x.address for x in (*sources, *targets))
        bases = (start + transfers.size, start + status, *places)
        queue = partial(self._queue, bases, pinned[status : transfers.size])
        try:
            self._upload(
                [(x, at) for x, at in zip(inputs, sources, strict=True) if isinstance(at, int)], status
            )
            self._replays.run((gpu.workspace.generation, bases), queue) if self._replays else queue(None)
        finally:
            # A fault then belongs to this call and precedes any change of state; `pinned` is free again.
            if transfers.size or not into:
                gpu.wait()
        if (failures := np.ndarray(len(program.checked_steps), "int32", pinned, status)).any():
            raise FailedStep(program, failures)
        if into:
            return [a if a is b else a.fill_from(b) for a, b in zip(into, targets, strict=True)]
        return [self._result(number, x, number < returned) for number, x in enumerate(targets)]

    def _queue(self, bases: Sequence[int], download: Array, stream: Any) -> None:
        driver, status = self._gpu.driver, bases[1]
        if checks := len(self._program.checked_steps):
            driver.memset_d8_async(status, 0, STATUS_BYTES * checks, stream)
        self._launcher(bases, stream)
        if download.size:
            driver.memcpy_dtoh_async(download, status, stream)

    def _upload(self, arrays: Sequence[tuple[Any, int]], size: int) -> None:
        workspace, sent = self._gpu.workspace, 0

        def send(stop: int) -> int:
            if stop > sent:
                self._gpu.driver.memcpy_htod_async(workspace.address + sent, workspace.pinned[sent:stop])
            return stop

        for array, offset in arrays:
            data = dense(array).reshape(-1).view("uint8")
            for start in range(0, data.size, _PIECE):
                piece = data[start : start + _PIECE]
                workspace.pinned[offset + start : (stop := offset + start + piece.size)] = piece
                sent = send(stop) if stop - sent >= _PIECE else sent
        send(size)

    def _resident(self, value: Array | Storage) -> CudaArray:
        gpu = self._gpu
        if not isinstance(value, Storage):
            return CudaArray.of(gpu, value)
        return self._aligned(value.on(gpu.name, partial(CudaArray.of, gpu)), fill=True)

    def _aligned(self, array: CudaArray, fill: bool) -> CudaArray:
        """Kernels count on 16 bytes' alignment, which a slice of another library's array may lack."""
        if array.address % 16 == 0:
            return array
        stand_in = CudaArray(self._gpu, array.shape, array.dtype)
        return stand_in.fill_from(array) if fill else stand_in

    def _output(self, number: int) -> CudaArray:
        return CudaArray(self._gpu, *self._program.outputs[number], self._reserves[number])

    def _result(self, number: int, target: CudaArray | int, on_host: bool) -> Stored:
        if not isinstance(target, int):
            return target.to_host() if on_host else target
        shape, dtype = self._program.outputs[number]
        return np.ndarray(shape, dtype, self._gpu.workspace.pinned, target).copy()
