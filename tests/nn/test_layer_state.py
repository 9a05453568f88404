"""Dropout's masks and batch norm's statistics, through copies, loops and summaries."""

import copy
import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from tests.support import assert_matches
from tests.torch_oracle import torch


def distinct(masks):
    return len({mask.tobytes() for mask in masks}) == len(masks)


def test_copies_of_dropout_draw_their_own_masks_and_a_pickle_the_same():
    def masks():
        nn.manual_seed(0)
        layer, x = nn.Sequential(nn.Dropout()), T.dvector()
        layers = [layer, copy.deepcopy(layer), copy.deepcopy(layer), copy.copy(layer)]
        layers += [copy.deepcopy(layers[1]), pickle.loads(pickle.dumps(layer))]
        return graphc.function([x], [each(x) for each in layers])(np.ones(64))

    *own, pickled = first = masks()
    assert distinct(own) and np.array_equal(pickled, own[0]) and np.array_equal(first, masks())


def test_a_summary_leaves_the_random_state_alone():
    def result(summarised):
        nn.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 40), nn.Dropout()), T.fmatrix()
        if summarised:
            nn.summary(model, (2, 4))
        return graphc.function([x], model(x))(np.ones((2, 4), "float32")), list(model.random_state().state())

    np.testing.assert_equal(result(True), result(False))


LOOPS = {
    "scan": lambda drop, x: graphc.scan(drop, x)[0],
    "two outputs": lambda drop, x: T.add(*graphc.scan(lambda row: [drop(row), 0 * row], x)[0]),
    "an invariant": lambda drop, x: graphc.scan(lambda: drop(x[0]), n_steps=6)[0],
    "nested": lambda drop, x: graphc.map(lambda rows: graphc.map(drop, rows)[0], x.reshape((2, 3, 64)))[0],
    "nested invariant": lambda drop, x: graphc.scan(lambda: graphc.map(drop, x[:3])[0], n_steps=2)[0],
    "a gradient": lambda drop, x: T.grad(graphc.scan(drop, x)[0].sum(), x),
    "a fold": lambda drop, x: graphc.foldl(lambda row, rest: T.join(0, rest[1:], [drop(row)]), x, x)[0],
}


@pytest.mark.parametrize("name", LOOPS)
def test_dropout_in_a_loop_never_repeats_a_mask(name):
    x = T.dmatrix()
    f = graphc.function([x], LOOPS[name](nn.Dropout(), x).reshape((6, 64)))
    assert distinct([row for _ in range(3) for row in f(np.ones((6, 64)))])


def test_a_loops_updates_may_be_given_or_not(device):
    def calls(given):
        nn.manual_seed(0)
        x = T.dmatrix()
        rows, updates = graphc.scan(nn.Dropout(), x)
        f = graphc.function([x], rows, updates=updates if given else None, device=device)
        return [f(np.ones((3, 16))) for _ in range(2)]

    np.testing.assert_array_equal(calls(True), calls(False))


def test_dropout_before_a_loop_is_drawn_once():
    x = T.dvector()
    dropped = nn.Dropout()(x)
    rows, updates = graphc.scan(lambda: dropped + 0, n_steps=4)
    f = graphc.function([x], [dropped, rows, T.grad(rows.sum(), x)], updates=updates)
    results = [f(np.ones(64)) for _ in range(3)]
    for mask, seen, slope in results:
        assert (seen == mask).all() and (slope == 4 * mask).all()
    assert distinct([mask for mask, _, _ in results])


def _after_eval(norm, x, loop):
    frozen = norm.eval()(x)
    norm.train()
    return [norm(x), norm(frozen * 2)]


def _after_eval_in_a_loop(norm, x, loop):
    frozen = norm.eval()(x)
    norm.train()
    return [norm(x), *loop(lambda part: [norm(part), part], frozen.reshape((2, 3, 2)))]


def _two_outputs(norm, x, loop):
    return loop(lambda part: [(y := norm(part)), y * 2], x.reshape((2, 3, 2)))


@pytest.mark.parametrize("passes", [_after_eval, _after_eval_in_a_loop, _two_outputs])
def test_running_statistics_move_as_pytorchs_do(rng, passes):
    ours, theirs = nn.BatchNorm1d(2, momentum=0.5), torch.nn.BatchNorm1d(2, momentum=0.5)
    x = T.fmatrix()
    f = graphc.function([x], passes(ours, x, lambda step, parts: graphc.map(step, parts)[0]))
    for _ in range(2):
        value = rng.normal(10, 3, (6, 2)).astype("float32")
        f(value), passes(theirs, torch.tensor(value), lambda step, parts: list(map(step, parts)))
        assert_matches(ours.running_mean.get_value(), theirs.running_mean.numpy())
        assert_matches(ours.running_var.get_value(), theirs.running_var.numpy())
