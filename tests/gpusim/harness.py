"""Runs the simulator's own tests in a child process that `run` starts.

So they need nothing of the pytest process, which may be using a real GPU, and their faults cannot reach it.
"""

import atexit
import contextlib
import functools
import importlib
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

RUN = Path(__file__).with_name("run")
KERNELS = Path(__file__).with_name("kernels")
ROOT = Path(__file__).parents[2]

_worker = None


def simulated(test):
    """Run this test in the child, in a CUDA context of its own. Its arguments must pickle."""

    @functools.wraps(test)
    def forward(**arguments):
        global _worker
        if _worker is None or _worker.poll() is not None:
            command = [RUN, sys.executable, "-m", __name__]
            variables = os.environ | {"GPUSIM_ARCHITECTURE": "90"}  # which has every instruction
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            _worker = subprocess.Popen(command, cwd=ROOT, env=variables, **pipes)
            atexit.register(_worker.communicate)
        pickle.dump((test.__module__, test.__name__, arguments), _worker.stdin)
        _worker.stdin.flush()
        if not _worker.stdout.peek():
            pytest.fail(f"the simulator's process ended with status {_worker.wait()}", pytrace=False)
        if failure := pickle.load(_worker.stdout):
            pytest.fail(failure, pytrace=False)

    return pytest.mark.needs_nvcc(forward)


def driver():
    """PyCUDA's driver module, which only the child can import."""
    return importlib.import_module("pycuda.driver")


@functools.cache
def image(file: str) -> bytes:
    """A file of kernels/: PTX as it is, and CUDA compiled the way graphc does it."""
    from pycuda.compiler import compile

    source = (KERNELS / file).read_text()
    if file.endswith(".ptx"):
        return source.encode()
    arch = "sm_90a" if "wgmma" in source else "sm_90"
    return compile(source, target="fatbin", arch=arch, options=["--no-compress"], no_extern_c=True)


def kernel(file: str, name: str):
    return driver().module_from_buffer(image(file)).get_function(name)


def launch(file: str, name: str, *arguments, block=32, grid=1, shared=0) -> None:
    """Run a kernel and wait for it. Arrays are copied to the device and back; a Python int is a C int."""

    def converted(argument):
        if isinstance(argument, np.ndarray):
            return driver().InOut(argument)
        return np.int32(argument) if isinstance(argument, int) else argument

    def padded(size):
        return (*size, 1, 1)[:3] if isinstance(size, tuple) else (size, 1, 1)

    kernel(file, name)(*map(converted, arguments), block=padded(block), grid=padded(grid), shared=shared)
    driver().Context.synchronize()


def mapped(file: str, name: str, dtype, *inputs: np.ndarray) -> np.ndarray:
    """The result of a kernel made by the MAP macro, which takes up to three arrays."""
    out = np.zeros(len(inputs[0]), dtype)
    padded = [np.array(array) for array in (*inputs, inputs[0], inputs[0])[:3]]
    launch(file, name, out, *padded, len(out), block=96, grid=-(-len(out) // 96))
    return out


@contextlib.contextmanager
def refused(name: str, pattern: str):
    """Expect an error that names this kernel and matches the pattern."""
    with pytest.raises(driver().Error, match=f"kernel `{name}`.*{pattern}"):
        yield


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a print cannot corrupt a reply
    warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)
    driver().init()
    while sys.stdin.buffer.peek():
        module, name, arguments = pickle.load(sys.stdin.buffer)
        context = driver().Device(0).make_context()
        failure = None
        try:
            with np.errstate(all="ignore"):
                getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        context.detach()
        pickle.dump(failure, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
