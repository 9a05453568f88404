"""A convolution as one of cuDNN's operation graphs."""

from __future__ import annotations

import math
from ctypes import c_void_p

from graphc.backends.cuda.libraries import cudnn_api as api
from graphc.backends.cuda.libraries.binding import INT_MAX, Descriptor
from graphc.backends.cuda.libraries.cudnn_backend import finalised
from graphc.backends.cuda.libraries.descriptors import ConvDescriptor
from graphc.backends.cuda.libraries.routine import ALIGNMENT

LEFT, RIGHT, RESULT, BIAS, SUMS = range(1, 6)  # the tensors' ids; SUMS is virtual, so it is never stored
_TYPES = {
    "float32": api.CUDNN_DATA_FLOAT,
    "bfloat16": api.CUDNN_DATA_BFLOAT16,
    "float16": api.CUDNN_DATA_HALF,
}
# Each kind of operation, with its attributes: left, right, result, convolution, alpha and beta.
_PASSES = {
    "forward": (
        api.CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
    ),
    "images": (
        api.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
    ),
    "weights": (
        api.CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
        api.CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
    ),
}


def expressible(conv: ConvDescriptor) -> bool:
    shapes = conv.images, conv.filters, conv.maps
    padded = map(sum, zip(conv.images[2:], conv.pre_padding, conv.post_padding, strict=True))
    sizes = *map(math.prod, shapes), *map(min, shapes), *padded, *conv.stride, *conv.dilation
    return (
        all(0 < size <= INT_MAX for size in sizes)
        and min(*conv.pre_padding, *conv.post_padding) >= 0
        and (conv.kind == "forward" or not conv.bias)
    )


def operation_graph(conv: ConvDescriptor, handle: c_void_p) -> Descriptor:
    x, w, y = conv.images, conv.filters, conv.maps
    a, b, shape = {"forward": (x, w, y), "images": (w, y, x), "weights": (x, y, w)}[conv.kind]
    left, right = _tensor(LEFT, a, conv.dtype), _tensor(RIGHT, b, conv.dtype)
    result = _tensor(RESULT, shape, conv.result_dtype)
    # By itself a convolution writes only its operands' type. Its sums can be had through a second operation.
    is_fused = conv.bias or conv.result_dtype != conv.dtype
    sums = _tensor(SUMS, shape, "float32") if is_fused else result
    kind, *names = _PASSES[conv.kind]
    values = left, right, sums, _convolution(conv), 1, 0
    operations = [finalised(kind, dict(zip(names, values, strict=True)))]
    if is_fused:
        bias = _tensor(BIAS, (1, shape[1], *[1] * len(conv.stride)), "float32") if conv.bias else None
        operations.append(_pointwise(sums, bias, result))
    return finalised(
        api.CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        {api.CUDNN_ATTR_OPERATIONGRAPH_OPS: operations, api.CUDNN_ATTR_OPERATIONGRAPH_HANDLE: handle},
    )


def _lifted(values: tuple[int, ...], neutral: int = 1) -> tuple[int, ...]:
    """cuDNN has no convolution over one axis, so a second goes before it."""
    return (neutral, *values) if len(values) == 1 else values


def _tensor(uid: int, shape: tuple[int, ...], dtype: str) -> Descriptor:
    (count, channels), space = shape[:2], _lifted(shape[2:])
    outer, *inner = (channels * math.prod(space[axis:]) for axis in range(len(space) + 1))
    return finalised(
        api.CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        {
            api.CUDNN_ATTR_TENSOR_UNIQUE_ID: uid,
            api.CUDNN_ATTR_TENSOR_DATA_TYPE: _TYPES[dtype],
            api.CUDNN_ATTR_TENSOR_DIMENSIONS: (count, channels, *space),
            api.CUDNN_ATTR_TENSOR_STRIDES: (outer, 1, *inner),
            api.CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT: ALIGNMENT,
            api.CUDNN_ATTR_TENSOR_IS_VIRTUAL: uid == SUMS,
        },
    )


def _convolution(conv: ConvDescriptor) -> Descriptor:
    """The groups follow from the tensors' channels."""
    return finalised(
        api.CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        {
            api.CUDNN_ATTR_CONVOLUTION_COMP_TYPE: api.CUDNN_DATA_FLOAT,
            api.CUDNN_ATTR_CONVOLUTION_CONV_MODE: api.CUDNN_CROSS_CORRELATION,
            api.CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS: len(_lifted(conv.stride)),
            api.CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS: _lifted(conv.pre_padding, 0),
            api.CUDNN_ATTR_CONVOLUTION_POST_PADDINGS: _lifted(conv.post_padding, 0),
            api.CUDNN_ATTR_CONVOLUTION_DILATIONS: _lifted(conv.dilation),
            api.CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES: _lifted(conv.stride),
        },
    )


def _pointwise(sums: Descriptor, bias: Descriptor | None, result: Descriptor) -> Descriptor:
    function = finalised(
        api.CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
        {
            api.CUDNN_ATTR_POINTWISE_MODE: api.CUDNN_POINTWISE_ADD if bias else api.CUDNN_POINTWISE_IDENTITY,
            api.CUDNN_ATTR_POINTWISE_MATH_PREC: api.CUDNN_DATA_FLOAT,
        },
    )
    return finalised(
        api.CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
        {
            api.CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR: function,
            api.CUDNN_ATTR_OPERATION_POINTWISE_XDESC: sums,
            api.CUDNN_ATTR_OPERATION_POINTWISE_BDESC: bias or [],
            api.CUDNN_ATTR_OPERATION_POINTWISE_YDESC: result,
        },
    )
