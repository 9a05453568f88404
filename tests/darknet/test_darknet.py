"""Darknet networks against outputs recorded from Darknet, and at other sizes."""

import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import darknet, nn
from tests.darknet.darknet_support import REFERENCE, reference, written
from tests.support import assert_matches, run_python

CASES = sorted(path.parent.name for path in REFERENCE.glob("*/net.cfg"))


@pytest.mark.parametrize("case", CASES)
def test_it_gives_darknets_outputs(device, case):
    outputs = reference(case).predict(np.load(REFERENCE / case / "input.npy"), device)
    with np.load(REFERENCE / case / "expected.npz") as expected:
        assert len(outputs) == len(expected)
        for index, y in enumerate(outputs):
            assert y.dtype == "float32"
            assert_matches(y, expected[f"out{index}"], index, 1e-4)


def test_it_is_imported_at_its_first_use():
    script = "import sys, graphc; print('graphc.darknet' in sys.modules, graphc.darknet.load.__name__)"
    assert run_python("-c", script).stdout.split() == ["False", "load"]


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("case", ["resized", "yolo_two_heads"])
def test_a_convolution_is_one_step_with_all_that_follows_it(case, target):
    net = reference(case)
    steps = net.function().plan((1, 3, 32, 32), target=target).steps
    lines = [layer.section.line for layer in net if layer.section.name == "convolutional"]
    assert sorted(int(s.built_at.rpartition("net.cfg:")[2]) for s in steps if "Conv2d" in s.title) == lines
    assert not [s.title for s in steps if "Conv2d" not in s.title and {"add", "mul", "switch"} & set(s.ops)]


def test_a_node_report_points_at_the_section():
    x = T.ftensor4("x")
    f = graphc.function([x], reference("small_variance")(x))
    with pytest.raises(graphc.ShapeError, match=r"net.cfg:24, in layer 2:  \[connected\]"):
        f(np.zeros((1, 3, 20, 20), "float32"))


def test_predict_keeps_its_function_and_leaves_the_modes_alone(monkeypatch):
    net, x = reference("classifier"), np.load(REFERENCE / "classifier" / "input.npy")
    (expected,), before = net.predict(x), net.state_dict()
    net = pickle.loads(pickle.dumps(reference("classifier"))).train()
    net[0].eval()
    assert_matches(net.predict(x.astype("float64"))[0], expected)
    assert not net[0].training and net[2].norm.training
    assert all((value == before[name]).all() for name, value in net.state_dict().items())
    assert net.function() is net.function(size=(40, 50)) and net.function().device == "numpy"
    monkeypatch.setattr(graphc.config, "device", "cpu")
    assert net.function().device == "cpu"


def test_any_layer_can_be_read_and_summarised():
    net, x = reference("yolo_two_heads"), T.ftensor4("x")
    maps = graphc.function([x], net(x, layers=range(-len(net), 0)))(np.ones((2, 3, 48, 16), "float32"))
    assert [y.shape for y in maps] == [(2, *shape) for shape in net.shapes((48, 16))]
    assert net.predict(np.ones((0, 3, 32, 32)))[0].shape == (0, 21 * 4 * 4)
    assert nn.summary(net, (1, 3, 32, 32)).parameters == sum(p.get_value().size for p in net.parameters())
    with pytest.raises(IndexError, match="has 19 layers, so there is no layer 19"):
        net(x, layers=[19])


@pytest.mark.parametrize("size", [(8, 12), (7, 7), (15, 9), (12, 7)])
def test_another_size_is_like_the_cfg_at_that_size(tmp_path, rng, size):
    layers = """[conv] filters=4 [conv] filters=4 size=3 stride=2 pad=1 [upsample] [shortcut] from=0 alpha=2
        [deconv] filters=3 size=2 [batchnorm] [dropout] [softmax] [avgpool] [connected] output=2"""
    ours = darknet.load(written(tmp_path, layers, (3, 16, 16)))
    ours.predict(np.ones((1, 3, 16, 16)))
    ours.save_weights(tmp_path / "w")
    parsed, x = (
        darknet.load(written(tmp_path, layers, (3, *size)), tmp_path / "w"),
        rng.normal(size=(2, 3, *size)),
    )
    np.testing.assert_array_equal(ours.predict(x)[0], parsed.predict(x)[0])


def test_a_crop_scales_with_the_input(device, tmp_path, rng):
    net = darknet.load(written(tmp_path, "[crop] crop_height=6 crop_width=3 noadjust=1", (1, 8, 8)))
    x = rng.normal(size=(1, 1, 16, 12)).astype("float32")
    assert_matches(net.predict(x, device)[0], x[:, :, 2:14, 1:10].reshape(1, -1))


@pytest.mark.parametrize(
    ("case", "shape", "message"),
    [
        ("small_variance", (1, 3, 20, 20), r"cfg:24: layer 2 .* for 96 inputs, but it gets 6 x 5 x 5 = 150"),
        ("local", (1, 3, 32, 32), r"layer 2 \[local\]: its weights are for an input of 4 x 8 x 9"),
        ("yolo_two_heads", (1, 3, 36, 32), "layer 14 gives 4 x 10 x 8, layer 4 gives 12 x 9 x 8"),
        ("region_reorg", (1, 3, 26, 32), "must be multiples of 2; the network's input is 3 x 26 x 32"),
        (
            "classifier",
            (1, 28, 28, 3),
            r"takes \(batch, 3 channels, height, width\), got .* \(1, 28, 28, 3\)",
        ),
        ("classifier", (3, 28, 28), "got an array of shape"),
        ("classifier", (1, 3, 0, 28), "cannot take an input of 3 x 0 x 28"),
    ],
)
def test_an_input_that_cannot_work_names_the_layer(case, shape, message):
    with pytest.raises(graphc.ShapeError, match=message):
        reference(case).predict(np.zeros(shape))
