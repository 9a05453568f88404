"""Reading and writing by slices and by integer tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.elementwise import applied
from graphc.onnx.writing.registry import Site, converts
from graphc.ops.indexing import Gather, Scatter, SetSlice, Slice, fill_in

END = 2**63 - 1
_WHOLE = slice(None)


def _bounds(x: Value, axis: int, part: slice) -> tuple[Any, Any, Any]:
    """A Python slice as ONNX's start, end and step."""
    step = 1 if part.step is None else part.step
    if isinstance(step, int):
        first, last = (0, END) if step > 0 else (-1, -END)
    else:
        first, last = (step > 0).where(step.like(0), -1), (step > 0).where(step.like(END), -END)
    start, stop = first if part.start is None else part.start, last if part.stop is None else part.stop
    if part.start is not None and not (isinstance(step, int) and step > 0):
        # Going back from before the first element gives nothing in Python, but that element in ONNX.
        is_before = (x.length(axis) + start < 0) & (x.builder.constant(0) > step)
        stop = is_before.where(x.builder.constant(0), stop)
    return start, stop, step


def sliced(x: Value, parts: dict[int, slice]) -> Value:
    parts = {axis: part for axis, part in parts.items() if part != _WHOLE}
    if not parts:
        return x
    starts, stops, steps = zip(*(_bounds(x, axis, part) for axis, part in parts.items()), strict=True)
    return x.op("Slice", starts, stops, list(parts), steps)


def _key(op: Slice | SetSlice, bounds: Sequence[Value]) -> tuple[Any, ...]:
    return fill_in(op.key, [x.cast("int64") if x.number is None else int(x.number) for x in bounds])


@converts(Slice)
def _slice(site: Site[Slice], x: Value, *bounds: Value) -> Value:
    key = list(enumerate(_key(site.op, bounds)))
    x = sliced(x, {axis: part for axis, part in key if isinstance(part, slice)})
    for axis, part in reversed(key):
        x = x.op("Gather", part, axis=axis) if isinstance(part, int) else x
    return x


@converts(SetSlice)
def _set_slice(site: Site[SetSlice], x: Value, y: Value, *bounds: Value) -> Value:
    """The part is cut out one axis at a time, and the changed one is put back in the reverse order."""
    key = _key(site.op, bounds)
    parts = [slice(k, k + 1 or None) if isinstance(k, int) else k for k in key]
    wholes = []
    for axis, part in enumerate(parts):
        if part != _WHOLE:
            wholes.append((x, axis, part))
            x = sliced(x, {axis: part})
    may_be_single = y.ndim > 0 and all(site.node.inputs[1].broadcastable)
    y = y.unsqueeze(*(axis for axis, k in enumerate(key) if isinstance(k, int)))
    if site.op.add:
        y = applied("add", x, y)
    elif may_be_single:
        y = y.op("Expand", x.op("Shape"))
    for whole, axis, part in reversed(wholes):
        y = _put_back(whole, y, axis, part, len(key))
    return y


def _put_back(whole: Value, y: Value, axis: int, part: slice, ndim: int) -> Value:
    if part.step not in (None, 1):
        places = sliced(y.builder.count_to(whole.length(axis)), {0: part})
        places = places.unsqueeze(*(other for other in range(ndim) if other != axis))
        return whole.op("ScatterElements", places.op("Expand", y.op("Shape")), y, axis=axis)
    pieces = [y] if part.start in (None, 0) else [whole.cut(axis, 0, part.start), y]
    if part.stop is not None:
        filled = reduce(Value.__add__, (piece.op("Shape").op("Gather", axis) for piece in pieces))
        pieces.append(whole.cut(axis, filled, END))
    return y.builder.op("Concat", *pieces, axis=axis)


def product(sizes: Sequence[Value]) -> Value:
    return reduce(Value.__mul__, sizes)


def _as_rows(x: Value, indices: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with the indexed axes as one, and the indices into that."""
    indices, lengths = [index.cast("int64") for index in indices], x.lengths()
    if len(indices) == 1:
        return x, indices[0]
    places = [(index < 0).where(index + n, index) for index, n in zip(indices, lengths, strict=False)]
    row = places[0]
    for place, length in zip(places[1:], lengths[1:], strict=False):
        row = row * length + place
    return x.reshape([product(lengths[: len(indices)]), *lengths[len(indices) :]]), row


@converts(Gather)
def _gather(site: Site[Gather], x: Value, *indices: Value) -> Value:
    rows, index = _as_rows(x, indices)
    return rows.op("Gather", index)


@converts(Scatter)
def _scatter(site: Site[Scatter], x: Value, y: Value, *indices: Value) -> Value:
    rows, index = _as_rows(x, indices)
    rest = x.lengths()[len(indices) :]
    count = product([site.builder.constant(1), *y.lengths()[: indices[0].ndim]])
    places = index.reshape([count, *[1] * len(rest)]).op("Expand", [count, *rest])
    reduction = "none" if not site.op.add else "max" if x.dtype == "bool" else "add"
    result = rows.op("ScatterElements", places, y.reshape([count, *rest]), reduction=reduction)
    return result if rows is x else result.reshape(x.lengths())
