"""Replaying a plan as one CUDA graph. A graph holds addresses, so there is one for each set of them."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from graphc.graph.errors import DeviceError
from graphc.runtime.cuda.driver import Graph
from graphc.runtime.cuda.gpu import Gpu

_KEPT = 8  # a training step needs two, since its state alternates between two places
_PATIENCE = 4  # recordings in a row, after which addresses must recur to earn one
_ATTEMPTS = 3  # failed recordings in a row, after which no more are tried

_Addresses = TypeVar("_Addresses")


class Replays:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._seen: list[tuple[object, Graph | None]] = []  # the latest first
        self._misses = self._failures = 0
        # Not at exit, when a handler or another thread may yet launch them.
        weakref.finalize(self, _retire, gpu, self._seen).atexit = False

    def run(self, addresses: _Addresses, queue: Callable[[_Addresses, Any], None]) -> None:
        """Queue the work on the default stream. The first call records nothing, since it may be the last."""
        if self._failures == _ATTEMPTS:
            return queue(addresses, None)
        seen, graph, place = self._seen, None, len(self._seen)
        for number, (known, recorded) in enumerate(seen):
            if known == addresses:
                graph, place = recorded, number
                break
        if graph:
            self._misses = 0
        elif place < len(seen) or (seen and self._misses < _PATIENCE):
            try:
                graph = Graph(self._gpu.recorder, partial(queue, addresses))
            except (DeviceError, MemoryError, self._gpu.driver.Error) as error:
                queue(addresses, None)  # if the work itself is at fault, this raises
                return self._note_failure(str(error))
            self._misses, self._failures = self._misses + 1, 0
        seen[: place + 1] = (addresses, graph), *seen[:place]
        if len(seen) > _KEPT and (oldest := seen.pop()[1]):
            oldest.close()
        graph.launch() if graph else queue(addresses, None)

    def _note_failure(self, reason: str) -> None:
        """A library may refuse to be recorded, and a thread that waits for the context spoils it."""
        self._failures += 1
        if self._failures == _ATTEMPTS:
            warnings.warn(f"graphc cannot record a CUDA graph, so calls are slower: {reason}", stacklevel=1)


def _retire(gpu: Gpu, seen: list[tuple[object, Graph | None]]) -> None:
    gpu.retired.extend(graph for _, graph in seen if graph)  # this may run anywhere, so it calls no driver
