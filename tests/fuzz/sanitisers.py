"""Running the generated C under AddressSanitizer and UBSan."""

import ctypes
import os
import shlex
import subprocess

import numpy as np

from graphc.backends import program
from graphc.backends.cpu.device import CpuExecutable
from graphc.plan.memory import ALIGNMENT
from graphc.toolchain.cc import find_compiler

_FLAGS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"

fenced = False


def environment():
    """For a new process, since the sanitiser has to be the first library that is loaded."""
    compiler = find_compiler()
    runtime = subprocess.check_output([*compiler, "-print-file-name=libasan.so"], text=True).strip()
    return {
        **os.environ,
        "CC": f"env -u LD_PRELOAD {shlex.join(compiler)} {_FLAGS}",
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }


def fence_intermediates():
    """An overrun inside their one allocation would go unseen, so put forbidden gaps between them."""
    global fenced
    fenced = True
    runtime = ctypes.CDLL(None)

    def apart(launches):
        offsets, end = {}, ALIGNMENT
        for buffer in dict.fromkeys(buffer for buffers in launches for buffer in buffers):
            offsets[buffer], end = end, end + (buffer.nbytes // ALIGNMENT + 2) * ALIGNMENT
        return offsets, end

    def arena(executable):
        plan = executable._program
        memory = np.full(
            plan.arena_bytes + ALIGNMENT, 255, "uint8"
        )  # NaNs, should a kernel read before a write
        memory = memory[-memory.ctypes.data % ALIGNMENT :][: plan.arena_bytes]
        mark("poison", memory.ctypes.data, memory.size)
        for buffer, (base, offset) in plan.addresses.items():
            if base == program.ARENA:
                mark("unpoison", memory.ctypes.data + offset, buffer.nbytes)
        kept.append(memory)  # NumPy would hand a small block out again, poison and all
        return memory

    def mark(how, address, size):
        runtime[f"__asan_{how}_memory_region"](ctypes.c_void_p(address), ctypes.c_size_t(size))

    kept = []
    program.assign_offsets, CpuExecutable._take_arena = apart, arena
