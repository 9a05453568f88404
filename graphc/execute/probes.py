"""A plan's extra outputs, for the profiler and for debug mode, and what is done with them after a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.debug import kernels
from graphc.execute import timing
from graphc.execute.mode import Setup
from graphc.execute.values import Values, on_host
from graphc.graph.shapes import Shapes
from graphc.graph.sizes import concrete
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.ops.shape import Join
from graphc.plan.clock import Clock
from graphc.plan.cost import work_by_step
from graphc.plan.expr import Buffer
from graphc.plan.schedule import Schedule
from graphc.plan.steps import StepBuilder
from graphc.plan.target import factors_in
from graphc.runtime.executable import Commit, Runner, Value, no_commit


class Probes:
    def __init__(self, schedule: Schedule, setup: Setup) -> None:
        self._schedule, self._setup = schedule, setup
        self._steps = list(schedule.step_keys()) if setup.timed else []
        results = set(schedule.outputs)
        groups = schedule.groups if setup.mode.debug else ()
        written = (x for group in groups for x in group.writes)
        self._intermediates = [x for x in written if x not in results and x not in schedule.homes]
        self.count = len(self._intermediates) + bool(self._steps)

    def attach(self, builder: StepBuilder) -> list[Buffer]:
        """The buffers to return before the results."""
        builder.clock = Clock(self._steps) if self._steps else None
        return [*map(builder.buffer, self._intermediates), *([builder.clock.totals] if builder.clock else [])]

    def around(self, run: Runner, leaves: Sequence[Variable], shapes: Shapes) -> Runner:
        work = dict(work_by_step(self._schedule, shapes)) if self._steps else {}

        def probed(values: list[Value], commit: Commit = no_commit, into: Sequence[Any] = ()) -> list[Any]:
            is_checked = self._setup.mode.debug
            outputs = run(values, no_commit if is_checked else lambda outputs: commit(outputs[self.count :]))
            shown, results = outputs[: self.count], outputs[self.count :]
            if self._steps:
                for step, nanoseconds in zip(self._steps, shown.pop()[:-1].tolist(), strict=True):
                    timing.current.get().add(step, nanoseconds / 1e9, work[step])
            if is_checked:
                self._check(dict(zip(leaves, values, strict=True)), shapes, shown, results)
                any(commit(results))
            return results

        return probed

    def _check(
        self, values: Values, shapes: Shapes, intermediates: Sequence[Array], results: Sequence[Value]
    ) -> None:
        for x, flat in zip(self._intermediates, intermediates, strict=True):
            shape, order = concrete(shapes.of[x]), self._schedule.layout.stored(x)
            values[x] = flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        value = on_host(values := values | dict(zip(self._schedule.outputs, results, strict=True)))
        for join in reversed(dict.fromkeys(self._schedule.homes.values())):
            assert isinstance(join.op, Join)
            edges = np.cumsum([int(shapes.of[x][join.op.axis]) for x in join.inputs])
            parts = zip(join.inputs, np.split(value(join.out), edges, join.op.axis), strict=False)
            values.update((x, part) for x, part in parts if self._schedule.homes.get(x) is join)
        for group in self._schedule.groups:
            kernels.check(group, value, shapes.of, factors_in(self._setup.precision))
