"""Running a Program on the CPU: one C call, which releases the GIL."""

from __future__ import annotations

import math
import os
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphc.graph.shared import Storage, concurrent_reads, dense
from graphc.graph.types import Array
from graphc.runtime import host_memory
from graphc.runtime.cpu import workspace
from graphc.runtime.cpu.results import LARGE, ResultPool, aligned_bytes
from graphc.runtime.executable import (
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
from graphc.runtime.library import DETAIL, address_of, compiler, library
from graphc.runtime.program import FIRST_INPUT, TICK, Program
from graphc.toolchain.c_compiler import load_library
from graphc.toolchain.host import thread_count
from graphc.toolchain.loader import unload

_has_pool = False


def _size_pool() -> None:
    """At the first call of a process, since a forked worker may first narrow its affinity."""
    global _has_pool
    library().graphc_use_threads(thread_count())
    _has_pool = True


def _forget_pool() -> None:
    global _has_pool
    _has_pool = False


os.register_at_fork(after_in_child=_forget_pool)


def _copied(storage: Storage) -> Array:
    return np.array(storage.host(), order="C")


class Memory:
    """What one call at a time works in. The next call uses it again, which spares the page faults."""

    def __init__(self) -> None:
        self.arena = self.prepared = aligned_bytes(0)
        self.prepared_for: object = None  # the Program, and the versions of what its prologue read

    def fit(self, arena_bytes: int, prepared_bytes: int, result_bytes: int) -> None:
        if self.arena.size < arena_bytes:
            slack = arena_bytes // 4 if self.arena.size else 0  # so that growing sizes seldom move it
            self.arena = aligned_bytes(0)
            host_memory.require(arena_bytes + result_bytes)
            self.arena = aligned_bytes(arena_bytes + slack)
        if self.prepared.size < prepared_bytes:
            host_memory.require(prepared_bytes)
            self.prepared, self.prepared_for = aligned_bytes(prepared_bytes), None
        host_memory.require(result_bytes)


class CpuExecutable:
    def __init__(self, program: Program, caller: Caller) -> None:
        self.program, self.caller, self.kernels = program, caller, array("q")
        self.token = object()  # stands for it, without keeping it alive
        self.idle, self.results = caller.kept.setdefault("cpu", ([], ResultPool()))
        if program.kernels:
            module = load_library(compiler(), program.source, [k.source for k in program.kernels.values()])
            weakref.finalize(self, unload, module).atexit = False  # a daemon thread may be in it then
            self.kernels.extend(address_of(module[name]) for name in program.kernels)
        if program.is_timed:
            self.kernels.append(address_of(library()[TICK]))

    def serves(self, registers: array[int]) -> bool:
        return True

    def runner(self, registers: array[int]) -> CpuRunner:
        return CpuRunner(self, registers)


class CpuRunner:
    def __init__(self, executable: CpuExecutable, registers: array[int]) -> None:
        program, caller = executable.program, executable.caller
        self._executable, self._program, self._idle = executable, program, executable.idle
        self._constants, self._run = list(caller.constants), library().graphc_python_run_cpu
        self._tables = Tables(program, registers, executable.kernels)
        self._claimed = [
            (program.inputs[n], caller.leaves[program.inputs[n]]) for n in program.in_place.values()
        ]
        # For each output: how to make its array, and the input whose place it takes instead, if any.
        self._outputs: list[tuple[Callable[[], Array], int | None, bool]] = []
        self._arena_bytes, self._result_bytes = registers[program.arena_bytes], 0
        for number, shape in enumerate(output_shapes(program, registers)):
            dtype, over = np.dtype(program.outputs[number].dtype), program.in_place.get(number)
            nbytes = math.prod(shape) * dtype.itemsize
            make = partial(executable.results.empty, number) if nbytes >= LARGE else np.empty
            self._outputs.append((partial(make, shape, dtype), over, number < caller.returned))
            self._result_bytes += nbytes if over is None else 0
        self._needs_check = bool(program.prepared_bytes) or self._result_bytes >= host_memory.WORTH_ASKING

    def __call__(
        self, values: list[Value], commit: Commit = no_commit, into: Sequence[Any] = ()
    ) -> list[Any]:
        program = self._program
        if not _has_pool:
            _size_pool()
        given: list[Any] = values + self._constants
        try:
            if self._claimed:
                reads = concurrent_reads()
                for position, variable in self._claimed:
                    given[position] = variable.claim(given[position], reads, "host", _copied)
            memory, space = self._take_memory(), workspace.take(self._tables.nbytes)
            arrays = [memory.arena, space, memory.prepared]
            for position in program.inputs:
                if type(x := given[position]) is Storage:
                    x = x.dense() if x.lent or "host" not in x.copies else x.copies["host"]
                elif not x.flags.carray and not self._is_read_as_it_lies(position, x):
                    x = dense(x)
                arrays.append(x)
            for number in program.strided:
                arrays.append(np.array((x := arrays[FIRST_INPUT + number]).strides, "int64") // x.itemsize)
            results = [*into]
            arrays += results
            for make, over, is_returned in () if into else self._outputs:
                if over is None:
                    arrays.append(x := make())
                    results.append(x if is_returned else Storage(x))
                else:
                    arrays.append(arrays[FIRST_INPUT + over])
                    results.append(given[program.inputs[over]])
        except MemoryError:
            raise DoesNotFit("cpu", host_memory.free(), host_memory.total()) from None
        if program.prepared_bytes:
            self._prepare(memory, given, arrays)
        outcome = self._run(self._tables.main, arrays, commit(results))
        self._idle.append(memory)
        workspace.idle.append(space)
        if outcome:
            raise FailedStep(program.checked_steps[outcome // DETAIL])
        return results

    def _is_read_as_it_lies(self, position: int, x: Array) -> bool:
        is_strided = any(self._program.inputs[number] == position for number in self._program.strided)
        return is_strided and x.flags.aligned and not any(stride % x.itemsize for stride in x.strides)

    def _prepare(self, memory: Memory, given: list[Any], arrays: list[Array]) -> None:
        wanted = prologue_key(self._executable.token, self._program, given)
        if memory.prepared_for != wanted:
            self._run(self._tables.prologue, arrays, iter(()))
            memory.prepared_for = wanted

    def _take_memory(self) -> Memory:
        try:
            memory: Memory = self._idle.pop()
        except IndexError:
            memory = Memory()
        if self._needs_check or memory.arena.size < self._arena_bytes:
            memory.fit(self._arena_bytes, self._program.prepared_bytes, self._result_bytes)
        return memory
