"""DLPack's capsules, for tensors on a GPU."""

from __future__ import annotations

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)
from typing import Any

import numpy as np

from graphc.graph.errors import GraphTypeError

HOST, CUDA, _CUDA_MANAGED = 1, 2, 13
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _opened(given: Any) -> tuple[_Tensor, bool]:
    """With whether it is read-only."""
    name = _name(given)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer(given, name)), False
    if name != b"dltensor_versioned" or (held := _Versioned.from_address(_pointer(given, name))).major != 1:
        raise GraphTypeError("its DLPack capsule has been used, or is of a later version than 1")
    return held.tensor, bool(held.flags & 1)


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (CUDA, _CUDA_MANAGED)


def imported(array: Any, stream: int) -> dict[str, Any]:
    """In the terms of `__cuda_array_interface__`. Its "capsule" is never consumed, so it owns the memory."""
    try:
        given = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a library from before versions
        given = array.__dlpack__(stream=stream)
    tensor, read_only = _opened(given)
    if tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        kind = {4: "bfloat", 5: "complex"}.get(tensor.code, f"DLPack's type {tensor.code} of width ")
        raise GraphTypeError(f"dtype {kind}{tensor.bits} is not supported")
    width = tensor.bits // 8
    return {
        "shape": tensor.shape[: tensor.ndim],
        "strides": [step * width for step in tensor.strides[: tensor.ndim]] if tensor.strides else None,
        "typestr": f"{_KINDS[tensor.code]}{width}",
        "data": ((tensor.data or 0) + tensor.byte_offset, read_only),
        "device": tensor.device_id,
        "capsule": given,
    }


def capsule(array: Any, max_version: tuple[int, int] | None) -> Any:
    """Of a NumPy array."""
    is_versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    return array.__dlpack__(max_version=max_version) if is_versioned else array.__dlpack__()


def exported(owner: Any, number: int, max_version: tuple[int, int] | None) -> Any:
    """`owner` has an `__array_interface__` for memory on GPU `number`, and lives until the consumer is done.

    NumPy makes the capsule, and reads no element. So the deleter is C, and safe on any thread and at exit.
    """
    made = capsule(np.asarray(owner), max_version)
    tensor, _ = _opened(made)
    tensor.device_type, tensor.device_id = CUDA, number
    return made
