"""Pickles and deep copies of objects that refer to each other, starting from any of them."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from tests.support import assert_matches

any_way = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def tangle():
    """Each part leads back to the whole."""
    all_ = SimpleNamespace(x=T.fmatrix("x"), calls=graphc.shared(0), stream=T.random.RandomStreams(1))
    all_.model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.2))
    all_.weight, all_.optimiser = all_.model.parameters()[0], optim.SGD(all_.model.parameters(), 0.1, 0.9)

    def step(row, total):
        all_.inner = total
        return T.tanh(total + row)

    all_.rows, _ = graphc.scan(step, all_.model(all_.x), T.zeros((2,), "float32"))
    all_.noise = all_.stream.uniform((), dtype="float32")
    all_.loss = all_.rows.sum() * all_.noise + all_.calls.astype("float32")
    all_.calls.default_update = all_.calls + 1
    all_.updates = all_.optimiser.updates(all_.loss)
    all_.train = graphc.function([all_.x], all_.loss, updates=all_.updates)
    for variable in (all_.x, all_.calls, all_.weight, all_.inner, all_.rows, all_.noise, all_.loss):
        variable.tag.whole, variable.tag.keyed = all_, ({variable: all_.train}, {variable, all_.x})
    all_.model.whole = all_.optimiser.whole = all_.stream.whole = all_
    return all_


def whole_of(part):
    if isinstance(part, graphc.Function):
        part = part.maker.inputs[0].variable
    elif isinstance(part, dict):
        part = list(part)[1]
    return getattr(part, "tag", part).whole


@any_way
def test_a_cycle_is_copied_from_any_of_its_parts(duplicate, rng):
    original, data = tangle(), rng.normal(size=(3, 2)).astype("float32")
    original.train(data)
    original.updates = {original.calls: 0, original.weight: original.updates}
    twins = {name: duplicate(part) for name, part in vars(original).items()}
    losses = [original.train(data) for _ in range(2)]
    for name, part in twins.items():
        twin = whole_of(part)
        assert getattr(twin, name) is part and twin.weight.tag.keyed[0][twin.weight] is twin.train
        assert [twin.train(data) for _ in range(2)] == losses, name
        assert_matches(twin.weight.get_value(), original.weight.get_value(), name)
    assert original.calls.get_value() == 3


@any_way
@pytest.mark.parametrize("start", ["leaf", "output", "function"])
def test_a_cycle_through_a_deep_graph_needs_no_recursion(duplicate, start):
    w = y = graphc.shared(np.ones(2))
    for step in range(300):
        y = y[::-1] + w
        w.default_update = y if step == 200 else w.default_update
    w.tag.f = y.tag.f = f = graphc.function([], y)
    twin = duplicate({"leaf": w, "output": y, "function": f}[start])
    g = twin if start == "function" else twin.tag.f
    assert [g()[0], g()[0]] == [301, 301 * 202]


@any_way
def test_hundreds_of_weights_may_each_refer_to_their_gradient(duplicate):
    weights, y = [graphc.shared(1.0) for _ in range(200)], T.constant(2.0)
    for w in weights:
        y = y * w
    for w, slope in zip(weights, T.grad(y, weights), strict=True):
        w.tag.slope = slope
    for first in (duplicate((y, weights[0]))[1], duplicate(weights[0])):
        assert first.tag.slope.eval() == 2


def test_a_loaded_function_has_the_settings_of_the_time_of_loading(monkeypatch):
    x = T.dvector("x")
    f = pickle.loads(pickle.dumps(graphc.function([x], T.log(x), name="logarithm")))
    monkeypatch.setattr(graphc.config, "device", "cpu")
    monkeypatch.setattr(graphc.config, "mode", "nan_guard")
    assert np.isnan(copy.copy(f).copy(mode=graphc.Mode())([-1])) and np.isnan(f([-1]))
    assert (type(f), f.name, f.device) == (graphc.Function, "logarithm", "numpy")
