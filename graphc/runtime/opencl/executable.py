"""One call on an OpenCL device. It runs on the queue that its arrays are on, or else on graphc's own."""

from __future__ import annotations

import gc
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from graphc.graph.errors import OutOfMemoryError
from graphc.graph.shared import Storage, concurrent_reads
from graphc.runtime.executable import (
    Caller,
    Commit,
    DoesNotFit,
    FailedStep,
    Tables,
    Value,
    no_commit,
    output_shapes,
)
from graphc.runtime.opencl.array import OpenClArray
from graphc.runtime.opencl.launcher import Arena, Launcher, compiled
from graphc.runtime.opencl.queue import Queue
from graphc.runtime.program import Program


class OpenClExecutable:
    def __init__(self, queue: Queue, program: Program, caller: Caller) -> None:
        self.queue, self.program, self.caller = queue, program, caller
        self._launchers: WeakKeyDictionary[Queue, Launcher] = WeakKeyDictionary()
        with queue.current():
            self.launcher(queue)  # now, so that a compiler's complaint is traced to its node

    def launcher(self, queue: Queue) -> Launcher:
        if queue not in self._launchers:
            module = compiled(queue, self.program.source) if self.program.kernels else None
            self._launchers[queue] = Launcher(module, self.program)
        return self._launchers[queue]

    def serves(self, registers: array[int]) -> bool:
        return True

    def runner(self, registers: array[int]) -> OpenClRunner:
        return OpenClRunner(self, registers)


class OpenClRunner:
    def __init__(self, executable: OpenClExecutable, registers: array[int]) -> None:
        self._executable, self._program, self._registers = executable, executable.program, registers
        self._arena = Arena(self._program, registers, executable.queue.limits.largest_allocation)
        self._shapes = output_shapes(self._program, registers)
        self._tables: WeakKeyDictionary[Queue, Tables] = WeakKeyDictionary()  # they name a queue's kernels
        # For each output that is edited in place, its position among a call's values.
        self._edited = {n: self._program.inputs[number] for n, number in self._program.in_place.items()}

    def __call__(
        self, values: list[Value], commit: Commit = no_commit, into: Sequence[Any] = ()
    ) -> list[Any]:
        queue = into[0].queue if into else self._queue_of(values)
        for x in values:
            if isinstance(x, Storage) and queue.place not in x.copies:
                x.host()  # now, since two threads that each held one queue would wait for the other's
        tries = 2 if sum(self._arena.sizes) <= queue.limits.memory else 0  # a driver may grant what it lacks
        with queue.current():
            for _ in range(tries):
                try:
                    return self._call(queue, [*values, *self._executable.caller.constants], commit, into)
                except OutOfMemoryError:
                    raise
                except (MemoryError, cl.MemoryError):
                    pass
                gc.collect()  # dropped functions may hold enough
                queue.pool.free_held()
        raise DoesNotFit(
            queue.name, max(0, queue.limits.memory - queue.pool.active_bytes), queue.limits.memory
        )

    def _queue_of(self, values: Sequence[Value]) -> Queue:
        """An argument's; or else that of a value which earlier work has left in a caller's context."""
        own = self._executable.queue
        copies = (x for value in values if isinstance(value, Storage) for x in value.copies.values())
        held = [x for x in copies if isinstance(x, OpenClArray) and x.queue.name == own.name]
        return max(held, key=lambda x: (x.owner is not None, x.queue is not own)).queue if held else own

    def _call(self, queue: Queue, given: list[Any], commit: Commit, into: Sequence[Any]) -> list[Any]:
        program, caller = self._program, self._executable.caller
        for n in self._edited.values():
            given[n] = caller.leaves[n].claim(
                given[n], concurrent_reads(), queue.place, partial(_copied, queue)
            )
        inputs = [_resident(queue, given[n]) for n in program.inputs]
        outputs = list(into) or [
            _resident(queue, given[self._edited[n]])
            if n in self._edited
            else OpenClArray.empty(queue, shape, dtype)
            for n, (shape, (_, dtype)) in enumerate(zip(self._shapes, program.outputs, strict=True))
        ]
        # A word for each check. With edits in place, a last one is set once those are bound to be made.
        words = np.zeros(len(program.checked_steps) + bool(self._edited), "int32")
        status = OpenClArray.of(queue, words) if words.size else None
        queue.follow(borrowed := [x.owner for x in (*inputs, *outputs) if x.owner is not None])
        try:
            self._run(queue, status, [*inputs, *outputs])
            if status and any(failed := status.to_host().tolist()[: len(program.checked_steps)]):
                raise FailedStep(next(compress(program.checked_steps, failed)))
            if into:
                done = queue.precede(borrowed)
                for x in (x.owner for x in into if x.owner is not None):
                    x.add_event(done)
                return outputs
            return self._committed(queue, given, outputs, commit)
        except (KeyboardInterrupt, SystemExit):
            # Once the edits are made, the other updates must be.
            if status and self._edited and status.to_host()[-1]:
                self._committed(queue, given, outputs, commit)
            raise

    def _run(self, queue: Queue, status: OpenClArray | None, arrays: list[OpenClArray]) -> None:
        launcher = self._executable.launcher(queue)
        if queue not in self._tables:
            self._tables[queue] = Tables(self._program, self._registers, launcher.kernels)
        bases = [(None, 0), (status and status.buffer, 0), (None, 0), *((x.buffer, x.offset) for x in arrays)]
        launcher(queue, self._tables[queue], bases, self._arena)

    def _committed(
        self, queue: Queue, given: list[Any], outputs: list[OpenClArray], commit: Commit
    ) -> list[Any]:
        queue.commands.finish()  # a fault then belongs to this call, and precedes its commit
        returned = self._executable.caller.returned
        results = [x.to_host() if n < returned else Storage(x, queue.place) for n, x in enumerate(outputs)]
        for number, position in self._edited.items():
            results[number] = given[position]
        any(commit(results))
        return results


def _resident(queue: Queue, value: Value) -> OpenClArray:
    upload = partial(OpenClArray.of, queue)
    return value.on(queue.place, upload) if isinstance(value, Storage) else upload(value)


def _copied(queue: Queue, storage: Storage) -> OpenClArray:
    own = storage.copies.get(queue.place)
    return OpenClArray.of(queue, storage.host()) if own is None else replace(own, queue=queue).copy()
