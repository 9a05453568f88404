"""The candidates on OpenCL, which are the likeliest tiles, and running one by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from graphc.backends.gpu.autotuner import Autotuner
from graphc.backends.gpu.measurement import Measurement, least_seconds
from graphc.backends.gpu.product import PLAIN
from graphc.backends.opencl.generator import OpenClGenerator
from graphc.backends.opencl.tiles import OpenClProduct, ranked
from graphc.graph.sizes import Family, hint
from graphc.graph.types import Array
from graphc.plan.kernels import Kernel
from graphc.plan.problems import Method
from graphc.plan.target import Target
from graphc.runtime.executable import Tables
from graphc.runtime.opencl import devices
from graphc.runtime.opencl.array import OpenClArray
from graphc.runtime.opencl.launcher import Arena, Launcher, compiled
from graphc.runtime.opencl.queue import Queue
from graphc.runtime.program import Program

_TILES = 3  # besides the rule's own


class OpenClMeasurement(Measurement):
    def __init__(self, queue: Queue, given: OpenClProduct, target: Target, family: Family) -> None:
        super().__init__(partial(OpenClGenerator, target), given, family, None)
        self._queue, self._arrays = queue, [OpenClArray.of(queue, values) for values in self._values()]
        self._result = OpenClArray.empty(queue, (hint(self._epilogue.result.count),), self.dtype)

    def compiled(self, source: str) -> Any:
        return compiled(self._queue, source)

    def seconds(self, program: Program, image: Any) -> float:
        def mean_of(count: int) -> float:
            start = perf_counter()
            run(count)
            return (perf_counter() - start) / count

        (run := self._prepared(program, image))(1)  # a driver may finish compiling only now
        return least_seconds(mean_of)

    def result(self, program: Program, image: Any) -> Array:
        self._result.fill(np.full(self._result.shape, np.nan, self.dtype))
        self._prepared(program, image)(1)
        return self._result.to_host()

    def _exchange(self, number: int, index: int, value: Array) -> Array:
        element = replace(self._arrays[number], shape=(1,), offset=index * value.itemsize)
        old = element.to_host()
        element.fill(value)
        return old

    def _prepared(self, program: Program, image: Any) -> Callable[[int], None]:
        queue, registers, launcher = self._queue, program.bind(self._family.values), Launcher(image, program)
        assert registers
        tables = Tables(program, registers, launcher.kernels)
        arena = Arena(program, registers, queue.limits.largest_allocation)
        bases = [*[(None, 0)] * 3, *((x.buffer, 0) for x in (*self._arrays, self._result))]

        def run(times: int) -> None:
            for _ in range(times):
                launcher(queue, tables, bases, arena)
            queue.commands.finish()

        return run


class OpenClAutotuner(Autotuner):
    generator = OpenClGenerator
    driver_error = cl.Error

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue

    def machine(self) -> tuple[str, ...]:
        return tuple(devices.identity(self._queue.device))

    def lowered(self, product: OpenClProduct, method: str) -> Sequence[Kernel] | None:
        tiles = {str(tile): tile for tile in ranked(product.contractions[0], product.target)}
        return product.in_tiles(tiles.get(method), " (tuned)") if method in (PLAIN, *tiles) else None

    def _candidates(self, bench: Measurement) -> Iterator[Method]:
        product = bench.product()
        yield Method(PLAIN, product.in_tiles)
        for tile in ranked(product.contractions[0], product.target)[1 : 1 + _TILES]:
            yield Method(str(tile), partial(product.in_tiles, tile))

    @contextmanager
    def _measuring(self, product: OpenClProduct, target: Target, family: Family) -> Iterator[Measurement]:
        with self._queue.current():
            yield OpenClMeasurement(self._queue, product, target, family)
