"""Products by cuBLASLt.

Its epilogues need a column-major result, so it computes the transpose, D = right' @ left'. That has the
same bytes, and puts the bias along D's rows, where cuBLASLt adds it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from ctypes import (
    byref,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    pointer,
    sizeof,
)
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from graphc.backends.cuda.libraries import cublas_api as api
from graphc.backends.cuda.libraries.binding import INT_MAX, Descriptor
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.descriptors import GemmDescriptor, Routine
from graphc.backends.cuda.libraries.routine import ALIGNMENT, USUAL_WORKSPACE_BYTES, LibraryRoutine
from graphc.graph.dtypes import DTYPE_TABLE

RANKED = 16  # enough that a winner at one size is usually among them at the next
ONE, ZERO = pointer(c_float(1)), pointer(c_float(0))  # scales of the new and the old result; 0 is not read
TYPES = {"float32": api.CUDA_R_32F, "bfloat16": api.CUDA_R_16BF, "float16": api.CUDA_R_16F}
SETTINGS = {  # which together identify an algorithm
    "algo": (api.CUBLASLT_ALGO_CONFIG_ID, c_int32),
    "tile": (api.CUBLASLT_ALGO_CONFIG_TILE_ID, c_uint32),
    "stages": (api.CUBLASLT_ALGO_CONFIG_STAGES_ID, c_uint32),
    "splitk": (api.CUBLASLT_ALGO_CONFIG_SPLITK_NUM, c_int32),
    "reduction": (api.CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, c_uint32),
    "swizzle": (api.CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, c_uint32),
    "custom": (api.CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, c_uint32),
    "inner": (api.CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, c_uint16),
    "cluster": (api.CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, c_uint16),
}


@dataclass(frozen=True)
class _Matrices:
    """A batch of matrices as stored, column-major, and whether the product transposes them."""

    dtype: str
    batch: int
    batch_stride: int
    rows: int
    columns: int
    leading: int
    operation: int

    def layout(self) -> Descriptor:
        code = TYPES[self.dtype]
        layout = CUBLAS.descriptor("cublasLtMatrixLayoutCreate", code, self.rows, self.columns, self.leading)
        _set("MatrixLayout", layout, api.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int32(self.batch))
        _set(
            "MatrixLayout",
            layout,
            api.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            c_int64(self.batch_stride),
        )
        return layout

    def alignment(self) -> int:
        """Of every matrix in the batch."""
        return math.gcd(ALIGNMENT, self.batch_stride * DTYPE_TABLE[self.dtype].itemsize)


def _transposed(dtype: str, shape: tuple[int, int, int], strides: tuple[int, ...]) -> _Matrices | None:
    """The transposes of a batch of matrices, or None if cuBLASLt cannot address them."""
    batch, batch_stride = shape[0], strides[0] if shape[0] > 1 else 0
    for operation, down, across in (api.CUBLAS_OP_N, 2, 1), (api.CUBLAS_OP_T, 1, 2):
        rows, columns = shape[down], shape[across]
        leading = strides[across] if columns > 1 else rows
        if (rows == 1 or strides[down] == 1) and rows <= leading <= INT_MAX and batch_stride >= 0:
            return _Matrices(dtype, batch, batch_stride, rows, columns, leading, operation)
    return None


def _set(kind: str, descriptor: Descriptor, attribute: int, value: Any) -> None:
    CUBLAS.call(f"cublasLt{kind}SetAttribute", descriptor, attribute, byref(value), sizeof(value))


def _operation(gemm: GemmDescriptor, a: _Matrices, b: _Matrices) -> Descriptor:
    rounded = gemm.tf32 and gemm.dtype == "float32"
    compute = api.CUBLAS_COMPUTE_32F_FAST_TF32 if rounded else api.CUBLAS_COMPUTE_32F
    operation = CUBLAS.descriptor("cublasLtMatmulDescCreate", compute, api.CUDA_R_32F)
    put = partial(_set, "MatmulDesc", operation)
    put(api.CUBLASLT_MATMUL_DESC_TRANSA, c_int32(a.operation))
    put(api.CUBLASLT_MATMUL_DESC_TRANSB, c_int32(b.operation))
    if gemm.bias:
        put(api.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(api.CUBLASLT_EPILOGUE_BIAS))
        # Until a call gives the address, this tells the heuristic how it may be aligned.
        put(api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(ALIGNMENT))
    return operation


def _preference(a: _Matrices, b: _Matrices, d: _Matrices) -> Descriptor:
    # The partial sums of a split depth go to the workspace in float32, and are not added up in place.
    reductions = api.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
    if d.dtype == "float32":
        reductions |= api.CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE
    preference = CUBLAS.descriptor("cublasLtMatmulPreferenceCreate")
    put = partial(_set, "MatmulPreference", preference)
    put(api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(USUAL_WORKSPACE_BYTES))
    put(api.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, c_uint32(reductions))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, c_uint32(a.alignment()))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, c_uint32(b.alignment()))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c_uint32(d.alignment()))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c_uint32(d.alignment()))
    return preference


def _name(algorithm: api.Algorithm) -> str:
    words = [CUBLAS.title]
    for word, (attribute, ctype) in SETTINGS.items():
        value = ctype()
        CUBLAS.call(
            "cublasLtMatmulAlgoConfigGetAttribute",
            algorithm,
            attribute,
            byref(value),
            sizeof(value),
            c_size_t(),
        )
        if value.value or word == "algo":
            words.append(f"{word}={value.value}")
    return " ".join(words)


class Cublas:
    @cached_property
    def _handle(self) -> c_void_p:
        return CUBLAS.handle("cublasLtCreate")

    def named(self, gemm: GemmDescriptor, name: str) -> Routine | None:
        """Only from the heuristic's list: the check of any other algorithm does not promise that it runs."""
        return next((routine for routine in self.ranked(gemm) if routine.name == name), None)

    def ranked(self, gemm: GemmDescriptor) -> Iterator[Routine]:
        if gemm.bias and gemm.result_dtype != "float32":
            return  # cuBLASLt takes a bias only in the result's type
        batch, rows, columns, depth = sizes = gemm.batch, gemm.rows, gemm.columns, gemm.depth
        a = _transposed(gemm.dtype, (batch, depth, columns), gemm.right)
        b = _transposed(gemm.dtype, (batch, rows, depth), gemm.left)
        d = _transposed(gemm.result_dtype, (batch, rows, columns), (rows * columns, columns, 1))
        if not (a and b and d and all(0 < size <= INT_MAX for size in sizes) and CUBLAS.library):
            return
        handle, operation, lock = self._handle, _operation(gemm, a, b), threading.Lock()
        a_layout, b_layout, d_layout = a.layout(), b.layout(), d.layout()
        choices, count = (api.HeuristicResult * RANKED)(), c_int()
        CUBLAS.call(
            "cublasLtMatmulAlgoGetHeuristic",
            *(handle, operation, a_layout, b_layout, d_layout, d_layout, _preference(a, b, d)),
            *(RANKED, choices, count),
            refusals=[api.CUBLAS_STATUS_NOT_SUPPORTED],
        )

        def launch(
            choice: api.HeuristicResult, stream: int, left: int, right: int, result: int, bias: int, work: int
        ) -> None:
            with lock:  # every call's bias passes through the one descriptor
                if gemm.bias:
                    _set("MatmulDesc", operation, api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias))
                CUBLAS.call(
                    "cublasLtMatmul",
                    *(handle, operation, ONE, right, a_layout, left, b_layout),
                    *(ZERO, result, d_layout, result, d_layout),
                    *(choice.algo, work, choice.workspaceSize, stream),
                )

        for choice in choices[: count.value]:
            if not choice.state:
                yield LibraryRoutine(_name(choice.algo), choice.workspaceSize, partial(launch, choice))
