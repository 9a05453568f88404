"""Running one product by itself on CUDA."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from graphc.backends.cuda.generator import CudaGenerator
from graphc.backends.cuda.libraries import Libraries
from graphc.backends.cuda.library_calls import library_epilogue
from graphc.backends.cuda.product import CudaProduct
from graphc.backends.gpu.measurement import Measurement, least_seconds
from graphc.graph.sizes import Family, hint
from graphc.graph.types import Array, dtype_name
from graphc.plan.target import Target
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.driver import Graph
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.executable import Tables
from graphc.runtime.program import Program


def seconds(gpu: Gpu, launch: Callable[[], None]) -> float:
    """For one launch, by the GPU's own clock."""

    def mean_of(count: int) -> float:
        start, stop = gpu.driver.Event(), gpu.driver.Event()
        start.record()
        for _ in range(count):
            launch()
        return float(stop.record().synchronize().time_since(start)) / 1000 / count

    return least_seconds(mean_of)


class CudaMeasurement(Measurement):
    """Make and use it while the GPU is current."""

    def __init__(
        self, gpu: Gpu, libraries: Libraries, given: CudaProduct, target: Target, family: Family
    ) -> None:
        super().__init__(partial(CudaGenerator, target), given, family, library_epilogue(given.problem))
        self._gpu, self._libraries, result = gpu, libraries, self._epilogue.result
        self._arrays = [CudaArray.of(gpu, values) for values in self._values()]
        self._arrays.append(CudaArray(gpu, (hint(result.count),), dtype_name(result.dtype)))

    def compiled(self, source: str) -> bytes:
        return self._gpu.compiled(source)

    def seconds(self, program: Program, image: bytes) -> float:
        queue = self._prepared(program, image)
        queue(None)  # a library may load its kernels now, which it cannot while it is being recorded
        graph = Graph(self._gpu.recorder, queue)
        try:
            return seconds(self._gpu, graph.launch)
        finally:
            graph.close()
            self._gpu.wait()

    def result(self, program: Program, image: bytes) -> Array:
        queue, result = self._prepared(program, image), self._arrays[-1]
        self._gpu.driver.memset_d8_async(result.address, 0xFF, result.nbytes)
        queue(None)
        return result.to_host().astype("float32", copy=False)

    def _exchange(self, number: int, index: int, value: Array) -> Array:
        driver, address = self._gpu.driver, self._arrays[number].address + index * value.itemsize
        old: Array = driver.from_device(address, value.itemsize, "uint8").view(value.dtype)
        driver.memcpy_htod(address, value.view("uint8"))
        return old

    def _prepared(self, program: Program, image: bytes) -> Callable[[object], None]:
        gpu, registers = self._gpu, program.bind(self._family.values)
        assert registers
        gpu.workspace.grow(registers[program.arena_bytes], 0)
        launcher = Launcher(gpu, program, image, self._libraries.find)
        tables = Tables(program, registers, launcher.kernels)
        bases = [gpu.workspace.address, 0, 0, *(array.address for array in self._arrays)]
        return lambda stream: launcher(tables, tables.main, bases, stream)
