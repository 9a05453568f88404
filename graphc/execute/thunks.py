"""Values that are computed when a branch first needs them.

One thunk may force another, and so on to any depth. So a region runs as a coroutine, which hands such work to
a driver with a stack of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeAlias

import numpy as np

from graphc.graph.shared import Storage
from graphc.runtime.executable import Value

Coroutine: TypeAlias = Generator["Coroutine", Any, list[Value]]  # it is sent the results of what it yields


class Thunk(Storage):
    """To all but `force` it is the bool scalar that its type says."""

    __slots__ = ("_results", "_start")

    def __init__(self, start: Callable[[], Coroutine]) -> None:
        super().__init__(np.array(True))
        self._start: Callable[[], Coroutine] | None = start
        self._results: list[Value] = []

    def force(self) -> Coroutine:
        if self._start:
            running, self._start = self._start(), None
            self._results = yield running
        return self._results


def finish(coroutine: Coroutine) -> list[Value]:
    stack, results = [coroutine], None
    while True:
        try:
            stack.append(stack[-1].send(results))
            results = None
        except StopIteration as done:
            stack.pop()
            results = done.value
            if not stack:
                return list(results)
