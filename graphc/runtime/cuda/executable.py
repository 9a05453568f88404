"""One call on a GPU: arguments in through pinned memory, one graph launch, one wait, and results out."""

from __future__ import annotations

import gc
import math
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from graphc.graph.shared import SharedVariable, Storage, concurrent_reads
from graphc.graph.types import itemsize
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.cuda.memory import Allocation, MemoryPool, Reserve
from graphc.runtime.cuda.pinning import MOST_PINNED, PIECE, pin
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
    prologue_key,
)
from graphc.runtime.program import STATUS, STATUS_BYTES, Program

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
            first = len(launcher.program.outputs) - len(caller.replaced)
            swapped = [x for n, x in enumerate(caller.replaced, first) if n not in launcher.program.in_place]
            reserves = [Reserve(gpu.pool) for _ in launcher.program.outputs]
            caller.kept[gpu.name] = reserves, Spares(gpu.pool, swapped), _Prepared(gpu.pool)
        self.reserves, self.spares, self.prepared = caller.kept[gpu.name]

    def serves(self, registers: array[int]) -> bool:
        if not self.launcher.program.externals:
            return True
        with self.gpu.current():
            return self.launcher.routines(registers) is not None

    def runner(self, registers: array[int]) -> CudaRunner:
        return CudaRunner(self, registers)


def _status_words(program: Program) -> int:
    """One for each check. With edits in place, a last one is set once those are bound to be made."""
    return len(program.checked_steps) + bool(program.in_place)


class _Transfers:
    """Where a call's arguments, status and results lie: alike in pinned memory, and on the device."""

    def __init__(self, given: Sequence[Any], program: Program, result_bytes: Sequence[int]) -> None:
        self.size = 0
        on_host = (n for n in program.inputs if not isinstance(given[n], Storage))
        # These two go by the position among the call's values.
        self.arguments = {n: self._place(given[n].nbytes) for n in on_host if given[n].nbytes <= MOST_PINNED}
        self.resident = [n for n in program.inputs if n not in self.arguments]
        self.status = self._place(STATUS_BYTES * _status_words(program))
        self.results = {n: self._place(size) for n, size in enumerate(result_bytes) if size <= MOST_PINNED}

    def _place(self, nbytes: int) -> int:
        offset, self.size = self.size, self.size + -(-nbytes // ALIGNMENT) * ALIGNMENT
        return offset


class _Addresses(NamedTuple):
    """All that a recorded graph holds. Comparing these is quicker than working out the bases."""

    state: list[int]
    generation: int  # of the workspace
    transfers: _Transfers
    prepared: int
    targets: list[int]
    resident: list[int]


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
        self._swapped = [n for n in range(self._first_state, len(self._shapes)) if n not in program.in_place]
        self._state_shapes = [self._shapes[n] for n in self._swapped]
        # For each output that is edited in place, its position among a call's values.
        self._edited = {n: program.inputs[number] for n, number in sorted(program.in_place.items())}
        # The values that may be on the host in one call, and on the device in the next.
        self._movable = [n for n, x in enumerate(caller.leaves) if not isinstance(x, SharedVariable)]
        self._layouts: dict[tuple[object, ...], _Transfers] = {}

    def __call__(
        self, values: list[Value], commit: Commit = no_commit, into: Sequence[Any] = ()
    ) -> list[Any]:
        gpu, name = self._gpu, self._gpu.name
        given: list[Any] = values + self._constants
        key = (bool(into), *[type(given[n]) for n in self._movable])
        if (transfers := self._layouts.get(key)) is None:
            results = zip(self._shapes[: 0 if into else self._returned], self._program.outputs, strict=False)
            sizes = [math.prod(shape) * itemsize(output.dtype) for shape, output in results]
            transfers = self._layouts[key] = _Transfers(given, self._program, sizes)
        try:
            resident = [given[n].copies[name].aligned_address for n in transfers.resident]
        except (KeyError, AttributeError):  # one has yet to be copied to this GPU, or to a better place on it
            resident = None
            for n in transfers.resident:
                if isinstance(given[n], Storage) and name not in given[n].copies:
                    given[
                        n
                    ].host()  # now, since two threads that each held one GPU would wait for the other's
        with gpu.current():
            for _ in range(2):
                try:
                    return self._call(given, resident, transfers, commit, into)
                except (gpu.driver.MemoryError, MemoryError):
                    pass
                gc.collect()  # dropped functions may hold enough
                # Another plan may have left the workspace far larger than this one needs.
                gpu.workspace.release()
                gpu.pool.release()
            raise DoesNotFit(gpu.name, *gpu.driver.mem_get_info())

    def _call(
        self,
        given: list[Any],
        resident: list[int] | None,
        transfers: _Transfers,
        commit: Commit,
        into: Sequence[Any],
    ) -> list[Any]:
        gpu, program, spares = self._gpu, self._program, self._executable.spares
        for position in self._edited.values():
            variable, before = self._executable.caller.leaves[position], given[position]
            given[position] = variable.claim(before, concurrent_reads(), gpu.name, self._copied)
            resident = resident if given[position] is before else None
        if resident is None:
            held = [self._resident(given[n]) for n in transfers.resident]
            resident = [x.address for x in held]
        # Each of these is an array on the device, or an offset among the transfers.
        targets: list[Any] = [self._aligned(x, fill=False) for x in into] or [
            transfers.results[n] if n in transfers.results else self._output(n)
            for n in range(self._first_state)
        ]
        state = spares.take(self._state_shapes) or self._new_state()
        prepared = self._prepared_block() if program.prepared_bytes else None
        (workspace := gpu.workspace).grow(transfers.size + self._arena_bytes, transfers.size)
        addresses = _Addresses(
            state.addresses,
            workspace.generation,
            transfers,
            prepared.address if prepared else 0,
            [workspace.address + x if type(x) is int else x.address for x in targets],
            resident,
        )
        status = np.ndarray(_status_words(program), "i", workspace.pinned, transfers.status)
        if self._edited:
            status[-1] = 0
        try:
            self._run(given, addresses, prepared, waits=bool(transfers.size) or not into)
            if any(failed := status.tolist()[: len(program.checked_steps)]):
                raise FailedStep(next(compress(program.checked_steps, failed)))
            if into:
                return [a if a is b else a.fill_from(b) for a, b in zip(into, targets, strict=True)]
            results, replaced = self._committed(given, targets, state, commit)
        except (KeyboardInterrupt, SystemExit):
            if self._edited:  # if those have been made, so must the other updates be
                gpu.wait()
                if status[-1]:
                    self._committed(given, targets, state, commit)
            raise
        spares.keep(replaced)
        if program.carried and prepared:
            renewed = [
                results[program.carried[n]] if n in program.carried else x for n, x in enumerate(given)
            ]
            self._executable.prepared.made_from = prologue_key(self._executable.token, program, renewed)
        return results

    def _run(self, given: Sequence[Any], at: _Addresses, prepared: Allocation | None, waits: bool) -> None:
        try:
            self._upload(given, at.transfers)
            if prepared:
                self._prepare(given, at, prepared)
            self._replays.run(at, self._queue) if self._replays else self._queue(at, None)
        finally:
            if (
                waits
            ):  # a fault then belongs to this call and precedes its commit; pinned memory is free again
                self._gpu.wait()

    def _committed(
        self, given: Sequence[Any], targets: Sequence[Any], state: StateBuffers, commit: Commit
    ) -> tuple[list[Any], StateBuffers | None]:
        """The results, and the state that they have replaced if that can be used again."""
        results = [*map(self._result, range(len(targets)), targets), *state.storages]
        for number, position in self._edited.items():
            results.insert(number, given[position])
        replaced = self._executable.spares.renew(state, self._gpu.name) if state.storages else None
        any(commit(results))
        return results, replaced

    def _bases(self, at: _Addresses) -> list[int]:
        start, transfers = self._gpu.workspace.address, at.transfers
        places = {n: start + offset for n, offset in transfers.arguments.items()}
        places.update(zip(transfers.resident, at.resident, strict=True))
        inputs, outputs = [places[n] for n in self._program.inputs], [*at.targets, *at.state]
        for number, position in self._edited.items():
            outputs.insert(number, places[position])
        return [
            start + transfers.size,
            start + transfers.status,
            at.prepared,
            *inputs,
            *outputs,
        ]

    def _prepare(self, given: Sequence[Any], at: _Addresses, block: Allocation) -> None:
        kept = self._executable.prepared
        if kept.made_from != (wanted := prologue_key(self._executable.token, self._program, given)):
            kept.made_from = None
            self._launcher(self._tables, self._tables.prologue, self._bases(at), None)
            kept.block, kept.made_from = block, wanted
        if self._program.carried:
            kept.made_from = None  # until the call has succeeded

    def _queue(self, at: _Addresses, stream: Any) -> None:
        driver, bases = self._gpu.driver, self._bases(at)
        if words := _status_words(self._program):
            driver.memset_d8_async(bases[STATUS], 0, STATUS_BYTES * words, stream)
        try:
            self._launcher(self._tables, self._tables.main, bases, stream)
        finally:
            if (download := self._gpu.workspace.pinned[at.transfers.status : at.transfers.size]).size:
                driver.memcpy_dtoh_async(download, bases[STATUS], stream)

    def _copied(self, storage: Storage) -> CudaArray:
        if (own := storage.copies.get(self._gpu.name)) is not None:
            return CudaArray(self._gpu, own.shape, own.dtype).fill_from(own)
        return CudaArray.of(self._gpu, storage.host())

    def _prepared_block(self) -> Allocation:
        block, nbytes = self._executable.prepared.block, self._program.prepared_bytes
        if block and block.size >= nbytes:
            return block  # type: ignore[no-any-return]
        self._executable.prepared.release()
        return self._gpu.pool.take(nbytes)

    def _new_state(self) -> StateBuffers:
        arrays = [self._output(n) for n in self._swapped]
        storages = [Storage(x, self._gpu.name) for x in arrays]
        return StateBuffers(storages, [x.address for x in arrays], self._state_shapes)

    def _upload(self, given: Sequence[Any], transfers: _Transfers) -> None:
        pinned, sent = self._gpu.workspace.pinned, 0
        for number, offset in transfers.arguments.items():
            if (x := given[number]).nbytes <= PIECE:  # the small ones travel together
                np.ndarray(x.shape, x.dtype, pinned, offset)[...] = x
            else:
                self._send(sent, offset)
                pin(x, pinned, offset, self._send)
                sent = offset + x.nbytes
        self._send(sent, transfers.status)

    def _send(self, start: int, stop: int) -> None:
        if stop > start:
            workspace = self._gpu.workspace
            self._gpu.driver.memcpy_htod_async(workspace.address + start, workspace.pinned[start:stop])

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
