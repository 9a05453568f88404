"""The less common outputs and costs of `nnet`."""

import numpy as np
from scipy.special import expit, log_softmax, softmax

import graphc.tensor as T
from tests.support import Batch


def test_softmaxes_and_their_costs(device, rng):
    batch, labels = Batch(), np.array([10, 3], "int32")
    features, *weights = (rng.normal(size=shape) for shape in [(2, 5), (5, 3), (3,), (3, 5, 4), (3, 4)])
    x, y, given = batch.input(features), batch.input(labels), list(map(batch.input, weights))
    logits = features @ weights[0] + weights[1]
    within = softmax(np.einsum("bf,cfo->bco", features, weights[2]) + weights[3], 2)
    joint = (softmax(logits, 1)[:, :, None] * within).reshape(2, 12)
    batch.expect(T.nnet.h_softmax(x, 2, 11, 3, 4, *given), joint[:, :11])
    batch.expect(T.nnet.h_softmax(x, 2, 11, 3, 4, *given, y), joint[[0, 1], labels])
    batch.expect(T.nnet.softmax_graph(given[2]), softmax(weights[2], -1))

    huge = 1e4 * logits  # where the labels' probabilities underflow
    cost, p, best = T.nnet.crossentropy_softmax_argmax_1hot_with_bias(
        1e4 * x.dot(given[0]), 1e4 * given[1], batch.input(huge.argmin(1))
    )
    batch.expect(cost, -log_softmax(huge, 1).min(1))
    batch.expect(p, softmax(huge, 1))
    batch.expect(best, huge.argmax(1))

    line = np.append(np.linspace(-9, 9, 73), np.nan)
    batch.expect(T.nnet.ultra_fast_sigmoid(batch.input(line)), expit(line), tolerance=0.03)
    # Two frames of even odds spell one symbol in three of four ways.
    batch.expect(T.nnet.ctc.ctc(batch.input(np.zeros((2, 1, 2))), [[1]], [2]), [-np.log(3 / 4)])
    batch.run(device)


def test_the_confusion_matrix_counts_pairs_of_labels(device):
    batch = Batch()
    counts, order = T.nnet.confusion_matrix(batch.input([7, 0, 7, 7, 0]), batch.input([0, 0, 7, 7, 3]))
    batch.expect(order, [0, 3, 7])
    batch.expect(counts, [[1, 1, 0], [0, 0, 0], [1, 0, 2]])
    batch.expect(T.nnet.prepend_1_to_each_row(counts[::2]), [[1, 1, 1, 0], [1, 1, 0, 2]])
    batch.run(device)
