"""Whole models leave, and give the same results in ONNX Runtime at two input sizes."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from examples import read_digits
from graphc import darknet
from tests.darknet.darknet_support import REFERENCE, reference, written
from tests.onnx.saving_support import Saved, assert_same, axes
from tests.support import run_python

PROGRAMS = Path(__file__).parent / "old_programs"


def test_the_demos_reader(tmp_path, rng):
    weights = [w + rng.normal(0, 0.05, w.shape).astype("float32") for w in read_digits.initial_weights(rng)]
    _, read = read_digits.compile_model(weights, None)
    saved = Saved.of(read, tmp_path)
    assert axes(saved.model.graph.input[0]) == ["images_dim0", 1, "images_dim2", "images_dim3"]
    for shape in [(2, 1, 28, 128), (3, 1, 28, 77)]:
        images = rng.random(shape, "float32")
        assert_same(saved(images), read(images))


@pytest.mark.parametrize("library", ["lasagne", "keras"])
def test_an_old_program_saves_its_model(library, tmp_path):
    environment = {
        "HOME": str(tmp_path),
        "THEANO_FLAGS": "floatX=float32",
    }  # Keras keeps its settings at home
    program = PROGRAMS / f"{library}_to_onnx.py"
    run_python("-m", "graphc", "run", program, flags="device=numpy", environment=environment, cwd=tmp_path)
    saved = Saved(tmp_path / "model.onnx")
    for number in range(2):
        with np.load(tmp_path / f"call{number}.npz") as call:
            assert_same(saved(call["x"]), call["y"])


def yolov3_tiny(folder, thinning):
    """Its 24 layers, with the hidden ones' filters divided by `thinning`."""

    def conv(filters, size=3):
        sizes = f"filters={filters // thinning} size={size}"
        return f"[convolutional] batch_normalize=1 {sizes} stride=1 pad=1 activation=leaky"

    def head(mask):
        anchors = "anchors=10,14,23,27,37,58,81,82,135,169,344,319"
        yolo = f"[yolo] mask={mask} {anchors} classes=80 num=6"
        return f"[convolutional] filters=255 size=1 activation=linear {yolo}"

    layers = [f"{conv(16 << n)} [maxpool] size=2 stride={2 if n < 5 else 1}" for n in range(6)]
    layers += [conv(1024), conv(256, 1), conv(512), head("3,4,5"), "[route] layers=-4", conv(128, 1)]
    layers += ["[upsample] stride=2 [route] layers=-1,8", conv(256), head("0,1,2")]
    return darknet.load(written(folder, " ".join(layers), (3, 416, 416)))


@pytest.mark.parametrize(
    "thinning, sizes",
    [(8, [(64, 64), (96, 160)]), pytest.param(1, [(416, 416), (320, 224)], marks=pytest.mark.sweep)],
)
def test_yolov3_tiny(thinning, sizes, tmp_path, rng):
    net = yolov3_tiny(tmp_path, thinning)
    assert len(net) == 24
    values = {
        name: rng.uniform(0.5, 1.5, x.shape) if x.ndim == 1 else rng.normal(0, x[0].size ** -0.5, x.shape)
        for name, x in net.state_dict().items()
    }
    net.load_state_dict(values)
    saved = Saved.of(net.function(), tmp_path)
    for size in sizes:
        images = rng.random((1, 3, *size), "float32")
        assert_same(saved(images), net.function()(images))

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options, providers=["CPUExecutionProvider"])
    fused = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert fused.count("FusedConv") == 11  # each with its batch norm and its activation


@pytest.mark.parametrize("case", sorted(path.parent.name for path in REFERENCE.glob("*/net.cfg")))
def test_the_file_gives_darknets_own_outputs(case, tmp_path):
    x = np.load(REFERENCE / case / "input.npy")
    outputs = Saved.of(reference(case).function(size=x.shape[-2:]), tmp_path)(x)
    with np.load(REFERENCE / case / "expected.npz") as expected:
        assert len(outputs) == len(expected)
        for index, y in enumerate(outputs):
            np.testing.assert_allclose(y.reshape(len(y), -1), expected[f"out{index}"], 1e-4, 1e-4)
