"""Where a function's time goes."""

from __future__ import annotations

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import TextIO

from graphc import activity
from graphc.execute import timing
from graphc.graph.report import counted
from graphc.reports import trace
from graphc.reports.description import Description
from graphc.reports.times import StepTime, Times

_KEPT_CALLS = 200


class Profile:
    """`f.profile`, if `f` was made with `profile=True`. Print it, or read its fields.

    Figures are medians over the latest calls, so the first one's page faults do not count.
    """

    def __init__(self, label: str, describe: Callable[[], Description]) -> None:
        self._label, self._describe = label, describe
        self._activities: list[activity.Activity] = []
        self._calls: deque[timing.TimedCall] = deque(maxlen=_KEPT_CALLS)

    @contextmanager
    def compiling(self) -> Iterator[list[activity.Activity]]:
        token = activity.finished.set(found := list[activity.Activity]())
        try:
            yield found
        finally:
            activity.finished.reset(token)
            self._activities += found

    @contextmanager
    def calling(self) -> Iterator[None]:
        token = timing.current.set(call := timing.TimedCall())
        try:
            with self.compiling() as call.activities:
                yield
        finally:
            timing.current.reset(token)
        call.seconds = perf_counter() - call.start
        self._calls.append(call)

    def reset(self) -> None:
        """Forget the calls so far."""
        self._calls.clear()

    @property
    def stages(self) -> dict[str, float]:
        """The seconds spent in each stage of compiling."""
        totals = dict.fromkeys(("rewrite", "plan", "tune", "compile"), 0.0)
        for each in self._activities:
            totals[each.stage] += each.seconds - each.nested
        return {stage: seconds for stage, seconds in totals.items() if seconds}

    @property
    def steps(self) -> list[StepTime]:
        """In the order of running."""
        return self.times_of(self._describe()).steps() if self._calls else []

    @property
    def modules(self) -> dict[str, float]:
        """The seconds of each module, such as "layer4.1", with its gradient, its update and all inside it."""
        found = self.times_of(self._describe()).modules() if self._calls else {}
        return {".".join(name): phases.total() for name, phases in found.items() if name}

    @property
    def ops(self) -> dict[str, float]:
        """The seconds of each kind of op, with what is fused into it; the slowest first."""
        found = self.times_of(self._describe()).ops() if self._calls else {}
        return {op: sum(each) for op, each in found.items()}

    @property
    def lines(self) -> dict[str, float]:
        """The seconds of each source line, with its gradient; the slowest first."""
        found = self.times_of(self._describe()).lines() if self._calls else []
        return {text: seconds for text, _, seconds in found}

    def _described(self) -> Description | None:
        return self._describe() if self._calls else None

    @property
    def calls(self) -> int:
        """How many calls the figures are taken from."""
        return len(self._calls)

    def times_of(self, described: Description) -> Times:
        calls = list(self._calls)

        def typical(key: Hashable) -> timing.Sample:
            samples = [call.steps[key] for call in calls if key in call.steps]
            columns = zip(*samples, strict=True)
            return timing.Sample(*(median(column) * len(samples) / len(calls) for column in columns))

        steps = described.plan.walk()
        return Times(described, {step.number: typical(described.parts[step.number].key) for step in steps})

    def summary(self, file: TextIO | None = None) -> None:
        """Theano's way to print it."""
        print(self, file=file)

    def at_exit(self) -> None:
        if self._calls:
            self.summary(sys.stderr)

    def __str__(self) -> str:
        stages = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in self.stages.items())
        if not (described := self._described()):
            return f"Profile of {self._label}: it has not been called.\n  Compiling: {stages}"
        calls = list(self._calls)
        return "\n".join(
            [
                f"Profile of {self._label} on {described.device}, median of {counted(len(calls), 'call')}",
                f"  A call: {1e3 * median(call.seconds - call.compiling for call in calls):.3f} ms, "
                f"of which {1e3 * median(call.in_steps for call in calls):.3f} ms in its steps",
                f"  Compiling: {stages}",
                *([f"  ({described.plan.advice})"] if described.plan.advice else []),
                *self.times_of(described).tables(),
            ]
        )

    __repr__ = __str__

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the compile stages and the latest calls in Chrome's trace format, which Perfetto reads."""
        found = trace.events(self._label, self._activities, list(self._calls), self._described())
        Path(path).write_text(json.dumps({"traceEvents": found, "displayTimeUnit": "ms"}), encoding="utf-8")
