"""Running a program on the CPU: one C call, which releases the GIL."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain, compress
from typing import Any

import numpy as np

from graphc.backends.codegen import Generator
from graphc.backends.cpu.generator import CGenerator
from graphc.backends.program import FIRST_INPUT, Commit, FailedStep, NoRoom, Program
from graphc.backends.script import Banded, Check, Item, Launch, Repeat
from graphc.graph.shared import Storage, Stored, dense
from graphc.graph.types import Array
from graphc.runtime import host_memory
from graphc.runtime.cpu import workspace
from graphc.runtime.cpu.results import LARGE, Results, aligned_bytes
from graphc.toolchain.cc import load_library
from graphc.toolchain.failures import NotCached
from graphc.toolchain.host import host, thread_count
from graphc.toolchain.loader import unload

# The data pointer is the first field of NumPy's array object. Every compiled extension relies on that.
_DATA_OFFSET = object.__basicsize__
_RUN = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_char_p)
_END, _REPEAT, _CHECK, _BANDED = range(4)  # in place of a kernel
_NUMBER = -1  # in place of a base: the argument is a size, not an address


class CpuDevice:
    name = "cpu"
    memory = "host"
    language = "c"

    def __init__(self, compiler: list[str] | None) -> None:
        """With no compiler, it runs only what is in the cache."""
        self.compiler, self.model = compiler, host().model
        self.has_pool = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "has_pool", False))

    @cached_property
    def runtime(self) -> ctypes.CDLL:
        """runtime.c, which all modules share along with its threads."""
        library = load_library(self.compiler, (CGenerator.templates / "runtime.c").read_text())
        api = ctypes.pythonapi
        python = api.PyEval_SaveThread, api.PyEval_RestoreThread, api.PyErr_CheckSignals
        library.graphc_start(*python, workspace.SCRATCH_BYTES)
        return library

    def has_cached_runtime(self) -> bool:
        try:
            return bool(self.runtime)
        except NotCached:
            return False

    def size_pool(self) -> None:
        """At the first call of a process, since a forked worker may first narrow its affinity."""
        self.runtime.graphc_use_threads(thread_count())
        self.has_pool = True

    def capacity(self) -> int:
        return host_memory.total()

    def program(self, build: Callable[[Generator], Program], tune: bool = True) -> Program:
        return build(CGenerator())

    def load(self, program: Program, kept: dict[str, Any]) -> CpuExecutable:
        return CpuExecutable(self, program, *kept.setdefault(self.name, ([], Results())))


class CpuExecutable:
    def __init__(
        self, device: CpuDevice, program: Program, idle_arenas: list[Array], results: Results
    ) -> None:
        self._device, self._program, self._idle_arenas = device, program, idle_arenas
        self._run = _RUN(("graphc_run", device.runtime))
        if program.functions:
            self._library = load_library(device.compiler, program.source, list(program.functions.values()))
            weakref.finalize(self, unload, self._library).atexit = False  # a daemon thread may be in it then
        given = FIRST_INPUT + len(program.inputs) + len(program.outputs)
        # Updates in place follow the last check, so up to there a run may be left with nothing changed.
        checks = [number for number, item in enumerate(program.script) if isinstance(item, Check)]
        safe = max(checks, default=0) if program.in_place else len(program.script)
        words = [program.bases, given, _DATA_OFFSET, *self._words(program.script[:safe], True)[:-1]]
        words += self._words(program.script[safe:], False)
        self._script = struct.pack(f"{len(words)}q", *words)
        self._table_bytes = 8 * program.bases + len(self._script)  # no launch is longer than the script
        self._pack = struct.Struct(f"{given + 1}P").pack
        self._outputs, self._result_bytes = [], 0
        for number, (shape, name) in enumerate(program.outputs):
            dtype = np.dtype(name)
            make = partial(results.empty, number) if math.prod(shape) * dtype.itemsize >= LARGE else np.empty
            self._outputs.append((program.in_place.get(number), partial(make, shape, dtype)))
            self._result_bytes += 0 if number in program.in_place else math.prod(shape) * dtype.itemsize

    def _words(self, script: Sequence[Item], may_be_left: bool) -> list[int]:
        """The script in the form that runtime.c describes."""
        addresses = self._program.addresses
        words: list[int] = []
        for item in script:
            match item:
                case Launch():
                    function = ctypes.cast(self._library[item.function], ctypes.c_void_p).value or 0
                    arguments = [addresses[b] for b in item.buffers] + [(_NUMBER, n) for _, n in item.sizes]
                    words += [function, item.tasks, len(arguments), *chain(*arguments)]
                case Check():
                    words += [_CHECK, *addresses[item.failed]]
                case Banded():
                    body = self._words(item.body, may_be_left)
                    words += [_BANDED, item.tasks, len(body), *body]
                case Repeat():
                    body = self._words(item.body, may_be_left)
                    stop = addresses[item.stop] if item.stop else (_NUMBER, 0)
                    words += [_REPEAT, item.count, len(item.cursors), len(body), may_be_left, *stop]
                    for cursor in item.cursors:
                        words += [addresses[cursor.view][0], *addresses[cursor.buffer], *cursor.in_bytes()]
                    words += body
        return [*words, _END]

    def __call__(
        self, inputs: Sequence[Array | Storage], returned: int, into: Sequence[Any], commit: Commit
    ) -> list[Stored]:
        program = self._program
        if not self._device.has_pool:
            self._device.size_pool()
        try:
            arena, space = self._take_arena(), workspace.take(self._table_bytes)
            arrays = [x.dense() if type(x) is Storage else dense(x) for x in inputs]  # type: ignore[arg-type]
            outputs: Any = into or [make() if over is None else arrays[over] for over, make in self._outputs]
        except MemoryError:
            raise NoRoom(program, "cpu", host_memory.free(), host_memory.total()) from None
        status = np.zeros(len(program.checked_steps), np.int32) if program.checked_steps else arena
        bases = self._pack(id(arena), id(status), *map(id, arrays), *map(id, outputs), id(space))
        if program.in_place:
            # Only if the run comes to its end, and with no bytecode in between.
            any(map(any, compress([commit(outputs)], map(self._run, [self._script], [bases]))))
        else:
            self._run(self._script, bases)
        self._idle_arenas.append(arena)
        workspace.idle.append(space)
        if program.checked_steps and np.count_nonzero(status):
            raise FailedStep(program, status)
        return list(outputs)

    def _take_arena(self) -> Array:
        """One that no other call is using. Reuse spares the page faults."""
        size = self._program.arena_bytes
        try:
            if (arena := self._idle_arenas.pop()).size >= size:
                host_memory.require(self._result_bytes)
                return arena
            del arena
        except IndexError:
            pass
        host_memory.require(size + self._result_bytes)
        return aligned_bytes(size)
