"""A plan in the form that the runtime takes. It is plain data, and serves a family of shapes."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphc.graph import tape
from graphc.graph.sizes import Pattern
from graphc.runtime.library import library

# An address is a base and an offset. These bases come first; then one per input, output and cursor.
ARENA, STATUS, PREPARED, FIRST_INPUT = range(4)
STATUS_BYTES = 4
END, LAUNCH, EXTERNAL, BANDED, REPEAT, CHECK = range(6)  # the records of c/script.h
TICK = "graphc_tick"  # the profiler's kernel, which is in c/clock.c and c/clock.cu
NUMBER = -1  # in place of a base: the argument is a size, not an address


class KernelEntry(NamedTuple):
    """A kernel of the module."""

    source: str
    grids: Sequence[int]  # the registers that hold its launches' counts of tasks
    shared_bytes: int  # the most that a launch asks for, where that is fixed


class Output(NamedTuple):
    shape: Sequence[int]  # registers
    dtype: str


@dataclass(frozen=True)
class Program:
    source: str
    kernels: dict[str, KernelEntry]  # the script counts them in this order
    # The same for libraries' routines: the key that the device finds each by, and the registers of its sizes.
    externals: Sequence[tuple[Hashable, Sequence[int]]]
    pattern: Pattern
    code: array[int] | list[tape.Instruction]  # of `bind`; a list only if a user's op has a shape rule
    script: array[int]
    prologue: array[int]  # a script that has to run first, but only when its inputs have changed
    launches: int  # a register: those of one call, with loops written out; huge if a loop can stop early
    bases: int
    inputs: Sequence[int]  # the positions, among a call's values, of those that kernels read
    outputs: Sequence[Output]
    arena_bytes: int  # a register
    largest_bytes: int  # a register: of the largest tensor that is stored
    prepared_bytes: int  # what the prologue leaves
    prepared_from: Sequence[int]  # the inputs that it reads
    checked_steps: Sequence[int]  # for each status word, the step that may set it
    in_place: dict[int, int]  # for each output that is written over an input, that input
    # The values whose prepared copies a call brings up to date, each with the output that replaces it.
    carried: dict[int, int]
    strided: Sequence[
        int
    ] = ()  # the inputs that are read as they lie. Their strides count as further inputs.
    is_timed: bool = False  # it launches TICK, which counts as the kernel after its own
    # If the arena may lie in pieces, its buffers have the last bases: here, registers for offset and bytes.
    intermediates: Sequence[tuple[int, int]] = ()

    def bind(self, sizes: Sequence[int]) -> array[int] | None:
        """The registers for a call with these free sizes, if the Program serves it."""
        try:
            registers = array("q", sizes)
        except OverflowError:
            return None
        if isinstance(self.code, list):
            values = list(sizes)
            return array("q", values) if tape.run(self.code, values) else None
        registers.frombytes(bytes(8 * (count := len(self.code) // 3)))
        code, place = self.code.buffer_info()[0], registers.buffer_info()[0]
        return registers if library().graphc_bind(code, count, place, len(sizes)) else None
