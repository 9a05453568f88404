"""Running parts side by side, in order of worth, up to a deadline. Nothing here waits for a child."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_TICK_SECONDS = 0.1


@dataclass
class Result:
    """The outcome of one part, so far."""

    verdict: str
    seconds: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    details: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)  # the tests that it has not reached
    figures: dict = field(default_factory=dict)  # a benchmark's results, as it saved them

    @property
    def failed(self) -> bool:
        return self.verdict.startswith(("FAILED", "OVERRAN"))


class Part(ABC):
    """One line of the report. It is stopped once it has run for `allowed` seconds.

    If `strict`, that is a failure. Otherwise it is merely unfinished.
    """

    def __init__(self, name: str, scratch: Path, allowed: float = math.inf, strict: bool = False) -> None:
        self.name, self.folder, self.allowed, self.strict = name, scratch / name, allowed, strict
        self.seconds = 0.0
        self.folder.mkdir()

    @property
    def started(self) -> bool:
        return bool(self.logs())

    @property
    def overran(self) -> str:
        """The verdict, if so."""
        late = self.strict and self.seconds >= self.allowed
        return f"OVERRAN the limit of {self.allowed:g} s" if late else ""

    def logs(self) -> list[Path]:
        return sorted(self.folder.glob("*.log"))

    @abstractmethod
    def poll(self) -> int:
        """Take in what has happened, and return the number of processes that still run."""

    @abstractmethod
    def wants_process(self) -> bool: ...

    @abstractmethod
    def start_process(self, seconds_left: float) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def result(self) -> Result: ...


def run(parts: Sequence[Part], jobs: int, deadline: float, on_tick: Callable[[], None]) -> None:
    """A free place goes to the first part that has a use for it."""
    busy, before = dict.fromkeys(parts, 0), time.monotonic()
    try:
        while (now := time.monotonic()) < deadline:
            for part in (part for part in parts if busy[part]):
                busy[part] = part.poll()
                part.seconds += now - before
                if part.seconds >= part.allowed:
                    part.stop()
                    busy[part] = 0
            before = now
            for part in parts:
                while sum(busy.values()) < jobs and part.seconds < part.allowed and part.wants_process():
                    part.start_process(min(deadline - now, part.allowed - part.seconds))
                    busy[part] += 1
            on_tick()
            if not any(busy.values()):
                break
            time.sleep(_TICK_SECONDS)
    finally:
        for part in parts:
            part.stop()
