"""`graphc doctor`: what this machine has, how to get what it lacks, and whether a small model then runs."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import graphc
import graphc.tensor as T
from graphc.backends.cuda.libraries.binding import Binding
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.runtime.cuda.driver import driver_version
from graphc.runtime.opencl import devices as opencl
from graphc.toolchain import cache
from graphc.toolchain.c_compiler import find_compiler
from graphc.toolchain.cuda_compiler import NO_NVCC, find_nvcc
from graphc.toolchain.host import host, thread_count
from graphc.toolchain.toolkit import Version
from graphc.toolchain.wheels import NVCC_WHEELS, overwritten_by

_PYTHON = shlex.quote(sys.executable)
_PIP = f"{_PYTHON} -m pip install"
# CUDA 12's wheels have ptxas, but no nvcc.
_FOR_CUDA_12 = "micromamba create -n graphc -c conda-forge python=3.13 pip pycuda cuda-nvcc cuda-version=12"
_COMPILERS = {
    "apt-get": "sudo apt-get install build-essential",
    "dnf": "sudo dnf install gcc gcc-c++",
    "pacman": "sudo pacman -S base-devel",
    "xcode-select": "xcode-select --install",
}
_DRIVERS = {"ubuntu-drivers": "sudo ubuntu-drivers install", "apt-get": "sudo apt-get install nvidia-driver"}
_DRIVERS |= {"dnf": "sudo dnf install nvidia-open", "pacman": "sudo pacman -S nvidia-open"}
_OPENCL_DRIVERS = {
    "apt-get": "sudo apt-get install intel-opencl-icd for Intel, mesa-opencl-icd or ROCm for AMD, "
    "or pocl-opencl-icd for the CPU",
    "dnf": "sudo dnf install intel-opencl for Intel, rocm-opencl for AMD, or pocl for the CPU",
    "pacman": "sudo pacman -S intel-compute-runtime for Intel, rocm-opencl-runtime for AMD, "
    "or pocl for the CPU",
}
_VECTORS = {64: "AVX-512", 32: "AVX", 16: "SSE2 or NEON"}


class Finding(NamedTuple):
    subject: str
    status: str  # ok, missing or FAILED
    text: str
    fix: str = ""

    def __str__(self) -> str:
        text = self.text.replace("\n", "\n" + " " * 24)
        return f"{self.status:<8}{self.subject + ' ':<16}{text}" + f"\n{'':<24}fix: {self.fix}" * bool(
            self.fix
        )


def _by_system(commands: dict[str, str]) -> str:
    return next((command for tool, command in commands.items() if shutil.which(tool)), commands["apt-get"])


def _tool(subject: str, command: Sequence[str], pattern: str, fix: str) -> Finding:
    try:
        done = subprocess.run(
            [*command, "--version"], capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding(subject, "FAILED", f"{command[0]}: {error}", fix)
    if done.returncode:
        return Finding(subject, "FAILED", f"{command[0]} --version ends with status {done.returncode}", fix)
    version = re.search(pattern, done.stdout)
    return Finding(subject, "ok", f"{command[0]}: {version[0]}" if version else command[0])


def _cache() -> Finding:
    if error := cache.distrust():
        return Finding("cache", "FAILED", f"{cache.folder()} is not trusted: {error.cause}", error.remedy)
    nearest = next(level for level in (cache.folder(), *cache.folder().parents) if os.path.exists(level))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("cache", "ok", f"{cache.folder()} cannot be written, so new code is not kept")
    return Finding("cache", "ok", str(cache.folder()))


def _compiler() -> Finding:
    fix = _by_system(_COMPILERS) + ", or name one in $CC"
    if command := find_compiler():
        return _tool("C compiler", command, r".+", fix)
    return Finding("C compiler", "missing", "so what is not cached runs on NumPy, which is much slower", fix)


def _vectors() -> Finding:
    processor = host()
    fused = ", fused multiply-add" * bool(re.search(r"\b(fma|asimd)\b", processor.identity))
    name = (
        "AVX2"
        if processor.vector_bytes == 32 and " avx2" in processor.identity
        else _VECTORS[processor.vector_bytes]
    )
    return Finding("vectors", "ok", f"{name}{fused}; {thread_count()} threads on {processor.model}")


def _driver_version() -> Version:
    """0.0 if there is no driver, or it does not answer."""
    try:
        return driver_version()
    except (OSError, graphc.DeviceError):
        return Version(0, 0)


def _driver_predates_wheels() -> bool:
    return 0 < _driver_version().major < 13


def _nvcc() -> Finding:
    fix = f"{_PIP} {shlex.quote(NVCC_WHEELS)}, or set CUDA_HOME"
    if _driver_predates_wheels():
        fix = f"{_FOR_CUDA_12}, and install graphc there; or set CUDA_HOME"
    return (
        _tool("nvcc", [nvcc], r"release [\d.]+", fix)
        if (nvcc := find_nvcc())
        else Finding("nvcc", "missing", NO_NVCC, fix)
    )


def _pycuda() -> Finding:
    try:
        import pycuda
    except ImportError:
        fix = f"{_PYTHON} -m graphc build-pycuda"
        return Finding("PyCUDA", "missing", "building it needs nvcc, g++ and Python's headers", fix)
    return Finding("PyCUDA", "ok", pycuda.VERSION_TEXT)


def _driver_and_gpu() -> list[Finding]:
    fix = _by_system(_DRIVERS)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [
            Finding("driver", "missing", "libcuda.so.1 was not found", fix),
            Finding(
                "GPU",
                "missing",
                "none can be seen without the driver",
                "lspci | grep -i nvidia shows if there is one",
            ),
        ]
    count, card, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    found = [Finding("driver", "ok", f"for CUDA {_driver_version()}")]
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        advice = "nvidia-smi says why; check CUDA_VISIBLE_DEVICES, and start a container with --gpus all"
        return [*found, Finding("GPU", "missing", f"the driver sees none (status {status})", advice)]
    for number in range(count.value):
        driver.cuDeviceGet(ctypes.byref(card), number)
        driver.cuDeviceGetName(name, len(name), card)
        found.append(Finding("GPU", "ok", f"cuda:{number}, {name.value.decode(errors='replace')}"))
    return found


def _library(subject: str, binding: Binding) -> Finding:
    """It advises only an install that replaces no file, since another package may depend on those."""
    if binding.library:
        return Finding(subject, "ok", binding.version())
    if not (builds := binding.suitable_builds()):
        oldest = binding.builds[-1].cuda
        return Finding(subject, "missing", "optional", f"install a driver for CUDA {oldest} or later")
    wheel = builds[0].wheel
    if held := overwritten_by(wheel):
        state = f"installed, but it does not load or does not suit the driver: {', '.join(held)}"
        fix = f"use a virtual environment of its own for graphc and {wheel}; here that would overwrite files"
        return Finding(subject, "missing", state, fix)
    return Finding(subject, "missing", "optional; the autotuner uses it where it wins", f"{_PIP} {wheel}")


def _opencl() -> list[Finding]:
    try:
        devices = opencl.all_devices()
    except graphc.DeviceError:
        return [
            Finding("PyOpenCL", "missing", "optional; for GPUs of AMD, Intel and Apple", f"{_PIP} pyopencl")
        ]
    found = [Finding("PyOpenCL", "ok", sys.modules["pyopencl"].VERSION_TEXT)]
    for number, device in enumerate(devices):
        limits = opencl.limits_of(device)
        text = (
            f"opencl:{number}, {device.name.strip()}, on {device.platform.name}\n"
            f"{device.opencl_c_version.strip()}; {'' if limits.has_float64 else 'no '}float64; "
            f"work-groups of {limits.threads} with {limits.local_bytes // 2**10} KiB; "
            f"buffers of {limits.largest_allocation // 2**20:,} MiB"
        )
        found.append(Finding("OpenCL", "ok", text))
    absent = Finding("OpenCL", "missing", "no platform has a device", _by_system(_OPENCL_DRIVERS))
    return found if devices else [*found, absent]


def _loss_and_gradient(device: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    images, filters = (rng.normal(size=shape).astype("float32") for shape in ((2, 3, 8, 8), (4, 3, 3, 3)))
    x, w = T.ftensor4("x"), T.ftensor4("w")
    loss = T.tanh(T.nnet.conv2d(x, w)).mean()
    f = graphc.function(
        [x, w], [loss, graphc.grad(loss, w)], mode="plain", profile=False, device=device, precision="float32"
    )
    results: list[np.ndarray] = f(images, filters)
    return results


def _run(device: str) -> Finding:
    subject = f"run on {device}"
    try:
        got = _loss_and_gradient(device)
    except Exception as error:  # whatever it is, the rest of the report is still wanted
        return Finding(subject, "FAILED", f"{type(error).__name__}: {error}")
    pairs = zip(got, _loss_and_gradient("numpy"), strict=True)
    if not all(np.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in pairs):
        return Finding(
            subject, "FAILED", "a convolution or its gradient differs from NumPy's", "graphc cache clear"
        )
    return Finding(subject, "ok", "a convolution and its gradient agree with NumPy")


def examine() -> Iterator[Finding]:
    yield Finding(
        "graphc",
        "ok",
        f"{graphc.__version__}, with Python {platform.python_version()} and NumPy {np.__version__}",
    )
    yield _cache()
    yield (compiler := _compiler())
    yield _vectors()
    yield from (cuda := [_nvcc(), _pycuda(), *_driver_and_gpu()])
    yield from (_library("cuBLAS", CUBLAS), _library("cuDNN", CUDNN))
    yield from (platforms := _opencl())
    if compiler.status != "missing":
        yield _run("cpu")
        if all(finding.status == "ok" for finding in platforms):
            yield from (_run(f"opencl:{number}") for number in range(len(platforms) - 1))
    if all(finding.status == "ok" for finding in cuda):
        yield _run("cuda")


def main() -> int:
    """The status is 1 if something that is there does not work."""
    failed = False
    for finding in examine():
        print(finding, flush=True)
        failed |= finding.status == "FAILED"
    return int(failed)
