"""Dense layers, lookups, and changes of shape."""

from __future__ import annotations

from typing import Any

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError, LabelError, ShapeError
from graphc.graph.types import INTEGERS
from graphc.graph.variable import Variable
from graphc.nn import init
from graphc.nn.arguments import count, filled, weights
from graphc.nn.module import Module
from graphc.ops.checks import Check
from graphc.ops.shape import sizes_of
from graphc.tensor.arguments import fixed_int, of_rank, one_axis
from graphc.tensor.gradient import zero_grad


def linear(input: Any, weight: Any, bias: Any = None) -> Variable:
    """`input @ weight.T + bias`."""
    y = T.dot(input, T.transpose(weight))
    return y if bias is None else y + bias


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Variable:
    """A row of `weight` for each integer. The row `padding_idx` gets no gradient."""
    if (indices := T.as_tensor_variable(input)).dtype not in INTEGERS:
        raise GraphTypeError(f"Embedding needs integers, but `{indices}` is {indices.dtype}")
    table = of_rank(weight, 2, "the weight of an embedding")
    rows = table[Check("an index into an Embedding is negative", LabelError)(indices, (indices >= 0).all())]
    if padding_idx is None:
        return rows
    is_padding = T.eq(
        T.shape_padright(indices), padding_idx + table.shape[0] if padding_idx < 0 else padding_idx
    )
    return T.switch(is_padding, zero_grad(rows), rows)


class Linear(Module):
    """`x @ weight.T + bias` on the last axis. `weight` is (out_features, in_features)."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = "float32"
    ) -> None:
        self.in_features = count(in_features, "in_features")
        self.out_features = count(out_features, "out_features")
        self.weight = weights((out_features, in_features), in_features, dtype)
        self.bias = weights((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Any) -> Variable:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A row of `weight` for each integer. The row `padding_idx` starts as zeros, and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.num_embeddings = count(num_embeddings, "num_embeddings")
        self.embedding_dim = count(embedding_dim, "embedding_dim")
        self.weight = init.normal(filled((num_embeddings, embedding_dim), 0, dtype))
        self.padding_idx = padding_idx
        if padding_idx is not None:
            self.weight.storage.host()[padding_idx] = 0

    def forward(self, x: Any) -> Variable:
        return embedding(x, self.weight, self.padding_idx)


class Flatten(Module):
    """Runs the axes from `start_dim` on together."""

    def __init__(self, start_dim: int = 1) -> None:
        self.start_dim = start_dim

    def forward(self, x: Variable) -> Variable:
        return T.flatten(x, one_axis(self.start_dim, x.ndim) + 1)


class Reshape(Module):
    """Gives each example a new shape, in which one size may be -1."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape

    def forward(self, x: Variable) -> Variable:
        return T.reshape(x, [sizes_of(x)[0], *self.shape])


class Permute(Module):
    """Output axis i is input axis `dims[i]`."""

    def __init__(self, *dims: int) -> None:
        self.dims = dims

    def forward(self, x: Variable) -> Variable:
        return T.transpose(x, self.dims)


class Transpose(Module):
    """Swaps each pair of axes in turn. They count from 0, so Lua's `{1, 4}` is `(0, 3)` here."""

    def __init__(self, *pairs: tuple[int, int]) -> None:
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise GraphTypeError(
                f"Transpose takes pairs of axes, as in Transpose((0, 3), (1, 2)); got {pairs}"
            )
        self.pairs = tuple(tuple(fixed_int(axis, "an axis") for axis in pair) for pair in pairs)

    def forward(self, x: Any) -> Variable:
        x = T.as_tensor_variable(x)
        order = list(range(x.ndim))
        for a, b in self.pairs:
            if not -x.ndim <= min(a, b) <= max(a, b) < x.ndim:
                raise ShapeError(f"Transpose cannot swap axes {a} and {b} of {x.ndim}: they count from 0")
            order[a], order[b] = order[b], order[a]
        return T.transpose(x, order)
