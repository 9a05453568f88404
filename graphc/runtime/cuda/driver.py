"""The few driver calls that PyCUDA lacks: graphs, streams that it did not make, and kernels' handles."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

from graphc.graph.errors import DeviceError
from graphc.toolchain.toolkit import Version

PLAIN_SHARED_BYTES = 48 * 1024  # what every GPU gives a block without being asked
NON_BLOCKING = 1  # a stream's flag: it does not synchronise with the default stream
_MOST_DYNAMIC_SHARED_BYTES = 8  # a function's attribute
_OUT_OF_MEMORY = 2
_FAULTS = {700, 702, 710, *range(714, 720)}  # of a kernel, after which the context refuses all work
_RELAXED = 2  # a capture mode in which memory may be freed meanwhile, as the garbage collector does


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def function(name: str) -> Any:
    return getattr(_library(), name)


def call(name: str, *arguments: Any) -> None:
    check(name, function(name)(*arguments))


def check(name: str, status: int) -> None:
    if status:
        _library().cuGetErrorString(status, byref(text := c_char_p()))
        said = (text.value or b"unknown").decode(errors="replace")
        advice = "; a kernel failed, and this process cannot use the GPU again" if status in _FAULTS else ""
        kind = MemoryError if status == _OUT_OF_MEMORY else DeviceError
        raise kind(f"{name} failed with CUDA error {status} ({said}){advice}")


def driver_version() -> Version:
    """The newest CUDA that the driver supports."""
    call("cuDriverGetVersion", byref(number := c_int()))
    return Version(number.value // 1000, number.value % 1000 // 10)


def gpu_count() -> int:
    """At least 1, since opening the first is what tells why there is none."""
    count = c_int()
    with suppress(OSError, DeviceError):
        call("cuInit", 0)
        call("cuDeviceGetCount", byref(count))
    return max(1, count.value)


class CudaModule:
    """Loaded code. PyCUDA's own keeps its kernels' handles to itself, and the runtime launches by those."""

    def __init__(self, image: bytes) -> None:
        self._handle = c_void_p()
        call("cuModuleLoadData", byref(self._handle), image)

    def kernel(self, name: str, shared_bytes: int) -> int:
        call("cuModuleGetFunction", byref(handle := c_void_p()), self._handle, name.encode())
        if shared_bytes > PLAIN_SHARED_BYTES:
            call("cuFuncSetAttribute", handle, _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
        return handle.value or 0

    def close(self) -> None:
        call("cuModuleUnload", self._handle)


class Graph:
    """Recorded work, with its addresses, that one call queues. Its device must be current."""

    def __init__(self, stream: Any, queue: Callable[[Any], None]) -> None:
        """`queue` is given the PyCUDA stream, which is used for recording only."""
        handle, recording, self._handle = c_void_p(stream.handle), c_void_p(), c_void_p()
        try:
            call("cuStreamBeginCapture_v2", handle, _RELAXED)
            queue(stream)
            call("cuStreamEndCapture", handle, byref(recording))
            call("cuGraphInstantiateWithFlags", byref(self._handle), recording, c_uint64(0))
        finally:
            # These statuses are not checked, since they would hide the error that cut the recording short.
            _library().cuStreamIsCapturing(handle, byref(capturing := c_int()))
            if capturing:
                _library().cuStreamEndCapture(handle, byref(recording))
            if recording:
                _library().cuGraphDestroy(recording)

    def launch(self) -> None:
        call("cuGraphLaunch", self._handle, None)

    def close(self) -> None:
        """A launch that is still under way finishes first."""
        call("cuGraphExecDestroy", self._handle)
