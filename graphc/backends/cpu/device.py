"""The CPU as a function sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from graphc.backends.codegen import Generator
from graphc.backends.cpu.generator import CGenerator
from graphc.backends.device import Device
from graphc.plan.target import Flags, Target
from graphc.runtime import host_memory
from graphc.runtime.cpu.executable import CpuExecutable
from graphc.runtime.executable import Caller
from graphc.runtime.program import Program
from graphc.toolchain.host import host

_T = TypeVar("_T")


def host_target(flags: Flags) -> Target:
    """Only a GPU has a use for the other flags and precisions."""
    processor, precision = host(), flags.precision if flags.precision == "mixed_bfloat16" else "float32"
    used = Flags(precision, flags.threads, flags.winograd)
    return Target(
        "c",
        processor.identity,
        used,
        processor.vector_bytes,
        processor.vector_registers,
        processor.has_bfloat16,
    )


class CpuDevice(Device):
    kind = name = "cpu"
    memory = "host"

    def __init__(self, flags: Flags) -> None:
        super().__init__(host_target(flags))
        self.model = host().model

    def capacity(self) -> int:
        return host_memory.total()

    def plan(self, build: Callable[[Generator], _T], tune: bool = True) -> tuple[_T, bool]:
        return build(CGenerator(self.target)), True

    def load(self, program: Program, caller: Caller) -> CpuExecutable:
        return CpuExecutable(program, caller)
