"""Each node's module: in plans, profiles and errors."""

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from graphc.toolchain import cache


def modules_of(f, *shapes, op="MatMul"):
    return [step.module for step in f.plan(*shapes, target="cpu").walk() if op in step.ops]


class Block(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]

    def forward(self, x):
        return self.helper(x) + x

    def helper(self, x):
        return self.layers[1](T.tanh(self.layers[0](x)))


def test_a_layer_keeps_its_path_through_gradients_updates_and_a_pickle():
    net, x = nn.Sequential({"first": Block(), "second": Block()}), T.fmatrix("x")
    loss = T.sqr(net(x)).sum()
    f = graphc.function([x], loss, updates=optim.Adam(net.parameters(), clip_norm=1.0).updates(loss))
    layers = [f"{block}.layers.{n}" for block in ("first", "second") for n in (0, 1)]
    for each in (f, pickle.loads(pickle.dumps(f))):
        found = modules_of(each, (3, 4))
        assert found[:4] == layers and sorted(found[4:]) == sorted(layers * 2)[1:]  # x needs no gradient
        steps = each.plan((3, 4), target="cpu").steps
        for name in net.named_parameters():
            (step,) = (step for step in steps if any(x.startswith(f"new {name} ") for x in step.writes))
            assert step.module == name.rpartition(".")[0]


def test_two_models_are_told_apart_and_one_that_is_called_twice_is_one():
    x = T.fmatrix("x")
    a, b = (nn.Sequential(nn.Linear(4, 4)) for _ in range(2))
    f = graphc.function([x], a(b(a(x))))
    assert modules_of(f, (3, 4)) == ["Sequential.0", "Sequential#2.0", "Sequential.0"]


def test_a_penalty_goes_with_its_weight_and_what_updates_share_with_no_layer():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), T.fmatrix("x")
    loss = net(x).sum() + sum(T.sqr(p).sum() for p in net.parameters())
    steps = (
        graphc.function([x], loss, updates=optim.Adam(net.parameters()).updates(loss))
        .plan((3, 4), target="cpu")
        .steps
    )
    for name in ("0.weight", "1.weight"):
        assert {step.module for step in steps if any(x.startswith(f"new {name} ") for x in step.writes)} == {
            name[0]
        }
    assert {step.module for step in steps if "pow" in step.ops} == {""}


def test_a_rule_that_reorders_ops_leaves_each_in_its_layer():
    net, x = (
        nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Conv2d(2, 2, 1)),
        T.ftensor4(),
    )
    f = graphc.function([x], T.grad(net(x).sum(), net[0].weight))
    assert modules_of(f, (2, 2, 9, 9), op="Unpool") == ["2"]


def test_layers_keep_their_names_under_any_method_and_in_a_wider_model():
    block, x = Block(), T.fmatrix("x")
    assert modules_of(graphc.function([x], block(block.helper(x))), (3, 4)) == ["layers.0", "layers.1"] * 2
    f = graphc.function([x], nn.Sequential(block, nn.Linear(4, 4))(block(x)))
    assert modules_of(f, (3, 4))[1:3] == ["Block.layers.1", "Sequential.0.layers.0"]


def dense(x):
    return T.tanh(x.dot(graphc.shared(np.eye(4, dtype="float32"))))


def test_plain_code_has_a_module_for_each_call():
    class Hidden:
        def __init__(self, x):
            self.output = dense(dense(x)) + x

    def tower(x, depth):
        return tower(x.dot(x), depth - 1) if depth else x

    x = h = T.fmatrix("x")
    for _ in range(2):
        h = Hidden(h).output
    h = graphc.scan(lambda h: dense(h), outputs_info=tower(h, 2), n_steps=2)[0]
    expected = [f"{outer}.{inner}" for outer in ("Hidden", "Hidden#2") for inner in ("dense", "dense#2")]
    assert modules_of(graphc.function([x], h), (4, 4)) == [*expected, "tower", "tower#2", "dense"]


def test_noting_calls_keeps_no_local_alive_and_leaves_a_debugger_alone():
    def build(x):
        data = np.ones(3)
        return dense(x), weakref.ref(data)

    x, lines = T.fmatrix("x"), []
    gc.disable()
    try:
        _, data = build(x)
        assert data() is None
    finally:
        gc.enable()

    def trace(frame, event, argument):
        lines.append(event)
        return trace if frame.f_code is dense.__code__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        y = dense(x)
    finally:
        sys.settrace(before)
    assert lines[-1] == "return" and modules_of(graphc.function([x], y.dot(x)), (4, 4)) == ["dense", ""]


def test_darknets_layers_go_by_their_numbers(tmp_path):
    layer = "[convolutional]\nfilters=2\nsize=1\nstride=1\nactivation=leaky\n"
    (cfg := tmp_path / "net.cfg").write_text("[net]\nwidth=4\nheight=4\nchannels=2\n" + 3 * layer)
    found = modules_of(graphc.darknet.load(cfg).function(), (1, 2, 4, 4), op="Conv2d")
    assert [name.partition(".")[0] for name in found] == ["0", "1", "2"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_an_onnx_files_layers_have_pytorchs_names(exporter, tmp_path):
    import torch

    def stage():
        return torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.ReLU(), torch.nn.Conv2d(2, 2, 1))

    model = torch.nn.Sequential()
    model.add_module("layer1", stage()), model.add_module("layer2", torch.nn.Sequential(stage()))
    path = tmp_path / "model.onnx"
    torch.onnx.export(model.eval(), (torch.ones(1, 2, 4, 4),), path, dynamo=exporter == "dynamo")
    expected = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Conv2d)]
    assert modules_of(graphc.onnx.load(path).function(), (1, 2, 4, 4), op="Conv2d") == expected


def test_the_profile_adds_up_by_module_and_by_op():
    net, x = nn.Sequential({"first": Block(), "second": Block()}), T.fmatrix("x")
    loss = net(x).sum()
    f = graphc.function([x], loss, updates=optim.SGD(net.parameters(), 0.1).updates(loss), profile=True)
    assert f.profile.modules == f.profile.ops == {}
    f(np.ones((3, 4), "float32"))
    profile, steps = f.profile, f.profile.steps
    inside = ("", ".layers", ".layers.0", ".layers.1")
    assert list(profile.modules) == [block + rest for block in ("first", "second") for rest in inside]
    for name, seconds in profile.modules.items():
        assert seconds == pytest.approx(sum(s.seconds for s in steps if s.module.startswith(name)))
    assert profile.ops["MatMul"] == pytest.approx(sum(s.seconds for s in steps if "MatMul" in s.title))
    assert sum(profile.ops.values()) == pytest.approx(sum(step.seconds for step in steps))
    text = str(profile)
    assert "second.layers.1 (Linear)" in text and "float32" in text and "[first.layers.0, " in text


@pytest.mark.parametrize(
    ("layer", "name"),
    [(nn.Upsample(scale_factor=2), "Upsample"), (nn.ConvTranspose2d(2, 2, 2), "ConvTranspose2d")],
)
def test_an_error_in_a_forward_pass_names_no_gradient(layer, name, native):
    x, y = T.ftensor4("x"), T.ftensor4("y")
    f = graphc.function([x, y], nn.Sequential({"up": layer})(x) + y, device=native)
    with pytest.raises(graphc.ShapeError) as caught:
        f(*[np.ones((1, 2, 3, 3), "float32")] * 2)
    assert name in str(caught.value) and "Grad" not in str(caught.value)


def test_an_error_names_its_module():
    x = T.ftensor4("x")
    f = graphc.function([x], nn.Sequential({"decoder": nn.Sequential(nn.ConvTranspose2d(2, 2, 2))})(x))
    with pytest.raises(graphc.ShapeError, match=r"(?s)^ConvTranspose2d: .*Module: +decoder\.0 of Sequential"):
        f(np.ones((1, 5, 3, 3), "float32"))


def test_a_profiled_copy_compiles_no_kernel_again(native, cache_dir, monkeypatch):
    def step():
        net, x = nn.Sequential(Block(), nn.LayerNorm(4)), T.fmatrix("x")
        loss = graphc.scan(lambda h: T.tanh(h), outputs_info=net(x), n_steps=2)[0].sum()
        return graphc.function([x], loss, updates=optim.Adam(net.parameters()).updates(loss), device=native)

    asked, cached = [], cache.cached

    def noted(suffix, ingredients, *others):
        asked.append(ingredients[0] if suffix != ".program" else "")
        return cached(suffix, ingredients, *others)

    monkeypatch.setattr(cache, "cached", noted)
    (f := step())(batch := np.ones((3, 4), "float32"))
    before = set(asked)
    (profiled := f.copy(profile=True))(batch)
    assert f.latest_plan().source in before and all(step.seconds > 0 for step in profiled.profile.steps)
    assert all(source.count("\n") < 20 for source in set(asked) - before)  # a GPU's clock, once per machine
