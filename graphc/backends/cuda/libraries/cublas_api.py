"""The part of cublasLt.h that graphc uses, under the header's names."""

from ctypes import POINTER, Structure, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p

from graphc.backends.cuda.libraries.binding import Binding, Build

CUDA_R_32F = 0
CUDA_R_16F = 2
CUDA_R_16BF = 14
CUBLAS_STATUS_NOT_SUPPORTED = 15
CUBLAS_OP_N = 0
CUBLAS_OP_T = 1
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_MATMUL_DESC_TRANSA = 3
CUBLASLT_MATMUL_DESC_TRANSB = 4
CUBLASLT_MATMUL_DESC_EPILOGUE = 7
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2
CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE = 4
CUBLASLT_ALGO_CONFIG_ID = 0
CUBLASLT_ALGO_CONFIG_TILE_ID = 1
CUBLASLT_ALGO_CONFIG_SPLITK_NUM = 2
CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME = 3
CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING = 4
CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION = 5
CUBLASLT_ALGO_CONFIG_STAGES_ID = 6
CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID = 7
CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID = 8


class Algorithm(Structure):
    """cublasLtMatmulAlgo_t"""

    _fields_ = (("data", c_uint64 * 8),)


class HeuristicResult(Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algo", Algorithm),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_P, _OUT = c_void_p, POINTER(c_void_p)
_SET_ATTRIBUTE = (_P, c_int, _P, c_size_t)

CUBLAS = Binding(
    title="cuBLASLt",
    builds=(
        Build(13, "nvidia-cublas", "libcublasLt.so.13"),
        Build(12, "nvidia-cublas-cu12", "libcublasLt.so.12"),
    ),
    version_function="cublasLtGetVersion",
    cuda_function="cublasLtGetCudartVersion",
    text_function="cublasLtGetStatusString",
    prototypes={
        "cublasLtCreate": (_OUT,),
        "cublasLtMatmulDescCreate": (_OUT, c_int, c_int),
        "cublasLtMatmulDescSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulDescDestroy": (_P,),
        "cublasLtMatrixLayoutCreate": (_OUT, c_int, c_uint64, c_uint64, c_int64),
        "cublasLtMatrixLayoutSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatrixLayoutDestroy": (_P,),
        "cublasLtMatmulPreferenceCreate": (_OUT,),
        "cublasLtMatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulPreferenceDestroy": (_P,),
        "cublasLtMatmulAlgoGetHeuristic": (*[_P] * 7, c_int, POINTER(HeuristicResult), POINTER(c_int)),
        "cublasLtMatmulAlgoConfigGetAttribute": (POINTER(Algorithm), c_int, _P, c_size_t, POINTER(c_size_t)),
        "cublasLtMatmul": (*[_P] * 12, POINTER(Algorithm), _P, c_size_t, _P),
    },
)
