"""Running a closed graph: native segments, and between them the nodes that Python drives.

A function is a region. So is each side of a branch, and the body of a loop whose shapes vary; those are
planned when they are first entered, so a shape error on a side that is not taken is no error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from graphc.activity import activity
from graphc.backends.device import Device
from graphc.debug import nans, rewrites
from graphc.execute import timing
from graphc.execute.diagnosis import Diagnosis, reported_on_host
from graphc.execute.garbage import collected_later
from graphc.execute.mode import PLAIN, Setup
from graphc.execute.partition import partition
from graphc.execute.segment import Segment
from graphc.execute.thunks import Coroutine, Thunk, finish
from graphc.execute.values import Values, host_array, on_host
from graphc.graph.errors import KernelError, ShapeError
from graphc.graph.evaluate import run_node
from graphc.graph.shared import SharedVariable, Storage, dense
from graphc.graph.traversal import leaves, substitute
from graphc.graph.trial import suspended
from graphc.graph.types import itemsize
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.branch import Branch, Defer, Force
from graphc.ops.scan import Scan
from graphc.ops.templated import Templated
from graphc.plan.cost import Work
from graphc.plan.guard import has_infinity
from graphc.runtime.executable import Commit, Value, no_commit


class Region:
    def __init__(
        self,
        results: Sequence[Variable],
        setup: Setup = PLAIN,
        returned: int = 0,
        replaced: Sequence[SharedVariable] = (),
        first: Sequence[Variable] = (),
    ) -> None:
        """The first `returned` results come back as NumPy arrays; the others stay on the device.

        The last ones are the next values of `replaced`, and may be written over the present ones. Those of
        `first` that it uses lead its leaves.
        """
        used = dict.fromkeys(leaf for leaf in leaves(results) if not isinstance(leaf, Constant))
        self.leaves = list(dict.fromkeys([*(x for x in first if x in used), *used]))
        self._debug, pipeline, inputs = setup.mode.debug, setup.pipeline(), set(self.leaves)
        self.stages: list[Segment | HostStep] = []
        with suspended(), collected_later(), activity("rewrite", "rewriting the graph"):
            *cuts, last = partition(results, pipeline)
            for cut in cuts:
                self.stages += [Segment(cut, setup, inputs, pipeline.has_guessed)] if cut.written else []
                handed_on = [*cut.written, *(x for node, _ in cut.on_host for x in node.inputs)]
                if setup.mode.nan_guard and has_infinity(handed_on):
                    setup = setup.allowing_infinities()  # later stages cannot see that they were meant
                self.stages += [_DRIVERS.get(type(n.op), HostStep)(n, made, setup) for n, made in cut.on_host]
            own = None if cuts else self.leaves
            self.stages.append(Segment(last, setup, inputs, pipeline.has_guessed, returned, replaced, own))
        self.log = pipeline.log
        last_use = {x: stage for stage in self.stages for x in stage.leaves}
        self._spent = [[x for x in stage.leaves if last_use[x] is stage] for stage in self.stages]
        # The results for the values of its leaves. Most regions are one segment, called directly.
        self.call = self.segments[0].run if not cuts and not self._debug else self._call_stages

    @property
    def segments(self) -> list[Segment]:
        return [stage for stage in self.stages if isinstance(stage, Segment)]

    def rewritten(self) -> list[Variable]:
        """The results after the rewrite stages, as one graph again."""
        made: dict[Variable, Variable] = {}
        for stage in self.stages:
            own = stage.planner.rewritten if isinstance(stage, Segment) else stage.node.outputs
            made.update(zip(stage.products, results := substitute(own, made), strict=True))
        return results

    def run(self, values: Values, device: Device | None) -> list[Value]:
        return self.call([values[x] for x in self.leaves], device)

    def _call_stages(
        self, values: list[Value], device: Device | None, commit: Commit = no_commit
    ) -> list[Any]:
        return finish(self.start(dict(zip(self.leaves, values, strict=True)), device, commit))

    def start(self, values: Values, device: Device | None, commit: Commit = no_commit) -> Coroutine:
        """`values` is used up. In debug mode, each rewrite is checked as soon as its leaves have values."""
        waiting, is_cautious = self.log, False
        for stage, spent in zip(self.stages, self._spent, strict=True):
            if self._debug:
                waiting = rewrites.check(waiting, on_host(values), values.__contains__)
            if isinstance(stage, HostStep):
                products, results = stage.products, (yield from stage.start(values, device))
            else:
                ready = (stage.cautious if is_cautious else stage).ready(values, device)
                given, is_last = [values[x] for x in ready.segment.leaves], stage is self.stages[-1]
                try:
                    results = stage.run(given, device, commit if is_last else no_commit, ready)
                except KernelError as error:
                    _check_loop_body(error, ready.segment, values, device)
                    raise
                products, is_cautious = ready.segment.products, ready.segment is not stage
            values.update(zip(products, results, strict=True))
            for x in () if self._debug else spent:
                values.pop(x, None)
        return results


def _check_loop_body(error: KernelError, segment: Segment, values: Values, device: Device | None) -> None:
    """Debug mode sees a native loop as one step. Driven from the host, each step in it is checked."""
    if (loop := error.node) and isinstance(loop.op, Scan):
        sizes = tuple(size for x in segment.leaves for size in values[x].shape)
        inputs = map(Diagnosis(segment.planner, values, sizes, True).value, loop.inputs)
        try:
            LoopStep(loop, (), segment.planner.setup).compute(list(inputs), device)
        except KernelError as inner:
            raise inner from None


class HostStep:
    """A node that NumPy, or a user's Python code, computes."""

    parameters: Sequence[Variable] = ()  # of its body, if it has one: they stand for its last inputs

    def __init__(self, node: Apply, products: Sequence[Variable], setup: Setup) -> None:
        self.node, self.products, self.setup = node, products, setup
        self.leaves = [x for x in node.inputs if not isinstance(x, Constant)]

    def start(self, values: Values, device: Device | None) -> Coroutine:
        inputs = [x.data if isinstance(x, Constant) else values[x] for x in self.node.inputs]
        if dynamic := self.setup.dynamic:
            for parameter, x in zip(self.parameters[::-1], self.node.inputs[::-1], strict=False):
                lost = x.ndim - parameter.ndim  # a loop's body sees one row of a sequence
                dynamic[parameter] = [axis - lost for axis in dynamic.get(x, ()) if axis >= lost]
        try:
            with self._timing(inputs) if self.setup.timed else nullcontext():
                results = yield from self._computing(inputs, device)
        except Exception as error:
            reported_on_host(error, self.node, inputs)
            raise
        # A loop of no steps hands its input on, and that may be a shared variable about to be overwritten.
        given = set(map(id, inputs))
        return [Storage(host_array(x).copy()) if id(x) in given else x for x in results]

    def _computing(self, inputs: Sequence[Value], device: Device | None) -> Coroutine:
        yield from ()
        return self.compute(inputs, device)

    def _timing(self, inputs: Sequence[Value]) -> AbstractContextManager[None]:
        read = [] if self.parameters else zip(self.node.inputs, inputs, strict=True)  # a body counts its own
        nbytes = sum(math.prod(value.shape) * itemsize(x.dtype) for x, value in read)
        return timing.current.get().timing(self.node, Work(0, nbytes))

    def compute(self, inputs: Sequence[Value], device: Device | None) -> list[Value]:
        # Copies, so that foreign code can change neither an argument nor a shared variable.
        results = run_node(self.node, [host_array(x).copy() for x in inputs])
        for output, result in zip(self.node.outputs, results, strict=True):
            output.type.check_shape(result.shape)
        if faults := self.setup.mode.nan_guard:
            values = dict(zip(self.node.inputs, map(host_array, inputs), strict=True))
            values.update(zip(self.node.outputs, results, strict=True))
            for output in self.node.outputs:
                nans.check(self.node, output, faults, values)
        return [Storage(dense(result)) for result in results]


class BranchStep(HostStep):
    def __init__(self, node: Apply, products: Sequence[Variable], setup: Setup) -> None:
        super().__init__(node, products, setup)
        assert isinstance(node.op, Branch)
        self._op, self.parameters = node.op, node.op.parameters
        self._regions: dict[bool, Region] = {}

    def side(self, condition: bool) -> Region:
        if condition not in self._regions:
            self._regions[condition] = Region(
                self._op.if_true if condition else self._op.if_false, self.setup
            )
        return self._regions[condition]

    def _computing(self, inputs: Sequence[Value], device: Device | None) -> Coroutine:
        region = self.side(bool(host_array(inputs[0])))
        return region.start(dict(zip(self._op.parameters, inputs[1:], strict=True)), device)


class DeferStep(HostStep):
    def __init__(self, node: Apply, products: Sequence[Variable], setup: Setup) -> None:
        super().__init__(node, products, setup)
        assert isinstance(node.op, Defer)
        self._op, self.parameters = node.op, node.op.parameters

    @cached_property
    def body(self) -> Region:
        return Region(self._op.results, self.setup)

    def compute(self, inputs: Sequence[Value], device: Device | None) -> list[Value]:
        values = dict(zip(self.parameters, inputs, strict=True))
        return [Thunk(lambda: self.body.start(values, device))]


class ForceStep(HostStep):
    def _computing(self, inputs: Sequence[Value], device: Device | None) -> Coroutine:
        (thunk,) = inputs
        assert isinstance(thunk, Thunk) and isinstance(self.node.op, Force)
        return [(yield from thunk.force())[self.node.op.number]]


class LoopStep(HostStep):
    """States and invariants stay on the device; rows pass through the host."""

    def __init__(self, node: Apply, products: Sequence[Variable], setup: Setup) -> None:
        super().__init__(node, products, setup)
        assert isinstance(node.op, Scan)
        self._op, self.parameters = node.op, node.op.parameters

    @cached_property
    def body(self) -> Region:
        return Region(self._op.results, self.setup)

    def compute(self, inputs: Sequence[Value], device: Device | None) -> list[Value]:
        op = self._op
        length, sequences, initial, invariants = op.split_inputs(inputs)
        # As `Storage`, each is uploaded once.
        invariants = [x if isinstance(x, Storage) else Storage(dense(x)) for x in invariants]
        op.check_length(steps := int(host_array(length)), [x.shape for x in sequences])

        def step(varying: Sequence[Value]) -> list[Value]:
            results = self.body.run(dict(zip(op.parameters, (*varying, *invariants), strict=True)), device)
            states = results[: len(initial)]
            op.check_states([x.shape for x in initial], [x.shape for x in states])
            return [*states, *map(host_array, results[len(states) :])]

        final, rows, taken = op.iterate(steps, list(map(host_array, sequences)), initial, step)
        state_shapes = {x: value.shape for x, value in zip(op.next_states, initial, strict=True)}
        stacks = []
        for row, found in zip(op.rows, rows, strict=True):
            if len(shapes := list(dict.fromkeys(x.shape for x in found))) > 1:
                raise ShapeError(
                    f"the output `{row}` has shape {shapes[0]} at one step, but {shapes[1]} at another"
                )
            unseen = state_shapes.get(row, tuple(map(int, row.broadcastable)))
            stacks.append(np.stack(found) if found else np.zeros((0, *unseen), row.dtype))
        return [*final, *stacks, *([np.array(taken, "int64")] if op.stop else [])]


class TemplateStep(HostStep):
    """A user's op with a kernel for one device. On the others its `perform` runs."""

    def __init__(self, node: Apply, products: Sequence[Variable], setup: Setup) -> None:
        super().__init__(node, products, setup)
        assert isinstance(node.op, Templated)
        self.op, self.parameters = node.op, [x.type(repr(x)) for x in node.inputs]

    @cached_property
    def body(self) -> Region:
        native = Apply(self.op.as_native(), self.parameters, self.op.output_types, self.node.origin)
        return Region(native.outputs, self.setup)

    def compute(self, inputs: Sequence[Value], device: Device | None) -> list[Value]:
        if not (device and self.op.serves(device.target.dialect)):
            return super().compute(inputs, device)
        return self.body.run(dict(zip(self.parameters, inputs, strict=True)), device)


_DRIVERS: dict[type, type[HostStep]] = {
    Branch: BranchStep,
    Defer: DeferStep,
    Force: ForceStep,
    Scan: LoopStep,
    Templated: TemplateStep,
}
