"""CTC against warp-ctc's results, against PyTorch, and against adding up every path."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T
from graphc import nn
from tests.support import Batch, assert_matches
from tests.torch_oracle import torch

CASES = sorted(Path(__file__).parents[1].glob("reference/ctc/*.npz"))
assert len(CASES) == 10


def ctc_function(device, dtype="float32", blank=0):
    x, labels, lengths = T.tensor3("x", dtype), T.imatrix("labels"), T.ivector("lengths")
    costs = T.nnet.ctc_loss(x, labels, lengths, blank)
    return graphc.function([x, labels, lengths], [costs, T.grad(costs.sum(), x)], device=device)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_agrees_with_warp_ctc(device, path):
    case = np.load(path)
    f = ctc_function(device, blank=int(case["blank"]))
    costs, gradient = f(case["activations"], case["labels"], case["input_lengths"])
    assert not np.isnan(gradient).any()
    if path.stem == "inf_test":
        assert (costs >= 1e29).all()
        return
    np.testing.assert_allclose(costs, case["costs"], rtol=1e-5, equal_nan=False)
    np.testing.assert_allclose(gradient, case["grads"], rtol=0, atol=5e-4 if len(gradient) >= 400 else 1e-4)


def by_enumeration(logits, label, blank):
    """The cost and the gradient, from every path through the frames."""
    p = scipy.special.softmax(logits, 1)
    total, through = 0.0, np.zeros_like(p)
    for path in itertools.product(range(p.shape[1]), repeat=len(p)):
        if [symbol for symbol, _ in itertools.groupby(path) if symbol != blank] == label:
            cells = np.arange(len(p)), np.array(path, int)
            total += p[cells].prod()
            through[cells] += p[cells].prod()
    return (-np.log(total), p - through / total) if total else (np.inf, np.zeros_like(p))


@pytest.mark.sanitize
def test_agrees_with_the_sum_over_paths(device, rng):
    examples = [([0, 2, -1], 5), ([2, 2, 2], 5), ([2, 2, 2], 4), ([-1, -1, -1], 3)]
    examples += [([-1, 0, -1], 1), ([-1, -1, -1], 0), ([0, -1, -1], 0)]
    labels, lengths = (np.array(column, "int32") for column in zip(*examples, strict=True))
    logits = rng.normal(scale=2, size=(5, len(examples), 3))
    for b, length in enumerate(lengths):
        logits[length:, b] = np.nan  # frames past the end must play no part
    costs, gradient = ctc_function(device, "float64", blank=1)(logits, labels, lengths)
    for b, (label, length) in enumerate(examples):
        cost, slope = by_enumeration(logits[:length, b], [s for s in label if s >= 0], blank=1)
        assert_matches(costs[b, ...], cost, b)
        assert_matches(gradient[:, b], np.pad(slope, [(0, 5 - length), (0, 0)]), b)


def by_pytorch(logits, labels, lengths, blank):
    """The costs and the gradient of their sum, in float64. An impossible label has a zero gradient."""
    x, labels = torch.tensor(logits, dtype=torch.float64, requires_grad=True), torch.tensor(labels)
    arguments = (
        x.log_softmax(2),
        labels[labels >= 0],
        torch.tensor(lengths),
        (labels >= 0).sum(1),
        blank,
        "none",
    )
    torch.nn.functional.ctc_loss(*arguments, zero_infinity=True).sum().backward()
    return torch.nn.functional.ctc_loss(*arguments).detach().numpy(), x.grad.numpy()


def ragged_labels(rng, sizes, symbols, blank):
    labels = rng.choice(np.delete(np.arange(symbols), blank), (len(sizes), max(sizes)))
    return np.where(np.arange(max(sizes)) < np.array(sizes)[:, None], labels, -1).astype("int32")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_blank_with_ragged_empty_and_impossible_labels_agrees_with_pytorch(device, dtype, rng):
    batch, lengths = Batch(), np.array([20, 13, 20, 1, 6, 9], "int32")
    for blank in (0, 2, 5):
        labels = ragged_labels(rng, [8, 3, 0, 1, 7, 0], 6, blank)
        logits = rng.normal(scale=3, size=(20, 6, 6)).astype(dtype)
        costs, gradient = by_pytorch(logits, labels, lengths, blank)
        assert np.isinf(costs).tolist() == [False] * 4 + [True, False]
        x, *others = map(batch.input, (logits, labels, lengths))
        for zero_infinity in (False, True):
            got = T.nnet.ctc_loss(x, *others, blank, zero_infinity)
            expected = np.nan_to_num(costs, posinf=0) if zero_infinity else costs
            batch.expect(got, expected, blank)
            batch.expect(got.mean(), expected.mean(), blank)
            batch.expect(T.grad(got.mean(), x), gradient / 6, blank)
        per_symbol = np.maximum((labels >= 0).sum(1), 1)
        batch.expect(T.grad(nn.CTCLoss(blank)(x, *others), x), gradient / per_symbol[:, None] / 6, blank)
    batch.run(device)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_labels_past_warp_ctcs_limit_and_past_any_block_of_threads(device, dtype, rng):
    labels, lengths = ragged_labels(rng, [640, 1030], 40, 39), np.array([700, 1100], "int32")
    logits = rng.normal(size=(1100, 2, 40)).astype(dtype)
    results = ctc_function(device, dtype, 39)(logits, labels, lengths)
    for got, expected in zip(results, by_pytorch(logits, labels, lengths, 39), strict=True):
        assert np.isfinite(expected).all() and got.dtype == dtype
        assert_matches(got, expected, tolerance=1e-9 if dtype == "float64" else None)


def test_labels_frames_and_batches_of_size_zero(device, rng):
    f, logits = ctc_function(device, "float64"), rng.normal(size=(3, 2, 4))
    log_p = scipy.special.log_softmax(logits, 2)
    costs, gradient = f(logits, np.zeros((2, 0), "int32"), [3, 3])
    assert_matches(costs, -log_p[..., 0].sum(0))
    assert_matches(gradient, np.exp(log_p) - [1, 0, 0, 0])
    assert_matches(f(logits[:0], [[1], [-1]], [0, 0])[0], [np.inf, 0])
    costs, gradient = f(logits[:, :0], np.zeros((0, 2), "int32"), np.zeros(0, "int32"))
    assert costs.shape == (0,) and gradient.shape == (3, 0, 4)


def test_a_logit_of_minus_infinity_forbids_its_symbol_without_a_nan(device):
    logits = np.tile(np.array([0, 0, -np.inf], "float32"), (2, 2, 1))
    costs, gradient = ctc_function(device)(logits, [[1], [2]], [2, 2])
    assert_matches(costs, [-np.log(3 / 4), np.inf])
    assert_matches(gradient, [[[1 / 6, -1 / 6, 0], [0, 0, 0]]] * 2)


def test_a_very_unlikely_symbol_keeps_its_exact_cost(device):
    costs, gradient = ctc_function(device)(np.array([[[0, -2000]]], "float32"), [[1]], [1])
    assert_matches(costs, [2000])
    assert_matches(gradient, [[[1, -1]]])


@pytest.mark.parametrize("symbols", [7, 300])
def test_logits_from_mild_to_extreme_agree_with_pytorch(native, rng, symbols):
    """The CPU multiplies probabilities while they stay in range, and adds logarithms when they do not."""
    scales = np.array([1, 8, 20, 40, 70, 150, 1000])
    logits = (rng.normal(size=(60, len(scales), symbols)) * scales[:, None]).astype("float32")
    labels, lengths = ragged_labels(rng, [25] * len(scales), symbols, 0), np.full(len(scales), 60, "int32")
    costs, gradient = ctc_function(native)(logits, labels, lengths)
    expected_costs, expected_gradient = by_pytorch(logits, labels, lengths, 0)
    assert_matches(costs, expected_costs)
    for b, scale in enumerate(scales):  # a float32 logit of this size is itself no more exact
        assert_matches(gradient[:, b], expected_gradient[:, b], scale, tolerance=2e-6 * max(scale, 10))


@pytest.mark.parametrize(("target", "sweep_back"), [("cpu", "--t"), ("sm_90", "SWEEPS = 2")])
def test_the_gradient_is_left_out_when_nothing_uses_it(target, sweep_back):
    x, labels = T.ftensor3("x"), T.imatrix("labels")
    costs = T.nnet.ctc_loss(x, labels)
    alone, both = (
        graphc.function([x, labels], outputs).plan((9, 2, 4), (2, 3), target=target)
        for outputs in ([costs], [costs, T.grad(costs.mean(), x)])
    )
    assert len(alone.steps) == len(both.steps) == 1
    assert "gradient=False" in str(alone) and sweep_back not in alone.source and sweep_back in both.source


@pytest.mark.parametrize(("gap", "pairs", "stretch"), [(300, 3, 500), (40, 30, 500), (20, 100, 1000)])
def test_a_best_path_that_looks_hopeless_from_both_ends_is_not_lost(gap, pairs, stretch):
    labels = np.r_[1 + np.arange(pairs) % 2, 3].astype("int32")[None]
    logits = np.full((stretch + 2 * pairs + 1, 1, 4), -gap, "float32")
    logits[: stretch + pairs, 0] = (
        -10,
        -gap,
        -gap,
        0,
    )  # it sounds like the last symbol, and then the label comes
    logits[stretch + pairs + np.arange(pairs + 1), 0, labels[0]] = 0
    arguments = logits, labels, np.array([len(logits)], "int32")
    for got, expected in zip(ctc_function("cpu")(*arguments), by_pytorch(*arguments, 0), strict=True):
        assert_matches(got, expected)
