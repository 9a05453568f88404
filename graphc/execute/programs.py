"""The Programs of one segment: finding the one that serves a call, and making it if there is none."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from graphc.activity import activity
from graphc.backends.device import Device
from graphc.execute.compile_error import blamed
from graphc.execute.garbage import note_held
from graphc.execute.planner import Planner
from graphc.execute.program_cache import Shelf
from graphc.graph.errors import OutOfMemoryError
from graphc.graph.locks import new_lock
from graphc.graph.report import counted
from graphc.graph.shared import Storage
from graphc.graph.sizes import Pattern
from graphc.runtime.executable import Caller, Executable
from graphc.runtime.program import Program
from graphc.toolchain.failures import CompilerFailed

_MOST_PROGRAMS = 128


class Bound(NamedTuple):
    program: Program
    executable: Executable
    registers: array[int]


class Programs:
    def __init__(self, planner: Planner, returned: int) -> None:
        self._planner, self._returned = planner, returned
        self._loaded: list[tuple[Program, Executable]] = []
        self._planning = new_lock(inner=True)

    @cached_property
    def _caller(self) -> Caller:
        planner = self._planner
        returned = self._returned + (planner.probes.count if planner.probes else 0)
        constants = [Storage(x.data) for x in planner.key.constants]
        return Caller(returned, planner.leaves, constants, planner.replaced, {})

    def existing(self, sizes: Sequence[int]) -> Bound | None:
        """The oldest comes first, since it has the most sizes compiled in."""
        for program, executable in self._loaded:
            if (registers := program.bind(sizes)) is not None and executable.serves(registers):
                return Bound(program, executable, registers)
        return None

    def pattern(self, sizes: Sequence[int]) -> Pattern:
        """Of the Program that a call with these free sizes would run."""
        bound = self.existing(sizes)
        return bound.program.pattern if bound else self._planner.history_after(sizes).pattern(sizes)

    def bound(self, sizes: Sequence[int], device: Device) -> Bound:
        if bound := self.existing(sizes):
            return bound
        with self._planning:
            return self.existing(sizes) or self._added(sizes, device)

    def _added(self, sizes: Sequence[int], device: Device) -> Bound:
        planner = self._planner
        pattern = (history := planner.history_after(sizes)).pattern(sizes)
        shelf = planner.shelf(pattern, device)
        try:
            bound = self._from_shelf(shelf, sizes, device) or self._planned(pattern, shelf, sizes, device)
        except CompilerFailed as error:
            raise blamed(error, planner.assembly(pattern, sizes, device), planner.groups) from None
        planner.history = history
        if not self._loaded:  # later Programs share the first one's memory
            constants = sum(x.data.nbytes for x in planner.key.constants)
            note_held(bound.registers[bound.program.arena_bytes] + bound.program.prepared_bytes + constants)
        kept = (
            self._loaded if len(self._loaded) < _MOST_PROGRAMS else chain(self._loaded[:1], self._loaded[2:])
        )
        self._loaded = [*kept, (bound.program, bound.executable)]
        return bound

    def _from_shelf(self, shelf: Shelf | None, sizes: Sequence[int], device: Device) -> Bound | None:
        for program in shelf.programs() if shelf else ():
            if bound := self._loaded_for(program, sizes, device):
                return bound
        return None

    def _planned(self, pattern: Pattern, shelf: Shelf | None, sizes: Sequence[int], device: Device) -> Bound:
        # Arithmetic on varying sizes can overflow on the way to a result that does not. Fixed ones cannot.
        for attempt in dict.fromkeys([pattern, tuple(sizes)]):
            with activity("plan", "planning"):
                program, is_final = self._planner.program(attempt, sizes, device)
            if bound := self._loaded_for(program, sizes, device):
                if shelf and is_final:
                    shelf.add(program)
                return bound
        raise OutOfMemoryError(f"a product of the sizes {tuple(sizes)} does not fit in 64 bits")

    def _loaded_for(self, program: Program, sizes: Sequence[int], device: Device) -> Bound | None:
        with activity("compile", f"compiling {counted(len(program.kernels), 'kernel')} for {device.name}"):
            if (registers := program.bind(sizes)) is None:  # the first use compiles the runtime
                return None
            executable = device.load(program, self._caller)
            return Bound(program, executable, registers) if executable.serves(registers) else None
