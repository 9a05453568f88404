"""Choosing a device by name. Nothing is opened, and CUDA is not touched, before the first use."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from functools import cache

from graphc.backends.codegen import Generator
from graphc.backends.cpu.device import CpuDevice
from graphc.backends.cpu.generator import CGenerator
from graphc.backends.cuda.autotuner import Tuner
from graphc.backends.cuda.device import CudaDevice
from graphc.backends.cuda.generator import CudaGenerator, usable_precision
from graphc.backends.cuda.libraries import Libraries
from graphc.backends.program import Device
from graphc.graph.errors import DeviceError
from graphc.graph.locks import new_lock
from graphc.runtime.cuda.driver import gpu_count
from graphc.runtime.cuda.gpu import Gpu, installation
from graphc.toolchain.cc import NO_COMPILER, find_compiler

_opening = new_lock(inner=True)
_turn = 0


@dataclass(frozen=True)
class Choice:
    device: Device | None  # None stands for NumPy
    reason: str = ""  # why it is not a faster one

    @property
    def name(self) -> str:
        return self.device.name if self.device else "numpy"


def choose(name: str, precision: str = "float32") -> Choice:
    with _opening:
        if name == "cuda":
            name = f"cuda:{_turn and _turn % gpu_count()}"
        return _automatic(precision, _turn) if name == "auto" else _choose(name, precision)


def take_gpu_in_turn(turn: int) -> None:
    """For one of several processes on a machine: "cuda" comes to mean the GPU that falls to this one."""
    global _turn
    _turn = turn


@cache
def _automatic(precision: str, turn: int) -> Choice:
    try:
        installation(needs_nvcc=True)  # or code that is not cached would fail, where the CPU can run it
        return choose("cuda", precision)
    except DeviceError as error:
        fallback = choose("cpu")
        return Choice(fallback.device, "; ".join(filter(None, [str(error), fallback.reason])))


@cache
def _open_gpu(number: int) -> tuple[Gpu, Tuner]:
    gpu = Gpu(number)
    return gpu, Tuner(gpu, Libraries())


@cache
def _choose(name: str, precision: str) -> Choice:
    if name.startswith("cuda:"):
        return Choice(CudaDevice(*_open_gpu(int(name.removeprefix("cuda:"))), precision))
    if precision != "float32":
        return choose(name)  # only a GPU has a use for less
    if name == "numpy":
        return Choice(None)
    device = CpuDevice(find_compiler())
    return Choice(device) if device.compiler or device.has_cached_runtime() else for_lack_of_compiler()


@cache
def for_lack_of_compiler() -> Choice:
    """What runs C that is not in the cache. It warns once."""
    warnings.warn(f"graphc runs on NumPy, which is much slower: {NO_COMPILER}", stacklevel=1)
    return Choice(None, NO_COMPILER)


def generator_for(target: str, precision: str) -> Generator | None:
    """The code generator for a device or a GPU architecture, which need not be present; None for NumPy."""
    if re.fullmatch(r"cuda(:\d+)?", target):
        return CudaGenerator(precision)
    if re.fullmatch(r"sm_\d{2,3}[af]?", target):
        return CudaGenerator(usable_precision(precision, target))
    if target not in ("cpu", "numpy"):
        raise ValueError(
            f"target must be cpu, numpy, cuda or a GPU architecture such as sm_90; got {target!r}"
        )
    return CGenerator() if target == "cpu" else None
