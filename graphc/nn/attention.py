"""Attention, written in the form that `rewrite/attention.py` makes one op of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError
from graphc.graph.types import FLOATS, upcast
from graphc.graph.variable import Variable
from graphc.nn import init
from graphc.nn.arguments import count, filled, share
from graphc.nn.linear import Linear, linear
from graphc.nn.module import Module, Parameter
from graphc.nn.normalisation import dropout, dropped
from graphc.ops.constants import like
from graphc.ops.half import rounded, widened
from graphc.ops.shape import size_of, sizes_of
from graphc.tensor.arguments import of_rank
from graphc.tensor.math import as_float
from graphc.tensor.random import MRG_RandomStreams


def future(queries: Any, keys: Any) -> Variable:
    """True where the key comes after the query."""
    return T.arange(keys)[None, :] > T.arange(queries)[:, None]


def _mask(value: Any, what: str) -> Variable:
    if (mask := T.as_tensor_variable(value)).dtype not in ("bool", *FLOATS):
        raise GraphTypeError(f"{what} must be bool or float, but `{mask}` is {mask.dtype}")
    return mask


def _attend(
    operands: Sequence[Variable],
    masks: Sequence[Variable],
    causal: Variable | None,
    scale: Any,
    drop: Callable[[Variable], Variable],
) -> tuple[Variable, Variable]:
    """The mixed values, and the weights. A bool mask hides where it is true, and a float one is added."""
    dtype = upcast(*(x.dtype for x in operands))
    q, k, v = (widened(T.cast(x, dtype)) for x in operands)
    if scale is None:
        scale = 1 / T.sqrt(T.cast(q.shape[-1], "float64"))
    scores = (q @ k.swapaxes(-1, -2)) * (
        T.cast(scale, q.dtype) if isinstance(scale, Variable) else like(scale, q)
    )
    hidden = [mask if mask.dtype == "bool" else T.eq(mask, -math.inf) for mask in masks]
    hidden += [] if causal is None else [causal]
    for term in (mask for mask in masks if mask.dtype != "bool"):
        scores = scores + T.cast(term, q.dtype)
    if hidden:
        unseen = reduce(T.or_, hidden)
        scores = T.switch(unseen, like(-math.inf, q), scores)
    weights = T.nnet.softmax(scores, -1)
    if masks:  # a query that sees no key gets zeros, and not NaN
        weights = T.switch(unseen, like(0, q), weights)
    weights = drop(weights)
    return rounded(weights @ v, dtype), rounded(weights, dtype)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Variable:
    """Of (..., length, features). A bool mask is true where a query may see a key; a float one is added."""
    q, k, v = operands = [as_float(x) for x in (query, key, value)]
    if min(x.ndim for x in operands) < 2 + enable_gqa:
        layout = "(..., heads, length, features)" if enable_gqa else "(..., length, features)"
        raise GraphTypeError(f"attention needs {layout}, got {', '.join(str(x.type) for x in operands)}")
    if enable_gqa:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], x.ndim - 3) for x in (k, v))
    masks = [] if attn_mask is None else [_mask(attn_mask, "attn_mask")]
    masks = [~mask if mask.dtype == "bool" else mask for mask in masks]
    causal = future(q.shape[-2], k.shape[-2]) if is_causal else None
    return _attend([q, k, v], masks, causal, scale, lambda weights: dropout(weights, dropout_p))[0]


class MultiheadAttention(Module):
    """Takes (length, batch, features), or with `batch_first` (batch, length, features), or one example.

    It is one fused op each way, unless a function also computes the weights.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.embed_dim, self.num_heads = count(embed_dim, "embed_dim"), count(num_heads, "num_heads")
        if embed_dim % num_heads:
            raise ValueError(f"{embed_dim} features do not divide into {num_heads} heads")
        self.head_dim = embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else count(kdim, "kdim")
        self.vdim = embed_dim if vdim is None else count(vdim, "vdim")
        self.dropout, self._streams = share(dropout, "dropout"), MRG_RandomStreams(init.next_seed())
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def matrix(rows: int, columns: int) -> Parameter:
            return init.xavier_uniform(filled((rows, columns), 0, dtype))

        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = matrix(3 * embed_dim, embed_dim) if is_packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else matrix(embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = filled([3 * embed_dim], 0, dtype) if bias else None
        self.bias_k, self.bias_v = (
            init.xavier_normal(filled((1, 1, embed_dim), 0, dtype)) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias:
            init.constant(self.out_proj.bias, 0)

    def _heads(self, x: Variable, number: int) -> Variable:
        """The queries, keys or values of (batch, length, features), as (batch, heads, length, head_dim)."""
        rows = slice(number * self.embed_dim, (number + 1) * self.embed_dim)
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weight = self.in_proj_weight[rows] if self.in_proj_weight else separate[number]
        y = linear(x, weight, self.in_proj_bias[rows] if self.in_proj_bias else None)
        if extra := (None, self.bias_k, self.bias_v)[number]:
            y = T.concatenate([y, T.alloc(T.addbroadcast(extra, 0, 1), y.shape[0], 1, self.embed_dim)], 1)
        if number and self.add_zero_attn:
            y = T.pad(y, [(0, 0), (0, 1), (0, 0)])
        return y.reshape((*sizes_of(y)[:2], self.num_heads, self.head_dim)).swapaxes(1, 2)

    def _masks(self, batch: Variable, is_batched: bool, padding: Any, attn_mask: Any) -> list[Variable]:
        masks = []
        if padding is not None:
            mask = of_rank(_mask(padding, "key_padding_mask"), 1 + is_batched, "key_padding_mask")
            masks.append(mask[:, None, None, :] if is_batched else mask)
        if attn_mask is not None:
            if (mask := _mask(attn_mask, "attn_mask")).ndim not in (2, 3):
                raise GraphTypeError(
                    f"attn_mask must be (queries, keys) or (batch * heads, queries, keys), got {mask.type}"
                )
            masks.append(
                mask.reshape((batch, self.num_heads, *sizes_of(mask)[1:])) if mask.ndim == 3 else mask
            )
        return masks

    def _with_added_keys(self, mask: Variable) -> Variable:
        """Every query sees the keys that `add_bias_kv` and `add_zero_attn` append."""
        added = (self.bias_k is not None) + self.add_zero_attn
        return T.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, added)])

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Variable, Variable | None]:
        """The output, and the weights or None. A bool mask hides where it is true; a float one is added."""
        inputs = [as_float(x) for x in (query, key, value)]
        if {x.ndim for x in inputs} not in ({2}, {3}):
            ranks = [x.ndim for x in inputs]
            raise GraphTypeError(f"query, key and value must all have 3 dimensions, or all 2; got {ranks}")
        if not (is_batched := inputs[0].ndim == 3):
            inputs = [x[None] for x in inputs]
        elif not self.batch_first:
            inputs = [x.swapaxes(0, 1) for x in inputs]
        (batch, queries, _), keys = sizes_of(inputs[0]), size_of(inputs[1], 1)
        masks = self._masks(batch, is_batched, key_padding_mask, attn_mask)
        mixed, weights = _attend(
            [self._heads(x, number) for number, x in enumerate(inputs)],
            [self._with_added_keys(mask) for mask in masks],
            self._with_added_keys(future(queries, keys)) if is_causal else None,
            1 / math.sqrt(self.head_dim),
            lambda x: dropped(x, self.dropout, self._streams) if self.training and self.dropout else x,
        )
        y = self.out_proj(mixed.swapaxes(1, 2).reshape((size_of(mixed, 0), queries, self.embed_dim)))
        weights = weights.mean(1) if average_attn_weights else weights
        if not is_batched:
            y, weights = y[0], weights[0]
        elif not self.batch_first:
            y = y.swapaxes(0, 1)
        return y, weights if need_weights else None
