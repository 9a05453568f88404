"""Replaying a plan as one CUDA graph. A graph holds addresses, so there is one for each set of them."""

from __future__ import annotations

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from graphc.graph.errors import DeviceError
from graphc.runtime.cuda.driver import Graph
from graphc.runtime.cuda.gpu import Gpu

_KEPT = 8  # a training step needs two, since its state alternates between two places
_PATIENCE = 4  # recordings in a row, after which addresses must recur to earn one
_ATTEMPTS = 3  # failed recordings in a row, after which no more are tried


class Replays:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._seen: OrderedDict[Hashable, Graph | None] = OrderedDict()
        self._misses = self._failures = 0
        # Not at exit, when a handler or another thread may yet launch them.
        weakref.finalize(self, _retire, gpu, self._seen).atexit = False

    def run(self, addresses: Hashable, queue: Callable[[Any], None]) -> None:
        """Queue the work on the default stream. The first call records nothing, since it may be the last."""
        if self._failures == _ATTEMPTS:
            return queue(None)
        if graph := self._seen.get(addresses):
            self._misses = 0
            self._seen.move_to_end(addresses)
            return graph.launch()
        if addresses in self._seen or (self._seen and self._misses < _PATIENCE):
            try:
                graph = Graph(self._gpu.recorder, queue)
            except (DeviceError, MemoryError, self._gpu.driver.Error) as error:
                return self._run_unrecorded(queue, str(error))
            self._misses, self._failures = self._misses + 1, 0
        self._seen[addresses] = graph
        self._seen.move_to_end(addresses)
        if len(self._seen) > _KEPT and (oldest := self._seen.popitem(last=False)[1]):
            oldest.close()
        graph.launch() if graph else queue(None)

    def _run_unrecorded(self, queue: Callable[[Any], None], reason: str) -> None:
        """A library may refuse to be recorded, and a thread that waits for the context spoils it."""
        queue(None)  # if the work itself is at fault, this raises
        self._failures += 1
        if self._failures == _ATTEMPTS:
            warnings.warn(f"graphc cannot record a CUDA graph, so calls are slower: {reason}", stacklevel=1)


def _retire(gpu: Gpu, graphs: dict[Hashable, Graph | None]) -> None:
    gpu.retired.extend(filter(None, graphs.values()))  # this may run anywhere, so the driver is not called
