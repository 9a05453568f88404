"""An OpenCL device as a function sees it: with the settings that the function was frozen with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import pyopencl as cl

from graphc.backends.codegen import Generator
from graphc.backends.device import Device, HasFamily
from graphc.backends.opencl.autotuner import OpenClAutotuner
from graphc.backends.opencl.generator import opencl_target
from graphc.graph.errors import DeviceError
from graphc.graph.shared import Storage
from graphc.plan.target import Flags
from graphc.runtime.executable import Caller
from graphc.runtime.foreign import Foreign
from graphc.runtime.opencl.array import OpenClArray
from graphc.runtime.opencl.executable import OpenClExecutable
from graphc.runtime.opencl.queue import callers_queue, own_queue
from graphc.runtime.program import Program

_Planned = TypeVar("_Planned", bound=HasFamily)


class OpenClDevice(Device):
    kind = "opencl"

    def __init__(self, number: int, flags: Flags) -> None:
        self.queue = queue = own_queue(number)
        self.name, self.memory, self.model = queue.name, queue.place, queue.device.name.strip()
        super().__init__(opencl_target(flags, queue.limits, self.model))
        self.autotuner, self.largest_allocation = OpenClAutotuner(queue), queue.limits.largest_allocation

    def identity(self) -> Sequence[str]:
        return *super().identity(), str(self.largest_allocation), *self.autotuner.machine()

    def capacity(self) -> int:
        return self.queue.limits.memory

    def plan(self, build: Callable[[Generator], _Planned], tune: bool = True) -> tuple[_Planned, bool]:
        return self.autotuner.plan(build, self.target, tune)

    def load(self, program: Program, caller: Caller) -> OpenClExecutable:
        return OpenClExecutable(self.queue, program, caller)

    def view(self, x: Foreign, shape: tuple[int, ...], before: int = 0) -> Storage:
        array: Any = x.owner
        self.check_dtype("an array", x.dtype)
        queue = callers_queue(array.queue or array.context)
        own = OpenClArray(queue, shape, x.dtype, array.base_data, array.offset - before, array)
        return Storage(own, queue.place)

    @contextmanager
    def writing(
        self, operands: Sequence[Foreign], out: Foreign | None, shape: tuple[int, ...], stream: Any
    ) -> Iterator[OpenClArray]:
        arrays: list[Any] = [x.owner for x in (*operands, *filter(None, [out]))]
        if not isinstance(stream, cl.CommandQueue | None):
            raise DeviceError(f"with PyOpenCL's arrays, `stream` must be a CommandQueue; got {stream!r}")
        queue = callers_queue(stream or next((x.queue for x in arrays if x.queue), arrays[0].context))
        if any(x.context != queue.context for x in arrays):
            raise DeviceError("the arrays and the queue must be in one OpenCL context")
        if queue.name != self.name:
            raise DeviceError(f"the queue is on {queue.name}, and not on {self.name}")
        with queue.current():
            if out:
                (array,) = self.view(out, shape).copies.values()
                yield replace(array, queue=queue)
            else:
                yield OpenClArray.empty(queue, shape, operands[0].dtype)
