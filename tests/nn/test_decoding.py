"""CTC decoding against every path, against a plain beam search, and against the loss."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T
from graphc.nn import ctc_beam_search, ctc_greedy_decode


def collapsed(path, blank):
    return [symbol for symbol, _ in itertools.groupby(path) if symbol != blank]


def assert_ranks(found, chances):
    expected = sorted(chances.items(), key=lambda item: -item[1])
    assert [h.label for h in found] == [list(label) for label, _ in expected]
    np.testing.assert_allclose(
        [h.log_probability for h in found], np.log([p for _, p in expected]), atol=1e-11, equal_nan=False
    )


@pytest.mark.parametrize("blank", [0, 1, 2])
def test_greedy_decoding_collapses_the_likeliest_path(blank, rng):
    logits, lengths = rng.normal(size=(30, 4, 3)), [30, 0, 1, 17]
    paths = logits.argmax(2).T
    assert ctc_greedy_decode(logits, blank=blank) == [collapsed(path, blank) for path in paths]
    logits[17:, 1:] = np.nan
    expected = [collapsed(path[:n], blank) for path, n in zip(paths, lengths, strict=True)]
    assert ctc_greedy_decode(logits, lengths, blank) == expected


@pytest.mark.parametrize("blank", [0, 1, 3])
def test_a_wide_beam_ranks_every_label_by_the_sum_over_its_paths(blank, rng):
    logits, lengths = rng.normal(scale=2, size=(5, 4, 4)), [5, 3, 1, 0]
    logits[1, 0, 2], logits[3:, 1:] = -np.inf, np.nan
    for b, found in enumerate(ctc_beam_search(logits, lengths, blank, beam_width=400, n_best=400)):
        p, chances = scipy.special.softmax(logits[: lengths[b], b], 1), defaultdict(float)
        for path in itertools.product(range(4), repeat=len(p)):
            if chance := np.prod([frame[symbol] for frame, symbol in zip(p, path, strict=True)]):
                chances[tuple(collapsed(path, blank))] += chance
        assert_ranks(found, chances)


def plain_beam_search(p, blank, width):
    """Tries every symbol on every prefix. A value is the chance of ending in a blank, and of not."""
    beam = {(): (1.0, 0.0)}
    for frame in p:
        after = defaultdict(lambda: np.zeros(2))
        for prefix, (closed, opened) in beam.items():
            for symbol, chance in enumerate(frame):
                if symbol == blank:
                    after[prefix][0] += (closed + opened) * chance
                elif prefix[-1:] == (symbol,):
                    after[prefix][1] += opened * chance
                    after[*prefix, symbol][1] += closed * chance
                else:
                    after[*prefix, symbol][1] += (closed + opened) * chance
        beam = dict(sorted(after.items(), key=lambda item: -item[1].sum())[:width])
    return {prefix: sum(chances) for prefix, chances in beam.items()}


@pytest.mark.parametrize(("symbols", "width"), [(3, 4), (6, 1), (7, 2), (12, 5), (40, 3)])
def test_a_narrow_beam_loses_nothing_by_trying_only_the_likeliest_symbols(symbols, width, rng):
    logits = rng.normal(size=(25, 12, symbols)) + rng.normal(size=(12, symbols))
    for b, found in enumerate(ctc_beam_search(logits, blank=2, beam_width=width, n_best=width)):
        assert_ranks(found, plain_beam_search(scipy.special.softmax(logits[:, b], 1), 2, width))


@pytest.mark.parametrize(("frames", "symbols", "width"), [(6, 3, 128), (150, 5000, 32)])
def test_log_probabilities_are_bounded_by_the_loss_and_reach_it_in_a_wide_beam(frames, symbols, width, rng):
    logits = rng.normal(scale=4, size=(frames, 1, symbols))
    (found,) = ctc_beam_search(logits, beam_width=width, n_best=3)
    labels = np.array([h.label + [-1] * (frames - len(h.label)) for h in found])
    exact = -T.nnet.ctc_loss(logits.repeat(3, 1), labels).eval()
    scores = np.array([h.log_probability for h in found])
    assert (scores <= exact + 1e-9).all()
    if symbols == 3:
        np.testing.assert_allclose(scores, exact, atol=1e-11)
    else:
        assert scores[0] >= scipy.special.log_softmax(logits, 2).max(2).sum() - 1e-9


def test_the_likeliest_label_need_not_have_the_likeliest_path():
    logits = np.log([[[0.6, 0.4]]] * 2)
    assert ctc_greedy_decode(logits) == [[]]
    assert ctc_beam_search(logits) == [[([1], pytest.approx(np.log(0.64)))]]


def test_nothing_to_decode():
    assert ctc_greedy_decode(np.zeros((3, 0, 2)), []) == ctc_beam_search(np.zeros((3, 0, 2)), []) == []
    assert ctc_beam_search(np.zeros((3, 1, 1)), n_best=2) == [[([], 0)]]


@pytest.mark.parametrize("decode", [ctc_greedy_decode, ctc_beam_search])
def test_bad_arguments_are_named(decode):
    logits, spoilt = np.zeros((2, 4, 2, 3))
    spoilt[2, 1, 0] = np.nan
    for arguments, message in [
        ((logits[0],), r"\(frames, batch, symbols\)"),
        ((T.dtensor3(),), "not symbolic"),
        ((logits, [4, 5]), "example 1 has input length 5"),
        ((logits, [-1, 4]), "example 0 has input length -1"),
        ((logits, [4]), "batch of 2"),
        ((logits, [4.0, 4.0]), "must be integers"),
        ((logits, None, 3), "the blank is symbol 3"),
        ((spoilt,), "example 1 in frame 2 is nan"),
    ]:
        with pytest.raises(graphc.GraphError, match=message):
            decode(*arguments)


def test_a_beam_must_hold_the_results():
    with pytest.raises(ValueError, match="n_best is 3"):
        ctc_beam_search(np.zeros((1, 1, 2)), beam_width=2, n_best=3)
