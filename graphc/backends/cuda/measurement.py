"""Running one product by itself, on random data, to time a method and to see what it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from graphc.backends.cuda.generator import CudaGenerator
from graphc.backends.cuda.libraries import Libraries
from graphc.backends.cuda.library_calls import library_epilogue
from graphc.backends.cuda.product import Product
from graphc.backends.encoding import encode
from graphc.backends.linking import link
from graphc.backends.script import launches_in
from graphc.graph.sizes import Family, hint, product
from graphc.graph.types import FLOATS, Array, dtype_name, itemsize, numpy_dtype
from graphc.plan.expr import Buffer, Expr, Literal, Load, Store, walk
from graphc.plan.index import Position, flatten, probed
from graphc.plan.kernels import Kernel
from graphc.plan.operands import BiasEpilogue
from graphc.plan.problems import ConvProblem
from graphc.plan.target import Target
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.driver import Graph
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.executable import Tables
from graphc.runtime.program import Program

_POOL = 1_000_003  # random numbers, which repeat in a larger tensor; a prime, so no stride lines up with it
_ENOUGH = 0.002  # seconds of work, to drown the cost of launching it


def seconds(gpu: Gpu, launch: Callable[[], None]) -> float:
    """For one launch, by the GPU's own clock."""

    def mean_of(count: int) -> float:
        start, stop = gpu.driver.Event(), gpu.driver.Event()
        start.record()
        for _ in range(count):
            launch()
        return float(stop.record().synchronize().time_since(start)) / 1000 / count

    count = max(1, min(50, int(_ENOUGH / max(mean_of(1), 1e-6))))
    return min(mean_of(count) for _ in range(3))


class Measurement:
    """Use it while the GPU is current. It runs at the sizes of the call that `family` was planned for."""

    def __init__(
        self, gpu: Gpu, libraries: Libraries, given: Product, target: Target, family: Family
    ) -> None:
        self._gpu, self._libraries, self._target, self._family = gpu, libraries, target, family
        problem = given.problem
        fused = library_epilogue(problem)
        self._epilogue = fused or BiasEpilogue(Buffer(problem.dtype, product(problem.shape)), None)
        self.dtype = self._epilogue.result.dtype

        def stand_in(at: Position, value: Expr) -> list[Store]:
            # Adding zero keeps a library from taking over this epilogue, as it could not take the real one.
            address = flatten(at, problem.shape, problem.epilogue.stored_order)
            return [Store(self._epilogue.result, address, value + Literal(problem.dtype, 0))]

        safe = replace(problem, sequel=None) if fused else problem.storing(stand_in)
        self._product = replace(given, problem=safe)
        launches = list(launches_in(CudaGenerator(target).script(self._product.plain)))
        written = {buffer for launch in launches for buffer in launch.written}
        self._inputs = list(
            dict.fromkeys(b for launch in launches for b in launch.buffers if b not in written)
        )
        self._arrays: list[CudaArray] = []

    def product(self) -> Product:
        """The given one, with an epilogue that is safe on any data, and no copies that others made."""
        return replace(self._product, problem=replace(self._product.problem, copies={}))

    def program(self, kernels: Sequence[Kernel]) -> Program:
        generator, problem, result = CudaGenerator(self._target), self._product.problem, self._epilogue.result
        script = generator.arranged(generator.script(kernels))
        counts = [product(x.shape) for x in (problem.left, problem.right)]
        return encode(
            link(generator, script, self._inputs, [(result, (result.count,))], counts), self._family
        )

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
        # NaN, wherever it stores nothing.
        self._gpu.driver.memset_d8_async(result.address, 0xFF, result.nbytes)
        queue(None)
        return result.to_host().astype("float32", copy=False)

    def nans(self, program: Program, image: bytes) -> Array:
        """Where the result is NaN if a few inputs are. It is a run of its own, as a NaN can hide every sum.

        Call `result` first, which makes the inputs.
        """
        driver, saved = self._gpu.driver, {}
        try:
            for address, dtype in self._nan_places():
                saved[address] = driver.from_device(address, itemsize(dtype), "uint8")
                driver.memcpy_htod(address, np.full(1, np.nan, numpy_dtype(dtype)).view("uint8"))
            nans: Array = np.isnan(self.result(program, image))
            return nans
        finally:
            for address, value in saved.items():
                driver.memcpy_htod(address, value)

    def _nan_places(self) -> Iterator[tuple[int, str]]:
        """The ends and the middle of each operand's buffers, and of the bias.

        A convolution gets them only in the operand that its window slides over. In the other they would
        meet the padding, which one method multiplies by and another skips.
        """
        problem = self._product.problem
        operands = [problem.windowed] if isinstance(problem, ConvProblem) else [problem.left, problem.right]
        loads = walk(x.at(probed(x.shape)[1]) for x in operands)
        buffers = {self._epilogue.bias, *(load.buffer for load in loads if isinstance(load, Load))}
        for buffer, array in zip(self._inputs, self._arrays, strict=False):
            if buffer in buffers and buffer.dtype in FLOATS and (count := hint(buffer.count)):
                for index in {0, count // 2, count - 1}:
                    yield array.address + index * itemsize(buffer.dtype), buffer.dtype

    def _prepared(self, program: Program, image: bytes) -> Callable[[object], None]:
        gpu, result = self._gpu, self._epilogue.result
        if not self._arrays:
            rng = np.random.default_rng(0)
            inputs = [CudaArray.of(gpu, self._values(buffer, rng)) for buffer in self._inputs]
            self._arrays = [*inputs, CudaArray(gpu, (hint(result.count),), dtype_name(result.dtype))]
        registers = program.bind(self._family.values)
        assert registers
        gpu.workspace.grow(registers[program.arena_bytes], 0)
        launcher = Launcher(gpu, program, image, self._libraries.find)
        tables = Tables(program, registers, launcher.kernels)
        bases = [gpu.workspace.address, 0, 0, *(array.address for array in self._arrays)]
        return lambda stream: launcher(tables, tables.main, bases, stream)

    def _values(self, buffer: Buffer, rng: np.random.Generator) -> Array:
        count = hint(buffer.count)
        if buffer.dtype not in FLOATS:
            return rng.integers(2, size=count, dtype="uint8").astype(buffer.dtype)  # safe as indices too
        pool = rng.standard_normal(min(count, _POOL), "float32")
        return np.resize(pool, count).astype(numpy_dtype(buffer.dtype), copy=False)
