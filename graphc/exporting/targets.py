"""The machines that a library can be exported for."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from typing import NamedTuple

from graphc.backends.codegen import Generator
from graphc.backends.cpu.device import host_target
from graphc.backends.cpu.generator import CGenerator
from graphc.backends.devices import generator_for
from graphc.plan.target import Flags

# The bytes of a vector, and how many registers hold one.
_VECTORS = {
    "x86-64": (16, 16),
    "x86-64-v2": (16, 16),
    "x86-64-v3": (32, 16),
    "x86-64-v4": (64, 32),
    "aarch64": (16, 32),
}


class _DenseGenerator(CGenerator):
    reads_strides = False  # a C caller's arrays have none


class Machine(NamedTuple):
    generator: Generator
    flags: str = ""  # for the C compiler
    processor: str = ""  # as `uname -m` says it, if it may not be the one that builds

    @property
    def is_gpu(self) -> bool:
        return self.generator.target.dialect == "cuda"


def machine_for(name: str, flags: Flags) -> Machine:
    if isinstance(name, str) and re.fullmatch(r"sm_\d{2,3}[af]?", name):
        generator = generator_for(name, flags)
        assert generator
        return Machine(generator)
    target, processor = host_target(flags), ""
    if name == "cpu":
        option = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    elif name in _VECTORS:
        width, registers = _VECTORS[name]
        target = replace(
            target, architecture=name, vector_bytes=width, vector_registers=registers, has_bfloat16=False
        )
        option, processor = ("-march=armv8-a", name) if name == "aarch64" else (f"-march={name}", "x86_64")
    else:
        raise ValueError(
            f"target must be cpu, {', '.join(_VECTORS)} or a GPU architecture such as sm_90; got {name!r}"
        )
    option += " -mprefer-vector-width=512" * (target.vector_bytes == 64)
    return Machine(_DenseGenerator(target), option, processor)
