"""An allocation of its own, of its exact size, for each buffer of a plan on the GPU.

A plan's intermediates lie in one arena, beside its arguments and results. A kernel that runs from one into
the next stays within that allocation, so neither the simulator nor compute-sanitizer would object.
"""

import weakref
from ctypes import byref, c_size_t, c_uint64
from dataclasses import replace

from graphc.backends.cuda import device, measurement
from graphc.backends.encoding import encode
from graphc.backends.gpu import measurement as gpu_measurement
from graphc.execute import planner
from graphc.runtime.cuda import executable, memory
from graphc.runtime.cuda.driver import call
from graphc.runtime.cuda.launcher import Launcher
from graphc.runtime.program import ARENA

_dropped = []  # a call's tables can die anywhere, and memory is freed only while the GPU is current


def encode_apart(linked, *arguments):
    """Each intermediate gets a base of its own, after the cursors'. `apart` has registers for their bytes."""
    own = [buffer for buffer, (base, _) in linked.addresses.items() if base == ARENA]
    if "__global__" not in linked.source:
        return encode(linked, *arguments)
    moved = {buffer: (base, 0) for base, buffer in enumerate(own, linked.bases)}
    lengths = [(buffer, (linked.lengths[buffer],)) for buffer in own]  # as outputs, only to get the registers
    changed = replace(linked, addresses=linked.addresses | moved, bases=linked.bases + len(own))
    program = encode(replace(changed, outputs=[*linked.outputs, *lengths]), *arguments)
    count = len(linked.outputs)
    apart = [output.shape[0] for output in program.outputs[count:]]
    vars(program).update(outputs=program.outputs[:count], apart=apart)
    return program


class SeparateLauncher(Launcher):
    def __call__(self, tables, script, given, stream):
        apart = getattr(self.program, "apart", [])
        if not hasattr(tables, "addresses"):
            tables.addresses = []
            weakref.finalize(tables, _dropped.extend, tables.addresses)
        if len(tables.addresses) < len(apart):  # not sooner: a plan that is too large says so itself
            self._gpu.wait()
            while _dropped:
                call("cuMemFree_v2", c_uint64(_dropped.pop()))
            for register in apart[len(tables.addresses) :]:
                call("cuMemAlloc_v2", byref(at := c_uint64()), c_size_t(max(1, tables.registers[register])))
                tables.addresses.append(at.value)
        cursors = [0] * (self.program.bases - len(apart) - len(given))
        super().__call__(tables, script, [*given, *cursors, *tables.addresses], stream)


def separate_buffers(monkeypatch):
    for module in (device, measurement):
        monkeypatch.setattr(module, "Launcher", SeparateLauncher)
    for module in (planner, gpu_measurement):
        monkeypatch.setattr(module, "encode", encode_apart)
    monkeypatch.setattr(executable, "MOST_PINNED", 0)  # so arguments and results come from the pool,
    monkeypatch.setattr(memory, "_rounded", lambda nbytes: max(1, nbytes))  # which adds no slack
