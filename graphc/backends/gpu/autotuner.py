"""Choosing each product's method by timing a few. None may win unless it agrees with the plain template."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, ClassVar, TypeVar

import numpy as np

from graphc.activity import activity
from graphc.backends.codegen import Generator
from graphc.backends.device import HasFamily
from graphc.backends.gpu.generator import GpuGenerator
from graphc.backends.gpu.measurement import Measurement
from graphc.backends.gpu.product import PLAIN, Product
from graphc.graph.errors import CompileError, GraphError
from graphc.graph.sizes import Family
from graphc.graph.types import HALVES, Array
from graphc.plan.kernels import Kernel
from graphc.plan.problems import Method
from graphc.plan.target import Target
from graphc.runtime.program import Program
from graphc.toolchain import cache

_Planned = TypeVar("_Planned", bound=HasFamily)

_LEAST_WORK = 2**20  # multiply-adds, below which any method takes about as long as its launch
# The largest error, as a share of the result's typical size. Each is several times that precision's own
# rounding; float32's is below TF32's rounding, so a library cannot win by using that unasked.
_TOLERANCES = {"float32": 2e-4, "tf32": 1.5e-2, "float16": 1.5e-2, "bfloat16": 5e-2}


class Disagreement(GraphError):
    pass


class LostNaN(Disagreement):
    pass


def check(got: Array, expected: Array, precision: str, dtype: str = "float32") -> None:
    """`dtype` is the one that the results were stored in. A half may have been rounded the other way."""
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        raise LostNaN("it loses a NaN or an infinity that the plain template gives")
    got, expected = (got, expected) if finite.all() else (got[finite], expected[finite])
    scale = float(np.sqrt(np.square(expected).sum(dtype="float64") / max(1, expected.size)))
    errors = np.abs(got - expected) - (np.abs(expected) / 2**7 if dtype in HALVES else 0)
    if not (error := float(errors.max(initial=0))) <= _TOLERANCES[precision] * scale:
        raise Disagreement(
            f"it differs from the plain template by {error:.3g}, in values of about {scale:.3g}"
        )


def check_nans(got: Array, expected: Array) -> None:
    if (expected & ~got).any():
        raise LostNaN("it loses a NaN that is in its inputs")
    if (got & ~expected).any():
        raise Disagreement("it spreads a NaN to results that do not depend on it")


class Autotuner:
    """A back end says what the candidates are, and how they are compiled and run."""

    generator: ClassVar[type[GpuGenerator]]
    driver_error: type[Exception] = GraphError

    def __init__(self) -> None:
        self._barred: set[str] = set()

    def machine(self) -> tuple[str, ...]:
        raise NotImplementedError

    def lowered(self, product: Any, method: str) -> Sequence[Kernel] | None:
        """None if the method is no longer to be had."""
        raise NotImplementedError

    def _candidates(self, bench: Measurement) -> Iterator[Method]:
        """The plain template is the first."""
        raise NotImplementedError

    def _measuring(self, product: Any, target: Target, family: Family) -> AbstractContextManager[Measurement]:
        raise NotImplementedError

    def _can_compile(self) -> bool:
        return True

    def key(self, product: Product) -> tuple[str, ...]:
        return (*self.machine(), self.generator.fingerprint(), product.kind)

    def remembered(self, key: Sequence[str]) -> str | None:
        entry = cache.find(".choice", key)
        return entry.code.decode() if entry else None

    def plan(
        self, build: Callable[[Generator], _Planned], target: Target, tune: bool
    ) -> tuple[_Planned, bool]:
        """With the remembered methods. If some are missing, they are tuned and it is made again."""
        if (seconds := target.flags.tune_seconds) is None:
            return build(self.generator(target)), True
        planned = build(self.generator(target, choices := Choices(self)))
        is_due = tune and self._can_compile() and not choices.are_final(seconds)
        if is_due and self.tune(choices, target, planned.family, seconds):
            planned = build(self.generator(target, choices := Choices(self)))
        return planned, choices.are_final(seconds)

    def tune(self, choices: Choices, target: Target, family: Family, seconds: float) -> bool:
        """The kinds with the most work first, while time remains. Says whether any choice was made."""
        deadline, chosen = monotonic() + seconds, False
        kinds = sorted(choices.open.items(), key=lambda pair: -sum(product.work for product in pair[1]))
        for number, (key, products) in enumerate(kinds, 1):
            product = max(products, key=lambda each: each.work)
            if monotonic() >= deadline:
                break
            try:
                with (
                    activity("tune", f"tuning product {number} of {len(kinds)}"),
                    self._measuring(product, target, family) as bench,
                ):
                    winner = self._quickest(bench, product)
            except (MemoryError, CompileError):
                continue  # the call itself may work; if not, its report says more than one from here could
            if winner:
                cache.cached(".choice", key, winner.encode)
                chosen = True
        if kinds and seconds:
            cache.cached(".choice", choices.whole(seconds), lambda: b"tuned")
        return chosen

    def _quickest(self, bench: Measurement, given: Product) -> str | None:
        lowered = ((method.name, method.kernels()) for method in self._candidates(bench))
        programs = {name: bench.program(kernels) for name, kernels in lowered if kernels}
        with ThreadPoolExecutor() as compilers:
            images = {m: compilers.submit(bench.compiled, x.source) for m, x in programs.items() if x.kernels}

        def built(method: str) -> tuple[Program, Any]:
            return programs[method], images[method].result() if method in images else None

        expected, nans = bench.result(*built(PLAIN)), bench.nans(*built(PLAIN))
        times = {}
        for method in programs:
            with self._dropping(method, given):
                times[method] = bench.seconds(*built(method))
        for method in sorted(times, key=times.__getitem__):
            with self._dropping(method, given):
                if method != PLAIN:
                    check(bench.result(*built(method)), expected, given.precision, bench.dtype)
                    check_nans(bench.nans(*built(method)), nans)
                return method
        return None

    @contextmanager
    def _dropping(self, method: str, product: Product) -> Iterator[None]:
        try:
            yield
        except (GraphError, self.driver_error, MemoryError) as error:
            if isinstance(error, LostNaN):
                self._barred.add(method)  # it would do so for every layer, each time with a warning
            warnings.warn(f"graphc's tuner drops {method} for {product.geometry}: {error}", stacklevel=1)


class Choices:
    """One plan's methods: those that are remembered, and the rule's for the rest, which are left `open`."""

    def __init__(self, autotuner: Autotuner) -> None:
        self._autotuner = autotuner
        self._keys: set[tuple[str, ...]] = set()
        self.open: dict[tuple[str, ...], list[Product]] = {}

    def __call__(self, product: Product) -> Method | None:
        if product.work < _LEAST_WORK:
            return None
        self._keys.add(key := self._autotuner.key(product))
        if method := self._autotuner.remembered(key):
            return Method(method, partial(self._autotuner.lowered, product, method))
        self.open.setdefault(key, []).append(product)
        return None

    def whole(self, seconds: float) -> list[str]:
        """The key under which the cache notes that these products have had that much time."""
        return [str(seconds), *chain(*sorted(self._keys))]

    def are_final(self, seconds: float) -> bool:
        """What the budget did not reach stays with the rule, or each new process would spend it again."""
        return not self.open or bool(self._autotuner.remembered(self.whole(seconds)))
