"""The candidates on CUDA: the tile core's likeliest tiles, and the libraries' routines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from graphc.backends.cuda.architectures import has_warpgroups
from graphc.backends.cuda.generator import CudaGenerator
from graphc.backends.cuda.libraries import Libraries, Routine
from graphc.backends.cuda.library_calls import LibraryForm, by_name, library_epilogue, library_forms
from graphc.backends.cuda.measurement import CudaMeasurement
from graphc.backends.cuda.product import CudaProduct
from graphc.backends.cuda.tile_core import on_the_core
from graphc.backends.cuda.tiles import WARPGROUP_TILES, BlockTile, ranked, tiles
from graphc.backends.gpu.autotuner import Autotuner, Choices
from graphc.backends.gpu.measurement import Measurement
from graphc.backends.gpu.product import PLAIN, Product
from graphc.graph.sizes import Family
from graphc.plan.kernels import Kernel
from graphc.plan.problems import Method
from graphc.plan.target import Target
from graphc.runtime.cuda.gpu import Gpu

_TILES, _WARPGROUP_TILES = 3, 3


def _warpgroup_tiles(product: Product) -> Sequence[BlockTile]:
    return (
        WARPGROUP_TILES
        if has_warpgroups(product.target.architecture) and product.precision != "float32"
        else ()
    )


class CudaAutotuner(Autotuner):
    generator = CudaGenerator

    def __init__(self, gpu: Gpu, libraries: Libraries) -> None:
        super().__init__()
        self._gpu, self.libraries, self.driver_error = gpu, libraries, gpu.driver.Error

    def machine(self) -> tuple[str, ...]:
        gpu = self._gpu
        return gpu.model, gpu.architecture, gpu.nvcc_identity, self.libraries.versions()

    def key(self, product: Product) -> tuple[str, ...]:
        fused = library_epilogue(product.problem)
        return *super().key(product), f"{fused.result.dtype}, bias {bool(fused.bias)}" if fused else "general"

    def lowered(self, product: CudaProduct, method: str) -> Sequence[Kernel] | None:
        """None if the method is no longer to be had."""
        if method == PLAIN:
            return product.plainly(" (tuned)")
        for tile in (*tiles(product.precision), *_warpgroup_tiles(product)):
            if tile.name(product.precision) == method:
                return on_the_core(product, tile, " (tuned)")
        with self._gpu.current(), self._dropping(method, product):
            return by_name(self.libraries, product, method, " (tuned)")
        return None

    def tune(self, choices: Choices, target: Target, family: Family, seconds: float) -> bool:
        if chosen := super().tune(choices, target, family, seconds):
            with self._gpu.current():
                self._gpu.pool.release()
        return chosen

    def _can_compile(self) -> bool:
        return bool(self._gpu.nvcc)

    @contextmanager
    def _measuring(self, product: CudaProduct, target: Target, family: Family) -> Iterator[Measurement]:
        with self._gpu.current():
            yield CudaMeasurement(self._gpu, self.libraries, product, target, family)

    def _candidates(self, bench: Measurement) -> Iterator[Method]:
        product = bench.product()
        yield Method(PLAIN, product.plainly)
        order = partial(
            ranked, product.contractions[0], product.precision, self._gpu.processors, self._gpu.shared_bytes
        )
        wgmma = order(among)[:_WARPGROUP_TILES] if (among := _warpgroup_tiles(product)) else []
        for tile in (*order()[:_TILES], *wgmma):
            yield Method(tile.name(product.precision), partial(on_the_core, bench.product(), tile))
        for form, routine in self._routines(product):
            if form.name(routine) not in self._barred:
                yield Method(form.name(routine), partial(form.kernels, routine))

    def _routines(self, product: CudaProduct) -> list[tuple[LibraryForm, Routine]]:
        forms, found = list(library_forms(product)), []
        with self._gpu.current(), self._dropping("the libraries", product):
            for form in forms:
                if form.descriptor:
                    found += [(form, routine) for routine in self.libraries.routines(form.descriptor)]
        return found
