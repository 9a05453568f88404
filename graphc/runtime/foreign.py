"""Other libraries' arrays on a device: CUDA's, or PyOpenCL's."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from graphc.graph.errors import GraphTypeError
from graphc.graph.types import dtype_name
from graphc.runtime.cuda.foreign import ForeignArray
from graphc.runtime.opencl.devices import number_of


@dataclass(frozen=True)
class ForeignBuffer:
    """A PyOpenCL array, as `ForeignArray` describes one of CUDA's."""

    kind: ClassVar[str] = "opencl"
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    address: int  # only to tell whether two overlap
    read_only: bool
    owner: Any

    @classmethod
    def of(cls, array: Any) -> ForeignBuffer:
        cl, buffer = sys.modules["pyopencl"], array.base_data
        if buffer is not None and not isinstance(buffer, cl.MemoryObjectHolder):
            raise GraphTypeError("a PyOpenCL array must lie in a buffer, and not in shared virtual memory")
        if any(n % array.dtype.itemsize for n in (array.offset, *array.strides)) or not array.dtype.isnative:
            raise GraphTypeError("an array on a GPU must be aligned; make a contiguous copy of it")
        address = 0 if buffer is None else _start_of(buffer, cl) + array.offset
        read_only = buffer is not None and bool(buffer.get_info(cl.mem_info.FLAGS) & cl.mem_flags.READ_ONLY)
        shape, strides = (tuple(map(int, sizes)) for sizes in (array.shape, array.strides))
        return cls(shape, strides, dtype_name(array.dtype), address, read_only, array)

    def device_name(self) -> str:
        array = self.owner
        return f"opencl:{number_of(array.queue.device if array.queue else array.context.devices[0])}"


def _start_of(buffer: Any, cl: Any) -> int:
    """A sub-buffer counts from its parent."""
    parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or buffer
    return int((parent.int_ptr << 64) + buffer.get_info(cl.mem_info.OFFSET))


def span_of(shape: Sequence[int], steps: Sequence[int]) -> tuple[int, int]:
    """The elements of memory before a view's first, and those that it spans in all. It is not empty."""
    reaches = [(size - 1) * step for size, step in zip(shape, steps, strict=True)]
    return -sum(min(reach, 0) for reach in reaches), 1 + sum(map(abs, reaches))


Foreign: TypeAlias = ForeignArray | ForeignBuffer


def foreign(array: Any) -> Foreign | None:
    """None if it is not on a device."""
    arrays = sys.modules.get("pyopencl.array")  # whoever has one has imported that
    return ForeignBuffer.of(array) if arrays and isinstance(array, arrays.Array) else ForeignArray.of(array)
