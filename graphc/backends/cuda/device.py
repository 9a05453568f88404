"""A GPU as a function sees it: with the settings that the function was frozen with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from graphc.backends.codegen import Generator
from graphc.backends.cuda.architectures import cuda_target
from graphc.backends.cuda.autotuner import Autotuner, Choices
from graphc.backends.cuda.generator import CudaGenerator
from graphc.backends.cuda.libraries import Libraries
from graphc.backends.device import Device, HasFamily
from graphc.plan.target import Flags
from graphc.runtime.cuda.executable import CudaExecutable
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.executable import Caller
from graphc.runtime.program import Program

_Planned = TypeVar("_Planned", bound=HasFamily)


class CudaDevice(Device):
    gpu: Gpu

    def __init__(self, gpu: Gpu, autotuner: Autotuner, flags: Flags) -> None:
        super().__init__(cuda_target(gpu.architecture, flags, gpu.processors, gpu.shared_bytes))
        self.gpu, self.autotuner, self.model = gpu, autotuner, gpu.model
        self.name = self.memory = gpu.name

    def identity(self) -> Sequence[str]:
        is_tuned = self.target.flags.tune_seconds is not None
        return *super().identity(), *(self.autotuner.machine() if is_tuned else ())

    def capacity(self) -> int:
        with self.gpu.current():
            return int(self.gpu.driver.mem_get_info()[1])

    def plan(self, build: Callable[[Generator], _Planned], tune: bool = True) -> tuple[_Planned, bool]:
        """With the remembered methods. If some are missing, they are tuned and it is made again."""
        if (seconds := self.target.flags.tune_seconds) is None:
            return build(CudaGenerator(self.target)), True
        planned = build(CudaGenerator(self.target, choices := Choices(self.autotuner)))
        is_due = tune and self.gpu.nvcc and not choices.are_final(seconds)
        if is_due and self.autotuner.tune(choices, self.target, planned.family, seconds):
            planned = build(CudaGenerator(self.target, choices := Choices(self.autotuner)))
        return planned, choices.are_final(seconds)

    def load(self, program: Program, caller: Caller) -> CudaExecutable:
        gpu = self.gpu
        image = gpu.compiled(program.source) if program.kernels else b""
        with gpu.current():
            return CudaExecutable(gpu, Launcher(gpu, program, image, self.autotuner.libraries.find), caller)


def devices_on(gpu: Gpu) -> Callable[[Flags], CudaDevice]:
    """They differ in their settings, and share an autotuner."""
    return partial(CudaDevice, gpu, Autotuner(gpu, Libraries()))
