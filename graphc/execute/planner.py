"""The way from a segment to something that runs: once per function, then once per shape."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from graphc.activity import activity
from graphc.backends.codegen import Generator
from graphc.backends.devices import for_lack_of_compiler
from graphc.backends.program import Device, Program, assemble
from graphc.debug.nans import Guarded
from graphc.execute import timing
from graphc.execute.compile_error import blamed
from graphc.execute.garbage import collected_later, note_held
from graphc.execute.mode import Setup
from graphc.execute.out_of_memory import check_tensors
from graphc.execute.probes import Probes
from graphc.execute.values import Runner, Values, on_host
from graphc.graph.errors import DeviceError
from graphc.graph.evaluate import Evaluator, Run, run_node
from graphc.graph.locks import new_lock
from graphc.graph.report import counted
from graphc.graph.shapes import ShapeAnalysis, Shapes
from graphc.graph.shared import SharedVariable, Storage, Stored
from graphc.graph.sizes import concrete
from graphc.graph.traversal import leaves
from graphc.graph.types import Array
from graphc.graph.variable import Apply, Constant, Variable
from graphc.plan.cost import work
from graphc.plan.fusion import Group, with_own_buffers
from graphc.plan.history import SizeHistory
from graphc.plan.inplace import in_place
from graphc.plan.schedule import Schedule
from graphc.plan.steps import StepBuilder
from graphc.runtime import host_memory
from graphc.toolchain.failures import NotCached, Refused

_MOST_PLANS = 128


def _stored(results: Sequence[Array], into: Sequence[Array]) -> list[Stored]:
    for result, target in zip(results, into, strict=False):
        target[...] = result
    return list(into) or [np.array(x, order="C") for x in results]


def _committing(replaced: Sequence[SharedVariable], outputs: Sequence[Array]) -> Iterator[None]:
    return map(setattr, replaced, repeat("storage"), [*map(Storage, outputs[-len(replaced) :])])


class Planner:
    def __init__(
        self,
        written: Sequence[Variable],
        rewritten: Sequence[Variable],
        returned: int,
        replaced: Sequence[SharedVariable],
        setup: Setup,
        inputs: Collection[Variable],
    ) -> None:
        """The first `returned` results go to the caller; the others stay on the device.

        The last ones are the next values of `replaced`, whose locks a caller holds. `inputs` are the
        leaves that no earlier stage made.
        """
        self.written, self.rewritten, self._returned = written, rewritten, returned
        self.setup, self._inputs = setup, inputs
        self.outputs = with_own_buffers(rewritten, ShapeAnalysis([], rewritten).size_variables)
        # The graph as written comes first, so its shape errors are found whatever the rewrites removed.
        both = [*written, *self.outputs]
        self.leaves = [leaf for leaf in leaves(both) if not isinstance(leaf, Constant)]
        self.analysis = ShapeAnalysis(self.leaves, both)
        self.output_shapes = lru_cache(_MOST_PLANS)(self._output_shapes)
        self.largest = lru_cache(_MOST_PLANS)(self._largest)
        used = set(self.leaves)
        pairs = zip(self.outputs[::-1], replaced[::-1], strict=False)
        is_checked = setup.mode.debug or setup.mode.nan_guard  # a check may fail after any update
        self._replaced = {new: old for new, old in pairs if old in used and not is_checked}
        self._history = SizeHistory()
        self._constants: dict[Variable, Storage] = {}
        self._kept: dict[str, Any] = {}
        self._commit = partial(_committing, replaced)
        self._planning = new_lock(inner=True)
        self._runners: dict[tuple[int, ...], Runner] = {}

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

    def shapes(self, sizes: tuple[int, ...]) -> Shapes:
        """The shapes as a call with these free sizes would now be compiled for."""
        return self.analysis.infer(self._history.after(sizes).mark(sizes))

    def _output_shapes(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        shapes = self.analysis.infer(sizes).of
        return [concrete(shapes[x]) for x in self.outputs]

    def _largest(self, sizes: tuple[int, ...]) -> int:
        """The bytes of the largest tensor that a call with these free sizes would store."""
        return self.schedule.largest(self.analysis.infer(sizes))

    @collected_later()
    def program(self, shapes: Shapes, generator: Generator, probes: Probes | None = None) -> Program:
        candidates = in_place(self.groups, self._replaced) if generator.updates_in_place else {}
        overwritten = {new: old for new, old in candidates.items() if shapes.of[new] == shapes.of[old]}
        builder = StepBuilder(shapes, self.schedule, generator.parallelism, generator.lower)
        shown = probes.attach(builder) if probes else ()
        return assemble(self.groups, self.outputs, builder, generator, overwritten, shown)

    def runner(self, sizes: tuple[int, ...], device: Device | None) -> Runner:
        runner = self._runners.get(sizes)
        if runner is None:
            with self._planning, activity("plan", "planning"):
                runner = self._runners.get(sizes) or self._plan(sizes, device)
                if len(self._runners) >= _MOST_PLANS:
                    # The first plan stays: it alone has all its sizes compiled in.
                    del self._runners[list(self._runners)[1]]
                self._runners[sizes] = runner
        return runner

    def _plan(self, sizes: tuple[int, ...], device: Device | None) -> Runner:
        if not device:
            made = [x for node in self.evaluator.nodes if not node.op.is_view for x in node.outputs]
            check_tensors(
                shapes := self.analysis.infer(sizes), {*made, *self.outputs}, "numpy", host_memory.total()
            )
            return self._on_numpy(shapes)
        stored = {x for group in self.groups for x in group.writes}
        check_tensors(shapes := self.shapes(sizes), stored, device.name, device.capacity())
        probes = Probes(self.schedule, shapes, self.setup)
        program = device.program(partial(self.program, shapes, probes=probes))
        try:
            with activity(
                "compile", f"compiling {counted(len(program.functions), 'kernel')} for {device.name}"
            ):
                executable = device.load(program, self._kept)
        except Refused as error:
            raise blamed(error, program, self.groups) from None
        except NotCached as error:
            if device.memory != "host":
                raise DeviceError(f"{device.name}: {error.cause}") from None
            self._history = self._history.after(sizes)  # later plans are then those that a compiler would see
            return self._falling_back(sizes)
        returned, inputs, commit = probes.count + self._returned, program.inputs, self._commit
        self._history = self._history.after(sizes)
        if not self._runners:  # later plans share the first one's memory
            note_held(
                sum(b.nbytes for x, (b, _) in program.tensors.items() if not isinstance(x, SharedVariable))
            )
        constants = self._constants
        constants |= {v: Storage(v.data) for v in inputs if isinstance(v, Constant) and v not in constants}
        claimed: list[Any] = [inputs[number] for number in program.in_place.values()]

        def run(values: Values, into: Sequence[Any] = ()) -> list[Stored]:
            for variable in claimed:
                values[variable] = variable.claim(values[variable])
            given = [values[v] if v in values else constants[v] for v in inputs]
            return executable(given, returned, into, commit)

        return probes.around(run)

    def _falling_back(self, sizes: tuple[int, ...]) -> Runner:
        for_lack_of_compiler()  # for its warning
        on_numpy = self._plan(sizes, None)

        def run(values: Values, into: Sequence[Any] = ()) -> list[Stored]:
            self.setup.fallback.taken = True
            return on_numpy(values, into)

        return run

    def _on_numpy(self, shapes: Shapes) -> Runner:
        def timed(node: Apply, inputs: Sequence[Array]) -> list[Array]:
            with timing.current.get().timing(
                node, work([node], (*node.op.reads(node), *node.outputs), shapes)
            ):
                return run_node(node, inputs)

        evaluate = self.guarded if self.setup.mode.nan_guard else self.evaluator
        run: Run = timed if self.setup.timed else run_node
        return lambda values, into=(): _stored(evaluate(on_host(values), shapes.of, run), into)
