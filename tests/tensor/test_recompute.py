"""`recompute`: the same values and gradients, from less memory."""

import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from tests.support import assert_matches


def training_step(wrap, device, depth=3):
    nn.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(16, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Dropout(0.3), nn.Linear(128, 16))
        for _ in range(depth)
    ]
    h = x = T.fmatrix("x")
    for block in blocks:
        h = h + wrap(block)(h)
    model, loss = nn.Sequential(*blocks), T.sqr(h).mean()
    return graphc.function(
        [x], loss, updates=graphc.optim.SGD(model.parameters(), 0.1).updates(loss), device=device
    ), model


def test_training_goes_the_same_way_with_the_same_draws_and_running_statistics(device, rng):
    (f, model), (oracle, exact) = (
        training_step(graphc.recompute, device),
        training_step(lambda block: block, "numpy"),
    )
    for x in rng.standard_normal((3, 20, 16), "float32"):
        assert_matches(f(x), oracle(x))
    for name, value in exact.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_memory_is_that_of_the_blocks_inputs_and_one_block(target):
    kept, again = (
        training_step(wrap, "cpu", 12)[0].plan((4096, 16), target=target).arena_bytes
        for wrap in (lambda block: block, graphc.recompute)
    )
    assert again < kept / 4


def derivatives(wrap):
    x, w = T.dvector("x"), T.dvector("w")
    outer = T.exp(w)

    def inner(a, pair, scale=1):
        hidden = T.tanh(a * outer + pair[0]) * scale
        return {"first": T.log(1 + T.exp(hidden * x)), "rest": (a, hidden, T.argmax(hidden), 7)}

    results = wrap(lambda a, scale: wrap(inner)(a, [T.sin(a), None], scale=scale))(x * 2, scale=w)
    same, hidden, _, seven = results["rest"]
    looped, _ = graphc.scan(wrap(lambda h: T.sin(h * outer)), outputs_info=hidden, n_steps=3)
    cost = (results["first"] * same).sum() * seven + looped.sum()
    first = graphc.grad(cost, [x, w])
    second = graphc.grad(sum(T.sqr(g).sum() for g in first), [x, w])
    return graphc.function([x, w], [cost, *first, *second, graphc.Rop(cost, x, w)], device="cpu")


def test_nests_closures_containers_loops_and_higher_derivatives(rng):
    values, f = rng.normal(size=(2, 5)) / 2, pickle.loads(pickle.dumps(derivatives(graphc.recompute)))
    for got, exact in zip(f(*values), derivatives(lambda fn: fn)(*values), strict=True):
        assert_matches(got, exact)


def test_the_gradient_of_something_inside():
    x, inside = T.dscalar(), []
    y = graphc.recompute(lambda a: T.sin(inside.append(a * 3) or inside[0]))(x)
    assert graphc.grad(y, inside[0]).eval({x: 1.0}) == pytest.approx(np.cos(3))


def test_it_needs_something_to_call():
    with pytest.raises(graphc.GraphTypeError, match="needs a function or a module"):
        graphc.recompute(T.dscalar())


def test_a_loops_step_keeps_only_its_state():
    x, block = T.fmatrix("x"), nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 16))

    def memory(step):
        cost = T.sqr(graphc.scan(step, outputs_info=x, n_steps=20)[0][-1]).sum()
        f = graphc.function([x], graphc.grad(cost, block.parameters()))
        return f.plan((4096, 16), target="cpu").arena_bytes

    assert memory(graphc.recompute(block)) < memory(block) / 5


def test_it_warns_if_nothing_can_be_saved():
    with pytest.warns(UserWarning, match="no argument is a variable"):
        graphc.recompute(lambda: T.exp(T.vector()))()
