"""Theano's indexing, where it is not NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.compat.quirks.patching import quirk
from graphc.graph.operators import Operators
from graphc.graph.variable import Variable
from graphc.ops.shape import DimShuffle, Reshape, pad_left, sizes_of


def _is_basic(item: Any) -> bool:
    if isinstance(item, Variable):
        return not item.ndim
    return item is None or isinstance(item, slice | int | np.integer)


@quirk(Operators, "__getitem__")
def _with_new_axes(original: Callable[..., Variable], x: Variable, key: Any) -> Variable:
    """With None in a basic index, the axes that the index does not reach are dropped if they broadcast.

    So `column[:, None]` stays a matrix. If one of them does not broadcast, Theano had no answer.
    """
    is_spread = isinstance(key, tuple) or (isinstance(key, list) and any(isinstance(i, slice) for i in key))
    items = list(key) if is_spread else [key]
    if any(item is None for item in items) and all(map(_is_basic, items)):
        reached = sum(item is not None for item in items)
        if reached < x.ndim and all(x.broadcastable[reached:]):
            key = (*items, *[0] * (x.ndim - reached))
    return original(x, key)


@quirk(T, "set_subtensor", "inc_subtensor")
def _through_views(original: Callable[..., Variable], x: Any, y: Any, *args: Any, **options: Any) -> Variable:
    """The part may have been reshaped or transposed since. The whole then comes back transposed too."""
    node = getattr(x, "owner", None)
    if not node or hasattr(x.tag, "access") or not isinstance(node.op, Reshape | DimShuffle):
        return original(x, y, *args, **options)
    part, value = node.inputs[0], T.alloc(y, *sizes_of(x))
    if isinstance(node.op, Reshape):
        return _through_views(original, part, T.reshape(value, sizes_of(part)), *args, **options)
    order = node.op.order
    value = pad_left(
        value.dimshuffle([order.index(a) if a in order else "x" for a in range(part.ndim)]), part.ndim
    )
    whole = _through_views(original, part, value, *args, **options)
    return whole.dimshuffle(order) if whole.ndim == part.ndim else whole
