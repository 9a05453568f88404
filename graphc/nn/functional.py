"""The layers as functions, with PyTorch's names and arguments. `inplace` has no effect."""

from __future__ import annotations

from typing import Any

import graphc.tensor as T
from graphc.graph.errors import LabelError
from graphc.graph.shared import SharedVariable
from graphc.graph.variable import Variable
from graphc.nn import activations, losses, pooling
from graphc.nn.adaptive import adaptive_average, adaptive_maximum
from graphc.nn.arguments import per_channel, positive, size_argument
from graphc.nn.attention import scaled_dot_product_attention
from graphc.nn.conv import convolve, convolve_transposed
from graphc.nn.linear import embedding, linear
from graphc.nn.normalisation import (
    LocalResponseNorm,
    batch_norm,
    dropout,
    dropout2d,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
)
from graphc.nn.padding import pad
from graphc.nn.resampling import interpolate
from graphc.ops.constants import like
from graphc.ops.half import in_float32
from graphc.ops.shape import pad_left
from graphc.tensor.arguments import along, checked, integers, of_rank
from graphc.tensor.math import as_float

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "gelu",
    "glu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "tanh",
]


def relu(input: Any, inplace: bool = False) -> Variable:
    return activations.ReLU().forward(input)


def relu6(input: Any, inplace: bool = False) -> Variable:
    return activations.ReLU6().forward(input)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Variable:
    return activations.LeakyReLU(negative_slope).forward(input)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Variable:
    return activations.Hardtanh(min_val, max_val).forward(input)


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Variable:
    return activations.ELU(alpha).forward(input)


def selu(input: Any, inplace: bool = False) -> Variable:
    return activations.SELU().forward(input)


def gelu(input: Any, approximate: str = "none") -> Variable:
    return activations.GELU(approximate).forward(input)


def silu(input: Any, inplace: bool = False) -> Variable:
    return activations.SiLU().forward(input)


def sigmoid(input: Any) -> Variable:
    return activations.Sigmoid().forward(input)


def tanh(input: Any) -> Variable:
    return activations.Tanh().forward(input)


def softplus(input: Any, beta: float = 1.0) -> Variable:
    return activations.Softplus(beta).forward(input)


def softmax(input: Any, dim: int) -> Variable:
    return activations.Softmax(dim).forward(input)


def log_softmax(input: Any, dim: int) -> Variable:
    return activations.LogSoftmax(dim).forward(input)


def prelu(input: Any, weight: Any) -> Variable:
    """`weight` has a slope for each channel. It may also be a scalar, or a parameter of one element."""
    x, slopes = as_float(input), T.as_tensor_variable(weight)
    is_one = all(slopes.broadcastable) or (
        isinstance(slopes, SharedVariable) and slopes.storage.shape == (1,)
    )
    return activations.leaky(
        x, slopes.reshape(()) if is_one else per_channel(of_rank(slopes, 1, "weight"), x.ndim)
    )


def logsigmoid(input: Any) -> Variable:
    return -T.nnet.softplus(-as_float(input))


@in_float32
def mish(input: Any, inplace: bool = False) -> Variable:
    return as_float(input) * tanh(softplus(input))


@in_float32
def hardsigmoid(input: Any, inplace: bool = False) -> Variable:
    return relu6(as_float(input) + 3) / 6


@in_float32
def hardswish(input: Any, inplace: bool = False) -> Variable:
    return as_float(input) * hardsigmoid(input)


@in_float32
def glu(input: Any, dim: int = -1) -> Variable:
    """The first half along `dim`, times the sigmoid of the second."""
    x, axis = along(input, dim)
    values, gates = T.split(x, [x.shape[axis] // 2] * 2, 2, axis)
    return values * sigmoid(gates)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Variable:
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Variable:
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Variable:
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Variable:
    return convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Variable:
    return convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Variable:
    return convolve_transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def max_pool1d(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, ceil_mode: bool = False
) -> Variable:
    return pooling.MaxPool1d(kernel_size, stride, padding, ceil_mode=ceil_mode).forward(input)


def max_pool2d(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, ceil_mode: bool = False
) -> Variable:
    return pooling.MaxPool2d(kernel_size, stride, padding, ceil_mode=ceil_mode).forward(input)


def max_pool3d(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, ceil_mode: bool = False
) -> Variable:
    return pooling.MaxPool3d(kernel_size, stride, padding, ceil_mode=ceil_mode).forward(input)


def avg_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Variable:
    return pooling.AvgPool1d(kernel_size, stride, padding, ceil_mode, count_include_pad).forward(input)


def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Variable:
    return pooling.AvgPool2d(kernel_size, stride, padding, ceil_mode, count_include_pad).forward(input)


def avg_pool3d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Variable:
    return pooling.AvgPool3d(kernel_size, stride, padding, ceil_mode, count_include_pad).forward(input)


def adaptive_avg_pool1d(input: Any, output_size: Any) -> Variable:
    return adaptive_average(input, output_size, 1)


def adaptive_avg_pool2d(input: Any, output_size: Any) -> Variable:
    return adaptive_average(input, output_size, 2)


def adaptive_avg_pool3d(input: Any, output_size: Any) -> Variable:
    return adaptive_average(input, output_size, 3)


def adaptive_max_pool1d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    return adaptive_maximum(input, output_size, 1, return_indices)


def adaptive_max_pool2d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    return adaptive_maximum(input, output_size, 2, return_indices)


def adaptive_max_pool3d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    return adaptive_maximum(input, output_size, 3, return_indices)


def local_response_norm(
    input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Variable:
    return LocalResponseNorm(size, alpha, beta, k).forward(input)


@in_float32
def normalize(input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Variable:
    """Divides by the `p`-norm along `dim`, or by `eps` if that is larger."""
    x = as_float(input)
    return x / T.maximum(T.norm(x, p, dim, keepdims=True), like(eps, x))


@in_float32
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Variable:
    ndim = max(as_float(x).ndim for x in (x1, x2))
    a, b = (normalize(pad_left(as_float(x), ndim), 2, dim, eps) for x in (x1, x2))
    return (a * b).sum(dim)


def one_hot(tensor: Any, num_classes: Any = -1) -> Variable:
    """int64, with a new last axis. With -1, the largest label decides its length at each call."""
    labels = integers(tensor, "the labels of one_hot").astype("int64")
    is_open = isinstance(num_classes, int) and num_classes == -1
    classes = labels.max() + 1 if is_open else size_argument(num_classes, "num_classes")
    labels = checked(
        labels, (labels >= 0) & (labels < classes), "a label of one_hot is out of range", LabelError
    )
    return T.eq(T.shape_padright(labels), T.arange(classes)).astype("int64")


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Variable:
    return losses.MSELoss(reduction).forward(input, target)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Variable:
    return losses.L1Loss(reduction).forward(input, target)


def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Variable:
    return losses.SmoothL1Loss(reduction, beta).forward(input, target)


@in_float32
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Variable:
    loss = smooth_l1_loss(input, target, reduction=reduction, beta=positive(delta, "delta"))
    return loss * like(delta, loss)


def binary_cross_entropy(input: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Variable:
    return losses.BCELoss(reduction, weight=weight).forward(input, target)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Variable:
    return losses.BCEWithLogitsLoss(reduction, weight=weight, pos_weight=pos_weight).forward(input, target)


def nll_loss(
    input: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Variable:
    return losses.NLLLoss(weight, ignore_index=ignore_index, reduction=reduction).forward(input, target)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Variable:
    loss = losses.CrossEntropyLoss(
        weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    return loss.forward(input, target)


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Variable:
    loss = losses.CTCLoss(blank, reduction, zero_infinity)
    return loss.forward(log_probs, targets, input_lengths, target_lengths)


def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Variable:
    """Of log-probabilities. `reduction` may also be "batchmean", the sum over the length of axis 0."""
    loss = losses.KLDivLoss(reduction=reduction, log_target=log_target)
    return loss.forward(input, target)
