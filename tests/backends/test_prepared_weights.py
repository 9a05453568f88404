"""Weights that a function only reads are packed once, and again after every kind of write."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.runtime.cuda.spares import Spares
from tests import gpusim
from tests.support import assert_matches


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def native(request):
    """OpenCL reads weights where they lie."""
    return request.param


@pytest.fixture
def layer(native, rng):
    """x @ w.T, in sizes that a GPU has to stage, and a check against the weights as they now are."""
    x, w = T.fmatrix("x"), graphc.shared(rng.normal(size=(71, 67)).astype("float32"), "w")
    f = graphc.function([x], x.dot(w.T), device=native)

    def check(rows=64):
        value = rng.normal(size=(rows, 67)).astype("float32")
        for _ in range(2):
            assert_matches(f(value), value.astype("float64") @ w.get_value().T, tolerance=1e-4)

    check()
    ((program, _),) = f.maker.region.segments[0].programs._loaded
    assert program.prepared_bytes >= w.get_value().nbytes
    return w, check


def test_set_value_and_other_functions_updates_are_seen(layer, native, rng):
    w, check = layer
    w.set_value(2 * w.get_value())
    check()
    for device in dict.fromkeys(["cpu", native, "numpy"]):
        train = graphc.function([], updates={w: w + np.float32(1)}, device=device)
        for _ in range(4):  # in place on the CPU; on a GPU, in two places by turns
            train()
            check()
    w.zero()
    check()


def test_a_borrowed_array_may_change_for_as_long_as_it_is_held(layer):
    w, check = layer
    held = w.get_value(borrow=True)
    check()
    held += 1
    check()
    row = held[3]
    del held
    check()
    row *= 2
    del row
    check()
    w.set_value(held := np.ones((71, 67), "float32"), borrow=True)
    check()
    held[0] = 5
    check()
    pickle.dumps(w)
    check()


def test_programs_for_other_shapes_and_other_threads_pack_for_themselves(layer):
    _, check = layer
    for rows in (65, 64, 1, 64, 70):
        check(rows)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [64, 65, 66] * 2))


@pytest.mark.simulated
def test_a_gpu_stages_unchanged_weights_only_once(rng):
    x, w = T.fmatrix("x"), graphc.shared(rng.normal(size=(71, 67)).astype("float32"))
    f, value = graphc.function([x], x.dot(w.T), device="cuda"), np.ones((64, 67), "float32")

    def kernels():
        before = gpusim.counters()
        f(value)
        return (gpusim.counters() - before).kernels

    first, *later = (kernels() for _ in range(4))
    w.set_value(w.get_value() + 1)
    assert later == [first - 1] * 3 and kernels() == first


@pytest.mark.cuda
def test_state_on_a_gpu_is_not_written_over_while_anyone_may_read_it():
    w = graphc.shared(np.zeros(4, "float32"))
    step = graphc.function([], updates={w: w + np.float32(1)}, device="cuda")

    @graphc.extend.as_op([T.fvector], [T.fvector])
    def three_steps(x):
        step(), step(), step()
        return x

    x = T.fvector("x")
    read_late = graphc.function([x], three_steps(x) + w, device="cuda")
    step(), step(), step()
    assert read_late(np.zeros(4, "float32"))[0] == 3
    borrowed = w.get_value(borrow=True)
    for count in range(7, 11):
        step()
        assert (w.get_value()[0], borrowed[0]) == (count, 6)


@pytest.mark.cuda
def test_an_interrupt_just_before_the_commit_leaves_the_state_out_of_the_spares(monkeypatch):
    w = graphc.shared(start := np.arange(3000, dtype="float32"))
    f, renew = graphc.function([], updates={w: w[::-1] + np.float32(1)}, device="cuda"), Spares.renew

    def interrupted(*arguments):
        renew(*arguments)
        raise KeyboardInterrupt

    f(), f(), f(), f()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Spares, "renew", interrupted)
        f()
    f()
    assert_matches(w.get_value(), start[::-1] + 5)


def test_transformed_filters_and_batch_norms_scale_follow_their_weights(rng):
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)).eval(), T.ftensor4()
    f, oracle = (graphc.function([x], model(x), device=device) for device in ("cpu", "numpy"))
    value = rng.standard_normal((1, 64, 48, 48), "float32")
    for variable in [None, *model.state().values()]:
        if variable is not None and variable.ndim:
            variable.set_value(variable.get_value() * np.float32(1.5) + np.float32(0.01))
        assert_matches(f(value), oracle(value), tolerance=1e-4)
    assert any("Winograd" in step.method for step in f.latest_plan().steps)
