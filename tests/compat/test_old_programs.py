"""Whole programs and libraries of Theano's day, unmodified, through `graphc run`."""

import re

import numpy as np

from tests.support import ROOT, run_python

PROGRAMS = ROOT / "tests" / "compat" / "old_programs"


def launch(*words, device, folder):
    home = {"HOME": str(folder)}  # Keras keeps its settings there
    return run_python(
        "-m", "graphc", "run", *words, flags=f"device={device}", environment=home, cwd=folder
    ).stdout


def test_the_example_prints_theanos_costs(tmp_path):
    printed = launch(ROOT / "examples" / "theano_lenet.py", 3, device="cpu", folder=tmp_path)
    recorded = [[1.480674, 70.8], [1.298711, 66.2], [1.210764, 56.8]]  # by Theano 0.8.2 on Python 2.7
    results = np.array(re.findall(r"cost (\S+), test error (\S+)%", printed), float)
    np.testing.assert_allclose(results, recorded, rtol=0, atol=2e-6)
    assert "on the cpu" in printed and (tmp_path / "lenet.pkl").exists()


def test_lasagne_trains_a_convnet(tmp_path):
    assert launch(PROGRAMS / "lasagne_convnet.py", device="numpy", folder=tmp_path) == "convnet 1.0\n"


def test_keras_trains_saves_and_reloads(tmp_path):
    printed = launch(PROGRAMS / "keras_models.py", device="numpy", folder=tmp_path)
    assert printed.splitlines() == ["convnet 1.0 True", "lstm 1.0 True"]


def test_keras_flips_kernels_that_tensorflow_trained(tmp_path):
    (tmp_path / "convert.py").write_text(
        "import h5py, keras, numpy as np\n"
        "model = keras.Sequential([keras.layers.Conv2D(1, (2, 3), input_shape=(4, 4, 1), use_bias=False)])\n"
        "model.set_weights([np.arange(6).reshape(2, 3, 1, 1)])\n"
        "model.save_weights('weights.h5')\n"
        "with h5py.File('weights.h5') as file: file.attrs['backend'] = b'tensorflow'\n"
        "model.load_weights('weights.h5')\n"
        "print(model.get_weights()[0].ravel())"
    )
    assert launch("convert.py", device="numpy", folder=tmp_path) == "[5. 4. 3. 2. 1. 0.]\n"
