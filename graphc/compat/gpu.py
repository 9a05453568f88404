"""The ops that programs took straight from Theano's two GPU back ends. Here they run on any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import graphc.tensor as T
from graphc.compat.config import config
from graphc.graph.variable import Variable
from graphc.tensor.nnet import abstract_conv
from graphc.tensor.signal import pool


def is_wanted() -> bool:
    """Whether a GPU is in use or was asked for. Lasagne offers its `dnn` and `corrmm` layers only then."""
    return bool(config.device != "cpu")


def dnn_present() -> bool:
    return is_wanted()


dnn_present.msg = "no GPU is in use; THEANO_FLAGS=device=gpu enables these ops on any device"  # type: ignore[attr-defined]


def use(device: str, force: bool = False, *_: Any, **options: Any) -> None:
    config.force_device = force or config.force_device
    config.device = device


def synchronize() -> None:
    """There is nothing to wait for: a call returns when its kernels have finished."""


def unmoved(x: Any, context_name: Any = None) -> Variable:
    """Transfers and copies into contiguous memory are the plan's business."""
    return T.as_tensor_variable(x)


def _options(
    rank: int,
    border_mode: Any = "valid",
    subsample: Sequence[int] | None = None,
    dilation: Any = None,
    conv_mode: str = "conv",
    direction_hint: Any = None,
    workmem: Any = None,
    algo: Any = None,
    precision: Any = None,
    num_groups: int = 1,
) -> dict[str, Any]:
    """cuDNN's arguments as `conv2d` takes them. Those that chose an algorithm have no effect."""
    if isinstance(dilation, str):  # before Theano 0.10, conv_mode had this position
        dilation, conv_mode = None, dilation
    if conv_mode not in ("conv", "cross"):
        raise ValueError(f"conv_mode must be conv or cross, got {conv_mode!r}")
    return {
        "border_mode": border_mode,
        "subsample": subsample or (1,) * rank,
        "filter_dilation": dilation or (1,) * rank,
        "filter_flip": conv_mode == "conv",
        "num_groups": num_groups,
    }


def dnn_conv(img: Any, kerns: Any, *args: Any, **options: Any) -> Variable:
    return T.nnet.conv2d(img, kerns, **_options(2, *args, **options))


def dnn_conv3d(img: Any, kerns: Any, *args: Any, **options: Any) -> Variable:
    return T.nnet.conv3d(img, kerns, **_options(3, *args, **options))


def dnn_gradinput(kerns: Any, topgrad: Any, img_shp: Any, *args: Any, **options: Any) -> Variable:
    op = T.nnet.abstract_conv.AbstractConv2d_gradInputs(**_options(2, *args, **options))
    return op(kerns, topgrad, [img_shp[2], img_shp[3]])


def dnn_gradweight(img: Any, topgrad: Any, kerns_shp: Any, *args: Any, **options: Any) -> Variable:
    op = T.nnet.abstract_conv.AbstractConv2d_gradWeights(**_options(2, *args, **options))
    return op(img, topgrad, [kerns_shp[2], kerns_shp[3]])


def dnn_pool(img: Any, ws: Any, stride: Any = None, mode: str = "max", pad: Any = None) -> Variable:
    """Unlike in `pool_2d`, the stride is 1 by default, and partial windows never count."""
    pooled = pool.pool_3d if len(ws) == 3 else pool.pool_2d
    return pooled(
        img, ws, True, stride or (1,) * len(ws), pad, "average_inc_pad" if mode == "average" else mode
    )


def dnn_batch_normalization_train(
    inputs: Any, gamma: Any, beta: Any, mode: str = "per-activation", *args: Any, **options: Any
) -> Any:
    return T.nnet.bn.batch_normalization_train(inputs, gamma, beta, mode, *args, **options)


def dnn_batch_normalization_test(
    inputs: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    mode: str = "per-activation",
    epsilon: float = 1e-4,
) -> Variable:
    return T.nnet.bn.batch_normalization_test(inputs, gamma, beta, mean, var, mode, epsilon)


@dataclass(frozen=True)
class GpuCorrMM:
    """A convolution that does not flip its filters. `pad` is the older way to give `border_mode` sizes."""

    border_mode: Any = "valid"
    subsample: Sequence[int] = (1, 1)
    filter_dilation: Sequence[int] = (1, 1)
    num_groups: int = 1
    pad: Any = None

    def __call__(self, img: Any, kern: Any) -> Variable:
        border = self.border_mode if self.pad in (None, (0, 0)) else self.pad
        return dnn_conv(
            img, kern, border, self.subsample, self.filter_dilation, "cross", num_groups=self.num_groups
        )


def gpu_alloc_empty(*shape: Any, dtype: Any = "float32", context_name: Any = None) -> Variable:
    return T.zeros(shape, dtype)


def GpuAllocEmpty(dtype: Any = "float32", context_name: Any = None) -> Callable[..., Variable]:
    return partial(gpu_alloc_empty, dtype=dtype)


class Transfer:
    """`HostFromGpu` and its kin. No node of graphc's is one."""

    def __init__(self, context_name: Any = None) -> None:
        pass

    __call__ = staticmethod(unmoved)


class GpuDnnConvDesc:
    """A convolution's settings, as for `dnn_conv`. Called on shapes, it gives itself."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.args, self.options = args, options

    def __call__(self, *shapes: Any) -> Self:
        return self


class _DnnConv:
    """Called on two operands, `out` and a descriptor, it gives `alpha` of its result plus `beta` of `out`."""

    ops: ClassVar[Sequence[Any]]  # for 2 and 3 axes

    def __init__(self, *algorithm: Any, num_groups: int = 1, **options: Any) -> None:
        self.num_groups = num_groups

    def __call__(
        self, a: Any, b: Any, out: Any, desc: GpuDnnConvDesc, alpha: Any = None, beta: Any = None
    ) -> Variable:
        rank = out.ndim - 2
        options: dict[str, Any] = {"num_groups": self.num_groups} | desc.options
        op = self.ops[rank - 2](**_options(rank, *desc.args, **options))
        result: Variable = op(a, b) if isinstance(self, GpuDnnConv) else op(a, b, out.shape[2:])
        result = result if alpha is None else result * T.cast(alpha, result.dtype)
        return result if beta is None else result + out * T.cast(beta, out.dtype)


class GpuDnnConv(_DnnConv):
    ops = (abstract_conv.AbstractConv2d, abstract_conv.AbstractConv3d)


class GpuDnnConvGradI(_DnnConv):
    ops = (abstract_conv.AbstractConv2d_gradInputs, abstract_conv.AbstractConv3d_gradInputs)


class GpuDnnConvGradW(_DnnConv):
    ops = (abstract_conv.AbstractConv2d_gradWeights, abstract_conv.AbstractConv3d_gradWeights)


@dataclass(frozen=True)
class GpuDnnPoolDesc:
    ws: Sequence[int] = (1, 1)
    stride: Sequence[int] = (1, 1)
    mode: str = "max"
    pad: Sequence[int] = (0, 0)

    def __call__(self) -> Self:
        return self


@dataclass(frozen=True)
class GpuDnnPool:
    """Called on images and a descriptor; or since Theano 0.8, on images, a window, a stride and a padding."""

    mode: str = "max"

    def __call__(self, img: Any, ws: Any, stride: Any = None, pad: Any = None) -> Variable:
        if isinstance(ws, GpuDnnPoolDesc):
            return dnn_pool(img, ws.ws, ws.stride, ws.mode, ws.pad)
        return dnn_pool(img, ws, stride, self.mode, pad)
