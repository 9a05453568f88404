"""What runs in one native call."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from graphc.activity import activity
from graphc.backends.device import Device
from graphc.backends.devices import for_lack_of_compiler
from graphc.execute.diagnosis import Diagnosis
from graphc.execute.garbage import collected_later
from graphc.execute.mode import Setup
from graphc.execute.on_numpy import numpy_runner
from graphc.execute.out_of_memory import out_of_memory
from graphc.execute.partition import Cut
from graphc.execute.planner import Planner
from graphc.execute.programs import Programs
from graphc.execute.values import Values, on_host
from graphc.graph.errors import DeviceError, GraphError
from graphc.graph.measuring import Measurer, SizeFormula
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import Pattern, Varying, concrete
from graphc.graph.trial import suspended
from graphc.graph.variable import Variable
from graphc.rewrite import GUESSES
from graphc.runtime.executable import Commit, DoesNotFit, FailedStep, Runner, Value, no_commit, output_shapes
from graphc.toolchain.failures import NotCached

_MOST_BATCHED = 2**28  # bytes that a tensor may always take for the sake of a larger product
_MOST_READY = 128  # a miss costs only the binding of sizes; but on a GPU each of these has its own graphs

ShapeOf = Mapping[Variable, tuple[int, ...]]


class Ready(NamedTuple):
    """All that a call with the same shapes needs."""

    segment: Segment  # the one that was asked, or its cautious twin
    sizes: tuple[int, ...]
    runner: Runner
    shapes: list[tuple[int, ...]] | None  # of its leaves, unless data has a say


class Segment:
    def __init__(
        self,
        cut: Cut,
        setup: Setup,
        inputs: Collection[Variable],
        has_guessed: bool = False,
        returned: int = 0,
        replaced: Sequence[SharedVariable] = (),
        leaves: Sequence[Variable] | None = None,
    ) -> None:
        self.planner = Planner(cut.written, cut.rewritten, replaced, setup, inputs, leaves)
        self.programs, self._measure = Programs(self.planner, returned), Measurer(self.planner.analysis)
        self.leaves, self.products, self._returned = self.planner.leaves, cut.products, returned
        self.has_guessed, self._arguments = has_guessed, (inputs, False, returned, replaced)
        self._is_data_sized = bool(self.planner.analysis.data_sized)
        self._largest_bytes = SizeFormula(self.planner.analysis, lambda s: self.planner.schedule.largest(s))
        # By the shapes; or if data has a say, by the free sizes.
        self._ready: dict[tuple[object, ...], Ready] = {}
        self.output_shapes = lru_cache(_MOST_READY)(self._output_shapes)
        self.latest: Ready | None = None

    @cached_property
    def cautious(self) -> Segment:
        """Rewritten with no guess about sizes. It hands nothing on, so later segments must follow suit."""
        written, setup = self.planner.written, self.planner.setup.without(*GUESSES)
        with suspended(), collected_later(), activity("rewrite", "rewriting the graph"):
            cut = Cut(list(written), setup.pipeline().optimise(written), self.products[: len(written)])
            return Segment(cut, setup, *self._arguments)

    def run(
        self,
        values: list[Value],
        device: Device | None,
        commit: Commit = no_commit,
        ready: Ready | None = None,
    ) -> list[Any]:
        """`values` are those of its leaves, or of `ready`'s. This is the whole way of most calls."""
        if ready is None:
            shapes, ready = [x.shape for x in values], self.latest
            if ready is None or ready.shapes != shapes:
                ready = self._ready.get(tuple(shapes))
            if ready is None or ready.segment is not self:
                ready = self.ready(given := dict(zip(self.leaves, values, strict=True)), device)
                values = [given[x] for x in ready.segment.leaves]
        try:
            results = ready.runner(values, commit)
        except (FailedStep, DoesNotFit, GraphError) as error:
            raise ready.segment.explained(error, values, device, ready.sizes) from None
        self.latest = ready
        return results

    def ready(self, values: Values, device: Device | None) -> Ready:
        """For a call with these values, by itself or by `cautious`."""
        shapes = tuple([values[x].shape for x in self.leaves])
        if ready := self._ready.get(shapes):
            return ready
        sizes = self._sizes_if_valid(values, None)
        key = ("measured", sizes) if self._is_data_sized else shapes
        if sizes is not None and (ready := self._ready.get(key)):
            return ready
        if self._suited(sizes, values) is not self:
            ready = self.cautious.ready(values, device)
            if self._is_data_sized or self.cautious._is_data_sized:
                return ready
        else:
            try:
                sizes = self._free_sizes(values) if sizes is None else sizes  # which then raises
                ready = Ready(
                    self, sizes, self._runner(sizes, device), None if self._is_data_sized else [*shapes]
                )
            except GraphError as error:
                raise self.explained(error, [values[x] for x in self.leaves], device) from None
        if len(self._ready) >= _MOST_READY:
            self._ready.pop(next(iter(self._ready.copy())), None)  # other threads may be changing it
        self._ready[key] = ready
        return ready

    def _free_sizes(self, values: Values, shapes: ShapeOf | None = None) -> tuple[int, ...]:
        given = chain.from_iterable([shapes[x] if shapes else values[x].shape for x in self.leaves])
        return self._measure(tuple(given), on_host(values))

    def _runner(self, sizes: tuple[int, ...], device: Device | None) -> Runner:
        planner = self.planner
        if not device:
            with activity("plan", "planning"):
                return numpy_runner(planner, sizes, self._returned)
        try:
            program, executable, registers = self.programs.bound(sizes, device)
        except NotCached as error:
            if device.memory != "host":
                raise DeviceError(f"{device.name}: {error.cause}") from None
            planner.history = planner.history_after(sizes)  # so later Programs are those a compiler would see
            for_lack_of_compiler()  # for its warning
            return numpy_runner(planner, sizes, self._returned, is_fallback=True)
        if planner.setup.dynamic:
            self._declare_products(program.pattern, sizes)
        runner = executable.runner(registers)
        return (
            planner.probes.around(runner, planner.leaves, planner.analysis.infer(sizes))
            if planner.probes
            else runner
        )

    def _declare_products(self, pattern: Pattern, sizes: tuple[int, ...]) -> None:
        """So that later segments, too, are compiled for varying sizes at once."""
        dynamic = self.planner.setup.dynamic
        if any(x not in dynamic for x in self.products):
            shapes = self.planner.shapes(pattern, sizes).of
            for product, x in zip(self.products, self.planner.outputs, strict=True):
                dynamic[product] = [axis for axis, size in enumerate(shapes[x]) if isinstance(size, Varying)]

    def suited(self, values: Values, shapes: ShapeOf) -> Segment:
        """The segment that a call with these shapes would run."""
        return self._suited(
            self._sizes_if_valid(values, shapes) if self.has_guessed else None, values, shapes
        )

    def _sizes_if_valid(self, values: Values, shapes: ShapeOf | None) -> tuple[int, ...] | None:
        try:
            return self._free_sizes(values, shapes)
        except GraphError:
            return None

    def _suited(
        self, sizes: tuple[int, ...] | None, values: Values, shapes: ShapeOf | None = None
    ) -> Segment:
        """Itself, or `cautious` if a guess is wrong: the sizes do not fit it, or it takes too much memory."""
        if not self.has_guessed or (largest := self._largest(sizes)) <= _MOST_BATCHED:
            return self
        cautious = self.cautious
        return cautious if 2 * cautious._largest(cautious._sizes_if_valid(values, shapes)) < largest else self

    def _largest(self, sizes: tuple[int, ...] | None) -> float:
        """The bytes of its largest tensor. If the shapes do not fit, running it gives the report."""
        if sizes is None:
            return math.inf
        if bound := self.programs.existing(sizes):
            return bound.registers[bound.program.largest_bytes]
        try:
            return self._largest_bytes(sizes)
        except GraphError:
            return math.inf

    def explained(
        self, error: Exception, given: Sequence[Value], device: Device | None, sizes: tuple[int, ...] = ()
    ) -> Exception:
        """The error that the user gets, with its report."""
        planner, values = self.planner, dict(zip(self.leaves, given, strict=True))
        if isinstance(error, DoesNotFit):
            assert device
            return out_of_memory(
                error, planner.assembly(self.programs.pattern(sizes), sizes, device), planner.groups
            )
        if isinstance(error, GraphError) and error.node is None:
            return error
        diagnosis = Diagnosis(planner, values, tuple(n for x in given for n in x.shape), device is not None)
        if isinstance(error, FailedStep):
            return diagnosis.of_step(error.step)
        assert isinstance(error, GraphError)
        return diagnosis.reported(error)

    def _output_shapes(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        if bound := self.programs.existing(sizes):
            return output_shapes(bound.program, bound.registers)
        shapes = self.planner.analysis.infer(sizes).of
        return [concrete(shapes[x]) for x in self.planner.outputs]

    def checked_sizes(self, shapes: ShapeOf, values: Values, native: bool) -> tuple[int, ...]:
        """The free sizes that a call would have, or the error that their shapes would give it."""
        try:
            self.output_shapes(sizes := self._free_sizes(values, shapes))
        except GraphError as error:
            input_sizes = tuple(size for leaf in self.leaves for size in shapes[leaf])
            raise Diagnosis(self.planner, values, input_sizes, native).reported(error) from None
        return sizes
