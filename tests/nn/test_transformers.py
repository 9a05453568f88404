"""Attention and the transformer's layers against PyTorch, and that they reach the fused op."""

import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.nn import functional
from tests.nn.test_layers import expect_as_torch
from tests.support import Batch, assert_matches
from tests.torch_oracle import F, paired, torch

BATCH, QUERIES, KEYS, WIDTH, HEADS = 2, 3, 5, 6, 2
PADDING = np.arange(KEYS) >= np.array([[KEYS], [2]])
FUTURE = np.triu(np.ones((QUERIES, KEYS), bool), 1)
BY_HEAD = np.where(FUTURE, -np.inf, np.random.default_rng(0).normal(size=(BATCH * HEADS, QUERIES, KEYS)))
UNSEEING = np.arange(KEYS) >= np.array([[4], [0]])  # the second example has no key

# The constructor's options, and the call's.
ATTENTIONS = {
    "plain": ({}, {}),
    "bool masks": ({"batch_first": True}, {"key_padding_mask": PADDING, "attn_mask": FUTURE}),
    "float mask": ({"kdim": 3, "vdim": 4, "bias": False}, {"attn_mask": BY_HEAD, "need_weights": False}),
    "causal": (
        {"dropout": 0.5, "training": False},
        {"attn_mask": FUTURE, "is_causal": True, "need_weights": False},
    ),
    "no key": ({}, {"key_padding_mask": UNSEEING, "need_weights": False}),
    "added keys": (
        {"add_bias_kv": True, "add_zero_attn": True},
        {"key_padding_mask": PADDING, "average_attn_weights": False},
    ),
}


def called(module, **options):
    """With the masks in the module's own library, and no None among its results."""
    is_torch = isinstance(module, torch.nn.Module)
    given = {k: torch.tensor(v) if is_torch and isinstance(v, np.ndarray) else v for k, v in options.items()}
    forward = module.forward

    def with_options(*inputs):
        result = forward(*inputs, **given)
        return tuple(x for x in result if x is not None) if isinstance(result, tuple) else result

    module.forward = with_options
    return module


def sequence(rng, length, width=WIDTH, batch_first=False):
    return rng.normal(size=(BATCH, length, width) if batch_first else (length, BATCH, width))


@pytest.mark.parametrize("case", [pytest.param(case, id=name) for name, case in ATTENTIONS.items()])
def test_multihead_attention_matches_pytorch(case, device, rng):
    (settings, options), batch = case, Batch()
    pair = paired("MultiheadAttention", (WIDTH, HEADS), settings, rng)
    shapes = (QUERIES, WIDTH), (KEYS, pair[0].kdim), (KEYS, pair[0].vdim)
    values = [sequence(rng, *shape, pair[0].batch_first) for shape in shapes]
    expect_as_torch(batch, *(called(module, **options) for module in pair), values, rng, options)
    batch.run(device)


def test_one_example_and_a_causal_mask_that_is_only_asked_for(rng):
    ours, theirs = paired("MultiheadAttention", (WIDTH, 1), {}, rng)
    values, batch = [rng.normal(size=(n, WIDTH)) for n in (QUERIES, KEYS, KEYS)], Batch()
    ours = called(ours, key_padding_mask=PADDING[1], is_causal=True)
    expect_as_torch(
        batch, ours, called(theirs, key_padding_mask=PADDING[1], attn_mask=FUTURE), values, rng, ""
    )
    batch.run("numpy")


def test_scaled_dot_product_attention_matches_pytorch(device, rng):
    batch, seen = Batch(), ~UNSEEING[:, None, None, :]
    for groups, masks, options in [
        (4, [seen], {}),
        (2, [], {"is_causal": True, "enable_gqa": True, "scale": 0.3}),
        (4, [BY_HEAD[0]], {}),
    ]:
        shapes = (BATCH, 4, QUERIES, WIDTH), (BATCH, groups, KEYS, WIDTH), (BATCH, groups, KEYS, 3)
        values = [rng.normal(size=shape) for shape in shapes]
        if masks and masks[0].dtype != bool:
            values, masks = values + masks, []  # so that it gets a gradient

        def ours(*x, masks=masks, options=options):
            return functional.scaled_dot_product_attention(*x, *masks, **options)

        def theirs(*x, masks=masks, options=options):
            return F.scaled_dot_product_attention(*x, *map(torch.tensor, masks), **options)

        expect_as_torch(batch, ours, theirs, values, rng, options)
    batch.run(device)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    "settings", [{"activation": "gelu", "norm_first": True, "batch_first": True, "bias": False}, {}]
)
@pytest.mark.parametrize("where", ["numpy", pytest.param("cpu", marks=pytest.mark.sweep)])
def test_a_transformer_matches_pytorch(settings, where, rng):
    pair, batch = paired("Transformer", (WIDTH, HEADS, 2, 1, 7, 0.0), settings, rng), Batch()
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING, "memory_mask": FUTURE}
    ours, theirs = (
        called(module, tgt_mask=module.generate_square_subsequent_mask(QUERIES, dtype=dtype), **masks)
        for module, dtype in zip(pair, ("float64", torch.float64), strict=True)
    )
    values = [sequence(rng, n, WIDTH, ours.batch_first) for n in (KEYS, QUERIES)]
    expect_as_torch(batch, ours, theirs, values, rng, settings)
    batch.run(where)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_training_is_one_op_each_way_with_memory_linear_in_the_length(target):
    layer, x, padding = nn.MultiheadAttention(64, 2, 0.1), T.ftensor3(), T.matrix(dtype="bool")
    y, weights = layer(x, x, x, key_padding_mask=padding, is_causal=True)
    f = graphc.function([x, padding], graphc.grad(T.sin(y).sum(), layer.parameters()))
    short, long = (f.plan((n, 2, 64), (2, n), target=target) for n in (2048, 8192))
    ops = [op for step in short.walk() for op in step.ops]
    assert "Attention" in ops and "AttentionGrad" in ops and "Softmax" not in ops
    assert long.arena_bytes < 4.2 * short.arena_bytes and weights.ndim == 3


def test_dropout_falls_on_the_weights_that_mix_the_values(rng):
    layer, x = nn.MultiheadAttention(4, 1, 0.25, bias=False, dtype="float64"), rng.normal(size=(60, 4))
    y, weights = graphc.function([], list(layer(x, x, x)))()
    kept, state = layer.eval()(x, x, x)[1].eval() / 0.75, layer.state_dict()
    assert abs((weights == 0).mean() - 0.25) < 0.05
    assert_matches(weights, np.where(weights == 0, 0, kept))
    assert_matches(y, weights @ x @ state["in_proj_weight"][8:].T @ state["out_proj.weight"].T)


def test_the_copies_in_a_stack_have_their_own_weights_and_masks(rng):
    stack = pickle.loads(pickle.dumps(nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, 8), 2)))
    x = sequence(rng, KEYS).astype("float32")
    assert len(stack.parameters()) == 24
    assert not np.array_equal(*(layer(x).eval() for layer in stack.layers))
    assert np.array_equal(*(layer(x).eval() for layer in stack.eval().layers))


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda m, x: nn.MultiheadAttention(6, 4), "do not divide into 4 heads"),
        (lambda m, x: nn.TransformerEncoderLayer(6, 2, activation="swish"), "one of relu, gelu"),
        (lambda m, x: m(x, x[0], x[0]), "all have 3 dimensions"),
        (lambda m, x: m(x, x, x, attn_mask=np.zeros((KEYS, KEYS), int)), "must be bool or float"),
        (lambda m, x: m(x, x, x, key_padding_mask=PADDING[0]), "must have 2 dimensions"),
        (lambda m, x: m(x, x, x, key_padding_mask=PADDING.T)[0].eval(), "length"),
    ],
)
def test_misuse_is_an_error(use, complaint, rng):
    with pytest.raises((TypeError, ValueError), match=complaint):
        use(nn.MultiheadAttention(WIDTH, HEADS, dtype="float64"), sequence(rng, KEYS))
