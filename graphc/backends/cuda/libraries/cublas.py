"""Products by cuBLASLt.

Its epilogues need a column-major result, so it computes the transpose, D = right' @ left'. That has the
same bytes, and puts the bias along D's rows, where cuBLASLt adds it.
"""

from __future__ import annotations

import math
import threading
from ctypes import byref, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from graphc.backends.cuda.libraries import cublas_api as api
from graphc.backends.cuda.libraries.binding import INT_MAX, Descriptor
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.descriptors import GemmDescriptor, Routine
from graphc.backends.cuda.libraries.routine import ALIGNMENT, ONE, ZERO, LibraryRoutine

CHOICES = 3
WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for its newest GPUs
TYPES = {"float32": (api.CUDA_R_32F, 4), "bfloat16": (api.CUDA_R_16BF, 2)}  # with their sizes
# The partial sums of a split depth go to the workspace, and are not added up in place.
REDUCTIONS = api.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE | api.CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE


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
        code, _ = TYPES[self.dtype]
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
        _, size = TYPES[self.dtype]
        return math.gcd(ALIGNMENT, self.batch_stride * size)


def _transposed(dtype: str, shape: tuple[int, int, int], strides: tuple[int, int, int]) -> _Matrices | None:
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
    preference = CUBLAS.descriptor("cublasLtMatmulPreferenceCreate")
    put = partial(_set, "MatmulPreference", preference)
    put(api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
    put(api.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, c_uint32(REDUCTIONS))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, c_uint32(a.alignment()))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, c_uint32(b.alignment()))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c_uint32(d.alignment()))
    put(api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c_uint32(d.alignment()))
    return preference


class Cublas:
    @cached_property
    def _handle(self) -> c_void_p:
        return CUBLAS.handle("cublasLtCreate")

    def routines(self, gemm: GemmDescriptor) -> list[Routine]:
        batch, rows, columns, depth = sizes = gemm.batch, gemm.rows, gemm.columns, gemm.depth
        a = _transposed(gemm.dtype, (batch, depth, columns), gemm.right)
        b = _transposed(gemm.dtype, (batch, rows, depth), gemm.left)
        d = _transposed("float32", (batch, rows, columns), (rows * columns, columns, 1))
        if not (a and b and d and all(0 < size <= INT_MAX for size in sizes) and CUBLAS.library):
            return []
        handle, operation, lock = self._handle, _operation(gemm, a, b), threading.Lock()
        a_layout, b_layout, d_layout = a.layout(), b.layout(), d.layout()
        choices, count = (api.HeuristicResult * CHOICES)(), c_int()
        CUBLAS.call(
            "cublasLtMatmulAlgoGetHeuristic",
            *(handle, operation, a_layout, b_layout, d_layout, d_layout, _preference(a, b, d)),
            *(CHOICES, choices, count),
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

        # The algorithms have no names, but one version of the library ranks them alike on one kind of GPU.
        return [
            LibraryRoutine(f"cuBLASLt choice {rank}", choice.workspaceSize, partial(launch, choice))
            for rank, choice in enumerate(choices[: count.value], 1)
            if not choice.state
        ]
