"""Running one product by itself, on random data, to time a method and to see what it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphc.backends.encoding import encode
from graphc.backends.gpu.generator import GpuGenerator
from graphc.backends.gpu.product import Product
from graphc.backends.linking import link
from graphc.backends.script import launches_in
from graphc.graph.sizes import Family, hint, product
from graphc.graph.types import FLOATS, Array, numpy_dtype
from graphc.plan.expr import Buffer, Expr, Literal, Load, Store, walk
from graphc.plan.index import Position, flatten, probed
from graphc.plan.kernels import Kernel
from graphc.plan.operands import BiasEpilogue
from graphc.plan.problems import ConvProblem
from graphc.runtime.program import Program

_POOL = 1_000_003  # random numbers, which repeat in a larger tensor; a prime, so no stride lines up with it
_ENOUGH = 0.002  # seconds of work, to drown the cost of launching it


def least_seconds(mean_of: Callable[[int], float]) -> float:
    """`mean_of` times that many runs."""
    count = max(1, min(50, int(_ENOUGH / max(mean_of(1), 1e-6))))
    return min(mean_of(count) for _ in range(3))


class Measurement:
    """It runs at the sizes of the call that `family` was planned for. An `image` is what `compiled` gave."""

    def __init__(
        self,
        generator: Callable[[], GpuGenerator],
        given: Product,
        family: Family,
        fused: BiasEpilogue | None,
    ) -> None:
        """`fused` is the product's epilogue, if a library could take that over."""
        self._generator, self._family, problem = generator, family, given.problem
        self._epilogue = fused or BiasEpilogue(Buffer(problem.dtype, product(problem.shape)), None)
        self.dtype = self._epilogue.result.dtype

        def stand_in(at: Position, value: Expr) -> list[Store]:
            # Adding zero keeps a library from taking over this epilogue, as it could not take the real one.
            address = flatten(at, problem.shape, problem.epilogue.stored_order)
            return [Store(self._epilogue.result, address, value + Literal(problem.dtype, 0))]

        safe = replace(problem, sequel=None) if fused else problem.storing(stand_in)
        self._product = replace(given, problem=safe)
        launches = list(launches_in(generator().script(self._product.plain)))
        written = {buffer for launch in launches for buffer in launch.written}
        self._inputs = list(
            dict.fromkeys(b for launch in launches for b in launch.buffers if b not in written)
        )

    def compiled(self, source: str) -> Any:
        raise NotImplementedError

    def seconds(self, program: Program, image: Any) -> float:
        raise NotImplementedError

    def result(self, program: Program, image: Any) -> Array:
        """NaN, wherever it stores nothing."""
        raise NotImplementedError

    def _exchange(self, number: int, index: int, value: Array) -> Array:
        """Sets one element of an input, and returns what it was."""
        raise NotImplementedError

    def product(self) -> Any:
        """The given one, with an epilogue that is safe on any data, and no copies that others made."""
        return replace(self._product, problem=replace(self._product.problem, copies={}))

    def program(self, kernels: Sequence[Kernel]) -> Program:
        generator, problem, result = self._generator(), self._product.problem, self._epilogue.result
        script = generator.arranged(generator.script(kernels))
        counts = [product(x.shape) for x in (problem.left, problem.right)]
        return encode(
            link(generator, script, self._inputs, [(result, (result.count,))], counts), self._family
        )

    def nans(self, program: Program, image: Any) -> Array:
        """Where the result is NaN if a few inputs are. That is a run apart, as a NaN can hide every sum."""
        saved = {}
        try:
            for number, index in self._nan_places():
                nan = np.full(1, np.nan, numpy_dtype(self._inputs[number].dtype))
                saved[number, index] = self._exchange(number, index, nan)
            nans: Array = np.isnan(self.result(program, image))
            return nans
        finally:
            for (number, index), value in saved.items():
                self._exchange(number, index, value)

    def _nan_places(self) -> Iterator[tuple[int, int]]:
        """The ends and the middle of each operand's buffers, and of the bias.

        A convolution gets them only in the operand that its window slides over. In the other they would
        meet the padding, which one method multiplies by and another skips.
        """
        problem = self._product.problem
        operands = [problem.windowed] if isinstance(problem, ConvProblem) else [problem.left, problem.right]
        loads = walk(x.at(probed(x.shape)[1]) for x in operands)
        buffers = {self._epilogue.bias, *(load.buffer for load in loads if isinstance(load, Load))}
        for number, buffer in enumerate(self._inputs):
            if buffer in buffers and buffer.dtype in FLOATS and (count := hint(buffer.count)):
                yield from ((number, index) for index in {0, count // 2, count - 1})

    def _values(self) -> Iterator[Array]:
        """For each input."""
        rng = np.random.default_rng(0)
        for buffer in self._inputs:
            count = hint(buffer.count)
            if buffer.dtype in FLOATS:
                pool = rng.standard_normal(min(count, _POOL), "float32")
                yield np.resize(pool, count).astype(numpy_dtype(buffer.dtype), copy=False)
            else:
                yield rng.integers(2, size=count, dtype="uint8").astype(buffer.dtype)  # safe as indices too
