"""Parameter groups and schedules of the learning rate, against PyTorch."""

import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from graphc.optim import lr_scheduler
from tests.support import assert_matches
from tests.torch_oracle import torch

START = np.array([[0.5, -1.0], [2.0, 0.3], [1.0, 1.5]])
METRICS = [3, 2, 2, 2.5, 1.99, 2, 2, np.nan, 1, 1, 1, 1]

# The optimiser's settings, and the second group's.
GROUPS = {
    "SGD": ({"weight_decay": 0.1}, {"lr": 0.3, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0}),
    "AdamW": ({}, {"lr": 0.02, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.5, "name": "head"}),
    "RMSprop": ({"momentum": 0.3}, {"lr": 0.01, "centered": True, "alpha": 0.7, "momentum": 0}),
}

# From either library's `lr_scheduler` and an optimiser, to the schedules that step together.
SCHEDULES = {
    "step": lambda S, o: [S.StepLR(o, 3, 0.5)],
    "multi-step": lambda S, o: [S.MultiStepLR(o, [0, 2, 7, 7])],
    "two at once": lambda S, o: [S.ExponentialLR(o, 0.9), S.LinearLR(o, 0.2, 0.8, 8)],
    "cosine": lambda S, o: [S.CosineAnnealingLR(o, 4, 0.005)],
    "lambda": lambda S, o: [S.LambdaLR(o, [lambda n: min(1, n / 4), lambda n: 1 / (1 + n)])],
    "warm-up": lambda S, o: [
        S.SequentialLR(o, [S.LinearLR(o, 0.1, 1, 3), S.CosineAnnealingLR(o, 5), S.StepLR(o, 2)], [3, 8])
    ],
    "one cycle": lambda S, o: [S.OneCycleLR(o, [0.02, 0.05], 13)],
    "three phases": lambda S, o: [
        S.OneCycleLR(o, 0.1, epochs=2, steps_per_epoch=7, anneal_strategy="linear", three_phase=True)
    ],
    "plateau": lambda S, o: [S.ReduceLROnPlateau(o, "min", 0.5, 1, 0.01, cooldown=1, min_lr=[0.04, 0])],
    "rising plateau": lambda S, o: [S.ReduceLROnPlateau(o, "max", patience=2, threshold_mode="abs")],
}


def grouped(library, name, parameters):
    settings, own = GROUPS[name]
    return getattr(library, name)(
        [{"params": parameters[:2]}, {"params": parameters[2], **own}], 0.1, **settings
    )


def advance(schedules, epoch):
    for schedule in schedules:
        schedule.step(*[METRICS[epoch]] * (type(schedule).__name__ == "ReduceLROnPlateau"))


def training(name, schedule, device="numpy"):
    weights = [nn.Parameter(row) for row in START]
    optimiser = grouped(optim, name, weights)
    schedules = SCHEDULES[schedule](lr_scheduler, optimiser)
    step = graphc.function([], [], updates=optimiser.updates(T.sin(T.mul(*weights)).sum()), device=device)
    state = {"weights": dict(enumerate(weights)), "optimiser": optimiser, "lr": dict(enumerate(schedules))}
    return step, schedules, state


def follow_pytorch(name, schedule, device):
    step, schedules, state = training(name, schedule, device)
    a, b, c = tensors = [torch.tensor(row, requires_grad=True) for row in START]
    oracle = grouped(torch.optim, name, tensors)
    theirs = SCHEDULES[schedule](torch.optim.lr_scheduler, oracle)
    for epoch in range(len(METRICS)):
        oracle.zero_grad()
        (a * b * c).sin().sum().backward()
        step(), oracle.step(), advance(schedules, epoch), advance(theirs, epoch)
        assert_matches(np.array(schedules[-1].get_last_lr()), theirs[-1].get_last_lr(), epoch)
    for ours, expected in zip(state["weights"].values(), tensors, strict=True):
        assert_matches(ours.get_value(), expected.detach(), tolerance=1e-9)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", GROUPS)
def test_groups_under_a_schedule_train_as_in_pytorch(name, schedule):
    follow_pytorch(name, schedule, "numpy")


def test_a_cycle_moves_the_rate_and_the_momentum_of_compiled_kernels(native):
    follow_pytorch("AdamW", "one cycle", native)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_run_resumes_from_a_checkpoint(schedule, tmp_path):
    def run(step, schedules, state, epochs):
        for epoch in epochs:
            step(), advance(schedules, epoch)
        return [w.get_value().tolist() for w in state["weights"].values()]

    unbroken, resumed = training("SGD", schedule), training("SGD", schedule)
    run(*unbroken, range(5))
    graphc.save(unbroken[2], tmp_path / "run")
    graphc.load(resumed[2], tmp_path / "run")
    assert run(*resumed, range(5, 12)) == run(*unbroken, range(5, 12))


def test_a_pickle_keeps_the_step_and_the_schedule_together():
    original = training("AdamW", "one cycle")
    for step, schedules, _ in (copy := pickle.loads(pickle.dumps(original)), original):
        step(), advance(schedules, 0), step()
    assert_matches(*(state["weights"][2].get_value() for _, _, state in (copy, original)))


def test_groups_are_clipped_together_unless_they_have_their_own_norm():
    weights = [nn.Parameter([0.0]) for _ in range(4)]
    own = [{}, {"lr": 2}, {"clip_norm": 2}, {"clip_norm": None, "clip_value": 7}]
    optimiser = optim.SGD([{"params": [w], **x} for w, x in zip(weights, own, strict=True)], 1, clip_norm=1)
    graphc.function([], [], updates=optimiser.updates([T.constant([g]) for g in (3.0, 4.0, 9.0, 9.0)]))()
    assert_matches(-np.concatenate([w.get_value() for w in weights]), [0.6, 1.6, 2, 7], tolerance=1e-6)


def test_an_optimiser_of_ones_own_gets_each_groups_settings():
    class Sign(optim.Optimizer):
        def __init__(self, params, lr, gain):
            super().__init__(params, lr)
            self.gain = gain

        def step(self, p, g, rate, slots):
            return p - rate * self.gain * T.sgn(g)

    a, b = nn.Parameter(0.0), nn.Parameter(0.0)
    optimiser = Sign([{"params": [a]}, {"params": {"b": b}, "gain": 3}], 1, 2)
    step = graphc.function([], [], updates=optimiser.updates(a + b))
    optimiser.param_groups[1]["lr"] *= 10
    with pytest.warns(UserWarning, match="already built keep their gain"):
        optimiser.param_groups[0]["gain"] = 5
    step()
    assert (a.get_value(), b.get_value()) == (-2, -30)


def built(optimiser):
    optimiser.updates(optimiser.params[0].sum())
    return optimiser


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda p: optim.SGD([{"params": [p]}, {"params": [p]}]), "both group 0 and group 1"),
        (lambda p: optim.SGD([{"lr": 1}]), 'needs "params"'),
        (lambda p: optim.Adam([{"params": [p], "amsgrad": True}]), "cannot set amsgrad"),
        (lambda p: optim.Adam([{"params": [p], "betas": (2, 0)}]), "beta1 must be"),
        (lambda p: setattr(optim.SGD([{"params": p}, {"params": [], "lr": 1}]), "lr", 2), "set each"),
        (lambda p: lr_scheduler.StepLR(optim.SGD([p]), 0), "step_size must be at least 1"),
        (lambda p: lr_scheduler.LambdaLR(optim.SGD([p]), [abs, abs]), "2 entries, but there are 1"),
        (lambda p: lr_scheduler.SequentialLR(optim.SGD([p]), [], [3]), "a milestone between"),
        (lambda p: lr_scheduler.OneCycleLR(built(optim.Adam([p])), 1, 5), "before calling `updates`"),
        (lambda p: advance([lr_scheduler.OneCycleLR(optim.SGD([p]), 1, 5)] * 6, 0), "all of its 5 steps"),
    ],
)
def test_bad_settings_are_named(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make(nn.Parameter([1.0]))
