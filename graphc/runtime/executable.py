"""What running a Program means on every device."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from graphc.graph.shared import SharedVariable, Storage
from graphc.graph.types import Array
from graphc.runtime.program import FIRST_INPUT, STATUS_BYTES, Program

ALIGNMENT = 256  # a whole number of cache lines, and what CUDA itself aligns to

Value: TypeAlias = Array | Storage

# From a run's results, an iterator that makes them the function's new state. It runs no bytecode, so a
# signal handler finds all of the state replaced or none. Only a run that has succeeded uses it up.
Commit: TypeAlias = Callable[[Sequence[Any]], Iterator[None]]


def no_commit(results: Sequence[Any]) -> Iterator[None]:
    return iter(())


class Runner(Protocol):
    """A Program that is bound to one set of sizes."""

    def __call__(self, values: list[Value], commit: Commit = ..., into: Sequence[Any] = ...) -> list[Any]:
        """The results. `into` may hold a dense array on the device for each; a GPU is then not waited for."""


class Caller(NamedTuple):
    """What a segment tells each Program that it loads."""

    returned: int  # this many results are NumPy arrays. The others stay on the device, as `Storage`.
    leaves: Sequence[Any]  # the variable for each of a call's values
    constants: Sequence[Storage]  # which count as further values
    replaced: Sequence[SharedVariable]  # by the last results. The call holds their locks.
    kept: dict[str, Any]  # where a device may keep idle memory, for all Programs of the segment


class Executable(Protocol):
    def serves(self, registers: array[int]) -> bool:
        """False if a library that the Program calls refuses these sizes, or is gone."""

    def runner(self, registers: array[int]) -> Runner: ...


class FailedStep(Exception):
    """A kernel met an index or a label out of range, or a NaN under guard."""

    def __init__(self, step: int) -> None:
        self.step = step


@dataclass
class DoesNotFit(Exception):
    """A call needs more memory than its device has free."""

    device: str
    free: int
    total: int


class Tables:
    """The `Bound` of c/python.c, for the prologue and the main script. It keeps what they point to."""

    def __init__(self, program: Program, registers: array[int], kernels: array[int]) -> None:
        self.registers, self._held = registers, (program, kernels)
        given = FIRST_INPUT + len(program.inputs) + len(program.strided) + len(program.outputs)
        status_bytes = -(-STATUS_BYTES * len(program.checked_steps) // 8) * 8

        def packed(script: array[int]) -> bytes:
            addresses = (table.buffer_info()[0] for table in (script, registers, kernels))
            return struct.pack("6q", *addresses, given, program.bases, status_bytes)

        self.prologue, self.main = packed(program.prologue), packed(program.script)
        words = max(len(program.prologue), len(program.script))
        self.nbytes = status_bytes + 8 * (program.bases + 2 * words)  # that a run works in


def prologue_key(token: object, program: Program, given: Sequence[Any]) -> object:
    """While this stays equal, what the prologue left holds. `token` stands for the loaded Program."""
    return token, [given[n].version for n in program.prepared_from]


def output_shapes(program: Program, registers: array[int]) -> list[tuple[int, ...]]:
    return [tuple([registers[n] for n in output.shape]) for output in program.outputs]
