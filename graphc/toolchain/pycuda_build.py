"""`graphc build-pycuda`: PyCUDA has no wheel, and its own build expects a whole CUDA toolkit.

NVIDIA's wheels have the headers, but no `libcuda.so` or `libcurand.so` to link to.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from graphc.graph.errors import DeviceError
from graphc.toolchain.cuda_compiler import NO_NVCC, find_nvcc
from graphc.toolchain.wheels import NVCC_WHEELS

REQUIREMENT = "pycuda>=2024.1"
_HEADERS = ("cuda.h", "cudaProfiler.h")
_PIP = (sys.executable, "-m", "pip", "install")


def install() -> None:
    """Build PyCUDA against nvcc's headers, without cuRAND, and install it in place of any other."""
    if not (compiler := shutil.which("g++")):
        raise DeviceError("g++ is not on PATH")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise DeviceError("this Python has no headers; install your system's python3-dev or python3-devel")
    if not importlib.util.find_spec("pip"):
        raise DeviceError(f"this Python has no pip; run {shlex.quote(sys.executable)} -m ensurepip")
    headers = _headers()
    with tempfile.TemporaryDirectory() as folder:
        # An empty library only lends the driver's name, so it does not matter where the driver is.
        stub = os.path.join(folder, "libcuda.so")
        _run(compiler, "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c++", os.devnull, "-o", stub)
        options = {
            "CUDA_INC_DIR": [headers],
            "CUDA_ENABLE_CURAND": False,
            "CUDADRV_LIBNAME": [],
            "LDFLAGS": ["-Wl,--no-as-needed", stub],
        }
        words = shlex.join(f"--conf:{name}={value!r}" for name, value in options.items())
        afresh = ("--force-reinstall", "--no-deps", "--no-cache-dir", "--use-pep517")
        _run(*_PIP, *afresh, f"--config-settings=--build-option={words}", REQUIREMENT)
    _run(*_PIP, REQUIREMENT)  # its dependencies, which must not be forced


def _headers() -> str:
    """nvcc is asked where they are, because the nvcc on PATH is often a wrapper."""
    advice = f"run {shlex.join([*_PIP, NVCC_WHEELS])}"
    if not (nvcc := find_nvcc()):
        raise DeviceError(f"{NO_NVCC}; {advice}")
    plan = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, errors="replace"
    )
    if plan.returncode:
        raise DeviceError(f"{nvcc} fails: {plan.stderr.strip()}")
    for folder in [*re.findall(r'"-I([^"]+)"', plan.stderr), "/usr/include"]:
        if all(Path(folder, name).exists() for name in _HEADERS):
            return os.path.normpath(folder)
    raise DeviceError(
        f"{nvcc} lacks {' or '.join(_HEADERS)}; install its toolkit's cudart and profiler API packages"
    )


def _run(*command: str) -> None:
    if status := subprocess.run(command).returncode:
        raise DeviceError(f"{shlex.join(command)} ended with status {status}")
