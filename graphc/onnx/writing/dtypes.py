"""The dtypes in which runtimes compute each ONNX op. The standard allows more than they have kernels for."""

from __future__ import annotations

from graphc.graph.types import INTEGERS, upcast

_SINGLE = ("float32",)
_REAL = ("float32", "float64")
_COMMON = ("int32", "int64", *_REAL)
_NUMBERS = (*INTEGERS, *_REAL)

# ONNX Runtime's kernels for the CPU. An op that is not here takes all that it is given.
_KERNELS = {
    name: dtypes
    for dtypes, names in [
        (_SINGLE, "Conv ConvTranspose"),
        (_NUMBERS, "Greater GreaterOrEqual Less LessOrEqual ScatterElements"),
        (_COMMON, "ArgMax CumSum MatMul Neg Pad TopK Where"),
        (_COMMON, "ReduceMax ReduceMin ReduceProd ReduceSum"),
        ((*_COMMON, "uint32", "uint64"), "Max Min"),
        ((*_NUMBERS, "bool", "float16"), "Expand"),
        (("int64", *_REAL), "Unique"),
    ]
    for name in names.split()
}


def kernel_dtype(op: str, dtype: str) -> str:
    """The narrowest dtype with a kernel that holds all values of `dtype`.

    Failing that, uint64 wraps to int64, which keeps all but its order, and float64 is rounded.
    """
    kernels = _KERNELS.get(op)
    if kernels is None or dtype in kernels:
        return dtype
    if dtype == "uint64":
        return "int64"
    return next((wide for wide in kernels if holds(wide, dtype)), "float32")


def holds(wide: str, narrow: str) -> bool:
    return upcast(wide, narrow) == wide and (wide, narrow) not in (
        ("float64", "int64"),
        ("float64", "uint64"),
    )
