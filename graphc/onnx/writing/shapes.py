"""Ops that pass a tensor on, or measure, rearrange, repeat or join it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.graph.types import FLOATS
from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.registry import Site, converts
from graphc.ops.checks import Check, Fetch, Lengths, Show
from graphc.ops.elemwise import Identity
from graphc.ops.hoisting import Spare
from graphc.ops.indexing import Mask
from graphc.ops.notes import Note
from graphc.ops.recomputation import Again
from graphc.ops.shape import (
    Alloc,
    Arange,
    AsSize,
    DimShuffle,
    Join,
    Rebroadcast,
    Reshape,
    ScaledSize,
    SizeOf,
    Stretch,
    Unstretch,
)


@converts(Note)
def _noted(site: Site[Note], *inputs: Value) -> Value:
    return inputs[site.node.inputs.index(site.op.reads(site.node)[0])]


@converts(Identity, Again, AsSize, Rebroadcast, Mask, Check, Lengths, Show, Fetch)
def _unchanged(site: Site[Any], x: Value, *others: Value) -> Value:
    """ONNX can neither assert nor print."""
    return x


@converts(SizeOf)
def _size(site: Site[SizeOf], x: Value) -> Value:
    return x.length(site.op.axis)


@converts(ScaledSize)
def _scaled_size(site: Site[ScaledSize], size: Value) -> Value:
    return (size.cast("float64") * site.op.factor).op("Floor").cast(site.dtype)


@converts(DimShuffle)
def _dimshuffle(site: Site[DimShuffle], x: Value) -> Value:
    kept = site.op.kept
    squeezed = x.squeeze(*(axis for axis in range(x.ndim) if axis not in kept))
    turned = squeezed.transpose([sorted(kept).index(axis) for axis in kept])
    return turned.unsqueeze(*(place for place, axis in enumerate(site.op.order) if axis == "x"))


def _target(site: Site[Any], sizes: Sequence[Value]) -> list[int | Value]:
    return [known if isinstance(known, int) else size for known, size in zip(site.shape, sizes, strict=True)]


@converts(Reshape)
def _reshape(site: Site[Reshape], x: Value, *sizes: Value) -> Value:
    return x.reshape(_target(site, sizes))


@converts(Alloc, Stretch)
def _repeat(site: Site[Any], x: Value, *sizes: Value) -> Value:
    return x if x.shape == site.shape else x.op("Expand", _target(site, sizes))


@converts(Unstretch)
def _unstretch(site: Site[Unstretch], g: Value, *sizes: Value) -> Value:
    """Each axis is split in two, of which one has length 1, and the second is summed."""
    split: list[Value] = []
    for size, length in zip(sizes, g.lengths(), strict=True):
        split += [size, size.cast("int64").equals(length).where(1, length)]
    return g.reshape(split).reduce("ReduceSum", range(1, 2 * g.ndim, 2))


@converts(Join)
def _join(site: Site[Join], *parts: Value) -> Value:
    return site.builder.op("Concat", *parts, axis=site.op.axis)


@converts(Arange)
def _arange(site: Site[Arange], start: Value, stop: Value, step: Value) -> Value:
    """Range takes whole numbers only: in floats, it adds up the rounding of each step."""
    if all(x.dtype not in FLOATS for x in (start, stop, step)):
        return site.builder.op("Range", *(x.cast("int64") for x in (start, stop, step))).cast(site.dtype)
    first, last, stride = (x.cast("float64") for x in (start, stop, step))
    counts = site.builder.count_to(((last - first) / stride).op("Ceil").cast("int64"))
    wide = "float64" if start.dtype in FLOATS or step.dtype in FLOATS else "int64"
    return (start.cast(wide) + counts.cast(wide) * step.cast(wide)).cast(site.dtype)


@converts(Spare)
def _spare(site: Site[Spare], x: Value, steps: Value) -> Value:
    is_idle = steps.equals(0).cast("int64")
    extra = [(least - n).at_least(0) * is_idle for least, n in zip(site.op.least, x.lengths(), strict=True)]
    return x.op("Pad", [0] * x.ndim + extra)
