"""Convolutions by cuDNN's legacy API, whose three passes take their arguments in the same order."""

from __future__ import annotations

import math
import threading
from ctypes import Array, c_int, c_size_t, c_void_p
from functools import cached_property, partial

from graphc.backends.cuda.libraries import cudnn_api as api
from graphc.backends.cuda.libraries.binding import INT_MAX, Descriptor
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.backends.cuda.libraries.descriptors import ConvDescriptor, Routine
from graphc.backends.cuda.libraries.routine import ONE, ZERO, LibraryRoutine

MAX_WORKSPACE_BYTES = 256 << 20
RANKED = 32  # more than any pass has algorithms, each counted with and without tensor cores
UNSUPPORTED = range(api.CUDNN_STATUS_NOT_SUPPORTED, api.CUDNN_STATUS_NOT_SUPPORTED + 1000)
PASSES = {"forward": "Forward", "images": "BackwardData", "weights": "BackwardFilter"}
ALGORITHMS = {  # the others use atomics, or transforms that round differently and spread a NaN
    "forward": {
        api.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM: "IMPLICIT_GEMM",
        api.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM: "IMPLICIT_PRECOMP_GEMM",
        api.CUDNN_CONVOLUTION_FWD_ALGO_GEMM: "GEMM",
    },
    "images": {api.CUDNN_CONVOLUTION_BWD_DATA_ALGO_1: "BWD_DATA_ALGO_1"},
    "weights": {api.CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1: "BWD_FILTER_ALGO_1"},
}


def _ints(*values: int) -> Array[c_int]:
    return (c_int * len(values))(*values)


def _lifted(values: tuple[int, ...], neutral: int = 1) -> tuple[int, ...]:
    """cuDNN has no convolution over one axis, so a second goes before it."""
    return (neutral, *values) if len(values) == 1 else values


def _shape(shape: tuple[int, ...]) -> tuple[int, Array[c_int]]:
    sizes = _ints(*shape[:2], *_lifted(shape[2:]))
    return len(sizes), sizes


def _tensor(shape: tuple[int, ...]) -> Descriptor:
    tensor = CUDNN.descriptor("cudnnCreateTensorDescriptor")
    CUDNN.call(
        "cudnnSetTensorNdDescriptorEx", tensor, api.CUDNN_TENSOR_NHWC, api.CUDNN_DATA_FLOAT, *_shape(shape)
    )
    return tensor


def _filters(shape: tuple[int, ...]) -> Descriptor:
    filters = CUDNN.descriptor("cudnnCreateFilterDescriptor")
    CUDNN.call(
        "cudnnSetFilterNdDescriptor", filters, api.CUDNN_DATA_FLOAT, api.CUDNN_TENSOR_NHWC, *_shape(shape)
    )
    return filters


def _window(conv: ConvDescriptor) -> Descriptor:
    window = CUDNN.descriptor("cudnnCreateConvolutionDescriptor")
    padding, stride, dilation = _lifted(conv.padding, 0), _lifted(conv.stride), _lifted(conv.dilation)
    CUDNN.call(
        "cudnnSetConvolutionNdDescriptor",
        *(window, len(stride), _ints(*padding), _ints(*stride), _ints(*dilation)),
        *(api.CUDNN_CROSS_CORRELATION, api.CUDNN_DATA_FLOAT),
    )
    CUDNN.call("cudnnSetConvolutionGroupCount", window, conv.groups)
    CUDNN.call(
        "cudnnSetConvolutionMathType", window, api.CUDNN_DEFAULT_MATH if conv.tf32 else api.CUDNN_FMA_MATH
    )
    return window


def _epilogue(conv: ConvDescriptor) -> tuple[Descriptor, Descriptor]:
    """The bias, and the identity as the activation."""
    activation = CUDNN.descriptor("cudnnCreateActivationDescriptor")
    mode = api.CUDNN_ACTIVATION_IDENTITY
    CUDNN.call("cudnnSetActivationDescriptor", activation, mode, api.CUDNN_PROPAGATE_NAN, 0.0)
    return _tensor((1, conv.maps[1], *[1] * len(conv.stride))), activation


def _expressible(conv: ConvDescriptor) -> bool:
    counts = map(math.prod, (conv.images, conv.filters, conv.maps))
    padded = (size + 2 * padding for size, padding in zip(conv.images[2:], conv.padding, strict=True))
    fits = all(0 < size <= INT_MAX for size in (*counts, *padded, *conv.stride, *conv.dilation))
    return fits and min(conv.padding) >= 0 and (conv.kind == "forward" or not conv.bias)


class Cudnn:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # a handle has one stream, and serves one thread at a time

    @cached_property
    def _handle(self) -> c_void_p:
        return CUDNN.handle("cudnnCreate")

    def routines(self, conv: ConvDescriptor) -> list[Routine]:
        if not (_expressible(conv) and CUDNN.library):
            return []
        handle, window = self._handle, _window(conv)
        x, w, y = _tensor(conv.images), _filters(conv.filters), _tensor(conv.maps)
        a, b, out = {"forward": (x, w, y), "images": (w, y, x), "weights": (x, y, w)}[conv.kind]
        epilogue = _epilogue(conv) if conv.bias else None

        def launch(
            algorithm: int, size: int, stream: int, left: int, right: int, result: int, bias: int, work: int
        ) -> None:
            first = handle, ONE, a, left, b, right, window, algorithm, work, size, ZERO, out, result
            with self._lock:
                CUDNN.call("cudnnSetStream", handle, stream)
                if epilogue:  # the result stands in for a further term, which is scaled by zero
                    vector, activation = epilogue
                    CUDNN.call(
                        "cudnnConvolutionBiasActivationForward", *first, vector, bias, activation, out, result
                    )
                else:
                    CUDNN.call(f"cudnnConvolution{PASSES[conv.kind]}", *first)

        with self._lock:
            sizes = _workspaces(conv, (handle, a, b, window, out))
        routines = [
            LibraryRoutine(
                f"cuDNN {ALGORITHMS[conv.kind][algorithm]}", size, partial(launch, algorithm, size)
            )
            for algorithm, size in sizes.items()
        ]
        return [routine for routine in routines if routine.workspace_bytes <= MAX_WORKSPACE_BYTES]


def _workspaces(conv: ConvDescriptor, subject: tuple[c_void_p, ...]) -> dict[int, int]:
    """The bytes that each usable algorithm needs, best first."""
    allowed = set(ALGORITHMS[conv.kind])
    if conv.bias:  # no other may have the identity as its activation
        allowed = {api.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM}
    query = f"cudnnGetConvolution{PASSES[conv.kind]}"
    ranking, count, size = (api.Performance * RANKED)(), c_int(), c_size_t()
    CUDNN.call(f"{query}Algorithm_v7", *subject, RANKED, count, ranking, refusals=UNSUPPORTED)
    # An entry's own workspace is for its own math type, which may not be the one that was asked for.
    return {
        entry.algo: size.value
        for entry in ranking[: count.value]
        if entry.algo in allowed and not entry.status and entry.determinism == api.CUDNN_DETERMINISTIC
        if CUDNN.call(f"{query}WorkspaceSize", *subject, entry.algo, size, refusals=UNSUPPORTED)
    }
