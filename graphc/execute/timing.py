"""What is written down while a profiled function runs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from graphc.activity import Activity
from graphc.plan.cost import Work


class Sample(NamedTuple):
    seconds: float = 0  # without the steps inside it
    flops: float = 0
    bytes: float = 0


@dataclass
class TimedCall:
    start: float = field(default_factory=perf_counter)
    seconds: float = 0
    steps: dict[Hashable, Sample] = field(default_factory=dict)
    in_steps: float = 0
    activities: list[Activity] = field(default_factory=list)

    @property
    def compiling(self) -> float:
        return sum(each.seconds - each.nested for each in self.activities)

    def add(self, step: Hashable, seconds: float, work: Work) -> None:
        old = self.steps.get(step, Sample())
        self.steps[step] = Sample(old.seconds + seconds, old.flops + work.flops, old.bytes + work.bytes)
        self.in_steps += seconds

    @contextmanager
    def timing(self, step: Hashable, work: Work) -> Iterator[None]:
        start, before = perf_counter(), self.in_steps + self.compiling
        yield
        self.add(step, perf_counter() - start - (self.in_steps + self.compiling - before), work)


current: ContextVar[TimedCall] = ContextVar("call")
