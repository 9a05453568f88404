"""A call needs little of its thread's stack, whatever its kernels and however large its plan."""

import re
import subprocess

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.runtime import library
from graphc.runtime.cpu import workspace
from graphc.toolchain.c_compiler import command_line, find_compiler
from tests.support import assert_matches, run_python


def every_kind():
    """Inputs, outputs and values, with the largest scratch of each kind of kernel."""
    rng = np.random.default_rng(0)
    shapes = [(512, 512), (2, 32, 24, 24), (32, 32, 3, 3), (9000, 1, 4)]
    values = [*(rng.normal(size=shape).astype("float32") for shape in shapes), np.int32([[1, 2, 3] * 400])]
    inputs = x, images, filters, scores, labels = [T.TensorType(v.dtype, [False] * v.ndim)() for v in values]
    double, convolved = x.astype("float64"), T.nnet.conv2d(images, filters, border_mode="half")
    outputs = [
        x.T.dot(x),
        double.T.dot(double + 1),
        x.dot(x[:, :3]),
        x.sum(0),
        x.cumsum(0),
        T.nnet.softmax(x),
    ]
    outputs += [T.inc_subtensor(x[labels[0]], 1), x.T + 1, convolved]
    outputs.append(graphc.grad(T.nnet.ctc_loss(scores, labels).sum(), scores))
    return inputs, outputs, values


def in_a_small_thread(work):
    script = f"""
import threading, concurrent.futures, tests.runtime.test_small_stacks as tests
threading.stack_size(64 * 1024)
concurrent.futures.ThreadPoolExecutor().submit(tests.{work.__name__}).result()
print("done")"""
    return run_python("-c", script).stdout


def compile_and_call_every_kind():
    inputs, outputs, values = every_kind()
    got = graphc.function(inputs, outputs, device="cpu")(*values)
    x = values[0].astype("float64")
    assert_matches(got[1], np.einsum("ki,kj", x, x + 1))  # BLAS itself needs a larger stack
    assert all(np.isfinite(result).all() for result in got)


def call_with_many_arrays():
    inputs = [T.dvector() for _ in range(5000)]
    got = graphc.function(inputs, [-x for x in inputs], device="cpu")(*np.arange(5000.0)[:, None])
    assert_matches(np.concatenate(got), -np.arange(5000.0))


@pytest.mark.parametrize(
    "work", [compile_and_call_every_kind, pytest.param(call_with_many_arrays, marks=pytest.mark.sweep)]
)
def test_a_thread_with_a_stack_of_64_kib_can_call(work):
    assert in_a_small_thread(work) == "done\n"


def test_every_frame_is_small_and_bounded(tmp_path):
    inputs, outputs, values = every_kind()
    module = graphc.function(inputs, outputs).plan(*values, target="cpu").source
    for source in (module, library.source()):
        (tmp_path / "a.c").write_text(source)
        command = [*command_line(find_compiler()), "-fstack-usage", "-c", "a.c"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        frames = re.findall(r"(\S+)\t(\d+)\t(\S+)", (tmp_path / "a.su").read_text())
        assert frames and [f for f in frames if int(f[1]) > 8192 or f[2] == "dynamic"] == []


def test_no_room_for_the_workspace_is_an_error_that_changes_nothing(monkeypatch):
    w = graphc.shared(np.eye(2) * 2)
    f = graphc.function([], updates={w: w.dot(w)}, device="cpu")
    f()
    with monkeypatch.context() as patch, pytest.raises(graphc.OutOfMemoryError):
        patch.setattr(workspace, "SCRATCH_BYTES", 2**60)
        f()
    f()
    assert_matches(w.get_value(), np.eye(2) * 16)
