"""The examples, as a user runs them, in small forms."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT, mpiexec, run_python
from tests.torch_oracle import resnet_in_torch, torch

EXAMPLES = ROOT / "examples"


def test_the_classifier_learns_while_its_rate_falls():
    printed = run_python(
        EXAMPLES / "mnist_classifier.py", "--device=cpu", "--epochs=3", "--images=600"
    ).stdout
    epochs = re.findall(r"rate (\S+), loss (\S+), accuracy (\S+)%", printed)
    rates, losses, accuracies = np.array(epochs, float).T
    assert re.search(r"Total +259,202", printed)
    assert list(rates) == [0.05, 0.0375, 0.0125] and losses[-1] < losses[0] / 2 and accuracies[-1] > 80


@pytest.mark.parametrize("options", [[], pytest.param(["--gpu"], marks=pytest.mark.cuda)])
def test_bare_convolution_prints_what_pytorch_gives(options, rng):
    shapes = (2, 3, 16, 16), (8, 3, 3, 3), (2, 8, 8, 8)
    x, w, dy = (torch.tensor(rng.standard_normal(shape, "float32")) for shape in shapes)
    expected = float((torch.nn.functional.conv2d(x, w, None, 2, 1) * dy).sum())
    printed = re.findall(r"= (\S+)", run_python(EXAMPLES / "bare_convolution.py", *options).stdout)
    np.testing.assert_allclose(np.array(printed, float), [expected] * 3, atol=2e-3, strict=True)


def test_the_visualiser_points_at_the_one_mark_in_a_users_picture(tmp_path):
    mine = np.zeros((200, 300, 3), "uint8")
    mine[140:160, 215:235] = 255  # about row 108 and column 108, once it is 144 x 144
    Image.fromarray(mine).save(tmp_path / "mine.png")
    options = ["--device=cpu", "--steps=20", "--image=mine.png", "--layer=pool2"]
    run_python(EXAMPLES / "visualise.py", *options, cwd=tmp_path)
    sheet = np.asarray(Image.open(tmp_path / "features.png")).astype(int)
    tiles = sheet.reshape(2, 322, 5, 300)[:, 28:316:2, 1:, 6:294:2].transpose(0, 2, 1, 3)
    for tile in tiles.reshape(8, 144, 144):
        marked = np.argwhere(abs(tile - 127) > 1)
        assert len(marked) > 10 and abs(marked - 108).max() < 24
    assert (tiles[0] != tiles[1]).any()


@pytest.mark.sweep
def test_the_visualiser_makes_its_own_picture_and_names_a_file_that_it_cannot_read(tmp_path):
    run_python(EXAMPLES / "visualise.py", "--device=cpu", "--steps=1", cwd=tmp_path)
    assert np.asarray(Image.open(tmp_path / "features.png"))[28:316, 6:294].std() > 50
    failed = run_python(EXAMPLES / "visualise.py", "--image=absent.png", cwd=tmp_path, check=False)
    assert failed.returncode == 2 and "absent.png" in failed.stderr and "Traceback" not in failed.stderr


@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cuda", marks=[pytest.mark.simulated, pytest.mark.sweep])]
)
def test_the_pretrained_resnet_gives_pytorchs_logits_and_sees_a_uniform(tmp_path, where):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    options = [f"--device={where}", "--logits=saved", "--layers", *["layer1"] * (where == "cpu")]
    assert "military uniform" in run_python(EXAMPLES / "pretrained_resnet.py", *options, cwd=tmp_path).stdout
    saved, weights = (
        np.load(tmp_path / "saved.npz"),
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"),
    )
    expected = resnet_in_torch(torch.tensor(saved["images"]), load_file(weights), training=False)
    np.testing.assert_allclose(saved["logits"], expected, rtol=0, atol=1e-3)
    if where == "cpu":
        tiles = np.asarray(Image.open(tmp_path / "features.png"))[28:252].reshape(224, 5, 236, 3)[
            :, 1:, 6:230
        ]
        for tile in tiles.transpose(1, 0, 2, 3).astype(int):
            marked = np.argwhere(abs(tile - 127).max(2) > 1)
            assert len(marked) > 10 and np.ptp(marked, axis=0).max() < 43  # a cell of layer1 sees 43 x 43

    (tmp_path / "model.safetensors").write_bytes(Path(weights).read_bytes()[:99_999])
    failed = run_python(EXAMPLES / "pretrained_resnet.py", "--model=.", cwd=tmp_path, check=False)
    assert failed.returncode == 2 and "is cut off" in failed.stderr and "Traceback" not in failed.stderr


@pytest.mark.sweep
def test_two_ranks_take_over_from_the_checkpoint_of_one(tmp_path):
    def losses(ranks, *options):
        done = mpiexec(ranks, EXAMPLES / "data_parallel.py", "--device=cpu", *options)
        assert done.returncode == 0, done.stderr
        return list(map(float, re.findall(r"loss (\S+),", done.stdout)))

    saving = f"--checkpoint={tmp_path / 'digits'}"
    unbroken, resumed = (
        losses(1, "--epochs=2"),
        losses(1, "--epochs=1", saving) + losses(2, "--epochs=2", saving),
    )
    assert unbroken[1] < unbroken[0] / 2
    np.testing.assert_allclose(resumed, unbroken, atol=1e-3)
