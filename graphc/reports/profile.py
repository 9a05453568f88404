"""Where a function's time goes."""

from __future__ import annotations

import json
import math
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import TextIO

from graphc import activity
from graphc.execute import timing
from graphc.graph.origin import Frame
from graphc.graph.report import counted, place, source_line
from graphc.graph.shared import SharedVariable
from graphc.reports import trace
from graphc.reports.description import Description
from graphc.reports.plan import Step

_KEPT_CALLS = 200
_Frames = tuple[Frame, ...]


@dataclass(frozen=True)
class StepTime:
    """One step in a typical call. A loop's or a branch's figures include the steps inside it."""

    number: str
    title: str
    built_at: str
    weights: str  # the largest shared variable that it reads, which tells a stock model's layers apart
    seconds: float
    share: float  # of the time in all steps
    flops: float
    bytes: float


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
        return self.steps_of(described) if (described := self._described()) else []

    @property
    def lines(self) -> dict[str, float]:
        """The seconds of each source line, with its gradient; the slowest first."""
        return (
            {text: seconds for text, _, seconds in self._lines(described)}
            if (described := self._described())
            else {}
        )

    def _described(self) -> Description | None:
        return self._describe() if self._calls else None

    def _own(self, described: Description, step: Step) -> timing.Sample:
        calls, key = list(self._calls), described.parts[step.number].key
        if not (samples := [call.steps[key] for call in calls if key in call.steps]):
            return timing.Sample()
        return timing.Sample(
            *(median(column) * len(samples) / len(calls) for column in zip(*samples, strict=True))
        )

    def steps_of(self, described: Description) -> list[StepTime]:
        own = {step.number: self._own(described, step) for step in described.plan.walk()}
        whole = sum(sample.seconds for sample in own.values()) or 1

        def total(step: Step) -> StepTime:
            seconds, flops, nbytes = map(sum, zip(*(own[inner.number] for inner in step.walk()), strict=True))
            group = described.parts[step.number].group
            shared = [x for x in (group.reads if group else ()) if isinstance(x, SharedVariable) and x.name]
            largest = min(shared, key=lambda x: (-math.prod(x.storage.shape), len(str(x))), default="")
            where = step.number, step.title, step.built_at, str(largest)
            return StepTime(*where, seconds, seconds / whole, flops, nbytes)

        return list(map(total, described.plan.walk()))

    def _lines(self, described: Description) -> list[tuple[str, str, float]]:
        """The place, text and seconds of each."""
        totals: dict[_Frames, float] = defaultdict(float)
        for step in described.plan.walk():
            if origin := described.parts[step.number].origin:
                frames = tuple(frame._replace(function="") for frame in origin.frames)
                totals[frames] += self._own(described, step).seconds
        return [
            (
                _telling(frames, totals),
                source_line(frames[0]) if frames else "copies of inputs to outputs",
                seconds,
            )
            for frames, seconds in sorted(totals.items(), key=lambda pair: -pair[1])
        ]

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
        steps, lines = self.steps_of(described), self._lines(described)
        calls = list(self._calls)
        whole = sum(seconds for *_, seconds in lines) or 1
        return "\n".join(
            [
                f"Profile of {self._label} on {described.device}, median of {counted(len(calls), 'call')}",
                f"  A call: {1e3 * median(call.seconds - call.compiling for call in calls):.3f} ms, "
                f"of which {1e3 * median(call.in_steps for call in calls):.3f} ms in its steps",
                f"  Compiling: {stages}",
                *([f"  ({described.plan.advice})"] if described.plan.advice else []),
                "",
                f"{'share':>7}{'ms':>10}  line, with its gradient",
                *(
                    f"{seconds / whole:7.1%}{1e3 * seconds:10.3f}  {text}:  {source}"
                    for text, source, seconds in lines
                ),
                "",
                f"{'share':>7}{'ms':>10}{'GFLOP/s':>9}{'MB':>9}{'GB/s':>8}  step",
                *map(_row, sorted(steps, key=lambda step: -step.seconds)),
            ]
        )

    __repr__ = __str__

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the compile stages and the latest calls in Chrome's trace format, which Perfetto reads."""
        found = trace.events(self._label, self._activities, list(self._calls), self._described())
        Path(path).write_text(json.dumps({"traceEvents": found, "displayTimeUnit": "ms"}), encoding="utf-8")


def _telling(frames: _Frames, others: Collection[_Frames]) -> str:
    """The line, with as many of its callers as tell it from the others."""
    depth = next(
        n for n in range(1, len(frames) + 2) if not any(o != frames and o[:n] == frames[:n] for o in others)
    )
    return ", from ".join(map(place, frames[:depth])) or "no line"


def _row(step: StepTime) -> str:
    flops, speed = (amount / step.seconds / 1e9 if step.seconds else 0 for amount in (step.flops, step.bytes))
    figures = f"{step.share:7.1%}{1e3 * step.seconds:10.3f}{flops:9.1f}{step.bytes / 1e6:9.2f}{speed:8.1f}"
    where = ", ".join(filter(None, [step.built_at, step.weights]))
    return f"{figures}  {step.number:>4}  {step.title}" + f"    [{where}]" * bool(where)
