"""Convolution on its own: no graph, and the caller's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.compile.direct import CallerArray, Direct
from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.variable import Variable
from graphc.ops.conv import Conv, ConvGradInput, ConvGradWeights, Geometry
from graphc.ops.shape import restore_axes
from graphc.settings import checked
from graphc.tensor.arguments import fixed_int, fixed_ints, of_rank, per_axis
from graphc.tensor.nnet.conv_ops import padding_of


class Convolution:
    """A convolution over 1, 2 or 3 axes, and its two gradients.

    Images are (batch, channels, *space) and weights (out channels, channels / groups, *kernel), of any float
    dtype. `stride`, `padding` and `dilation` are one number, or one for each axis; a padding may also be
    a (before, after) pair. Unless `flip`, it is a cross-correlation, as in most libraries.

    It runs where the arrays are: NumPy's on the CPU; PyOpenCL's in their own context, on `stream` or else
    on their queue; and anything with `__cuda_array_interface__` on the GPU, which is the first one unless
    `device` is "cuda:N". Dense arrays are used in place, whatever the order of their axes in memory. The
    result goes into `out`, or else into a new array.

    On the GPU a call does not wait. Its work is ordered after what `stream`, and the streams that the arrays
    name, hold so far, and before what they are given later. Keep the arrays alive until it has run.
    """

    def __init__(
        self,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
        device: str | None = None,
    ) -> None:
        self._settings = stride, padding, dilation, fixed_ints([groups], 1, "groups", 1)[0], bool(flip)
        device = device and checked("device", device)
        self._forward = Direct(self._convolve, device)
        self._to_input = Direct(lambda w, g, *size: ConvGradInput(self._geometry(w, g))(w, g, *size), device)
        self._to_weights = Direct(
            lambda x, g, *size: ConvGradWeights(self._geometry(x, g))(x, g, *size), device
        )

    def forward(self, x: Any, weights: Any, bias: Any = None, out: Any = None, stream: Any = None) -> Any:
        """`bias` has one entry for each output channel."""
        arrays = {"x": x, "weights": weights} | ({} if bias is None else {"bias": bias})
        return self._forward(
            [CallerArray.of(*pair) for pair in arrays.items()], (), None, out, _handle(stream)
        )

    def input_gradient(
        self,
        gradient: Any,
        weights: Any,
        shape: Sequence[int] | None = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """From the output's gradient. The input's `shape` is needed unless `out` shows it."""
        operands = [CallerArray.of("weights", weights), CallerArray.of("gradient", gradient)]
        return self._to_input(operands, *_sizes(operands[1], shape, out), out, _handle(stream))

    def weight_gradient(
        self, gradient: Any, x: Any, shape: Sequence[int] | None = None, out: Any = None, stream: Any = None
    ) -> Any:
        """From the output's gradient. The weights' `shape` is needed unless `out` shows it."""
        operands = [CallerArray.of("x", x), CallerArray.of("gradient", gradient)]
        return self._to_weights(operands, *_sizes(operands[1], shape, out), out, _handle(stream))

    def _convolve(self, x: Variable, weights: Variable, bias: Variable | None = None) -> Variable:
        y = Conv(self._geometry(x, weights))(x, weights)
        return y + restore_axes(of_rank(bias, 1, "bias"), [0, *range(2, y.ndim)]) if bias else y

    def _geometry(self, a: Variable, b: Variable) -> Geometry:
        if a.ndim != b.ndim or not 3 <= a.ndim <= 5:
            raise GraphTypeError(
                f"`{a}` and `{b}` must both have 3, 4 or 5 dimensions, not {a.ndim} and {b.ndim}"
            )
        (stride, padding, dilation, groups, flip), rank = self._settings, a.ndim - 2
        steps, gaps = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
        if isinstance(padding, str):
            raise ValueError(f"padding must be numbers, got {padding!r}")
        return Geometry(steps, padding_of(padding, rank), gaps, groups, flip)


def _sizes(
    gradient: CallerArray, shape: Sequence[int] | None, out: Any
) -> tuple[list[int], list[int] | None]:
    """The spatial sizes of a gradient's result, which a stride leaves open; and its whole shape, if given."""
    if shape is None and out is None:
        raise GraphTypeError("give the result's `shape`, or an `out` array")
    sizes = [
        fixed_int(size, "a size") for size in (CallerArray.of("out", out).shape if shape is None else shape)
    ]
    if len(sizes) not in (rank := len(gradient.shape) - 2, rank + 2):
        raise ShapeError(f"the shape {tuple(sizes)} does not suit a gradient of shape {gradient.shape}")
    return sizes[-rank:], sizes if len(sizes) > rank else None


def _handle(stream: Any) -> Any:
    """PyOpenCL's queue as it is, or the driver's number for a stream of PyCUDA, PyTorch or CuPy."""
    if hasattr(stream, "int_ptr"):
        return stream
    for name in ("handle", "cuda_stream", "ptr"):
        stream = getattr(stream, name, stream)
    return None if stream is None else fixed_int(stream, "stream")
