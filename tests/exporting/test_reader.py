"""The demo's reader, exported and run from C."""

import os
import runpy
import subprocess

import numpy as np
import pytest

import graphc
from graphc.toolchain.host import host
from tests.exporting.support import BAD_SIZE, BAD_VALUE, Failure, built, make, require, run_main, target_for
from tests.support import ROOT, assert_matches

DEMO = runpy.run_path(ROOT / "examples/read_digits.py")
SANITISER = "CFLAGS=-fsanitize=address"


def model(device):
    rng = np.random.default_rng(0)
    weights = [
        w if w.ndim > 1 else rng.normal(size=w.shape).astype("f") for w in DEMO["initial_weights"](rng)
    ]
    return DEMO["compile_model"](weights, device)


def export_reader(folder, target="cpu", batch=(0, 64), width=(0, 1024), device="numpy"):
    _, read = model(device)
    ranges = {read.maker.inputs[0].variable: {0: batch, 3: width}}
    graphc.export(read, folder, [(2, 1, 28, 24)], name="reader", target=target, ranges=ranges)
    return read


def strips(rng, *sizes):
    return [[rng.random((batch, 1, 28, width), "float32")] for batch, width in sizes]


def assert_reads(folder, read, calls, **options):
    done, results = run_main(folder, "reader", calls, **options)
    assert (done.returncode, done.stderr) == (0, "")
    for (images,), (logits,) in zip(calls, results, strict=True):
        assert_matches(logits, read(images), str(images.shape))
    return results


def test_it_reads_two_widths_with_graphcs_own_bits_and_is_clean_under_address_sanitizer(tmp_path, rng):
    read = export_reader(tmp_path, device="cpu")
    make(tmp_path, SANITISER)
    calls = strips(rng, (3, 128), (3, 77))
    for (images,), (logits,) in zip(calls, assert_reads(tmp_path, read, calls), strict=True):
        np.testing.assert_array_equal(logits, read(images))
    small = strips(rng, *((batch, width) for batch in range(3) for width in range(4, 14)))
    assert_reads(tmp_path, model("numpy")[1], small + strips(rng, (1, 1024), (64, 4)))

    for sizes, text in [((2, 3), "Conv2d: the filters `w3` span (3, 3)"), ((65, 8), "exported for 0 to 64")]:
        done, results = run_main(tmp_path, "reader", strips(rng, sizes))
        assert (done.returncode, results, len(done.stderr.splitlines())) == (BAD_SIZE, [[]], 1)
        assert text in done.stderr
    header = (tmp_path / "reader.h").read_text()
    assert "float32  (images_0, 1, 28, images_3)" in header and "images_3, from 0 to 1024" in header


@pytest.mark.cuda
def test_its_cuda_form_needs_only_the_driver(tmp_path, rng):
    read = export_reader(tmp_path, target_for("cuda"), batch=(1, 8), width=(8, 256))
    make(tmp_path)
    assert_reads(tmp_path, read, strips(rng, (2, 12), (1, 21)))
    needed = subprocess.run(["ldd", tmp_path / "build/reader"], capture_output=True, text=True).stdout
    assert "libc.so" in needed and "libcu" not in needed and "python" not in needed
    done, _ = run_main(tmp_path, "reader", strips(rng, (1, 8)), env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode and "CUDA error 100" in done.stderr


def test_its_aarch64_form_runs_under_qemu(tmp_path, rng):
    require("qemu-aarch64", "aarch64-linux-gnu-gcc")
    read = export_reader(tmp_path, "aarch64", batch=(1, 8), width=(8, 256))
    make(tmp_path)
    before = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    assert_reads(tmp_path, read, strips(rng, (2, 40), (1, 21)), before=before)


@pytest.mark.parametrize(
    ("target", "processor"),
    [
        ("x86-64", "qemu64"),
        pytest.param("x86-64-v2", "Nehalem", marks=pytest.mark.sweep),
        pytest.param("x86-64-v3", "max", marks=pytest.mark.sweep),
        pytest.param("x86-64-v4", None, marks=pytest.mark.sweep),
    ],
)
def test_an_x86_level_runs_on_a_processor_that_has_no_more(target, processor, tmp_path, rng):
    if not host().identity.startswith("x86_64") or not (processor or host().vector_bytes == 64):
        pytest.skip("this machine cannot run it")
    require("qemu-x86_64")
    read = export_reader(tmp_path, target, batch=(2, 8), width=(8, 256))
    make(tmp_path)
    before = ["qemu-x86_64", "-cpu", processor] if processor else []
    assert_reads(tmp_path, read, strips(rng, (2, 40), (3, 21)), before=before)


@pytest.mark.sweep
def test_its_training_step_follows_graphcs(tmp_path, rng):
    train, _ = model("cpu")
    images = train.maker.inputs[0].variable
    library = built(train, tmp_path, [(2, 1, 28, 24), (2, 2), ()], ranges={images: {0: (1, 32), 3: (8, 256)}})
    rate = np.float32(1e-3)
    for (x,) in strips(rng, (4, 64), (1, 21), (7, 40)):
        labels = rng.integers(1, 11, (len(x), 2), "int32")
        np.testing.assert_array_equal(library(x, labels, rate)[0], train(x, labels, rate))
    with pytest.raises(Failure, match="a label in `labels` or an input length is out of range") as caught:
        library(x, labels + 11, rate)
    assert caught.value.status == BAD_VALUE
    state = library.state()
    for variable in train.maker.definition.updated:
        np.testing.assert_array_equal(state[variable.name], variable.get_value())
