"""Choosing a device by name. Nothing is opened, and no driver is touched, before the first use."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from graphc.backends.codegen import Generator
from graphc.backends.cpu.device import CpuDevice, host_target
from graphc.backends.cpu.generator import CGenerator
from graphc.backends.device import Device
from graphc.graph.errors import DeviceError
from graphc.graph.locks import new_lock
from graphc.plan.target import Flags
from graphc.runtime.cuda.driver import gpu_count
from graphc.runtime.cuda.gpu import Gpu, installation
from graphc.runtime.library import compiler, library
from graphc.runtime.opencl import devices as opencl
from graphc.settings import config
from graphc.toolchain.c_compiler import NO_COMPILER
from graphc.toolchain.failures import NotCached
from graphc.toolchain.host import thread_count

_opening = new_lock(inner=True)
_turn = 0


@dataclass(frozen=True)
class Choice:
    device: Device | None  # None stands for NumPy
    reason: str = ""  # why it is not a faster one

    @property
    def name(self) -> str:
        return self.device.name if self.device else "numpy"


def current_flags(precision: str = "float32") -> Flags:
    seconds = float(config.tune_seconds) if config.tune == "on" else None
    return Flags(precision, thread_count(), config.winograd == "on", config.atomics == "on", seconds)


def choose(name: str, flags: Flags | None = None) -> Choice:
    flags = flags or current_flags()
    with _opening:
        if name == "cuda":
            name = f"cuda:{_turn and _turn % gpu_count()}"
        if name == "opencl":
            name = f"opencl:{opencl.default_number()}"
        if name == "auto" and (reason := _why_no_gpu(_turn)):
            fallback = _choose("cpu", flags)
            return Choice(fallback.device, "; ".join(filter(None, [reason, fallback.reason])))
        return choose("cuda", flags) if name == "auto" else _choose(name, flags)


def take_gpu_in_turn(turn: int) -> None:
    """For one of several processes on a machine: "cuda" comes to mean the GPU that falls to this one."""
    global _turn
    _turn = turn


@cache
def _why_no_gpu(turn: int) -> str:
    try:
        installation(needs_nvcc=True)  # or code that is not cached would fail, where the CPU can run it
        choose("cuda")
    except DeviceError as error:
        return str(error)
    return ""


@cache
def _open_gpu(number: int) -> Callable[[Flags], Device]:
    gpu = Gpu(number)
    _require_runtime("CUDA")
    from graphc.backends.cuda.device import devices_on  # only now, so that importing graphc stays quick

    return devices_on(gpu)


@cache
def _choose(name: str, flags: Flags) -> Choice:
    if name.startswith("cuda:"):
        return Choice(_open_gpu(int(name.removeprefix("cuda:")))(flags))
    if name.startswith("opencl:"):
        opencl.numbered(number := int(name.removeprefix("opencl:")))  # which says what is missing
        _require_runtime("OpenCL")
        from graphc.backends.opencl.device import OpenClDevice

        return Choice(OpenClDevice(number, flags))
    if name == "numpy":
        return Choice(None)
    return Choice(CpuDevice(flags)) if _has_runtime() else for_lack_of_compiler()


def _require_runtime(back_end: str) -> None:
    if not _has_runtime():
        raise DeviceError(
            f"{back_end} is not available: {NO_COMPILER}, and graphc's runtime is not in the cache"
        )


def _has_runtime() -> bool:
    try:
        return bool(compiler() or library())
    except NotCached:
        return False


@cache
def for_lack_of_compiler() -> Choice:
    """What runs C that is not in the cache. It warns once."""
    warnings.warn(f"graphc runs on NumPy, which is much slower: {NO_COMPILER}", stacklevel=1)
    return Choice(None, NO_COMPILER)


def generator_for(target: str, flags: Flags) -> Generator | None:
    """The code generator for a device or a GPU architecture, which need not be present; None for NumPy."""
    if found := re.fullmatch(r"cuda(?::\d+)?|(sm_\d{2,3}[af]?)", target):
        from graphc.backends.cuda.architectures import cuda_target
        from graphc.backends.cuda.generator import CudaGenerator

        return CudaGenerator(cuda_target(found[1] or "cuda", flags))
    if re.fullmatch(r"opencl(:\d+)?", target):
        from graphc.backends.opencl.generator import OpenClGenerator, opencl_target

        return OpenClGenerator(opencl_target(flags, opencl.Limits()))
    if target not in ("cpu", "numpy"):
        raise ValueError(
            f"target must be cpu, numpy, opencl, cuda or a GPU architecture such as sm_90; got {target!r}"
        )
    return CGenerator(host_target(flags)) if target == "cpu" else None
