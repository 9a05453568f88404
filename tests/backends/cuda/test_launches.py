"""A plan's launches and traffic: against the simulator's counters, and for whole networks."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.nn import models
from tests import gpusim
from tests.gpu_support import normal


def training_step(model, ndim, **options):
    x, labels = T.TensorType("float32", [False] * ndim)(), T.lvector()
    loss = nn.CrossEntropyLoss()(model(x), labels)
    updates = graphc.optim.SGD(model.parameters(), 0.01).updates(loss)
    return graphc.function([x, labels], loss, updates=updates, **options)


class LastOutput(nn.Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0][-1]


def counted(f, *values):
    """Of a call in steady state: its kernels, and the distinct bytes that each read and wrote."""
    f(*values)
    before = gpusim.counters()
    with gpusim.profile() as kernels:
        f(*values)
    return (gpusim.counters() - before).kernels, sum(k.bytes_read + k.bytes_written for k in kernels.values())


@pytest.mark.simulated
def test_the_counts_are_exact_where_kernels_touch_whole_buffers(rng):
    x, w = T.ftensor3(), T.fmatrix()
    states, _ = graphc.scan(lambda row: T.nnet.softmax(T.tanh(w) + row).dot(w.T).max(0), x)
    f = graphc.function([x, w], [states, x.astype("bfloat16").sum(2)], device="cuda")
    values = normal(rng, (7, 16, 32), (16, 32))
    plan = f.plan(*values)
    assert (plan.launches, plan.traffic) == counted(f, *values)
    assert f"A call: {plan.launches} launches, {plan.traffic / 1000:.1f} kB read and written" in str(plan)


@pytest.mark.simulated
@pytest.mark.parametrize("precision", ["tf32", "mixed_bfloat16"])
def test_a_training_step_is_as_its_plan_says(rng, precision):
    layers = [nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1)]
    model = nn.Sequential(*layers, nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 64, 8))
    f, (x,) = training_step(model, 4, device="cuda", precision=precision), normal(rng, (8, 8, 16, 16))
    launches, traffic = counted(f, x, np.arange(8))
    assert f.latest_plan().launches == launches
    assert f.latest_plan().traffic == pytest.approx(traffic, rel=0.02)


@pytest.mark.parametrize(("precision", "traffic"), [("tf32", 20e9), ("mixed_bfloat16", 11e9)])
def test_resnet_18(precision, traffic):
    plan = training_step(models.ResNet18(), 4, precision=precision).plan(
        (128, 3, 224, 224), (128,), target="sm_90"
    )
    assert plan.launches <= 220 and plan.traffic <= traffic


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_a_recurrent_step_is_one_launch_each_way(layer, precision):
    f = training_step(nn.Sequential(LastOutput(layer(128, 128)), nn.Linear(128, 10)), 3, precision=precision)
    short, long = (f.plan((steps, 32, 128), (32,), target="sm_90").launches for steps in (50, 60))
    assert long - short == 20 and (short <= 130 or layer is not nn.LSTM)


def test_a_plan_says_when_a_lower_precision_would_use_tensor_cores():
    x = T.fmatrix()
    for precision, target, is_told in [
        ("float32", "sm_90", True),
        ("tf32", "sm_90", False),
        ("float32", "sm_75", False),
        ("float32", "cpu", False),
    ]:
        plan = graphc.function([x], x.dot(x), precision=precision).plan((512, 512), target=target)
        assert ("tensor cores" in str(plan)) == is_told


@pytest.mark.simulated
def test_so_does_a_profile(rng):
    x = T.fmatrix()
    (f := graphc.function([x], x.dot(x), device="cuda", profile=True))(*normal(rng, (64, 64)))
    assert 'precision="tf32"' in str(f.profile)


def test_work_is_cut_for_the_cards_processors():
    x = T.fmatrix()
    f = graphc.function([x], x.T.dot(x))
    small, large = (f.plan((2**20, 64), target=target).traffic - 2**28 for target in ("sm_75", "sm_90"))
    assert large / small == pytest.approx(132 / 40, rel=0.01)  # the parts of the split sum
