"""Finding a device, building for it, and tuning on it."""

import re

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends.devices import choose
from tests.support import assert_matches, run_python

pytestmark = pytest.mark.opencl

START = "import sys, graphc, graphc.tensor as T; x = T.fvector()\n"
CALL = "graphc.function([x], x + 1, device='opencl')([1])"


def test_a_plan_needs_no_driver_and_auto_takes_none():
    plan = "print(graphc.function([x], x.sum()).plan((9,), target='opencl').source)\n"
    auto = "print(graphc.function([x], x, device='auto').device, 'pyopencl' in sys.modules)"
    printed = run_python("-c", START + plan + auto).stdout
    assert "__kernel" in printed and re.search(r"(cpu|cuda:0) False\n$", printed)


def test_what_is_missing_is_named(tmp_path):
    absent = run_python("-c", START + "sys.modules['pyopencl'] = None\n" + CALL, check=False)
    assert "pip install 'graphc[opencl]'" in absent.stderr
    nothing = "import pyopencl; pyopencl.get_platforms = list\n"
    assert "no OpenCL device was found" in run_python("-c", START + nothing + CALL, check=False).stderr
    doctor = run_python("-c", nothing + "from graphc import doctor; print(*doctor._opencl())").stdout
    assert re.search(r"missing OpenCL .*\n +fix: .*pocl", doctor)
    with pytest.raises(graphc.DeviceError, match="no OpenCL device number 99"):
        choose("opencl:99")


def test_the_doctor_lists_each_device_and_runs_on_it():
    from graphc import doctor

    device, report = choose("opencl").device, "\n".join(map(str, doctor.examine()))
    assert f"{device.name}, {device.model}, on {device.queue.device.platform.name}" in report
    assert re.search(f"ok +run on {device.name} a convolution", report)


def test_a_forked_child_is_told_and_does_not_hang():
    fork = f"{CALL}\nimport os\nif os.fork(): os.wait()\nelse: {CALL}"
    assert "cannot be used after a fork" in run_python("-c", START + fork).stderr


def test_binaries_are_cached_for_a_driver_that_keeps_none(cache_dir, monkeypatch):
    from graphc.toolchain import opencl_compiler

    x, program, made = T.fvector(), opencl_compiler.cl.Program, []
    monkeypatch.setattr(opencl_compiler.cl, "Program", lambda *a: made.append(len(a)) or program(*a))
    for _ in range(2):
        assert graphc.function([x], x * 3, device="opencl")([2]) == 6
    assert made == [2, 3, 3] and len(list(cache_dir.glob("*.clbin"))) == 1  # from source only once


class Scaled(graphc.Op):
    itypes = otypes = (T.fvector,)

    def __init__(self, **factors):
        for language, factor in factors.items():
            setattr(
                self, f"{language}_template", f"{{{{ outputs[0] }}}}[i] = {factor} * {{{{ inputs[0] }}}}[i];"
            )

    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = 9 * inputs[0]


@pytest.mark.parametrize(
    ("factors", "used"),
    [({"c": 1, "cuda": 2}, 2), ({"c": 1, "cuda": 2, "opencl": 3}, 3), ({"opencl": 3}, 3), ({"cuda": 2}, 9)],
)
def test_which_of_a_users_templates_runs(factors, used):
    x = T.fvector()
    assert graphc.function([x], Scaled(**factors)(x), device="opencl")([1]) == used


def test_cuda_that_is_not_opencl_is_traced_to_its_node():
    x = T.fvector()
    f = graphc.function([x], Scaled(c=1, cuda="__expf(0)")(T.cumsum(x)).sum(), device="opencl")
    with pytest.raises(graphc.CompileError, match=r"(?s)CUDA template of Scaled.*failed-\w+\.cl:\d+.*__expf"):
        f([1, 2])


def test_the_quickest_tile_wins_unless_it_is_wrong(rng, monkeypatch, cache_dir):
    from graphc.backends.opencl import autotuner

    times, compiled = iter([4, 3, 1, 2]), autotuner.compiled
    monkeypatch.setattr(graphc.config, "tune", "on")
    monkeypatch.setattr(autotuner, "least_seconds", lambda mean_of: (mean_of(1), next(times))[1])
    tiles, ranked = [], autotuner.ranked
    monkeypatch.setattr(autotuner, "ranked", lambda *a: tiles.extend(ranked(*a)) or ranked(*a))

    def spoiling(queue, source):
        marked = "BM = {}, BN = {}, BK = {}, TM = {}, TN = {}".format(*tiles[2]) in source
        return compiled(queue, source.replace("stop = MIN(", "stop = -1 + MIN(") if marked else source)

    monkeypatch.setattr(autotuner, "compiled", spoiling)
    (x, y), (a, b) = T.fmatrices(2), rng.normal(size=(2, 128, 128)).astype("float32") / 4
    f = graphc.function([x, y], T.tanh(x.dot(y)), device="opencl")
    with pytest.warns(UserWarning, match="tuner drops .* differs"):
        assert_matches(f(a, b), np.tanh(a @ b))
    assert_matches((again := f.copy())(a, b), np.tanh(a @ b))  # no time is left to give, so it is remembered
    assert again.latest_plan().steps[0].method == f"{tiles[3]} (tuned)"


def test_theanos_name_for_a_device():
    program = "import graphc.compat; graphc.compat.install(); import theano; print(graphc.config.device)"
    assert run_python("-c", program, environment={"THEANO_FLAGS": "device=opencl0:0"}).stdout == "opencl:0\n"
    missing = run_python("-c", program, environment={"THEANO_FLAGS": "device=opencl7:0"})
    assert missing.stdout == "cpu\n" and "no device 0 on platform 7" in missing.stderr
