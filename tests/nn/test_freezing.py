"""`requires_grad`, against PyTorch."""

import copy
import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from tests.support import assert_matches
from tests.torch_oracle import share_state, torch

pytestmark = pytest.mark.filterwarnings("error:.*frozen after")


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.2}),
        ("Adam", {}),
        ("AdamW", {}),
        ("RMSprop", {"momentum": 0.5}),
    ],
)
def test_freezing_and_unfreezing_match_pytorch(name, options, as_list, rng):
    ours = nn.Sequential(nn.Linear(3, 3, dtype="float64"), nn.Linear(3, 2, dtype="float64"))
    theirs, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2)).double(), T.dmatrix("x")
    share_state(ours, theirs)
    for model in (ours, theirs):
        model[0].requires_grad_(False)
    optimiser = getattr(optim, name)(ours.parameters(), 0.1, weight_decay=0.1, clip_norm=0.5, **options)
    oracle = getattr(torch.optim, name)(theirs.parameters(), 0.1, weight_decay=0.1, **options)
    for change in [
        lambda model: None,
        lambda model: setattr(model[1].bias, "requires_grad", False),
        lambda model: model[0].weight.requires_grad_(),
        lambda model: model.requires_grad_(),
    ]:
        change(ours), change(theirs)
        loss = T.sin(ours(x)).sum()
        given = T.grad(loss, ours.parameters()) if as_list else loss
        step = graphc.function([x], [], updates=optimiser.updates(given))
        for batch in rng.normal(size=(2, 4, 3)):
            oracle.zero_grad()
            theirs(torch.tensor(batch)).sin().sum().backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            oracle.step()
            step(batch)
        for key, value in ours.state_dict().items():
            assert_matches(value, theirs.state_dict()[key], key, 1e-9)


def directly(optimiser, a, b):
    return optimiser.updates((a * b).sum())


def in_a_loop(optimiser, a, b):
    return graphc.scan(lambda: directly(optimiser, a, b), n_steps=2)[1]


@pytest.mark.parametrize("build", [directly, in_a_loop])
@pytest.mark.parametrize("trains", [(True, True), (False, True), (False, False)])
def test_a_function_warns_while_it_is_out_of_date(build, trains):
    a, b = (
        nn.Parameter([1.0], name=name, requires_grad=flag) for name, flag in zip("ab", trains, strict=True)
    )
    idle = nn.Parameter([1.0])
    step = graphc.function([], [], updates=build(optim.SGD([a, b, idle], 0.1), a, b))
    idle.requires_grad = False
    step()
    assert (a.get_value() < 1, b.get_value() < 1) == trains
    twin, loaded = pickle.loads(pickle.dumps((a, step)))
    for parameter, function in [(a, step), (a, step.copy()), (twin, loaded)]:
        parameter.requires_grad = not trains[0]
        with pytest.warns(UserWarning, match=f"`a` was {'' if trains[0] else 'un'}frozen") as caught:
            function()
        assert caught[0].filename == __file__
        function.copy(delete_updates=True)()
        parameter.requires_grad = trains[0]
        function()


def test_a_plain_shared_variable_can_be_frozen_and_a_frozen_one_updated_by_hand():
    plain, trained = graphc.shared(np.ones(1)), nn.Parameter([1.0])
    average = nn.Parameter([0.0], requires_grad=False)
    plain.requires_grad = False
    updates = optim.SGD([plain, trained, average], 0.5).updates((plain * trained + average).sum())
    graphc.function([], [], updates=updates + {average: average + trained})()
    assert [x.get_value() for x in (plain, trained, average)] == [1, 0.5, 1]


def test_a_frozen_parameter_is_saved_copied_and_counted(tmp_path):
    model, other = nn.Linear(3, 2), nn.Linear(3, 2)
    model.weight.requires_grad = False
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(filter(lambda p: p.requires_grad, twin.parameters())) == [twin.bias]
    graphc.save(model, tmp_path / "model")
    graphc.load(other, tmp_path / "model")
    assert_matches(other.weight.get_value(), model.weight.get_value())
    assert other.weight.requires_grad
    last_lines = str(nn.summary(model, (1, 3))).splitlines()[-2:]
    assert [line.split()[:2] for line in last_lines] == [["Total", "8"], ["Trainable", "2"]]
