"""Choosing the C compiler and the vector set, for all that this process compiles from now on."""

import os
import shlex
import subprocess

from graphc.toolchain import host
from graphc.toolchain.c_compiler import command_line, find_compiler

# The feature that /proc/cpuinfo must list, the prefix of those to hide, and the flag that turns them off.
VECTORS = {
    "avx512": ("avx512f", (), []),
    "avx2": ("avx2", ("avx512",), ["-mno-avx512f"]),
    "sse2": ("sse2", ("avx", "fma"), ["-mno-avx"]),
}


def use_compiler(compiler):
    if compiler:
        os.environ["CC"] = compiler
    if not find_compiler():  # NumPy would stand in, and agree with itself
        raise SystemExit(f"there is no C compiler {compiler or ''}".strip())


def use_vectors(vectors):
    if vectors:
        needed, hidden, flags = VECTORS[vectors]
        facts = host._cpuinfo()
        if needed not in (features := facts.get("flags", "").split()):
            raise SystemExit(f"this processor has no {vectors}")
        facts["flags"] = " ".join(name for name in features if not name.startswith(hidden))
        host._cpuinfo = lambda: facts
        host.host.cache_clear()
        os.environ["CC"] = shlex.join([*find_compiler(), *flags])


def described():
    """From the compiler's own macros, so that it says what was compiled for and not what was asked for."""
    command = find_compiler()
    version = subprocess.check_output([*command, "--version"], text=True).splitlines()[0]
    asking = [*command_line(command), "-w", "-dM", "-E", "-x", "c", os.devnull]
    macros = subprocess.check_output(asking, text=True)
    names = {"AVX512F": "AVX-512", "AVX2": "AVX2", "AVX": "AVX", "SSE2": "SSE2", "ARM_NEON": "NEON"}
    vectors = next((name for macro, name in names.items() if f"__{macro}" in macros), "no vectors")
    return f"{version}, {vectors}, {8 * host.host().vector_bytes}-bit tiles, on {host.host().model}"
