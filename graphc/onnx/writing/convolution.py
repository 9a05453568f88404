"""Convolution and its two transposes. ONNX's is a cross-correlation, so true filters are flipped first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.indexing import sliced
from graphc.onnx.writing.registry import Site, converts
from graphc.ops.conv import Conv, ConvGradInput, ConvGradWeights, Geometry


def _flipped(w: Value, geometry: Geometry) -> Value:
    axes = range(2, 2 + len(geometry.stride)) if geometry.flip else ()
    return sliced(w, dict.fromkeys(axes, slice(None, None, -1)))


def _pads(geometry: Geometry, kernel: Sequence[Value]) -> list[Any]:
    """All those before, then all those after. They are ints unless the filters' size is left to the call."""
    sizes = [size.number for size in kernel]
    if None in sizes and isinstance(geometry.padding, str):
        spans = [
            (size.cast("int64") - 1) * gap + 1 for size, gap in zip(kernel, geometry.dilation, strict=True)
        ]
        return [span / 2 if geometry.padding == "half" else span - 1 for span in spans] * 2
    return [side for sides in zip(*geometry.pads(tuple(sizes)), strict=True) for side in sides]


def _correlated(x: Value, w: Value, pads: Sequence[Any], **attributes: Any) -> Value:
    if all(isinstance(pad, int) for pad in pads):
        return x.op("Conv", w, pads=tuple(pads), **attributes)
    rank = len(pads) // 2
    return x.op("Pad", [0, 0, *pads[:rank], 0, 0, *pads[rank:]]).op("Conv", w, **attributes)


def _attributes(geometry: Geometry, w: Value) -> dict[str, Any]:
    known = {"kernel_shape": w.dims[2:]} if all(isinstance(size, int) for size in w.dims[2:]) else {}
    return {"strides": geometry.stride, "dilations": geometry.dilation, "group": geometry.groups, **known}


@converts(Conv)
def _convolution(site: Site[Conv], x: Value, w: Value) -> Value:
    geometry = site.op.geometry
    return _correlated(x, _flipped(w, geometry), _pads(geometry, w.lengths()[2:]), **_attributes(geometry, w))


@converts(ConvGradInput)
def _transposed(site: Site[ConvGradInput], w: Value, g: Value, *image: Value) -> Value:
    """The size asked for may be known only at the call, so it is cut from the largest that is possible."""
    geometry = site.op.geometry
    spare = tuple(stride - 1 for stride in geometry.stride)
    whole = g.op("ConvTranspose", _flipped(w, geometry), output_padding=spare, **_attributes(geometry, w))
    sides = zip(_pads(geometry, w.lengths()[2:]), image, strict=False)
    return sliced(whole, {axis: slice(low, low + n.cast("int64")) for axis, (low, n) in enumerate(sides, 2)})


@converts(ConvGradWeights)
def _by_filters(site: Site[ConvGradWeights], x: Value, g: Value, *kernel: Value) -> Value:
    """A convolution with the maps as filters, in which the batch and the channels change places."""
    geometry, (batch, channels, *image) = site.op.geometry, x.lengths()
    groups, swap = geometry.groups, [1, 0, *range(2, x.ndim)]
    grouped = x.reshape([batch, groups, channels / groups, *image]).transpose(
        [2, 1, 0, *range(3, x.ndim + 1)]
    )
    w = _correlated(
        grouped.reshape([channels / groups, groups * batch, *image]),
        g.transpose(swap),
        _pads(geometry, kernel),
        strides=geometry.dilation,
        dilations=geometry.stride,
        group=groups,
    )
    return _flipped(sliced(w.transpose(swap), {axis: slice(n) for axis, n in enumerate(kernel, 2)}), geometry)
