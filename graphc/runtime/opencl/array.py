"""Tensors in an OpenCL device's memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from graphc.graph import dlpack
from graphc.graph.types import Array, dtype_name, itemsize, numpy_dtype
from graphc.runtime.foreign import span_of
from graphc.runtime.opencl import devices
from graphc.runtime.opencl.pairs import as_pairs, from_pairs
from graphc.runtime.opencl.queue import Queue, callers_queue


@dataclass(eq=False)
class OpenClArray:
    """A C-ordered tensor."""

    queue: Queue
    shape: tuple[int, ...]
    dtype: str
    buffer: Any
    offset: int = 0
    owner: Any = None  # the caller's PyOpenCL array, if the memory is that one's

    @classmethod
    def empty(cls, queue: Queue, shape: tuple[int, ...], dtype: str) -> OpenClArray:
        return cls(queue, shape, dtype, queue.allocate(math.prod(shape) * itemsize(dtype)))

    @classmethod
    def of(cls, queue: Queue, array: Array) -> OpenClArray:
        return cls.empty(queue, array.shape, dtype_name(array.dtype)).fill(array)

    @property
    def _holds_pairs(self) -> bool:
        return self.dtype == "float64" and not self.queue.limits.has_float64

    def fill(self, array: Array) -> OpenClArray:
        if array.size:
            data = np.ascontiguousarray(as_pairs(array) if self._holds_pairs else array).reshape(-1)
            cl.enqueue_copy(self.queue.commands, self.buffer, data.view("uint8"), dst_offset=self.offset)
        return self

    def copy(self) -> OpenClArray:
        new = self.empty(self.queue, self.shape, self.dtype)
        if nbytes := math.prod(self.shape) * itemsize(self.dtype):
            cl.enqueue_copy(
                self.queue.commands, new.buffer, self.buffer, src_offset=self.offset, byte_count=nbytes
            )
        return new

    def to_host(self) -> Array:
        array, queue = np.empty(self.shape, numpy_dtype(self.dtype)), self.queue
        if array.size:
            with queue.current():
                if self.owner is not None:
                    queue.follow([self.owner])
                cl.enqueue_copy(
                    queue.commands, array.reshape(-1).view("uint8"), self.buffer, src_offset=self.offset
                )
        return from_pairs(array) if self._holds_pairs else array

    def for_user(self) -> KeptArray:
        dtype = numpy_dtype(self.dtype)
        return KeptArray(self.queue.given, self.shape, dtype, data=self.buffer, offset=self.offset)


class KeptArray(pyopencl.array.Array):  # type: ignore[misc]
    """A result that stayed on the device. It also converts as one on CUDA does."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on an OpenCL device cannot be read from the host without a copy")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        width = self.dtype.itemsize
        before, span = span_of(self.shape, [step // width for step in self.strides])
        queue, name = callers_queue(self.queue or self.context), dtype_name(self.dtype)
        memory = OpenClArray(
            queue, (span,), name, self.base_data, self.offset - before * width, self
        ).to_host()
        view = np.ndarray(self.shape, self.dtype, memory.view("uint8"), before * width, self.strides)
        return np.asarray(view, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.OPENCL, devices.number_of(callers_queue(self.queue or self.context).device)

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("dl_device") != (dlpack.HOST, 0) or options.get("copy") is False:
            raise BufferError("DLPack can take an array from an OpenCL device only as a copy on the host")
        return dlpack.capsule(np.asarray(self), options.get("max_version"))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (np.asarray(self),)
