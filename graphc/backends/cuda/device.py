"""A GPU as a function sees it: with the settings that the function was frozen with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from graphc.backends.codegen import Generator
from graphc.backends.cuda.architectures import cuda_target
from graphc.backends.cuda.autotuner import CudaAutotuner
from graphc.backends.cuda.libraries import Libraries
from graphc.backends.device import Device, HasFamily
from graphc.graph.shared import Storage
from graphc.plan.target import Flags
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.executable import CudaExecutable
from graphc.runtime.cuda.foreign import BorrowedArray, ForeignArray
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.cuda.streams import before_our_work, in_order_with
from graphc.runtime.executable import Caller
from graphc.runtime.foreign import Foreign
from graphc.runtime.program import Program

_Planned = TypeVar("_Planned", bound=HasFamily)


class CudaDevice(Device):
    kind = "cuda"
    gpu: Gpu

    def __init__(self, gpu: Gpu, autotuner: CudaAutotuner, flags: Flags) -> None:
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
        return self.autotuner.plan(build, self.target, tune)

    def load(self, program: Program, caller: Caller) -> CudaExecutable:
        gpu = self.gpu
        image = gpu.compiled(program.source) if program.kernels else b""
        with gpu.current():
            return CudaExecutable(gpu, Launcher(gpu, program, image, self.autotuner.libraries.find), caller)

    def view(self, x: Foreign, shape: tuple[int, ...], before: int = 0) -> Storage:
        assert isinstance(x, ForeignArray)
        before_our_work(self.gpu, [x.stream or 0])
        return Storage(BorrowedArray(self.gpu, shape, x.dtype, x.address - before, x.owner), self.name)

    @contextmanager
    def writing(
        self, operands: Sequence[Foreign], out: Foreign | None, shape: tuple[int, ...], stream: Any
    ) -> Iterator[CudaArray]:
        gpu, dtype = self.gpu, operands[0].dtype
        streams = [stream, *(x.stream for x in (*operands, out) if isinstance(x, ForeignArray))]
        with in_order_with(gpu, [own or 0 for own in streams]):
            yield BorrowedArray(gpu, shape, dtype, out.address, None) if out else CudaArray(gpu, shape, dtype)


def devices_on(gpu: Gpu) -> Callable[[Flags], CudaDevice]:
    """They differ in their settings, and share an autotuner."""
    return partial(CudaDevice, gpu, CudaAutotuner(gpu, Libraries()))
