"""examples/read_digits.py, as a user runs it."""

import re

import numpy as np
import pytest

import graphc
from examples import read_digits as demo
from tests.optional import require
from tests.support import ROOT, run_python

DEMO = ROOT / "examples" / "read_digits.py"
PACKAGES = "mlxtend", "PIL", "tqdm"


@pytest.mark.parametrize(
    ("options", "most", "precision"),
    [
        (["--steps", 400], 15, "float32"),
        *(
            pytest.param([], 6, p, marks=pytest.mark.sweep)
            for p in ("float32", "mixed_bfloat16", "mixed_float16")
        ),
    ],
)
def test_it_learns_to_read(tmp_path, options, most, precision):
    require(*PACKAGES)
    one_thread = {"OMP_NUM_THREADS": "1"}  # as other tests run too
    flags = f"precision={precision}"
    done = run_python(DEMO, "--device", "cpu", *options, flags=flags, cwd=tmp_path, environment=one_thread)
    assert ("float16(" in done.stdout) == (precision != "float32")
    assert float(re.search(r"Character error: ([\d.]+)%", done.stdout)[1]) <= most
    assert "Conv2d{padding=half} + add + MaxPool" in done.stdout and "100%" in done.stderr
    assert (tmp_path / "readings.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.cuda
def test_cuda_gives_the_cpus_losses(tmp_path):
    require(*PACKAGES)

    def losses(device):
        options = ["--steps", 4, "--batch", 3, "--test-strings", 3, "--losses"]
        printed = run_python(DEMO, *options, flags=f"device={device}", cwd=tmp_path).stdout
        assert f"Plan for {device}" in printed
        return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", printed)]

    on_cpu = losses("cpu")
    assert len(on_cpu) == 4
    np.testing.assert_allclose(losses("cuda"), on_cpu, rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.cuda
@pytest.mark.sweep
@pytest.mark.filterwarnings("error:graphc")
def test_its_training_on_cuda_follows_the_cpus(simulator, monkeypatch):
    """On made-up digits, so it needs no package. A real GPU gets the demo's batch, and is tuned."""
    monkeypatch.setattr(graphc.config, "tune", "off" if simulator else "on")
    steps, batch = (4, 3) if simulator else (6, 32)

    def losses(device):
        rng = np.random.default_rng(0)
        digits = rng.random((10, demo.SIDE, demo.SIDE), "float32"), np.arange(10, dtype="int32")
        train, _ = demo.compile_model(demo.initial_weights(rng), device)
        return [train(*demo.paste_strings(digits, batch, rng), np.float32(1e-3)) for _ in range(steps)]

    on_cpu = losses("cpu")
    assert on_cpu[-1] < on_cpu[0]
    # Adam magnifies rounding: after six steps, the CPU and NumPy are 5e-5 apart.
    np.testing.assert_allclose(losses("cuda"), on_cpu, rtol=1e-3, equal_nan=False)
