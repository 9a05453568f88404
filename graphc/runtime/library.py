"""The runtime's C library. It is compiled on first use, like a kernel, and all Programs share it."""

from __future__ import annotations

import ctypes
import re
from ctypes import c_bool, c_char_p, c_int64, c_void_p, py_object
from functools import cache
from pathlib import Path

from graphc.toolchain.c_compiler import find_compiler, load_library

SCRATCH_BYTES = 640 * 2**10  # for each thread. The templates assert that it is enough.
DONE, INTERRUPTED, CHECK_FAILED, DRIVER_FAILED, GRID_TOO_LARGE, EXTERNAL_FAILED = range(6)  # c/runtime.h
DETAIL = 2**8  # an outcome is one of those, plus this times a number

FOLDER = Path(__file__).with_name("c")
_HEADERS = ("runtime.h", "script.h", "pool.h")
_FILES = (*_HEADERS, "bind.c", "pool.c", "cpu.c", "cuda.c", "opencl.c", "clock.c", "python.c")
_FROM_PYTHON = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyList_GetItem")
_FROM_PYTHON += ("PyIter_Next", "Py_DecRef")  # type: ignore[assignment]
# The data pointer is the first field of NumPy's array object. Every compiled extension relies on that.
_DATA_OFFSET = object.__basicsize__


def address_of(function: object) -> int:
    return ctypes.cast(function, c_void_p).value or 0  # type: ignore[arg-type]


@cache
def compiler() -> list[str] | None:
    """The one that this process uses. With none, it runs only what is in the cache."""
    return find_compiler()


def source() -> str:
    """All its files as one unit, which is what the cache takes."""
    return re.sub(r'#include ".*"\n', "", "".join((FOLDER / name).read_text() for name in _FILES))


@cache
def library() -> ctypes.PyDLL:
    """Its functions are entered with the GIL held. Raises `NotCached` if there is no way to get it."""
    loaded = ctypes.PyDLL("graphc's runtime", handle=load_library(compiler(), source())._handle)
    for function, result, arguments in (
        (loaded.graphc_bind, c_bool, (c_void_p, c_int64, c_void_p, c_int64)),
        (loaded.graphc_python_run_cpu, c_int64, (c_char_p, py_object, py_object)),
        (loaded.graphc_python_queue_cuda, c_int64, (c_char_p, c_void_p, c_void_p, c_void_p)),
        (loaded.graphc_python_queue_opencl, c_int64, (c_char_p, c_void_p, c_void_p)),
    ):
        function.restype, function.argtypes = result, arguments
    table = [*(address_of(ctypes.pythonapi[name]) for name in _FROM_PYTHON), _DATA_OFFSET, SCRATCH_BYTES]
    loaded.graphc_start_python((c_int64 * len(table))(*table))
    loaded.graphc_start_cpu(SCRATCH_BYTES)
    return loaded
