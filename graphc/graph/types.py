"""The type of a tensor, and which Python values may stand for it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphc.graph import dlpack
from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.errors import GraphTypeError
from graphc.settings import config

if TYPE_CHECKING:
    from graphc.graph.variable import Variable

Array: TypeAlias = NDArray[Any]

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES = ("bool", *INTEGERS, "float32", "float64")  # those that ops compute in


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  # only now, as it takes longer than NumPy; NumPy then knows the name
    return np.dtype(dtype)  # type: ignore[no-any-return]


def dtype_name(dtype: Any) -> str:
    """The canonical name of a dtype that graphc supports. "floatX" means `config.floatX`."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return dtype
    if isinstance(dtype, str) and dtype == "floatX":
        return config.floatX
    if (name := numpy_dtype(dtype).name) not in DTYPE_TABLE:
        raise GraphTypeError(f"dtype {name} is not supported; use one of {', '.join(DTYPE_TABLE)}")
    return name


def kind_of(x: Array) -> str:
    """NumPy's letter for it, by which bfloat16 would be no number."""
    return "f" if x.dtype.kind == "V" and x.dtype.name == "bfloat16" else x.dtype.kind


@cache
def upcast(*dtypes: str) -> str:
    """The dtype of a result. As in Theano, ranks and values play no part."""
    if "bfloat16" in dtypes:  # it holds the same integers' dtypes as float16, and neither holds the other
        result = upcast(*("float16" if dtype == "bfloat16" else dtype for dtype in dtypes))
        return result if result != "float16" else "float32" if "float16" in dtypes else "bfloat16"
    return reduce(np.promote_types, map(np.dtype, dtypes)).name


def viewed(value: Any) -> Any:
    """Another library's array in host memory as NumPy's, with no copy. Anything else is left as it is."""
    is_on_a_gpu = hasattr(value, "__cuda_array_interface__") or hasattr(value, "base_data")  # or PyOpenCL's
    if is_on_a_gpu and not hasattr(value, "__array__"):
        raise GraphTypeError(f"the {type(value).__name__} is on a GPU, where only a call's argument may be")
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    try:
        # PyTorch may put off a negation, and leaves it out of the capsule.
        array, is_bfloat16 = dlpack.on_host(value.resolve_neg() if hasattr(value, "resolve_neg") else value)
        return array.view(numpy_dtype("bfloat16")) if is_bfloat16 else array
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        try:
            return np.asarray(value)  # by a copy, if its library makes one unasked
        except (RuntimeError, TypeError):
            raise GraphTypeError(f"the {type(value).__name__} cannot be read on the host: {error}") from None


def _exactly(numbers: Any, dtype: str, otherwise: Array) -> Array:
    """NumPy rounds large integers that stand beside a float, and has no dtype past 64 bits."""
    objects = np.array(numbers, object)
    with suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
        if ((result := objects.astype(dtype)).astype(object) == objects).all():
            return result
    return otherwise


def _holds(dtype: str, given: np.dtype[Any]) -> bool:
    if "bfloat16" in (dtype, given.name):
        return upcast(dtype, given.name) == dtype
    return np.can_cast(given, dtype)


def integer_route(dtype: str) -> int:
    """The width of the signed integer that a float passes through on its way to an integer dtype."""
    return 64 if dtype in ("int64", "uint32", "uint64") else 32


def converted(value: Any, dtype: str) -> Array:
    """`astype`, which leaves a float that is NaN or out of range to the processor. This is what x86 gives."""
    x = np.asarray(value)
    if dtype in HALVES and x.dtype.name != dtype:  # by way of float32, as kernels go
        return x.astype("float32").astype(numpy_dtype(dtype))
    if dtype not in INTEGERS or kind_of(x) != "f":
        return x.astype(dtype, copy=False)
    x, bits = x.astype("float64"), integer_route(dtype)
    if dtype == "uint64":
        x = np.where(x >= 2.0**63, np.minimum(x, 2.0**64) - 2.0**64, x)
    return np.where(abs(x) < 2.0 ** (bits - 1), x, -(2.0 ** (bits - 1))).astype(f"int{bits}").astype(dtype)


def itemsize(dtype: str) -> int:
    return DTYPE_TABLE[dtype].itemsize


@dataclass(frozen=True, init=False)
class TensorType:
    """A dtype and one flag per axis. A flagged axis has length 1, and only flagged axes broadcast."""

    dtype: str
    broadcastable: tuple[bool, ...]

    def __init__(self, dtype: Any, broadcastable: Iterable[Any], name: str | None = None) -> None:
        """`name` is Theano's label for a type, and has no effect."""
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "broadcastable", tuple(map(bool, broadcastable)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, dtype=dtype_name(state["dtype"]))  # which makes bfloat16 known to NumPy

    @property
    def ndim(self) -> int:
        return len(self.broadcastable)

    def clone(self, dtype: Any = None, broadcastable: Iterable[Any] | None = None) -> TensorType:
        flags = self.broadcastable if broadcastable is None else broadcastable
        return TensorType(self.dtype if dtype is None else dtype, flags)

    def __call__(self, name: str | None = None) -> Variable:
        from graphc.graph.variable import Variable

        return Variable(self, name)

    def __str__(self) -> str:
        return f"{self.dtype}({', '.join('1' if flag else '?' for flag in self.broadcastable)})"

    def filter(self, value: Any, strict: bool = False, allow_downcast: bool | None = None) -> Array:
        """`value` as an array of this type. Nothing is rounded unless `allow_downcast` says so."""
        if type(value) is not np.ndarray or value.dtype != self.dtype:
            value = self._convert(value, strict, allow_downcast)
        array: Array = value
        self.check_shape(array.shape)
        return array

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) != len(self.broadcastable):
            raise GraphTypeError(f"expected {self.ndim} dimensions, got {len(shape)} with shape {shape}")
        if True in self.broadcastable:
            for axis, flag in enumerate(self.broadcastable):
                if flag and shape[axis] != 1:
                    raise GraphTypeError(
                        f"axis {axis} is broadcastable and needs length 1, got shape {shape}"
                    )

    def _convert(self, value: Any, strict: bool, allow_downcast: bool | None) -> Array:
        if isinstance(getattr(value, "type", None), TensorType):
            raise GraphTypeError(f"expected numbers, got the symbolic variable {value}")
        if isinstance(value, np.ma.MaskedArray):
            raise GraphTypeError("expected a plain array, got a masked one; fill it first")
        value = viewed(value)
        try:
            given = np.asarray(value)
        except ValueError as error:
            raise GraphTypeError(f"expected a rectangular array of numbers: {error}") from None
        if not isinstance(value, np.ndarray) and given.dtype.kind in ("O" if self.dtype in FLOATS else "Of"):
            given = _exactly(value, self.dtype, given)
        if kind_of(given) not in "biuf":
            raise GraphTypeError(
                f"expected {self.dtype} numbers, got {type(value).__name__} of {given.dtype}"
            )
        is_array = isinstance(value, np.ndarray)
        if strict and not (is_array and given.dtype.name == self.dtype):
            raise GraphTypeError(f"expected exactly a {self.dtype} array, got {type(value).__name__}")
        with np.errstate(all="ignore"):
            result = given.astype(self.dtype, copy=False)
        if allow_downcast or (is_array and _holds(self.dtype, given.dtype)):
            return result
        rounds_to_floatx = allow_downcast is None and type(value) is float and self.dtype == config.floatX
        if not is_array and (rounds_to_floatx or np.array_equal(result, given, equal_nan=True)):
            return result
        raise GraphTypeError(
            f"expected {self.dtype}, got {given.dtype.name}, which could lose precision; "
            f"convert it with np.asarray(..., dtype={self.dtype!r}) or allow downcasts"
        )
