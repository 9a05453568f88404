"""The GPU's generator in the dialect of OpenCL C 1.2, within a device's limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from itertools import filterfalse
from typing import Any

from graphc.backends.codegen import Parameters
from graphc.backends.gpu.contraction import Tile
from graphc.backends.gpu.generator import GpuGenerator, Tuned
from graphc.backends.opencl.bundles import POINTER_BYTES, Bundled, bundled, bundles_for
from graphc.backends.opencl.pairs import PairSpelling
from graphc.backends.opencl.tiles import OpenClProduct, ranked
from graphc.backends.script import Launch
from graphc.graph.errors import DeviceError
from graphc.plan.expr import Buffer
from graphc.plan.kernels import Contraction, Custom, Kernel, Prepared, is_empty
from graphc.plan.problems import Method
from graphc.plan.target import Flags, Target, activations_in
from graphc.runtime.opencl.devices import Limits

_PAIRS = PairSpelling()
_LEAST_THREADS, _LEAST_LOCAL_BYTES = 32, 2**14


def opencl_target(flags: Flags, limits: Limits, model: str = "opencl") -> Target:
    """It has no tensor cores and no atomics on floats, so of a precision only the storage counts."""
    if limits.threads < _LEAST_THREADS or limits.local_bytes < _LEAST_LOCAL_BYTES:
        raise DeviceError(
            f"{model} has work-groups of {limits.threads} with {limits.local_bytes:,} bytes of local memory, "
            f"and graphc needs {_LEAST_THREADS} with {_LEAST_LOCAL_BYTES:,}"
        )
    precision = "float32" if activations_in(flags.precision) == "float32" else flags.precision
    return Target(
        "opencl",
        model,
        Flags(precision, tune_seconds=flags.tune_seconds),
        limits.vector_bytes,
        processors=limits.processors,
        shared_bytes=limits.local_bytes,
        block_threads=min(256, 1 << limits.threads.bit_length() - 1),  # a large kernel may not get more
        parameter_bytes=limits.parameter_bytes,
        has_float64=limits.has_float64,
    )


class OpenClGenerator(GpuGenerator):
    own_suffix = ".cl"
    product_type = OpenClProduct
    has_coherent_blocks = False
    arena_in_pieces = True

    def __init__(self, target: Target, tuned: Tuned | None = None) -> None:
        super().__init__(target, tuned)
        self.most_parameters = target.parameter_bytes // POINTER_BYTES
        if not target.has_float64:
            self.spelling = _PAIRS

    def _module_context(self) -> dict[str, Any]:
        return {}

    def _by_rule(self, product: OpenClProduct) -> Iterator[Method]:
        yield Method("tiles", product.in_tiles)

    def _plain_tile(self, k: Contraction) -> Tile:
        return ranked(k, self.target)[0]

    def joined(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        """Tiles read weights where they lie, so the runtime keeps no packed copy between calls."""
        return [k.kernel if isinstance(k, Prepared) else k for k in super().joined(kernels)]

    def launches(self, kernel: Kernel, unchanging: Set[Buffer]) -> Iterator[Launch]:
        if isinstance(kernel, Custom) and not self.target.has_float64:
            self._check_dtypes(kernel)
        for launch in super().launches(kernel, unchanging):
            before, after = (launch.before, launch.after) if isinstance(launch, Bundled) else ((), ())
            yield from map(self._map, filterfalse(is_empty, before))
            yield launch
            yield from map(self._map, filterfalse(is_empty, after))

    def _check_dtypes(self, kernel: Custom) -> None:
        """A user's arithmetic on a pair of floats would compile, and be wrong."""
        if any(buffer.dtype == "float64" for buffer, _ in (*kernel.inputs, *kernel.outputs)):
            raise DeviceError(f"the template of {kernel.op} works on float64, which this device lacks")

    def _defined(self, launch: Launch, text: str, parameters: Parameters) -> Launch:
        # A pointer is made from its buffer, so `restrict` would gain little; and oclgrind cannot run it.
        parameters = [
            (f"GLOBAL {ctype.removesuffix(' __restrict__')}" if "*" in ctype else ctype, name)
            for ctype, name in parameters
        ]
        bundles, count = bundles_for(launch, self.target.parameter_bytes), len(launch.buffers)
        slots = {b: (n, slot) for n, bundle in enumerate(bundles) for slot, b in enumerate(bundle.members)}
        text = self._with_head(
            text,
            pointers=[(*pair, slots.get(b)) for pair, b in zip(parameters, launch.buffers, strict=False)],
            sizes=parameters[count:],
            bundles=len(bundles),
            block=launch.block if all(isinstance(side, int) for side in launch.block) else None,
        )
        launch = super()._defined(launch, text, parameters)
        return bundled(launch, bundles) if bundles else launch
