"""Memory for large results. The system clears each fresh page, which can take longer than the function."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from graphc.graph.types import Array
from graphc.runtime.executable import ALIGNMENT

LARGE = 2**18  # bytes; the allocator itself reuses smaller blocks


def aligned_bytes(size: int) -> Array:
    memory = np.empty(size + ALIGNMENT, "uint8")
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


class _Lease:
    """The base of a result and of all its views. When they are gone, the memory can serve again."""

    def __init__(self, memory: Array, shape: tuple[int, ...], dtype: np.dtype, idle: deque[Array]) -> None:
        self._memory, self._idle = memory, idle
        self.__array_interface__ = {**memory.__array_interface__, "shape": shape, "typestr": dtype.str}

    def __del__(self) -> None:
        self._idle.append(self._memory)


class ResultPool:
    """Of one function: keeps the memory of as many dropped results as one call makes."""

    def __init__(self) -> None:
        self._idle: dict[int, deque[Array]] = {}

    def empty(self, number: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        size, idle = math.prod(shape) * dtype.itemsize, self._idle.setdefault(number, deque(maxlen=1))
        try:
            memory = idle.pop()
        except IndexError:
            memory = aligned_bytes(size)
        if not size <= memory.size <= 2 * size:
            memory = aligned_bytes(size)
        return np.asarray(_Lease(memory, shape, dtype, idle))
