"""An allocation of its own, of its exact size, for each buffer of a plan on the GPU.

A plan's intermediates lie in one arena, beside its arguments and results. A kernel that runs from one into
the next stays within that allocation, so neither the simulator nor compute-sanitizer would object.
"""

import weakref
from ctypes import byref, c_size_t, c_uint64
from dataclasses import replace

from graphc.backends.cuda import device, measurement
from graphc.backends.program import ARENA
from graphc.runtime.cuda import executable, memory
from graphc.runtime.cuda.driver import call
from graphc.runtime.cuda.launcher import Launcher

_dropped = []  # a launcher can die anywhere, and memory is freed only while the GPU is current


class SeparateLauncher(Launcher):
    """Each intermediate has a base of its own, after the cursors'."""

    def __init__(self, gpu, linked, module):
        self._own = [buffer for buffer, (base, _) in linked.addresses.items() if base == ARENA]
        self._first, self._addresses = linked.bases, []
        moved = {buffer: (base, 0) for base, buffer in enumerate(self._own, self._first)}
        bases = self._first + len(moved)
        super().__init__(gpu, replace(linked, addresses=linked.addresses | moved, bases=bases), module)
        weakref.finalize(self, _dropped.extend, self._addresses)

    def __call__(self, given, stream):
        if len(self._addresses) < len(self._own):  # not sooner: a plan that is too large says so itself
            self._allocate()
        super().__call__([*given, *[0] * (self._first - len(given)), *self._addresses], stream)

    def _allocate(self):
        self._gpu.wait()
        while _dropped:
            call("cuMemFree_v2", c_uint64(_dropped.pop()))
        for buffer in self._own[len(self._addresses) :]:
            call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(max(1, buffer.nbytes)))
            self._addresses.append(address.value)


def separate_buffers(monkeypatch):
    for module in (device, measurement):
        monkeypatch.setattr(module, "Launcher", SeparateLauncher)
    monkeypatch.setattr(executable, "_MOST_PINNED", 0)  # so arguments and results come from the pool,
    monkeypatch.setattr(memory, "_rounded", lambda nbytes: max(1, nbytes))  # which adds no slack
