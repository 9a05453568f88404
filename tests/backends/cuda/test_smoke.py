"""The first thing to run on a GPU. It needs no optional package."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.support import assert_matches


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:graphc cannot record")
def test_a_classifier_trains_as_on_numpy_launched_recorded_and_replayed(rng):
    start, losses, weights = rng.normal(size=(20, 5)).astype("float32"), {}, {}
    batch = rng.normal(size=(33, 20)).astype("float32"), rng.integers(5, size=33)
    for device in ("cuda", "numpy"):
        x, labels, w = T.fmatrix("x"), T.lvector("labels"), graphc.shared(start)
        loss = T.nnet.categorical_crossentropy(T.nnet.softmax(T.tanh(x).dot(w)), labels).mean()
        step = graphc.function([x, labels], loss, updates={w: w - graphc.grad(loss, w)}, device=device)
        losses[device], weights[device] = np.array([step(*batch) for _ in range(6)]), w.get_value()
    assert losses["cuda"][-1] < losses["cuda"][0]
    assert_matches(losses["cuda"], losses["numpy"])
    assert_matches(weights["cuda"], weights["numpy"])
