"""The part of cudnn.h that graphc uses, under the header's names."""

from ctypes import POINTER, Structure, c_double, c_float, c_int, c_size_t, c_void_p

from graphc.backends.cuda.libraries.binding import Binding

CUDNN_STATUS_NOT_SUPPORTED = 3000  # its particular reasons have the numbers up to the next thousand
CUDNN_DATA_FLOAT = 0
CUDNN_TENSOR_NHWC = 1
CUDNN_CROSS_CORRELATION = 1
CUDNN_DEFAULT_MATH = 0
CUDNN_FMA_MATH = 3
CUDNN_DETERMINISTIC = 1
CUDNN_ACTIVATION_IDENTITY = 5
CUDNN_PROPAGATE_NAN = 1
CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM = 0
CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1
CUDNN_CONVOLUTION_FWD_ALGO_GEMM = 2
CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 = 1
CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 = 1


class Performance(Structure):
    """cudnnConvolutionFwdAlgoPerf_t, and its twins for the two gradients"""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


_P, _OUT, _INTS = c_void_p, POINTER(c_void_p), POINTER(c_int)
_SET_ARRAY = (_P, c_int, c_int, c_int, _INTS)
_RANK: tuple[type, ...] = (*[_P] * 5, c_int, _INTS, POINTER(Performance))
_MEASURE: tuple[type, ...] = (*[_P] * 5, c_int, POINTER(c_size_t))
_RUN = (*[_P] * 7, c_int, _P, c_size_t, _P, _P, _P)

CUDNN = Binding(
    title="cuDNN",
    wheel="nvidia-cudnn-cu13",
    soname="libcudnn.so.9",
    version_function="cudnnGetVersion",
    text_function="cudnnGetErrorString",
    prototypes={
        "cudnnCreate": (_OUT,),
        "cudnnSetStream": (_P, _P),
        "cudnnCreateTensorDescriptor": (_OUT,),
        "cudnnSetTensorNdDescriptorEx": _SET_ARRAY,
        "cudnnDestroyTensorDescriptor": (_P,),
        "cudnnCreateFilterDescriptor": (_OUT,),
        "cudnnSetFilterNdDescriptor": _SET_ARRAY,
        "cudnnDestroyFilterDescriptor": (_P,),
        "cudnnCreateConvolutionDescriptor": (_OUT,),
        "cudnnSetConvolutionNdDescriptor": (_P, c_int, _INTS, _INTS, _INTS, c_int, c_int),
        "cudnnSetConvolutionGroupCount": (_P, c_int),
        "cudnnSetConvolutionMathType": (_P, c_int),
        "cudnnDestroyConvolutionDescriptor": (_P,),
        "cudnnCreateActivationDescriptor": (_OUT,),
        "cudnnSetActivationDescriptor": (_P, c_int, c_int, c_double),
        "cudnnDestroyActivationDescriptor": (_P,),
        "cudnnGetConvolutionForwardAlgorithm_v7": _RANK,
        "cudnnGetConvolutionBackwardDataAlgorithm_v7": _RANK,
        "cudnnGetConvolutionBackwardFilterAlgorithm_v7": _RANK,
        "cudnnGetConvolutionForwardWorkspaceSize": _MEASURE,
        "cudnnGetConvolutionBackwardDataWorkspaceSize": _MEASURE,
        "cudnnGetConvolutionBackwardFilterWorkspaceSize": _MEASURE,
        "cudnnConvolutionForward": _RUN,
        "cudnnConvolutionBackwardData": _RUN,
        "cudnnConvolutionBackwardFilter": _RUN,
        "cudnnConvolutionBiasActivationForward": (*_RUN, *[_P] * 5),
    },
)
