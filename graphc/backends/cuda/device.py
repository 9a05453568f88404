"""A GPU as a function sees it: with the precision that the function asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.backends.codegen import Generator
from graphc.backends.cuda.autotuner import Choices, Tuner
from graphc.backends.cuda.generator import CudaGenerator, usable_precision
from graphc.backends.program import Program
from graphc.runtime.cuda.executable import CudaExecutable
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.cuda.memory import Reserve
from graphc.settings import config


class CudaDevice:
    language = "cuda"

    def __init__(self, gpu: Gpu, tuner: Tuner, precision: str) -> None:
        self.gpu, self._tuner, self.model = gpu, tuner, gpu.model
        self.name = self.memory = gpu.name
        self._precision = usable_precision(precision, gpu.architecture)

    def capacity(self) -> int:
        with self.gpu.current():
            return int(self.gpu.driver.mem_get_info()[1])

    def program(self, build: Callable[[Generator], Program], tune: bool = True) -> Program:
        if config.tune == "off":
            return build(CudaGenerator(self._precision))
        program = build(CudaGenerator(self._precision, choices := Choices(self._tuner)))
        if tune and self.gpu.nvcc and self._tuner.tune(choices.open):
            return build(CudaGenerator(self._precision, Choices(self._tuner)))
        return program

    def load(self, program: Program, kept: dict[str, Any]) -> CudaExecutable:
        gpu = self.gpu
        image = gpu.compiled(program.source) if program.functions else b""
        with gpu.current():
            reserves = kept.setdefault(self.name, [Reserve(gpu.pool) for _ in program.outputs])
            return CudaExecutable(gpu, program, Launcher(gpu, program, image and gpu.module(image)), reserves)
