"""Attention as one op: where it is found, its values and gradients against PyTorch, and its memory."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.plan.methods import query_blocks
from tests.support import assert_matches
from tests.torch_oracle import torch


def softmax(library, x):
    return T.nnet.softmax(x, -1) if library is T else x.softmax(-1)


def by_hand(library, x):
    top = x.max(-1, keepdims=True) if library is T else x.amax(-1, keepdims=True)
    return (scaled := library.exp(x - top)) / scaled.sum(-1, keepdims=True)


def flattened(library, x):
    rows = x.reshape((-1, x.shape[-1]))
    return (T.nnet.softmax(rows) if library is T else rows.softmax(-1)).reshape(x.shape)


def number(library, x, value):
    return np.array(value, x.dtype) if library is T else value


def causal(library, s, fill=-np.inf):
    rows, columns = library.arange(s.shape[-2]), library.arange(s.shape[-1])
    return library.where(columns[None, :] <= rows[:, None], s, number(library, s, fill))


# From the scores, a bias for each query and key, and a mark for each example's keys, to the weights.
FORMS = {
    "plain": lambda L, s, bias, real: softmax(L, s),
    "scaled": lambda L, s, bias, real: softmax(L, s / 3),
    "causal": lambda L, s, bias, real: softmax(L, causal(L, s * number(L, s, 0.25))),
    "finite fill": lambda L, s, bias, real: softmax(L, causal(L, s, -1e9) / 2),
    "padding": lambda L, s, bias, real: softmax(
        L, L.where(~real[:, None, None, :], number(L, s, -np.inf), s)
    ),
    "additive": lambda L, s, bias, real: softmax(L, causal(L, 0 * bias) + bias - s / 4),
    "dropped": lambda L, s, bias, real: L.where(bias > 0, softmax(L, s / 3) * (bias < 1), 0) / 2,
    "by hand": lambda L, s, bias, real: by_hand(L, s / 3),
    "by rows": lambda L, s, bias, real: softmax(L, s * bias[:, 0][:, None] / 4),
    "flattened": lambda L, s, bias, real: flattened(L, s / 3),
}


def arguments(rng, dtype, queries, keys, width=8, mixed=5, heads=3, groups=3):
    shapes = (2, heads, queries, width), (2, groups, keys, width), (2, groups, keys, mixed), (queries, keys)
    real = np.arange(keys) < np.array([[keys], [1 + keys // 5]])
    return [*(rng.normal(size=shape).astype(dtype) for shape in shapes), real]


def attend(library, form, q, k, v, bias, real, repeats=1):
    if repeats > 1:
        k, v = (x.repeat(repeats, 1) if library is T else x.repeat_interleave(repeats, 1) for x in (k, v))
    return FORMS[form](library, q @ k.swapaxes(-1, -2), bias, real) @ v


def variables(values):
    return [T.TensorType(x.dtype, [False] * x.ndim)() for x in values]


def compiled(form, values, device, wanted=3, repeats=1):
    y = attend(T, form, *(inputs := variables(values)), repeats)
    outputs = [y, *graphc.grad(T.sin(y).sum(), inputs[:wanted])]
    return graphc.function(inputs, outputs, on_unused_input="ignore", device=device)


def expected(form, values, wanted=3, repeats=1):
    inputs = [
        torch.tensor(x) if x.dtype == bool else torch.tensor(x).double().requires_grad_() for x in values
    ]
    y = attend(torch, form, *inputs, repeats)
    return [x.detach().numpy() for x in (y, *torch.autograd.grad(y.sin().sum(), inputs[:wanted]))]


def check(f, form, values, **options):
    for got, exact in zip(f(*values), expected(form, values, **options), strict=True):
        assert_matches(got, exact.astype(got.dtype), form)


def ops_of(plan):
    return [op for step in plan.walk() for op in step.ops]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_op_each_way_and_agrees_with_pytorch(device, form, rng):
    values = arguments(rng, "float32", 70, 205)
    check(f := compiled(form, values, device), form, values)
    ops = ops_of(f.latest_plan())
    assert (ops.count("Attention"), ops.count("AttentionGrad")) == (1, 1)
    assert not {"MatMul", "Softmax"} & set(ops)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lengths_that_vary_and_heads_of_any_width(native, dtype, rng):
    f = compiled("causal", arguments(rng, dtype, 2, 2), native)
    for sizes in ((64, 64), (131, 97), (3, 100), (65, 1), (1, 7), (0, 4), (70, 0), (66, 50, 70, 33)):
        check(f, "causal", arguments(rng, dtype, *sizes))


def test_blocks_of_queries_that_do_not_come_out_even(native, rng, monkeypatch):
    monkeypatch.setattr(query_blocks, "_QUERIES", 4)
    for form in ("additive", "dropped"):
        values = arguments(rng, "float32", 11, 9)
        check(compiled(form, values, native), form, values)


def test_grouped_heads(device, rng):
    values = arguments(rng, "float32", 66, 20, heads=4, groups=2)
    check(f := compiled("causal", values, device, repeats=2), "causal", values, repeats=2)
    assert "Softmax" not in ops_of(f.latest_plan())


def test_a_learnt_bias_gets_its_gradient(device, rng):
    values = arguments(rng, "float32", 9, 9)
    check(f := compiled("additive", values, device, wanted=4), "additive", values, wanted=4)
    assert "Attention" not in ops_of(f.latest_plan())  # the scores are there anyway


def test_second_derivatives(rng):
    def twice(library, grad, inputs):
        y = attend(library, "causal", *inputs)
        return grad(sum((g * g).sum() for g in grad(library.sin(y).sum(), inputs[:3])), inputs[:3])

    inputs = variables(values := arguments(rng, "float64", 6, 6))
    f = graphc.function(inputs, twice(T, graphc.grad, inputs), on_unused_input="ignore", device="cpu")
    tensors = [torch.tensor(x, requires_grad=x.dtype != bool) for x in values]
    exact = twice(torch, lambda y, xs: torch.autograd.grad(y, xs, create_graph=True), tensors)
    for got, wanted in zip(f(*values), exact, strict=True):
        assert_matches(got, wanted.detach().numpy())


def test_dropout_draws_the_same_mask_both_ways(native, rng):
    def dropped(x):
        nn.manual_seed(0)
        return nn.Dropout(0.4)(x)

    q, k, v = inputs = variables(values := arguments(rng, "float32", 67, 30)[:3])
    y = dropped(softmax(T, q @ k.swapaxes(-1, -2))) @ v
    f = graphc.function(inputs, [y, *graphc.grad(T.sin(y).sum(), inputs)], device=native)
    mask = torch.tensor(graphc.function([q], dropped(q), device="numpy")(np.ones((2, 3, 67, 30), "float32")))
    q, k, v = tensors = [torch.tensor(x).double().requires_grad_() for x in values]
    y = (softmax(torch, q @ k.mT) * mask) @ v
    for got, exact in zip(f(*values), (y, *torch.autograd.grad(y.sin().sum(), tensors)), strict=True):
        assert_matches(got, exact.detach().float().numpy())
    assert "Softmax" not in ops_of(f.latest_plan())


@pytest.mark.parametrize("queries", [5, 70])
def test_padding_that_is_not_finite_leaves_the_gradients_finite(native, queries, rng):
    """Padded queries see no key, so their rows are NaN until they are switched away."""
    q, k, v, _, real = inputs = variables(values := arguments(rng, "float32", queries, queries))
    rows, columns, nothing = real[:, None, :, None], real[:, None, None, :], np.float32(-np.inf)
    scores = T.where(rows, T.where(columns, q @ k.swapaxes(-1, -2), nothing), nothing)
    y = T.where(rows, T.nnet.softmax(scores, -1) @ v, 0)
    f = graphc.function(
        inputs, graphc.grad(T.sin(y).sum(), [q, k, v]), on_unused_input="ignore", device=native
    )
    count = values[4][1].sum()
    short = expected("plain", [x[1:, :, :count] for x in values[:3]] + values[3:])[1:]
    values[0][1, :, count:] = values[1][1, :, count:] = np.nan
    for got, exact in zip(f(*values), short, strict=True):
        assert_matches(got[1:, :, :count], exact.astype("float32"))
        assert not got[1, :, count:].any()


@pytest.mark.parametrize("queries", [5, 70])
def test_a_nan_that_counts_is_kept_and_a_row_with_no_key_is_nan(native, queries, rng):
    values = arguments(rng, "float32", queries, 120)
    values[0][0, 0, 1, 0], values[4][1] = np.nan, False
    y = compiled("padding", values, native)(*values)[0]
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected("padding", values)[0]))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_memory_grows_with_the_length_and_not_its_square(target):
    q, k, v = inputs = T.ftensor4s("qkv")
    y = nn.Dropout(0.1)(softmax(T, causal(T, q @ k.swapaxes(-1, -2) / 8))) @ v
    f = graphc.function(inputs, graphc.grad(T.sin(y).sum(), inputs))
    short, long = (f.plan(*[(2, 4, length, 64)] * 3, target=target).arena_bytes for length in (2048, 8192))
    assert long < 4.2 * short and long < 2 * 4 * 8192**2 * 4 / 6


def test_weights_that_are_returned_keep_their_own_steps(rng):
    x = T.fmatrix()
    weights = T.nnet.softmax(x @ x.T)
    assert "Attention" not in ops_of(graphc.function([x], [weights, weights @ x]).plan((4, 4), target="cpu"))


def test_an_infinite_gradient_stays_so_where_blocks_of_queries_overlap(native, rng):
    q, k, v, g = inputs = T.fmatrices(4)
    slope = T.grad(None, v, known_grads={T.nnet.softmax(q @ k.T) @ v: g})
    values = [rng.standard_normal((67, 3), "float32") for _ in inputs]
    values[3][60, 1] = np.inf
    got = graphc.function(inputs, slope, device=native)(*values)
    assert np.isposinf(got[:, 1]).all() and np.isfinite(got[:, ::2]).all()


def test_a_row_with_no_key_is_zero_if_all_its_weights_are_switched_off(native, rng):
    q, k, v, bias, _ = inputs = variables(values := arguments(rng, "float32", 70, 120))
    weights = T.where(bias > 0, softmax(T, T.where(bias > 0, q @ k.swapaxes(-1, -2), -np.inf)), 0)
    outputs = [y := weights @ v, *graphc.grad(T.sin(y).sum(), [q, k, v])]
    f = graphc.function(inputs, outputs, on_unused_input="ignore", device=native)
    values[3][[0, 69]] = -1
    tensors = [torch.tensor(x).double().requires_grad_() for x in values[:3]]
    seen = torch.tensor(values[3] > 0)
    exact = ((tensors[0] @ tensors[1].mT).masked_fill(~seen, -1e9).softmax(-1) * seen) @ tensors[2]
    for got, own in zip(f(*values), [exact, *torch.autograd.grad(exact.sin().sum(), tensors)], strict=True):
        assert_matches(got, own.detach().float().numpy())
    values[0][0, 0, 5, 0] = np.nan
    assert np.isnan(f(*values)[0]).any(-1).nonzero()[-1].tolist() == [5]
    assert "Attention" in ops_of(f.latest_plan())


@pytest.mark.parametrize("narrowed", [False, True])
@pytest.mark.parametrize("wanted", [3, 4])
def test_scores_that_a_number_has_made_float64(native, narrowed, wanted, rng):
    q, k, v, bias, _ = inputs = variables(values := arguments(rng, "float32", 70, 90))
    weights = softmax(T, causal(T, 0 * bias) + bias - q @ k.swapaxes(-1, -2) / np.sqrt(16))
    y = (weights.astype("float32") if narrowed else weights) @ v
    assert (weights.dtype, y.dtype) == ("float64", "float32" if narrowed else "float64")
    outputs = [y, *graphc.grad(T.sin(y).sum(), inputs[:wanted])]
    f = graphc.function(inputs, outputs, on_unused_input="ignore", device=native)
    for got, exact in zip(f(*values), expected("additive", values, wanted), strict=True):
        assert_matches(got.astype("float32"), exact.astype("float32"))
    assert ("AttentionGrad" in ops_of(f.latest_plan())) == (wanted == 3)


def test_a_learnt_scale_gets_its_gradient_without_the_scores(native, rng):
    values = arguments(rng, "float32", 70, 90)
    check(f := compiled("by rows", values, native, wanted=4), "by rows", values, wanted=4)
    assert "AttentionGrad" in ops_of(f.latest_plan())


def test_heads_that_are_grouped_by_broadcasting(native, rng):
    q, k, v, *_ = inputs = variables(values := arguments(rng, "float32", 70, 90, heads=6, groups=2))
    grouped = q.reshape((q.shape[0], 2, 3, q.shape[2], q.shape[3]))
    y = (softmax(T, grouped @ k[:, :, None].swapaxes(-1, -2)) @ v[:, :, None]).reshape((2, 6, 70, 5))
    outputs = [y, *graphc.grad(T.sin(y).sum(), inputs[:3])]
    check(
        f := graphc.function(inputs, outputs, on_unused_input="ignore", device=native),
        "plain",
        values,
        repeats=3,
    )
    assert "AttentionGrad" in ops_of(f.latest_plan())
