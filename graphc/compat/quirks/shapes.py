"""Shapes and axes in the forms that Theano took."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import graphc.tensor as T
from graphc.compat.quirks.patching import arguments, quirk
from graphc.graph.errors import AxisError
from graphc.graph.operators import Operators
from graphc.graph.patterns import uniform_value
from graphc.graph.types import INTEGERS, upcast
from graphc.graph.variable import Constant, Variable
from graphc.ifelse import ifelse
from graphc.ops.elemwise import Cast
from graphc.ops.indexing import Range, Slice
from graphc.ops.shape import Join, entries
from graphc.tensor.arguments import checked, integer_scalar
from graphc.tensor.random import MRG_RandomStreams


def _unpacked(vector: Variable) -> list[Variable] | None:
    """Its elements, if the way it was built tells how many there are."""
    if (known := entries(vector)) is not None or not (node := vector.owner):
        return known
    if isinstance(node.op, Cast | Join):
        parts = list(map(_unpacked, node.inputs))
        return None if None in parts else [x.astype(vector.dtype) for part in parts for x in part or ()]
    if isinstance(node.op, Slice) and len(node.inputs) == 1 == node.inputs[0].ndim:
        whole, (part,) = _unpacked(node.inputs[0]), node.op.key
        return whole[part.fixed()] if whole is not None and isinstance(part, Range) else None
    return None


def _settled(size: Any) -> Any:
    """A constant if its value is known, since only a constant 1 makes an axis broadcastable."""
    if not isinstance(size, Variable) or size.ndim or size.dtype not in INTEGERS:
        return size
    value = T.extract_constant(size)
    return size if value is size or isinstance(size, Constant) else T.constant(value, dtype=size.dtype)


def _shape(shape: Any) -> Any:
    if isinstance(shape, Variable) and shape.ndim == 1:
        shape = shape if (sizes := _unpacked(shape)) is None else sizes
    return type(shape)(map(_settled, shape)) if type(shape) in (list, tuple) else _settled(shape)


def _with_shape(name: str) -> Callable[..., Any]:
    """The ones in a shape make broadcastable axes, however they were packed or cast."""

    def call(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        given = arguments(original, *args, **options)
        if name in given.arguments:
            given.arguments[name] = _shape(given.arguments[name])
        return original(*given.args, **given.kwargs)

    return call


quirk(T, "reshape")(_with_shape("newshape"))
quirk(T, "alloc", "zeros", "ones")(_with_shape("shape"))
quirk(T, "tile")(_with_shape("reps"))
quirk(T, "repeat")(_with_shape("repeats"))
quirk(MRG_RandomStreams, "uniform", "truncated_normal")(_with_shape("size"))


@quirk(MRG_RandomStreams, "normal", "binomial")
def _draw(original: Callable[..., Variable], *args: Any, **options: Any) -> Variable:
    """The parameters may be larger than the draw, which then serves all their rows."""
    given = arguments(original, *args, **options).arguments
    size = given["size"] = _shape(given.get("size"))
    parameters = {name: T.as_tensor_variable(given[name]) for name in ("avg", "std", "p") if name in given}
    if not (isinstance(size, list | tuple) and any(_exceeds(x, size) for x in parameters.values())):
        return original(**given)
    if "p" in parameters and given.get("n", 1) == 1:
        chances: Variable = given["self"].uniform(size) < parameters["p"]
        return chances.astype(given.get("dtype", "int64"))
    noise = original(**{name: value for name, value in given.items() if name not in ("avg", "std")})
    return T.cast(
        parameters.get("avg", 0) + parameters.get("std", 1) * noise,
        given.get("dtype") or upcast(noise.dtype, *(x.dtype for x in parameters.values())),
    )


def _exceeds(x: Variable, size: Sequence[Any]) -> bool:
    ones = (uniform_value(T.as_tensor_variable(n)) == 1 for n in reversed(size))
    return x.ndim > len(size) or any(
        one and not flag for one, flag in zip(ones, x.broadcastable[::-1], strict=False)
    )


@quirk(Operators, "reshape")
def _reshape(original: Callable[..., Variable], x: Variable, *args: Any, **options: Any) -> Variable:
    shape = [options.pop("shape")] if "shape" in options else []
    args = (*shape, *args)
    return original(x, *map(_shape, args[:1]), *args[1:], **options)


@quirk(T, "concatenate")
def _concatenate(original: Callable[..., Variable], tensor_list: Any, axis: Any = 0) -> Variable:
    """The axis may be symbolic. Only the one that a call gives is joined along."""
    if not isinstance(axis := _settled(axis), Variable) or isinstance(axis, Constant):
        return original(tensor_list, axis)
    ndim, given = T.as_tensor_variable(tensor_list[0]).ndim, integer_scalar(axis, "the axis of a join")
    given = checked(given, (given >= -ndim) & (given < ndim), "the axis of a join is out of range", AxisError)
    *others, result = (T.unbroadcast(original(tensor_list, n), *range(ndim)) for n in range(ndim))
    for n, joined in enumerate(others):
        result = ifelse(T.eq(given % ndim, n), joined, result)
    return result


@quirk(T, "join")
def _join(original: Callable[..., Variable], axis: Any, *tensors: Any) -> Variable:
    return T.concatenate(tensors, axis)
