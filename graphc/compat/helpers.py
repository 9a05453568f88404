"""Small things that scripts borrowed from Theano."""

from __future__ import annotations

from typing import Any

import numpy as np

import graphc
import graphc.tensor as T
from graphc.graph import types
from graphc.graph.variable import Variable


def undefined_grad(x: Any) -> Variable:
    """`x`, whose gradient is an error to ask for."""
    inner = T.as_tensor_variable(x).type()
    refusal = graphc.gradient.grad_undefined("undefined_grad", 0, x)
    result: Variable = graphc.OpFromGraph([inner], [inner], grad_overrides=refusal)(x)
    return result


def asarray(a: Any, dtype: Any, order: Any = None) -> types.Array:
    return np.asarray(a, types.dtype_name(dtype) if dtype == "floatX" else dtype, order)


def upcast(dtype: Any, *dtypes: Any) -> str:
    return types.upcast(*map(types.dtype_name, (dtype, *dtypes)))


def format_as(use_list: bool, use_tuple: bool, outputs: Any) -> Any:
    """`outputs` as a list, as a tuple, or else as the one item."""
    items = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if use_list or use_tuple:
        return items if use_list else tuple(items)
    (only,) = items
    return only


def relu(x: Any, alpha: Any = 0) -> Any:
    """Theano's was plain arithmetic, so it gave numbers for numbers."""
    if isinstance(x, np.ndarray) and not isinstance(alpha, Variable):
        return np.where(x < 0, alpha * x, x)
    return T.nnet.relu(x, alpha)
