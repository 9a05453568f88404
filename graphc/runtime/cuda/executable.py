"""One call on a GPU: arguments in through pinned memory, one graph launch, one wait, and results out."""

from __future__ import annotations

import gc
import math
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graphc.graph.shared import Storage, dense
from graphc.graph.types import Array, itemsize
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.cuda.memory import Allocation, MemoryPool, Reserve
from graphc.runtime.cuda.replay import Replays
from graphc.runtime.cuda.spares import Spares, StateBuffers
from graphc.runtime.executable import (
    ALIGNMENT,
    Caller,
    Commit,
    DoesNotFit,
    FailedStep,
    Tables,
    Value,
    no_commit,
    output_shapes,
)
from graphc.runtime.program import FIRST_INPUT, STATUS, STATUS_BYTES

_MOST_PINNED = 2**28  # bytes of one array. Pinned memory is scarce, so a larger one is copied the slow way.
_PIECE = 2**21  # bytes that start on their way while the next are being pinned
_MOST_RECORDED = 50_000  # launches; a very long loop would make a huge graph


class _Prepared:
    """What the prologue of a segment's latest Program left."""

    def __init__(self, pool: MemoryPool) -> None:
        self.release()
        pool.reserves.add(self)

    def release(self) -> None:
        self.block: Allocation | None = None
        self.made_from: object = None


class CudaExecutable:
    def __init__(self, gpu: Gpu, launcher: Launcher, caller: Caller) -> None:
        self.gpu, self.launcher, self.caller = gpu, launcher, caller
        self.token = object()  # stands for it, without keeping it alive
        if gpu.name not in caller.kept:
            reserves = [Reserve(gpu.pool) for _ in launcher.program.outputs]
            caller.kept[gpu.name] = reserves, Spares(gpu.pool, caller.replaced), _Prepared(gpu.pool)
        self.reserves, self.spares, self.prepared = caller.kept[gpu.name]

    def runner(self, registers: array[int]) -> CudaRunner:
        return CudaRunner(self, registers)


class _Transfers:
    """Where a call's arguments, status and results lie: alike in pinned memory, and on the device."""

    def __init__(self, inputs: Sequence[Value], checks: int, result_bytes: Sequence[int]) -> None:
        self.size = 0
        small = (n for n, x in enumerate(inputs) if not isinstance(x, Storage) and x.nbytes <= _MOST_PINNED)
        self.arguments = {n: self._place(inputs[n].nbytes) for n in small}  # type: ignore[union-attr]
        self.status = self._place(STATUS_BYTES * checks)
        self.results = {n: self._place(size) for n, size in enumerate(result_bytes) if size <= _MOST_PINNED}
        self.resident = [n for n in range(len(inputs)) if n not in self.arguments]

    def _place(self, nbytes: int) -> int:
        offset, self.size = self.size, self.size + -(-nbytes // ALIGNMENT) * ALIGNMENT
        return offset


class CudaRunner:
    def __init__(self, executable: CudaExecutable, registers: array[int]) -> None:
        self._executable, self._gpu, self._launcher = executable, executable.gpu, executable.launcher
        self._program = program = executable.launcher.program
        caller = executable.caller
        self._constants, self._returned = list(caller.constants), caller.returned
        self._tables = Tables(program, registers, self._launcher.kernels)
        self._replays = Replays(self._gpu) if registers[program.launches] <= _MOST_RECORDED else None
        self._arena_bytes, self._shapes = registers[program.arena_bytes], output_shapes(program, registers)
        self._first_state = len(self._shapes) - len(caller.replaced)
        self._state_shapes = self._shapes[self._first_state :]
        self._layouts: dict[tuple[object, ...], _Transfers] = {}

    def __call__(
        self, values: list[Value], commit: Commit = no_commit, into: Sequence[Any] = ()
    ) -> list[Any]:
        gpu, name, given = self._gpu, self._gpu.name, values + self._constants
        inputs = [given[position] for position in self._program.inputs]
        if (transfers := self._layouts.get(key := (bool(into), *map(type, inputs)))) is None:
            results = zip(self._shapes[: 0 if into else self._returned], self._program.outputs, strict=False)
            sizes = [math.prod(shape) * itemsize(output.dtype) for shape, output in results]
            transfers = self._layouts[key] = _Transfers(inputs, len(self._program.checked_steps), sizes)
        try:
            resident = [inputs[n].copies[name].aligned_address for n in transfers.resident]  # type: ignore[union-attr]
        except (KeyError, AttributeError):  # one has yet to be copied to this GPU, or to a better place on it
            resident = None
            for x in inputs:
                if isinstance(x, Storage) and gpu.name not in x.copies:
                    x.host()  # now, since two threads that each held one GPU would wait for the other's
        with gpu.current():
            for _ in range(2):
                try:
                    return self._call(given, inputs, resident, transfers, commit, into)
                except (gpu.driver.MemoryError, MemoryError):
                    pass
                gc.collect()  # dropped functions may hold enough
                # Another plan may have left the workspace far larger than this one needs.
                gpu.workspace.release()
                gpu.pool.release()
            raise DoesNotFit(gpu.name, *gpu.driver.mem_get_info())

    def _call(
        self,
        given: Sequence[Any],
        inputs: Sequence[Value],
        resident: list[int] | None,
        transfers: _Transfers,
        commit: Commit,
        into: Sequence[Any],
    ) -> list[Any]:
        gpu, program = self._gpu, self._program
        if resident is None:
            held = [self._resident(inputs[n]) for n in transfers.resident]
            resident = [x.address for x in held]
        # Each of these is an array on the device, or an offset among the transfers.
        targets: list[Any] = [self._aligned(x, fill=False) for x in into] or [
            transfers.results[n] if n in transfers.results else self._output(n)
            for n in range(self._first_state)
        ]
        state = self._next_state()
        prepared = self._prepared_block() if program.prepared_bytes else None
        gpu.workspace.grow(transfers.size + self._arena_bytes, transfers.size)
        start, pinned = gpu.workspace.address, gpu.workspace.pinned
        bases = [
            start + transfers.size,
            start + transfers.status,
            prepared.address if prepared else 0,
            *resident,
        ]
        for number, offset in transfers.arguments.items():
            bases.insert(FIRST_INPUT + number, start + offset)
        bases += [start + x if isinstance(x, int) else x.address for x in targets]
        bases += state.addresses
        try:
            self._upload([(inputs[n], offset) for n, offset in transfers.arguments.items()], transfers.status)
            self._launch(given, bases, pinned[transfers.status : transfers.size], prepared)
        finally:
            # A fault then belongs to this call and precedes any change of state; `pinned` is free again.
            if transfers.size or not into:
                gpu.wait()
        if checks := len(program.checked_steps):
            for step, failed in zip(
                program.checked_steps, np.ndarray(checks, "i", pinned, transfers.status).tolist(), strict=True
            ):
                if failed:
                    raise FailedStep(step)
        if into:
            return [a if a is b else a.fill_from(b) for a, b in zip(into, targets, strict=True)]
        results = [self._result(number, x) for number, x in enumerate(targets)] + state.storages
        replaced = self._executable.spares.renew(state, gpu.name) if state.storages else None
        any(commit(results))
        self._executable.spares.keep(replaced)
        return results

    def _launch(
        self, given: Sequence[Any], bases: list[int], download: Array, prepared: Allocation | None
    ) -> None:
        if prepared:
            kept = self._executable.prepared
            wanted = self._executable.token, [given[n].version for n in self._program.prepared_from]
            if kept.made_from != wanted:
                kept.made_from = None
                self._launcher(self._tables, self._tables.prologue, bases, None)
                kept.block, kept.made_from = prepared, wanted
        queue = partial(self._queue, bases, download)
        self._replays.run((self._gpu.workspace.generation, *bases), queue) if self._replays else queue(None)

    def _queue(self, bases: Sequence[int], download: Array, stream: Any) -> None:
        driver, status = self._gpu.driver, bases[STATUS]
        if checks := len(self._program.checked_steps):
            driver.memset_d8_async(status, 0, STATUS_BYTES * checks, stream)
        self._launcher(self._tables, self._tables.main, bases, stream)
        if download.size:
            driver.memcpy_dtoh_async(download, status, stream)

    def _prepared_block(self) -> Allocation:
        block, nbytes = self._executable.prepared.block, self._program.prepared_bytes
        if block and block.size >= nbytes:
            return block  # type: ignore[no-any-return]
        self._executable.prepared.release()
        return self._gpu.pool.take(nbytes)

    def _next_state(self) -> StateBuffers:
        if spare := self._executable.spares.take(self._state_shapes):
            return spare  # type: ignore[no-any-return]
        arrays = [self._output(n) for n in range(self._first_state, len(self._shapes))]
        storages = [Storage(x, self._gpu.name) for x in arrays]
        return StateBuffers(storages, [x.address for x in arrays], self._state_shapes)

    def _upload(self, arrays: Sequence[tuple[Any, int]], size: int) -> None:
        workspace, sent = self._gpu.workspace, 0

        def send(stop: int) -> int:
            if stop > sent:
                self._gpu.driver.memcpy_htod_async(workspace.address + sent, workspace.pinned[sent:stop])
            return stop

        for x, offset in arrays:
            if x.nbytes <= _PIECE:
                np.ndarray(x.shape, x.dtype, workspace.pinned, offset)[...] = x
                continue
            data = dense(x).reshape(-1).view("uint8")
            for start in range(0, data.size, _PIECE):
                piece = data[start : start + _PIECE]
                workspace.pinned[offset + start : (stop := offset + start + piece.size)] = piece
                sent = send(stop) if stop - sent >= _PIECE else sent
        send(size)

    def _resident(self, value: Value) -> CudaArray:
        gpu = self._gpu
        if not isinstance(value, Storage):
            return CudaArray.of(gpu, value)
        return self._aligned(value.on(gpu.name, partial(CudaArray.of, gpu)), fill=True)

    def _aligned(self, x: CudaArray, fill: bool) -> CudaArray:
        """Kernels count on 16 bytes' alignment, which a slice of another library's array may lack."""
        if hasattr(x, "aligned_address"):
            return x
        stand_in = CudaArray(self._gpu, x.shape, x.dtype)
        return stand_in.fill_from(x) if fill else stand_in

    def _output(self, number: int) -> CudaArray:
        dtype, reserve = self._program.outputs[number].dtype, self._executable.reserves[number]
        return CudaArray(self._gpu, self._shapes[number], dtype, reserve)

    def _result(self, number: int, target: CudaArray | int) -> Value:
        if not isinstance(target, int):
            return target.to_host() if number < self._returned else Storage(target, self._gpu.name)
        dtype = self._program.outputs[number].dtype
        return np.ndarray(self._shapes[number], dtype, self._gpu.workspace.pinned, target).copy()
