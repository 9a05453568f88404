"""Running the generated C under AddressSanitizer and UBSan."""

import ctypes
import os
import shlex
import subprocess
from dataclasses import replace

from graphc.backends import linking
from graphc.backends.encoding import encode
from graphc.execute import planner
from graphc.graph.sizes import atomic
from graphc.runtime.cpu.executable import CpuRunner, Memory
from graphc.runtime.executable import ALIGNMENT
from graphc.runtime.program import ARENA
from graphc.toolchain.c_compiler import find_compiler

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

    def apart(launches, needed, alignment):
        offsets, end = {}, ALIGNMENT
        for buffer in dict.fromkeys(buffer for buffers in launches for buffer in buffers):
            offsets[buffer], end = end, atomic(end + (buffer.nbytes // ALIGNMENT + 2) * ALIGNMENT)
        return offsets, end if offsets else 0

    def encode_with_places(linked, *arguments):
        """`places` has registers for each intermediate's offset and bytes, got by making it an output."""
        places = [(b, (at, b.nbytes)) for b, (base, at) in linked.addresses.items() if base == ARENA]
        program = encode(replace(linked, outputs=[*linked.outputs, *places]), *arguments)
        outputs, count = program.outputs, len(linked.outputs)
        vars(program).update(outputs=outputs[:count], places=[output.shape for output in outputs[count:]])
        return program

    def fenced_memory(runner):
        memory, registers = Memory(), runner._tables.registers
        memory.fit(runner._arena_bytes, runner._program.prepared_bytes, 0)
        memory.arena.fill(255)  # NaNs, should a kernel read before a write
        mark("poison", memory.arena.ctypes.data, memory.arena.size)
        for offset, nbytes in runner._program.places:
            mark("unpoison", memory.arena.ctypes.data + registers[offset], registers[nbytes])
        kept.append(memory)  # NumPy would hand a small block out again, poison and all
        return memory

    def mark(how, address, size):
        runtime[f"__asan_{how}_memory_region"](ctypes.c_void_p(address), ctypes.c_size_t(size))

    kept = []
    linking.arena_offsets, planner.encode, CpuRunner._take_memory = apart, encode_with_places, fenced_memory
    planner.Planner.shelf = lambda *_: None  # these Programs are not for others
