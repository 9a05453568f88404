"""Running one segment on the caller's own memory, with no copy in or out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.backends.device import Device
from graphc.backends.devices import choose, current_flags
from graphc.execute.region import Region
from graphc.execute.values import Values
from graphc.graph.dlpack import exportable
from graphc.graph.errors import DeviceError, GraphTypeError, ShapeError
from graphc.graph.shared import Storage, for_user
from graphc.graph.types import TensorType, dtype_name, itemsize, viewed
from graphc.graph.variable import Variable
from graphc.ops.shape import dimshuffle
from graphc.runtime.executable import DoesNotFit, Value
from graphc.runtime.foreign import Foreign, foreign
from graphc.settings import config


@dataclass(frozen=True)
class CallerArray:
    """A caller's array as dense memory: `order` lists its axes from the outermost in."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...]
    address: int
    host: Any  # a row-major NumPy view of that memory; None if it is on a GPU
    on_device: Foreign | None = None

    @classmethod
    def of(cls, name: str, array: Any, written: bool = False) -> CallerArray:
        try:
            x = foreign(array)
        except GraphTypeError as error:
            raise GraphTypeError(f"{name}: {error}") from None
        if x is None:
            return cls._on_host(name, viewed(array), written)
        if (order := dense_order(x.shape, x.strides, itemsize(x.dtype))) is None:
            raise GraphTypeError(f"{name} must be dense; make a contiguous copy of it")
        if written and x.read_only:
            raise GraphTypeError(f"{name} is read-only")
        return cls(name, x.shape, x.dtype, order, x.address, None, x)

    @classmethod
    def _on_host(cls, name: str, array: Any, written: bool) -> CallerArray:
        x = np.asarray(array)
        order = dense_order(x.shape, x.strides, x.itemsize) if x.flags.aligned and x.dtype.isnative else None
        if written and (
            order is None or not x.flags.writeable or x.flags.owndata > isinstance(array, np.ndarray)
        ):
            raise GraphTypeError(f"{name} must be a writable array with no gaps, in any order of axes")
        if order is None:
            x, order = np.array(x, x.dtype.name, order="C"), tuple(range(x.ndim))
        return cls(name, x.shape, dtype_name(x.dtype), order, x.ctypes.data, x.transpose(order))

    @property
    def kind(self) -> str:
        return self.on_device.kind if self.on_device else "cpu"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    def overlaps(self, other: CallerArray) -> bool:
        ends = [x.address + math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in (self, other)]
        return max(self.address, other.address) < min(ends)


def dense_order(shape: Sequence[int], strides: Sequence[int] | None, width: int) -> tuple[int, ...] | None:
    """Row-major wherever the strides leave a choice."""
    if strides is None or 0 in shape:
        return tuple(range(len(shape)))
    moving = iter(sorted((a for a, size in enumerate(shape) if size != 1), key=lambda a: -strides[a]))
    order = tuple(axis if size == 1 else next(moving) for axis, size in enumerate(shape))
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != width:
            return None
        width *= shape[axis]
    return order


class Direct:
    """A function of tensors with one result, compiled for each dtype and memory order that it meets.

    `build` gets the operands as variables, then `sizes` as integer scalars.
    """

    def __init__(self, build: Callable[..., Variable], device: str | None) -> None:
        self._build, self._device = build, device
        self._regions: dict[Any, tuple[Region, list[Variable]]] = {}

    def __call__(
        self,
        operands: Sequence[CallerArray],
        sizes: Sequence[int],
        expected: Sequence[int] | None,
        out: Any,
        stream: Any,
    ) -> Any:
        target = None if out is None else CallerArray.of("out", out, written=True)
        everything = [*operands, *filter(None, [target])]
        first = operands[0]
        if odd := [x for x in everything if (x.dtype, x.kind) != (first.dtype, first.kind)]:
            raise GraphTypeError(f"{_described(odd[0])}, but {_described(operands[0])}")
        if target and (clash := [x.name for x in operands if x.overlaps(target)]):
            raise ValueError(f"out shares memory with {clash[0]}")
        name = self._device or first.kind
        if name == "opencl" == first.kind and first.on_device:
            name = first.on_device.device_name()
        device = choose(name, current_flags(config.precision)).device
        if (device.kind if device else "cpu") != first.kind or (stream and first.kind == "cpu"):
            raise DeviceError(f"{_described(first)}, which does not suit this device or stream")

        region, leaves = self._region(operands, len(sizes), target, device)
        (segment,) = region.segments
        values: Values = dict(
            zip(leaves, [*(_value(x, device) for x in operands), *map(np.array, sizes)], strict=True)
        )
        ready = segment.ready(values, device)
        shape = ready.segment.output_shapes(ready.sizes)[0]
        actual = tuple(shape[target.order.index(axis)] for axis in range(len(shape))) if target else shape
        for what, wanted in (("out has", target and target.shape), ("the call asks for", expected)):
            if wanted and tuple(wanted) != actual:
                raise ShapeError(f"{what} shape {tuple(wanted)}, but the result has shape {actual}")
        with _writing(operands, target, shape, device, stream) as result:
            given = [values[x] for x in ready.segment.leaves]
            try:
                ready.runner(given, into=[result])
            except DoesNotFit as failure:
                raise ready.segment.explained(failure, given, device, ready.sizes) from None
        return exportable(for_user(result)) if out is None else out

    def _region(
        self, operands: Sequence[CallerArray], sizes: int, out: CallerArray | None, device: Any
    ) -> tuple[Region, list[Variable]]:
        key = (device, out and out.order, *((x.name, x.dtype, x.order) for x in operands))
        if key not in self._regions:
            stored = [TensorType(x.dtype, (False,) * len(x.shape))(x.name) for x in operands]
            scalars = [TensorType("int64", ())("size") for _ in range(sizes)]
            views = [
                dimshuffle(v, np.argsort(x.order).tolist()) for v, x in zip(stored, operands, strict=True)
            ]
            result = self._build(*views, *scalars)
            if out and len(out.order) != result.ndim:
                raise ShapeError(f"out has shape {out.shape}, but the result has {result.ndim} dimensions")
            self._regions[key] = Region([dimshuffle(result, out.order) if out else result]), stored + scalars
        return self._regions[key]


def _described(x: CallerArray) -> str:
    memory = {"cpu": "host", "cuda": "GPU", "opencl": "OpenCL"}[x.kind]
    return f"{x.name} is {x.dtype} in {memory} memory"


def _value(x: CallerArray, device: Device | None) -> Value:
    return device.view(x.on_device, x.stored_shape) if device and x.on_device else Storage(x.host)


def _writing(
    operands: Sequence[CallerArray],
    out: CallerArray | None,
    shape: tuple[int, ...],
    device: Device | None,
    stream: Any,
) -> AbstractContextManager[Any]:
    if not (device and operands[0].on_device):
        return nullcontext(out.host if out else np.empty(shape, operands[0].dtype))
    arrays = [x.on_device for x in operands if x.on_device]
    return device.writing(arrays, out.on_device if out else None, shape, stream)
