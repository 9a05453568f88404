"""DLPack's capsules, for what NumPy does not do: tensors on a GPU, and bfloat16."""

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

from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.errors import GraphTypeError

HOST, CUDA, OPENCL, _CUDA_MANAGED = 1, 2, 4, 13
_UINT, _BFLOAT = 1, 4
_KINDS = {0: "int", _UINT: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex", 6: "bool"}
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


def _requested(array: Any, **options: Any) -> Any:
    try:
        return array.__dlpack__(**options, max_version=(1, 0))
    except TypeError:  # a library from before versions
        return array.__dlpack__(**options)


class _AsBits:
    """Another library's array, with bfloat16 passed off as uint16."""

    is_bfloat16 = False

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        tensor, _ = _opened(made := self._array.__dlpack__(**options))
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.is_bfloat16 = _UINT, True
        return made


def on_host(array: Any) -> tuple[Any, bool]:
    """A NumPy view, and whether that holds the bits of bfloat16."""
    return np.from_dlpack(given := _AsBits(array)), given.is_bfloat16


def imported(array: Any, stream: int) -> dict[str, Any]:
    """In the terms of `__cuda_array_interface__`. Its "capsule" is never consumed, so it owns the memory."""
    tensor, read_only = _opened(given := _requested(array, stream=stream))
    kind = _KINDS.get(tensor.code, f"DLPack's type {tensor.code} of width ")
    if (dtype := f"{kind}{tensor.bits}".replace("bool8", "bool")) not in DTYPE_TABLE or tensor.lanes != 1:
        raise GraphTypeError(f"dtype {dtype} is not supported")
    width = tensor.bits // 8
    return {
        "shape": tensor.shape[: tensor.ndim],
        "strides": [step * width for step in tensor.strides[: tensor.ndim]] if tensor.strides else None,
        "typestr": dtype,
        "data": ((tensor.data or 0) + tensor.byte_offset, read_only),
        "device": tensor.device_id,
        "capsule": given,
    }


def capsule(array: Any, max_version: tuple[int, int] | None) -> Any:
    """Of a NumPy array."""
    is_bfloat16 = array.dtype.name == "bfloat16"
    array = np.asarray(array).view("uint16") if is_bfloat16 else array
    is_versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    made = array.__dlpack__(max_version=max_version) if is_versioned else array.__dlpack__()
    if is_bfloat16:
        _opened(made)[0].code = _BFLOAT
    return made


def exported(owner: Any, dtype: str, number: int, max_version: tuple[int, int] | None) -> Any:
    """`owner` has an `__array_interface__` for memory on GPU `number`, and lives until the consumer is done.

    NumPy makes the capsule, and reads no element. So the deleter is C, and safe on any thread and at exit.
    """
    made = capsule(np.asarray(owner).view(dtype), max_version)
    tensor, _ = _opened(made)
    tensor.device_type, tensor.device_id = CUDA, number
    return made


class Bfloat16Array(np.ndarray[Any, Any]):
    """An array that other libraries can take, as they cannot a plain one of this dtype."""

    def __dlpack__(self, /, **options: Any) -> Any:
        if self.dtype.name != "bfloat16":
            return super().__dlpack__(**options)
        if options.get("stream") is not None or options.get("dl_device") not in (None, (HOST, 0)):
            raise BufferError("the array is in host memory")
        return capsule(self.copy() if options.get("copy") else self, options.get("max_version"))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def exportable(x: Any) -> Any:
    """A result, in a form that has DLPack."""
    return x.view(Bfloat16Array) if type(x) is np.ndarray and x.dtype.name == "bfloat16" else x
