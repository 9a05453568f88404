"""Other libraries' GPU arrays, by way of `__cuda_array_interface__` or DLPack."""

from __future__ import annotations

from ctypes import byref, c_int, c_uint64
from dataclasses import dataclass
from typing import Any, ClassVar

from graphc.graph import dlpack
from graphc.graph.errors import DeviceError, GraphTypeError
from graphc.graph.types import dtype_name, numpy_dtype
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.driver import call
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.streams import LEGACY_STREAM

_DEVICE_ORDINAL = 9  # an attribute of a pointer


class BorrowedArray(CudaArray):
    def __init__(self, gpu: Gpu, shape: tuple[int, ...], dtype: str, address: int, owner: object) -> None:
        self.gpu, self.shape, self.dtype, self.address, self._owner = gpu, shape, dtype, address, owner
        if address % 16 == 0:  # as kernels count on
            self.aligned_address = address


@dataclass(frozen=True)
class ForeignArray:
    kind: ClassVar[str] = "cuda"
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None for row-major
    dtype: str
    address: int
    read_only: bool
    stream: int | None  # that may still be writing it
    device: int | None
    owner: object

    @classmethod
    def of(cls, array: Any) -> ForeignArray | None:
        """None if it is not on a GPU."""
        if isinstance(array, CudaArray):
            return cls(array.shape, None, array.dtype, array.address, False, None, array.gpu.number, array)
        facts = getattr(array, "__cuda_array_interface__", None)
        # Before version 3, which PyTorch lacks, the interface says nothing of streams.
        # Nor has it a word for bfloat16.
        if (not facts or facts.get("version", 0) < 3 or "V" in facts["typestr"]) and dlpack.is_on_gpu(array):
            facts = dlpack.imported(array, LEGACY_STREAM)
        if facts is None:
            return None
        dtype, (address, read_only), strides = (
            numpy_dtype(facts["typestr"]),
            facts["data"],
            facts.get("strides"),
        )
        uneven = any(n % dtype.itemsize for n in (address or 0, *(strides or ())))
        if uneven or not dtype.isnative or facts.get("mask") is not None:
            raise GraphTypeError(
                "an array on a GPU must be aligned and unmasked; make a contiguous copy of it"
            )
        return cls(
            tuple(map(int, facts["shape"])),
            tuple(map(int, strides)) if strides else None,
            dtype_name(dtype),
            int(address or 0),
            read_only,
            facts.get("stream"),
            facts.get("device"),
            (array, facts),
        )

    def device_name(self) -> str:
        """Of an array that is not empty."""
        if self.device is not None:
            return f"cuda:{self.device}"
        try:
            call("cuPointerGetAttribute", byref(number := c_int()), _DEVICE_ORDINAL, c_uint64(self.address))
        except (DeviceError, OSError) as error:
            raise DeviceError(f"the address {self.address:#x} is not on a GPU ({error})") from None
        return f"cuda:{number.value}"
