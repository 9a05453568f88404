"""What every back end offers a segment."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from graphc.backends.codegen import Generator
from graphc.graph.errors import DeviceError
from graphc.graph.shared import Storage
from graphc.graph.sizes import Family
from graphc.plan.target import Target
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.executable import Caller, Executable
from graphc.runtime.foreign import Foreign
from graphc.runtime.program import Program
from graphc.toolchain.host import thread_count


class HasFamily(Protocol):
    @property
    def family(self) -> Family: ...


_Planned = TypeVar("_Planned", bound=HasFamily)


class Device:
    kind: str  # "cpu", "cuda" or "opencl"
    name: str
    model: str  # of the processor
    memory: str  # where `Storage` files the outputs that were left on the device
    gpu: Gpu | None = None  # CUDA's
    largest_allocation: int | None = None  # where one cannot take all of the memory

    def __init__(self, target: Target) -> None:
        self._target, self._process = target, os.getpid()

    @property
    def target(self) -> Target:
        """It is frozen, except that a forked child counts its threads again."""
        if self._process != os.getpid():
            self._target = replace(self._target, flags=replace(self._target.flags, threads=thread_count()))
            self._process = os.getpid()
        return self._target

    def identity(self) -> Sequence[str]:
        """All that a Program depends on, other than the graph and graphc's own code."""
        return repr(self.target), str(self.capacity())

    def capacity(self) -> int:
        """The bytes of its memory, in use or not."""
        raise NotImplementedError

    def plan(self, build: Callable[[Generator], _Planned], tune: bool = True) -> tuple[_Planned, bool]:
        """What `build` makes with this device's generator, and whether a later try would make the same.

        Without `tune`, nothing runs or is compiled.
        """
        raise NotImplementedError

    def load(self, program: Program, caller: Caller) -> Executable:
        raise NotImplementedError

    def check_dtype(self, what: str, dtype: str) -> None:
        """For what a user gives or gets. Inside a plan, a device makes do without a dtype that it lacks."""
        if dtype == "float64" and not self._target.has_float64:
            raise DeviceError(
                f"{what} is float64, which {self.name} ({self.model}) does not have; cast it to float32, "
                "and set floatX=float32 so that Python's numbers do not widen it"
            )

    def view(self, x: Foreign, shape: tuple[int, ...], before: int = 0) -> Storage:
        """A caller's array on this device, as a row-major tensor that starts `before` bytes ahead of it."""
        raise NotImplementedError

    def writing(
        self, operands: Sequence[Foreign], out: Foreign | None, shape: tuple[int, ...], stream: Any
    ) -> AbstractContextManager[Any]:
        """Gives `out`, or a new array, for a call that is in order with `stream` and with the arrays' own."""
        raise NotImplementedError
