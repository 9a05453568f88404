"""From a segment's graph to a Program: once for each family of shapes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from graphc.backends.codegen import Generator
from graphc.backends.device import Device
from graphc.backends.encoding import encode
from graphc.backends.linking import Assembly, assemble
from graphc.debug.nans import Guarded
from graphc.execute.dynamic_axes import declared_sizes
from graphc.execute.garbage import collected_later
from graphc.execute.mode import Setup
from graphc.execute.out_of_memory import check_tensors
from graphc.execute.probes import Probes
from graphc.execute.program_cache import GraphKey, Shelf
from graphc.graph.evaluate import Evaluator
from graphc.graph.history import SizeHistory
from graphc.graph.shapes import ShapeAnalysis, Shapes
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import Family, Pattern, Size
from graphc.graph.traversal import leaves as leaves_of
from graphc.graph.variable import Constant, Variable
from graphc.plan.expr import Buffer
from graphc.plan.fusion import with_own_buffers
from graphc.plan.groups import Group
from graphc.plan.inplace import in_place
from graphc.plan.schedule import Schedule
from graphc.plan.steps import StepBuilder
from graphc.runtime.program import Program


class Planned(NamedTuple):
    assembly: Assembly
    family: Family
    largest_bytes: Size
    stops_at_checks: bool


class Planner:
    def __init__(
        self,
        written: Sequence[Variable],
        rewritten: Sequence[Variable],
        replaced: Sequence[SharedVariable],
        setup: Setup,
        inputs: Collection[Variable],
        leaves: Sequence[Variable] | None = None,
    ) -> None:
        """The last results are the next values of `replaced`. `inputs` are the leaves that no stage made.

        `leaves` is the order in which calls give their values, if that matters.
        """
        self.written, self.rewritten, self.replaced = written, rewritten, replaced
        self.setup, self._inputs = setup, inputs
        self.outputs = with_own_buffers(rewritten, ShapeAnalysis([], rewritten).size_variables)
        # The graph as written comes first, so its shape errors are found whatever the rewrites removed.
        both = [*written, *self.outputs]
        self.leaves = list(leaves or (x for x in leaves_of(both) if not isinstance(x, Constant)))
        self.analysis = ShapeAnalysis(self.leaves, both)
        used = set(self.leaves)
        pairs = zip(self.outputs[::-1], replaced[::-1], strict=False)
        is_checked = setup.mode.debug or setup.mode.nan_guard  # a check may fail after any update
        self._replaced = {new: old for new, old in pairs if old in used and not is_checked}
        self.history = SizeHistory()

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.outputs, self.analysis.size_variables, self.setup.options(), self._inputs)

    @property
    def groups(self) -> list[Group]:
        return self.schedule.groups

    @cached_property
    def guarded(self) -> Guarded:
        return Guarded(self.outputs, self.setup.mode.nan_guard, self._inputs)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.outputs)

    @cached_property
    def probes(self) -> Probes | None:
        return Probes(self.schedule, self.setup) if self.setup.timed or self.setup.mode.debug else None

    @cached_property
    def key(self) -> GraphKey:
        return GraphKey(self.leaves, [*self.written, *self.outputs])

    @cached_property
    def _unchanging(self) -> set[Variable]:
        """The leaves that are worth packing once for many calls."""
        weights = (x for x in self.leaves if isinstance(x, SharedVariable) and x not in self.setup.updated)
        return {*weights, *self.key.constants}

    def history_after(self, sizes: Sequence[int]) -> SizeHistory:
        """It says which sizes a new Program has compiled in. A call that gets one makes it the `history`."""
        return self.history.after(sizes, declared_sizes(self.analysis, sizes, self.setup.dynamic))

    def shapes(self, pattern: Pattern, sizes: Sequence[int]) -> Shapes:
        return self.analysis.infer(Family(pattern, sizes).sizes())

    @collected_later()
    def planned(
        self,
        pattern: Pattern,
        sizes: Sequence[int],
        generator: Generator,
        device: Device | None = None,
        samples: Sequence[Sequence[int]] = (),
    ) -> Planned:
        """Without the `device` that is to run it, it has no probes. `samples` are as in `Family`."""
        shapes = self.analysis.infer((family := Family(pattern, sizes, samples)).sizes())
        if device:
            stored = {x for group in self.groups for x in group.writes}
            check_tensors(shapes, stored, device.name, device.capacity(), device.largest_allocation)
        alike = {new: old for new, old in self._replaced.items() if shapes.of[new] == shapes.of[old]}
        # A device that goes on after a failed check has to guard each write, which only edits are worth.
        overwrites = in_place(self.groups, self.schedule.homes, alike, True, not generator.stops_at_checks)
        builder = StepBuilder(shapes, self.schedule, generator, unchanging=set(self._unchanging))
        builder.replaced = alike
        if generator.reads_strides:
            tables = self.schedule.tables(
                shapes, [x for x in self.leaves if not isinstance(x, SharedVariable)]
            )
            builder.strides = {x: Buffer("int64", x.ndim) for x in tables}
        shown = self.probes.attach(builder) if device and self.probes else ()
        assembly = assemble(self.groups, self.outputs, builder, generator, overwrites, shown)
        return Planned(assembly, family, self.schedule.largest(shapes), generator.stops_at_checks)

    def assembly(self, pattern: Pattern, sizes: Sequence[int], device: Device) -> Assembly:
        """For a report on a Program, which does not keep what ties it to the graph."""
        return device.plan(partial(self.planned, pattern, sizes), tune=False)[0].assembly

    def program(self, pattern: Pattern, sizes: Sequence[int], device: Device) -> tuple[Program, bool]:
        """A new one, and whether it is worth keeping: not if the autotuner has yet to improve it."""
        planned, is_final = device.plan(partial(self.planned, pattern, sizes, device=device))
        program = self.encoded(planned)
        return program, is_final and not isinstance(program.code, list)

    def encoded(self, planned: Planned) -> Program:
        assembly, family, largest, stops = planned
        positions = {x: number for number, x in enumerate([*self.leaves, *self.key.constants])}
        inputs = [positions[x] for x in assembly.inputs]
        strided = [assembly.inputs.index(x) for x in assembly.strided]
        return encode(
            assembly.linked,
            family,
            stops,
            inputs,
            largest,
            assembly.checked_steps,
            assembly.in_place,
            strided,
            assembly.carried,
        )

    def shelf(self, pattern: Pattern, device: Device) -> Shelf | None:
        if not self.key.digest:
            return None
        mode, positions = self.setup.mode, {x: number for number, x in enumerate(self.leaves)}
        roles = [(x in self._inputs, x in self._unchanging) for x in self.leaves]
        updates = [positions.get(self._replaced[x]) if x in self._replaced else None for x in self.outputs]
        options = self.setup.options()
        checks = options.fusion, options.activations, sorted(mode.nan_guard), mode.debug, self.setup.timed
        return Shelf([self.key.digest, repr((pattern, roles, updates, checks)), *device.identity()])
