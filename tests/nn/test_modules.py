"""What all modules do: names, state, modes, containers, initialisers and the summary."""

import copy
import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from tests.support import assert_matches


class Tied(nn.Module):
    def __init__(self):
        self.first = nn.Linear(2, 2)
        self.rest = [nn.BatchNorm1d(2), {"again": self.first}]
        self.gain = nn.Parameter(3, "float32")

    def forward(self, x):
        return self.rest[1]["again"](self.rest[0](self.first(x))) * self.gain


def test_state_is_named_by_path_and_listed_once():
    parameters = ["first.weight", "first.bias", "rest.0.weight", "rest.0.bias", "gain"]
    assert list(Tied().named_parameters()) == parameters
    assert Tied().state().keys() - parameters == {"rest.0.running_mean", "rest.0.running_var"}


def test_loading_sets_everything_or_nothing():
    model = Tied()
    before, ones = model.state_dict(), {name: np.ones(x.shape) for name, x in model.state_dict().items()}
    for bad, complaint in [
        (ones | {"gain": [1, 2]}, r"gain has shape \(\), but its new value has shape \(2,\)"),
        (ones | {"gain": "x"}, "expected float32 numbers"),
        (ones | {"extra": 1}, "no place for extra"),
        ({"gain": 1}, "lack first.bias, first.weight"),
    ]:
        with pytest.raises(graphc.GraphError, match=complaint):
            model.load_state_dict(bad)
        assert_matches(model.first.weight.get_value(), before["first.weight"])
    model.load_state_dict({"gain": 5}, strict=False)
    assert model.gain.get_value() == 5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_parameters(duplicate):
    twin = duplicate(model := nn.Sequential(Tied(), nn.Dropout()))
    nn.init.constant(twin[0].gain, 0)
    assert model[0].gain.get_value() == 3 and twin[0].rest[1]["again"] is twin[0].first


def test_containers_branch_and_join(rng):
    x, value = T.dmatrix("x"), rng.normal(size=(2, 3))
    model = nn.Sequential(
        {
            "split": nn.Branches(nn.Add(T.exp, nn.Identity()), nn.Concat(T.sin, nn.ReLU())),
            "each": nn.Parallel(nn.Reshape(1, -1), nn.Permute(1, 0)),
        }
    )
    a, b = graphc.function([x], model(x))(value)
    assert_matches(a, (np.exp(value) + value)[:, None])
    assert_matches(b, np.hstack([np.sin(value), np.maximum(value, 0)]).T)
    assert len(model[:1]) == 1 and model[:1][0] is model["split"]
    with pytest.raises(TypeError, match="takes modules"):
        nn.Sequential(nn.ReLU)


def test_running_statistics_move_once_per_use_and_only_in_training(device):
    x, norm = T.dtensor3("x"), nn.BatchNorm1d(1, momentum=0.5, dtype="float64")
    value = np.array([[[0.0], [2]], [[4], [8]]])  # the means are 1 and 6, and the variances 2 and 8
    for y in (norm(x[0]) + norm(x[1]).sum(), graphc.map(norm, x)[0]):
        norm.load_state_dict({"running_mean": [0], "running_var": [1]}, strict=False)
        graphc.function([x], y, no_default_updates=True, device=device)(value)
        graphc.function([x], y, device=device)(value)
        assert (norm.running_mean.get_value(), norm.running_var.get_value()) == (3.25, 4.75)
    graphc.function([x], norm(x[0]), device=device)(value[:, :0])
    graphc.function([x], norm.eval()(x[0]), device=device)(value)
    assert norm.running_mean.get_value() == 3.25


def test_at_inference_batch_norm_is_part_of_the_convolution():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4)
    )
    x = T.ftensor4("x")
    plan = graphc.function([x], model.eval()(x)).plan((2, 3, 9, 9), target="cpu")
    scales, layers = plan.steps[:2], plan.steps[2:]
    assert [step.title.split("{")[0] for step in layers] == ["Conv2d", "Conv2d"]
    assert all("x" not in step.reads for step in scales)


def test_dropout_keeps_the_mean_and_follows_the_seed():
    def draws(kind):
        nn.manual_seed(4)
        f = graphc.function([], kind(0.25)(T.ones((50, 80, 3), "float32")))
        return f(), f()

    first, second = draws(nn.Dropout)
    assert np.unique(first).tolist() == [0, np.float32(4 / 3)] and abs(first.mean() - 1) < 0.03
    assert np.array_equal(first, draws(nn.Dropout)[0]) and not np.array_equal(first, second)
    assert np.ptp(draws(nn.Dropout2d)[0], axis=2).max() == 0
    assert nn.Dropout().eval()(x := T.fvector()) is x


@pytest.mark.parametrize(
    ("initialise", "variance"),
    [
        (nn.init.xavier_normal, 2 / (270 + 540)),
        (lambda w: nn.init.xavier_uniform(w, gain=2), 8 / (270 + 540)),
        (nn.init.kaiming_uniform, 2 / 270),
        (lambda w: nn.init.kaiming_normal(w, 1, "fan_out"), 1 / 540),
        (lambda w: w, 1 / 270 / 3),
    ],
)
def test_initialisers_have_their_variance(initialise, variance):
    nn.manual_seed(0)
    values = initialise(nn.Conv2d(30, 60, 3).weight).get_value()
    assert values.dtype == "float32" and abs(values.var() / variance - 1) < 0.04


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_orthogonal_weights(shape):
    w = nn.init.orthogonal(nn.Parameter(np.zeros(shape)), gain=2).get_value()
    assert_matches(np.linalg.svd(w, compute_uv=False), [2, 2, 2])


def test_the_summary_counts_shapes_parameters_and_flops():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(2)),
        nn.GRU(36, 5, batch_first=True),
    )
    table = nn.summary(model, (2, 1, 8, 8))
    conv, gru = 2 * 2 * 4 * 36 * 9, 2 * 2 * 4 * 15 * (36 + 5)
    assert [(x.name, x.shape, x.parameters, x.flops) for x in table.layers] == [
        ("0", (2, 4, 6, 6), 40, conv),
        ("1.0", (2, 4, 6, 6), 8, 0),
        ("1.1", (2, 4, 6, 6), 0, 0),
        ("1.2", (2, 4, 36), 0, 0),
        ("2", (2, 4, 5), 15 * 43, gru),
    ]
    assert str(table).splitlines()[-1].split() == ["Total", "693", f"{conv + gru:,}"]


def test_an_error_names_the_layer_and_the_line_that_made_it():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.Conv2d(5, 4, 3),
    )
    with pytest.raises(
        graphc.ShapeError, match=r"(?s)filters `1.weight` expect 5.*Built at.*nn.Conv2d\(5, 4, 3\)"
    ):
        nn.summary(model, (1, 1, 8, 8))
    with pytest.raises(TypeError, match=r"input of Conv2d, which is \(batch, channels, height, width\)"):
        model(T.ftensor3())
    with pytest.raises(IndexError, match="negative"):
        nn.Embedding(3, 2)([1, -1]).eval()


def test_a_containers_modules_can_be_replaced_and_a_slice_keeps_its_kind():
    model = nn.Sequential({"body": nn.Concat(T.sin, T.cos, T.exp), "fc": nn.Linear(6, 9)})
    model.fc, model[0] = nn.Linear(4, 3), model.body[:2]
    assert model(np.ones((1, 2), "float32")).eval().shape == (1, 3)
    assert model.parameters() == [model.fc.weight, model.fc.bias] and len(model.body[1:].append(T.tanh)) == 2


def test_tied_weights_load_under_either_name():
    model = Tied()
    model.load_state_dict(model.state_dict() | {"rest.1.again.bias": [4, 5]})
    assert model.first.bias.get_value().tolist() == [4, 5]


def test_statistics_move_in_the_order_of_the_calls():
    norm = nn.BatchNorm1d(1, momentum=1)
    earlier, later = norm(T.ones((2, 1))), norm(T.ones((2, 1)) * 10)
    graphc.function([], [later, earlier])()
    assert norm.running_mean.get_value() == 10


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda x: nn.Sigmoid(3), "positional argument"),
        (lambda x: nn.BatchNorm1d(2, momentum=None), "momentum must be a number from 0 to 1"),
        (lambda x: nn.MSELoss()(x, x[:, 0, None]), "length 3.*but 1"),
        (lambda x: nn.CrossEntropyLoss([1, 2, 3, 4])(x, [0, 1]), "class weights.*cannot fill"),
        (lambda x: nn.MaxPool1d(4)(x[None]), "does not fit"),
        (lambda x: nn.CTCLoss()(x[None], [[1], [1]], None, [1, 2]), "example 1 has target length 2"),
    ],
)
def test_misuse_is_an_error(use, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        graphc.function([], use(T.ones((2, 3))), device="cpu")()


def test_a_module_list_is_numbered_as_a_list_is():
    layers = [nn.Linear(1, n) for n in range(1, 7)]
    held, plain = nn.ModuleList(iter(layers[:2])), layers[:2]
    for each in (held, plain):
        each.append(layers[2])
        each.insert(-1, layers[3])
        each += layers[4:]
        del each[0]
        assert each.pop(1) is layers[3]
    assert list(held) == plain and list(held[1:] + held[:1]) == plain[1:] + plain[:1]
    assert list(held[2:].state()) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert held.state()["3.bias"] is layers[5].bias and len(nn.ModuleList()) == 0


def test_a_module_dict_holds_modules_by_name():
    held = nn.ModuleDict({"b": nn.Linear(1, 2)})
    held.update([("a", nn.PReLU()), ("gone", nn.Tanh())])
    held.c = nn.Tanh()
    del held["gone"]
    assert list(held) == ["b", "a", "c"] and "a" in held and held.b is held["b"] is next(iter(held.values()))
    assert list(copy.deepcopy(held).state()) == ["b.weight", "b.bias", "a.weight"]
    with pytest.raises(TypeError, match="no dot"):
        held["a.b"] = nn.Tanh()
