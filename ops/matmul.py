"""The matrix product. Every other product of tensors is built from it."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape, differ
from graphc.graph.types import Array, TensorType, upcast
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import cast
from graphc.ops.shape import dimshuffle


class MatMul(Op):
    """(..., m, k) times (..., k, n), of one dtype and rank. The leading axes must agree."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return a.clone(broadcastable=(*a.broadcastable[:-1], b.broadcastable[-1]))

    def shape(self, a: Known, b: Known) -> Shape:
        if differ(a.shape[-1], b.shape[-2]):
            raise ShapeError(f"{a} has {a.shape[-1]} columns, but {b} has {b.shape[-2]} rows")
        if any(map(differ, a.shape[:-2], b.shape[:-2])):
            raise ShapeError(f"{a} is a batch of shape {a.shape[:-2]}, but {b} of shape {b.shape[:-2]}")
        return (*a.shape[:-1], b.shape[-1])

    def reference(self, a: Array, b: Array) -> Any:
        return np.matmul(a, b)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        a, b = node.inputs
        return [matmul(g, transposed(b)), matmul(transposed(a), g)]


def transposed(x: Variable) -> Variable:
    return dimshuffle(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def matmul(a: Variable, b: Variable) -> Variable:
    dtype = upcast(a.dtype, b.dtype)
    return MatMul()(cast(a, dtype), cast(b, dtype))
