"""Timing steps from inside a plan. A small kernel after each reads the device's own clock."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from graphc.plan.expr import Buffer
from graphc.plan.kernels import Native


@dataclass(frozen=True)
class Tick(Native):
    """Adds the nanoseconds since the last tick to `totals[step]`. One past the last step, it clears them all.

    Its code is the runtime's, so a plan compiles to the same module whether it is timed or not.
    """

    totals: Buffer  # and after them, the time of the last tick
    step: int
    steps: int


class Clock:
    def __init__(self, steps: Iterable[Hashable]) -> None:
        self._slots = {step: slot for slot, step in enumerate(steps)}
        self.totals = Buffer("int64", len(self._slots) + 1)

    def start(self) -> Tick:
        return Tick(self.totals, len(self._slots), len(self._slots))

    def tick(self, step: Hashable) -> Tick:
        """A step in a loop has many."""
        return Tick(self.totals, self._slots[step], len(self._slots))
