"""A plan's extra outputs, for the profiler and for debug mode, and what is done with them after a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.debug import kernels
from graphc.execute import timing
from graphc.execute.mode import Setup
from graphc.execute.values import Runner, Values, on_host
from graphc.graph.shapes import Shapes
from graphc.graph.shared import Stored
from graphc.graph.sizes import concrete
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.plan.clock import Clock
from graphc.plan.cost import work_by_step
from graphc.plan.expr import Buffer
from graphc.plan.schedule import Schedule
from graphc.plan.steps import StepBuilder


class Probes:
    def __init__(self, schedule: Schedule, shapes: Shapes, setup: Setup) -> None:
        self._schedule, self._shapes, self._setup = schedule, shapes, setup
        self._work = dict(work_by_step(schedule, shapes)) if setup.timed else {}
        results = set(schedule.outputs)
        groups = schedule.groups if setup.mode.debug else ()
        self._intermediates = [x for group in groups for x in group.writes if x not in results]
        self.count = len(self._intermediates) + bool(self._work)

    def attach(self, builder: StepBuilder) -> list[Buffer]:
        """The buffers to return before the results."""
        builder.clock = Clock(self._work) if self._work else None
        return [*map(builder.buffer, self._intermediates), *([builder.clock.totals] if builder.clock else [])]

    def around(self, run: Runner) -> Runner:
        def probed(values: Values, into: Sequence[Any] = ()) -> list[Stored]:
            outputs: list[Any] = run(values)
            shown, results = outputs[: self.count], outputs[self.count :]
            if self._work:
                for (step, work), nanoseconds in zip(self._work.items(), shown.pop().tolist(), strict=True):
                    timing.current.get().add(step, nanoseconds / 1e9, work)
            if self._setup.mode.debug:
                self._check(values, shown, results)
            return results

        return probed if self.count or self._setup.mode.debug else run

    def _check(self, values: Values, intermediates: Sequence[Array], results: Sequence[Stored]) -> None:
        stored = {
            x: self._unflattened(x, flat) for x, flat in zip(self._intermediates, intermediates, strict=True)
        }
        for x, result in zip(self._schedule.outputs, results, strict=True):
            stored[x] = result if isinstance(result, np.ndarray) else result.to_host()
        value = on_host({**values, **stored})
        for group in self._schedule.groups:
            kernels.check(group, value, self._shapes.of, self._setup.precision)

    def _unflattened(self, x: Variable, flat: Array) -> Array:
        shape, order = concrete(self._shapes.of[x]), self._schedule.layout.stored(x)
        return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
