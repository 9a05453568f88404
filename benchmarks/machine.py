"""The processor's name and peak, and this process's memory."""

import ctypes
import gc
import platform
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graphc.toolchain.c_compiler import find_compiler
from graphc.toolchain.host import host, thread_count


def _field(path, name):
    """From a file of `name: value` lines, which only Linux has."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def processor():
    name = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    return f"{name}, {thread_count()} threads, {8 * host().vector_bytes}-bit vectors"


def peak_flops():
    """Float32 operations a second on all threads: the best of several short bursts."""
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    sizes = [f"-DVECTOR_BYTES={host().vector_bytes}", f"-DCHAINS={host().vector_registers * 3 // 4}"]
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "fma.so"), Path(__file__).with_name("fma.c")
        flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC", *sizes]
        subprocess.run([*(find_compiler() or ["cc"]), *flags, source, "-o", library], check=True)
        kernel = ctypes.CDLL(str(library)).multiply_add
    kernel.argtypes, kernel.restype = [ctypes.c_long, ctypes.c_float, ctypes.c_float], ctypes.c_double

    def burst(pool):
        started = time.perf_counter()
        done = sum(pool.map(lambda _: kernel(30_000_000, 0.5, 1.0), range(thread_count())))
        return done / (time.perf_counter() - started)

    with ThreadPoolExecutor(thread_count()) as pool:
        return max(burst(pool) for _ in range(8))


def peak_memory():
    """The most bytes resident since `reset_peak_memory`, or None where the system does not say."""
    text = _field("/proc/self/status", "VmHWM")
    return text and 1024 * int(text.split()[0])


def reset_peak_memory():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # or what was freed would still count
        trim(0)
    if peak_memory():
        Path("/proc/self/clear_refs").write_text("5")
