"""Queueing a script's launches on a stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphc.backends.cuda.kernels import LibraryLaunch
from graphc.backends.cuda.tiles import PLAIN_SHARED_BYTES
from graphc.backends.program import Linked
from graphc.backends.script import Item, Launch, Repeat
from graphc.graph.errors import DeviceError
from graphc.runtime.cuda.gpu import Gpu

_Action = Callable[[list[int], Any], None]  # queues work, given the address of each base and a stream
_MOST_RECORDED = 50_000  # launches


def can_be_recorded(script: Sequence[Item]) -> bool:
    """A loop that can stop early asks the device after each step, and a very long one makes a huge graph."""

    def launches(items: Sequence[Item]) -> float:
        loops = [item for item in items if isinstance(item, Repeat)]
        return len(items) + sum(np.inf if loop.stop else loop.count * launches(loop.body) for loop in loops)

    return launches(script) <= _MOST_RECORDED


class Launcher:
    def __init__(self, gpu: Gpu, linked: Linked, module: Any) -> None:
        self._gpu, self._linked, self._module = gpu, linked, module
        self._run = self._prepare(linked.script)

    def __call__(self, given: Sequence[int], stream: Any) -> None:
        """`given` holds the bases before the cursors'. A stream of None is the default one."""
        self._run([*given, *[0] * (self._linked.bases - len(given))], stream)

    def _prepare(self, script: Sequence[Item]) -> _Action:
        actions = []
        for item in script:
            match item:
                case LibraryLaunch():
                    actions.append(self._call(item))
                case Launch():
                    actions.append(self._launch(item))
                case Repeat():
                    actions.append(self._repeat(item))

        def run(bases: list[int], stream: Any) -> None:
            for action in actions:
                action(bases, stream)

        return run

    def _launch(self, launch: Launch) -> _Action:
        if launch.tasks > self._gpu.most_blocks:
            # Not now, since a lack of memory is the better report.
            return lambda bases, stream: self._refuse(launch)
        codes = {"idx": "i" if self._linked.index_bits == 32 else "q", "i64": "q"}
        function = self._module.get_function(launch.function)
        function.prepare("P" * len(launch.buffers) + "".join(codes[ctype] for ctype, _ in launch.sizes))
        if launch.shared_bytes > PLAIN_SHARED_BYTES:
            attributes = self._gpu.driver.function_attribute
            function.set_attribute(attributes.MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes)
        grid, block, shared = (launch.tasks, 1, 1), (*launch.block, 1), launch.shared_bytes
        addresses = [self._linked.addresses[buffer] for buffer in launch.buffers]
        sizes = [value for _, value in launch.sizes]
        return lambda bases, stream: function.prepared_async_call(
            grid,
            block,
            stream,
            *[bases[base] + offset for base, offset in addresses],
            *sizes,
            shared_size=shared,
        )

    def _refuse(self, launch: Launch) -> None:
        raise DeviceError(
            f"the kernel {launch.function} needs {launch.tasks:,} blocks of threads, and {self._gpu.name} "
            f"takes {self._gpu.most_blocks:,} at most; split the work into smaller calls"
        )

    def _call(self, launch: LibraryLaunch) -> _Action:
        call, routine = launch.call, launch.call.routine
        buffers = (call.left, call.right, call.result, call.bias, launch.workspace)
        places = [self._linked.addresses[buffer] if buffer else None for buffer in buffers]
        return lambda bases, stream: routine(
            stream.handle if stream else 0, *[bases[place[0]] + place[1] if place else 0 for place in places]
        )

    def _repeat(self, loop: Repeat) -> _Action:
        """Steps are queued with no wait between them, unless the loop can stop early."""
        addresses, body, driver = self._linked.addresses, self._prepare(loop.body), self._gpu.driver
        cursors = [(addresses[c.view][0], *addresses[c.buffer], *c.in_bytes()) for c in loop.cursors]

        def run(bases: list[int], stream: Any) -> None:
            stopped = np.zeros(1, "uint8")
            for t in range(loop.count):
                if loop.stop:
                    base, offset = addresses[loop.stop]
                    driver.memcpy_dtoh(stopped, bases[base] + offset)
                    if stopped[0]:
                        break
                for view, base, offset, start, stride, shift, period in cursors:
                    bases[view] = bases[base] + offset + start + max(0, t + shift) % period * stride
                body(bases, stream)

        return run
