"""Tensors in a GPU's memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphc.graph import dlpack
from graphc.graph.types import Array, itemsize
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.memory import Reserve
from graphc.runtime.cuda.streams import LEGACY_STREAM, after_our_work


class CudaArray:
    """A C-ordered tensor on a GPU. `numpy.asarray` copies it to the host; other GPU libraries can view it."""

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], dtype: str, reserve: Reserve | None = None) -> None:
        """Make one only while the GPU is current."""
        self.gpu, self.shape, self.dtype = gpu, shape, dtype
        self._block = (reserve or gpu.pool).take(self.nbytes)
        self.address = self.aligned_address = self._block.address

    @classmethod
    def of(cls, gpu: Gpu, array: Array) -> CudaArray:
        copy = cls(gpu, array.shape, array.dtype.name)
        if array.size:
            gpu.driver.memcpy_htod(copy.address, np.ascontiguousarray(array).reshape(-1).view("uint8"))
        return copy

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def fill_from(self, other: CudaArray) -> CudaArray:
        if self.nbytes:
            self.gpu.driver.memcpy_dtod_async(self.address, other.address, self.nbytes)
        return self

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address = self.address if self.nbytes else 0
        typestr = np.dtype(self.dtype).str
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": typestr,
            "data": (address, False),
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.gpu.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """`stream` is the consumer's, and is made to wait for the array; -1 asks for no such care."""
        if dl_device == (dlpack.HOST, 0) and copy is not False:
            return dlpack.capsule(self.to_host(), max_version)
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"an array on {self.gpu.name} cannot be viewed on the device {dl_device}")
        with self.gpu.current():
            array = CudaArray(self.gpu, self.shape, self.dtype).fill_from(self) if copy else self
        after_our_work(self.gpu, [stream] if stream and stream > 0 else [])
        return dlpack.exported(
            _Loan(array, stream not in (None, 0, LEGACY_STREAM)), self.dtype, self.gpu.number, max_version
        )

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self.gpu.current():
                self.gpu.driver.memcpy_dtoh(array.reshape(-1).view("uint8"), self.address)
        return array

    def for_user(self) -> CudaArray:
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.gpu.name} cannot be read from the host without a copy")
        return np.asarray(self.to_host(), dtype)

    def __float__(self) -> float:
        return float(self.to_host())

    def __int__(self) -> int:
        return int(self.to_host())

    def __bool__(self) -> bool:
        return bool(self.to_host())

    def __eq__(self, other: object) -> Any:
        return self.to_host() == other

    def __ne__(self, other: object) -> Any:
        return self.to_host() != other

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is a NumPy array."""
        return np.array, (self.to_host(),)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.gpu.name}>"


class _Loan:
    """Keeps an array's memory for another library, and past that until its stream is done with it."""

    def __init__(self, array: CudaArray, on_another_stream: bool) -> None:
        self._array, self._on_another_stream = array, on_another_stream
        typestr = np.dtype(array.dtype).str
        self.__array_interface__ = {"version": 3, "shape": array.shape, "typestr": typestr}
        self.__array_interface__["data"] = array.address, False

    def __del__(self) -> None:
        if self._on_another_stream:
            self._array.gpu.given_back.append(self._array)
