"""Networks for AlexeyAB's fork, against outputs recorded from it, and the choice between the dialects."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import graphc
import graphc.tensor as T
from graphc import darknet, nn
from tests.darknet.darknet_support import randomised, written
from tests.onnx.saving_support import Saved
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORK = Path(__file__).parent / "fork"
CASES = sorted(path.parent.name for path in FORK.glob("*/net.cfg"))
THRESHOLDS = {"gaussian": 0.15, "region": 0.3, "region_tree": 0.3, "yolov4": 0.3, "yolov7": 0.3}


def recorded(case):
    net = darknet.load(FORK / case / "net.cfg", FORK / case / "net.weights")
    with np.load(FORK / case / "expected.npz") as expected:
        return net, np.load(FORK / case / "input.npy"), dict(expected)


def assert_outputs(outputs, expected):
    assert len(outputs) == sum(name.startswith("out") for name in expected)
    for index, y in enumerate(outputs):
        assert y.dtype == "float32"
        assert_matches(y.reshape(expected[f"out{index}"].shape), expected[f"out{index}"], index, 2e-5)


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_forks_outputs(device, case):
    net, x, expected = recorded(case)
    assert net.dialect == "alexeyab"
    assert_outputs(net.predict(x, device), expected)


@pytest.mark.parametrize("case", THRESHOLDS)
def test_it_finds_the_forks_boxes(case):
    net, x, expected = recorded(case)
    for index, found in enumerate(net.detect(x, THRESHOLDS[case], 0.2)):
        assert_matches(np.column_stack(found), expected[f"boxes{index}"], index, 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_weights_and_pickles_come_back(tmp_path, case):
    net, x, expected = recorded(case)
    net = pickle.loads(pickle.dumps(net))
    net.save_weights(tmp_path / "w")
    assert (tmp_path / "w").read_bytes() == (FORK / case / "net.weights").read_bytes()
    assert_outputs(net.predict(x), expected)


@pytest.mark.parametrize("case", CASES)
def test_an_onnx_file_gives_the_forks_outputs(tmp_path, case):
    net, x, expected = recorded(case)
    assert_outputs(Saved.of(net.function(), tmp_path)(x), expected)


@pytest.mark.parametrize("case", sorted(set(CASES) - {"xnor"}))
def test_gradients_match_finite_differences(rng, case):
    net, data, _ = recorded(case)
    for module in net.train().named_modules().values():
        module.training &= not isinstance(module, darknet.plain.DropBlock)
    x = T.TensorType("float64", (False,) * data.ndim)()
    loss = sum(T.sin(y).sum() for y in net(x))
    # In a copy of the graph, float64 inputs stand for the weights.
    parameters = net.parameters()
    wide = [T.TensorType("float64", p.broadcastable)() for p in parameters]
    values = [data.astype("float64"), *(p.get_value().astype("float64") for p in parameters)]
    loss = graphc.clone(loss, {p: T.cast(w, "float32") for p, w in zip(parameters, wide, strict=True)})
    f = graphc.function([x, *wide], [loss, *graphc.grad(loss, [x, *wide])])
    steps = [rng.normal(size=value.shape) * 1e-5 for value in values]
    above, below = (
        [(v + sign * step).astype("float32").astype("float64") for v, step in zip(values, steps, strict=True)]
        for sign in (1, -1)
    )
    terms = [(g * (a - b)).sum() for g, a, b in zip(f(*values)[1:], above, below, strict=True)]
    assert abs(f(*above)[0] - f(*below)[0] - sum(terms)) < 0.01 * np.linalg.norm(terms)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("case", ["yolov4", "yolov7"])
def test_a_convolution_is_one_step_with_its_activation_and_head(case, target):
    net, x, _ = recorded(case)
    steps = net.function().plan(x.shape, target=target).steps
    assert sum("Conv2d" in s.title for s in steps) == sum(a.section.name == "convolutional" for a in net)
    arithmetic = {"add", "mul", "switch", "tanh", "sigmoid"}
    assert not [s.title for s in steps if "Conv2d" not in s.title and arithmetic & set(s.ops)]


@pytest.mark.parametrize("case", ["attention", "shortcuts", "windows", "yolov4", "recurrent_maps"])
def test_the_shapes_are_right_at_another_size(case):
    net, data, _ = recorded(case)
    x = T.TensorType("float32", (False,) * data.ndim)()
    f = graphc.function([x], net(x, layers=range(len(net)), size=(28, 20)))
    assert [y.shape[-3:] for y in f(np.ones((*data.shape[:-2], 28, 20), "float32"))] == net.shapes((28, 20))


def copying_detector(folder, rng, activation="linear", route="", yolo="anchors=5,7"):
    n = 12 if route else 6
    layers = (
        f"[conv] filters={n} activation={activation} [route] layers=-1 {route} [yolo] mask=0 classes=1 {yolo}"
    )
    net = darknet.load(written(folder, layers, (n, 2, 2)))
    net.load_state_dict({"0.linear.weight": np.eye(n)[..., None, None], "0.linear.bias": np.zeros(n)})
    return net, rng.normal(size=(1, n, 2, 2))


@pytest.mark.parametrize("feature", ["groups", "mish", "swish", "scale_x_y", "nms_kind", "new_coords"])
def test_each_option_of_yolov4_and_later_follows_its_formula(tmp_path, rng, feature):
    head = {"scale_x_y": "scale_x_y=1.5", "nms_kind": "nms_kind=greedynms", "new_coords": "new_coords=1"}
    activation = feature if feature in ("mish", "swish") else "linear"
    route = "groups=2 group_id=1" * (feature == "groups")
    net, x = copying_detector(tmp_path, rng, activation, route, head.get(feature, ""))
    y = x[0, -6:].copy()
    y = {"mish": y * np.tanh(np.log1p(np.exp(y))), "swish": y * expit(y)}.get(feature, y)
    if feature != "new_coords":
        y[[0, 1, 4, 5]] = expit(y[[0, 1, 4, 5]])
    if feature == "scale_x_y":
        y[:2] = 1.5 * y[:2] - 0.25
    assert net.dialect == "alexeyab"
    assert_matches(net.predict(x)[0].ravel(), y.ravel(), feature, 1e-5)


@pytest.mark.parametrize("anchors", ["5,7,11,13", "5,7,11"])
def test_surplus_anchors_are_left_out(tmp_path, rng, anchors):
    net, x = copying_detector(tmp_path, rng, yolo=f"num=1 anchors={anchors}")
    boxes = net.detect(x, threshold=0, overlap=1)[0].boxes
    expected = np.exp(x[0, 2:4].reshape(2, 4).T) * (5, 7)
    np.testing.assert_allclose(np.sort(boxes[:, 2:] - boxes[:, :2], 0), np.sort(expected, 0), rtol=1e-5)


def test_a_missing_anchor_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="needs 4 numbers in `anchors`, got 3; as in the fork"):
        net = darknet.load(written(tmp_path, "[yolo] classes=1 num=2 anchors=1,2,3", (12, 1, 1)))
    boxes = net.detect(np.zeros((1, 12, 1, 1)), threshold=0, overlap=1)[0].boxes
    assert_matches(boxes[:, 2:] - boxes[:, :2], [[1, 2], [3, 0.5]])


def test_a_mask_may_name_anchors_beyond_num(tmp_path):
    net = darknet.load(written(tmp_path, "[yolo] classes=1 num=1 mask=1 anchors=1,2,3,4", (6, 1, 1)))
    assert_matches(net.detect(np.zeros((1, 6, 1, 1)), threshold=0)[0].boxes, [[-1, -1.5, 2, 2.5]])


def test_boxes_of_sequences_come_step_by_step(tmp_path, rng):
    net = randomised(darknet.load(written(tmp_path, "[crnn] size=1 output=6 [yolo] classes=1")), rng)
    x = rng.normal(size=(3, 2, 4, 6, 6))
    found, first = net.detect(x, 0.1), net.detect(x[:1], 0.1)
    assert len(found) == 6 and len(first[1].boxes)
    assert_matches(found[1].boxes, first[1].boxes, tolerance=1e-5)


def test_dropblock_drops_squares_in_training(tmp_path):
    nn.manual_seed(0)
    cfg = written(tmp_path, "[dropout] dropblock=1 dropblock_size_rel=.25 probability=.3", (8, 12, 12))
    x = T.ftensor4()
    (y,) = graphc.function([x], darknet.load(cfg).train()(x))(np.ones((16, 8, 12, 12), "float32"))
    assert 0.27 < (y == 0).mean() < 0.33 and abs(y.mean() - 1) < 1e-4
    windows = np.lib.stride_tricks.sliding_window_view
    empty = windows(y == 0, (3, 3), (2, 3)).all((4, 5))
    assert (windows(empty, (3, 3), (2, 3)).any((4, 5)) == (y == 0)[:, :, 2:-2, 2:-2]).all()


@pytest.mark.parametrize(("value", "frozen"), [(1, True), (800, False)])
def test_only_a_lasting_stopbackward_freezes(tmp_path, value, frozen):
    net = darknet.load(written(tmp_path, f"[conv] activation=mish stopbackward={value} [conv]"))
    x = T.ftensor4()
    g = graphc.grad(net(x)[0].sum(), net[0].linear.bias, disconnected_inputs="ignore")
    f = graphc.function([x], g, on_unused_input="ignore")
    assert f(np.ones((1, 4, 6, 6), "float32")).any() != frozen


@pytest.mark.parametrize(
    ("layers", "named", "deviation"),
    [
        ("", None, 1e-3 + 1e-6),
        ("dilation=1 clip=1 sway=0 [yolo] classes=1 scale_x_y=1.0 iou_loss=ciou", None, 1e-3 + 1e-6),
        ("", "alexeyab", 1.1e-5**0.5),
        ("[empty]", None, 1.1e-5**0.5),
        ("[empty]", "pjreddie", 1e-3 + 1e-6),
    ],
)
def test_the_dialect_is_the_forks_only_if_the_cfg_needs_it_or_it_is_named(tmp_path, layers, named, deviation):
    cfg = written(tmp_path, f"[conv] filters=6 batch_normalize=1 activation=linear {layers}", (1, 1, 1))
    values = np.repeat([0, 1, 0, 1e-6, 1], 6).astype("<f4")  # bias, scale, mean, variance, weight
    (tmp_path / "w").write_bytes(struct.pack("<3iQ", 0, 2, 5, 0) + values.tobytes())
    (y,) = darknet.load(cfg, tmp_path / "w", dialect=named).predict(np.ones((1, 1, 1, 1)))
    np.testing.assert_allclose(y[0, 2], 1 / deviation, rtol=1e-5)


def test_the_forks_weights_for_a_cfg_of_either_dialect_ask_for_a_choice(tmp_path):
    weights = tmp_path / "w"
    darknet.load(cfg := written(tmp_path, "[lstm] output=2"), dialect="alexeyab").save_weights(weights)
    with pytest.warns(UserWarning, match=r'layer 0 \[lstm\]: .* pass dialect="alexeyab"'):
        assert darknet.load(cfg, weights).dialect == "pjreddie"
    darknet.load(cfg, weights, dialect="pjreddie")
    darknet.load(cfg := written(tmp_path, "[batchnorm]"), dialect="alexeyab").save_weights(weights)
    with pytest.raises(darknet.FormatError, match='try dialect="alexeyab"'):
        darknet.load(cfg, weights)
    with pytest.raises(ValueError, match="dialect must be pjreddie or alexeyab, got 'yolo'"):
        darknet.load(cfg, dialect="yolo")


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("a -1\r\nb 0\r\nc 0\r\n\r\n", None),
        ("a -1\nb 0\n", "its tree has 2 classes, but it needs 3"),
        ("a -1\nb 1\nc 0\n", "names.tree:2: expected a name, then -1 or the index of an earlier class"),
    ],
)
def test_a_tree_is_found_above_the_cfgs_folder_and_checked(tmp_path, tree, message):
    (tmp_path / "cfg").mkdir()
    (tmp_path / "names.tree").write_bytes(tree.encode("utf-8-sig"))
    cfg = written(tmp_path / "cfg", "[softmax] tree=names.tree", 3)
    if message:
        with pytest.raises(darknet.FormatError, match=message):
            darknet.load(cfg)
    else:
        assert_matches(darknet.load(cfg).predict(np.log([[5, 1, 3]]))[0], [[1, 0.25, 0.75]])
