"""Whole training runs against PyTorch."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from tests.support import assert_matches
from tests.torch_oracle import share_state, torch

OPTIMISERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "clip_norm": 0.5}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.7, 0.9), "eps": 1e-3}),
    ("AdamW", {"clip_value": 0.2}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "alpha": 0.8}),
]


def test_optimisers_match_pytorch_while_the_rate_changes(device, rng):
    x, updates, runs = T.dmatrix("x"), {}, []
    for name, options in OPTIMISERS:
        ours, theirs = nn.Linear(3, 2, dtype="float64"), torch.nn.Linear(3, 2).double()
        share_state(ours, theirs)
        optimiser = getattr(optim, name)(ours.parameters(), 0.1, **options)
        updates |= optimiser.updates(T.sin(ours(x)).sum())
        plain = {key: value for key, value in options.items() if not key.startswith("clip")}
        runs.append((ours, optimiser, theirs, getattr(torch.optim, name)(theirs.parameters(), 0.1, **plain)))
    step = graphc.function([x], [], updates=updates, device=device)
    for rate in (0.1, 0.1, 0.03, 0.2):
        batch = rng.normal(size=(4, 3))
        for _, optimiser, theirs, oracle in runs:
            optimiser.lr = oracle.param_groups[0]["lr"] = rate
            oracle.zero_grad()
            theirs(torch.tensor(batch)).sin().sum().backward()
            torch.nn.utils.clip_grad_value_(theirs.parameters(), optimiser.clip_value or np.inf)
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), optimiser.clip_norm or np.inf)
            oracle.step()
        step(batch)
    for (ours, _, theirs, _), label in zip(runs, OPTIMISERS, strict=True):
        for name, value in ours.state_dict().items():
            assert_matches(value, theirs.state_dict()[name], label, 1e-9)


def test_a_convnet_trains_and_then_predicts_as_in_pytorch(device, rng):
    def build(nn):
        return nn.Sequential(
            nn.Conv2d(2, 5, 3, padding=1),
            nn.BatchNorm2d(5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(45, 3),
        )

    ours, theirs, x, y = build(nn), build(torch.nn), T.ftensor4("x"), T.lvector("y")
    share_state(ours, theirs)
    loss = nn.CrossEntropyLoss()(ours(x), y)
    step = graphc.function(
        [x, y], loss, updates=optim.SGD(ours.parameters(), 0.05, 0.9).updates(loss), device=device
    )
    predict = graphc.function([x], ours.eval()(x), device=device)
    oracle = torch.optim.SGD(theirs.parameters(), 0.05, 0.9)
    for _ in range(3):
        images, labels = rng.normal(size=(4, 2, 6, 7)).astype("float32"), rng.integers(0, 3, 4)
        oracle.zero_grad()
        (
            expected := torch.nn.functional.cross_entropy(theirs(torch.tensor(images)), torch.tensor(labels))
        ).backward()
        oracle.step()
        assert_matches(step(images, labels), expected.detach())
    assert_matches(predict(images), theirs.eval()(torch.tensor(images)).detach())
    for name, value in ours.state_dict().items():
        assert_matches(value, theirs.state_dict()[name], name)


def test_a_parameter_that_the_loss_ignores_is_left_alone():
    used, idle = nn.Parameter([1.0]), nn.Parameter([2.0])
    optimiser = optim.AdamW([used, idle], 0.1)
    graphc.function([], [], updates=optimiser.updates(used.sum()))()
    assert idle.get_value() == 2 and used.get_value() < 1
    assert optimiser.state_dict()["steps"].tolist() == [1, 0]


def test_a_run_resumes_from_its_state_and_a_late_parameter_starts_afresh():
    early, late = nn.Parameter([1.0]), nn.Parameter([1.0])
    first = optim.Adam([early, late], 0.1)
    step = graphc.function([], [], updates=first.updates((early**2).sum()))
    step(), step()
    second, before = optim.Adam([early, late]), early.get_value()
    second.load_state_dict(first.state_dict())
    step()
    unbroken = early.get_value()
    early.set_value(before)
    graphc.function([], [], updates=second.updates((early**2 + late).sum()))()
    assert early.get_value() == unbroken
    assert_matches(late.get_value(), [0.9], tolerance=1e-8)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda p: optim.SGD([]), "one or more shared variables"),
        (lambda p: optim.SGD([p], -1), "lr must be at least 0"),
        (lambda p: optim.SGD([p], nesterov=True), "needs a momentum"),
        (lambda p: optim.Adam([p], betas=(1, 0.5)), "beta1 must be at least 0 and below 1"),
        (lambda p: optim.SGD([p]).updates([p, p]), "1 parameters, but 2 gradients"),
        (lambda p: optim.SGD([p]).updates(T.dscalar()), "depends on none"),
    ],
)
def test_bad_settings_are_named(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make(nn.Parameter([1.0]))
