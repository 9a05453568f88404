"""Tests take the back end as a parameter. CUDA means a real GPU if there is one, else the simulator."""

import functools
import os
import shutil
import sys
import tempfile
import zlib

import numpy as np
import pytest

import graphc
from graphc.execute import program_cache
from graphc.execute.planner import Planner
from graphc.runtime.opencl import devices as opencl_devices
from graphc.toolchain.cuda_compiler import NO_NVCC, find_nvcc
from tests import gpusim, optional, sampling
from tests.separate_buffers import separate_buffers

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
OPENCL = pytest.param("opencl", marks=pytest.mark.opencl)


def pytest_configure(config):
    """A run starts from an empty cache of its own, which its workers and child processes share."""
    if not hasattr(config, "workerinput"):
        if not (folder := os.environ.pop("GRAPHC_TESTS_CACHE", "")):  # real_gpu.py's processes share one
            folder = tempfile.mkdtemp(prefix="graphc-tests-")
            config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["GRAPHC_FLAGS"] = f"cache_dir={folder}"
        graphc.config.cache_dir = folder
        os.environ["POCL_CACHE_DIR"] = os.path.join(folder, "pocl")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each child process takes a second longer
    os.environ.update(THEANORC="", THEANO_FLAGS="")  # the user's own must not reach the tests
    graphc.config.device = "numpy"  # a test that wants kernels says so
    graphc.config.floatX = "float64"
    graphc.config.tune = "off"  # a test of the tuner says so


@functools.cache
def start_cuda():
    """Whether the CUDA tests run on the simulator."""
    if gpusim.real_gpu_present():
        return False
    gpusim.activate()
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.cuda)
    for item in list(sampling.left_out(items)):
        item.add_marker(pytest.mark.sweep)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    caught = getattr(report, "call", None) and report.call.excinfo
    return optional.skip_if_lacking(report, caught and caught.value)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return optional.skip_if_lacking((yield), call.excinfo and call.excinfo.value)


def pytest_runtest_setup(item):
    if item.get_closest_marker("opencl"):
        try:
            opencl_devices.numbered(0)
        except graphc.DeviceError as error:
            optional.lacking(str(error))
    if item.get_closest_marker("cuda") or item.get_closest_marker("needs_nvcc"):
        if not (nvcc := find_nvcc()):
            optional.lacking(f"{NO_NVCC}, so no CUDA can be compiled")
        if not shutil.which("nvcc"):
            os.environ["PATH"] += os.pathsep + os.path.dirname(nvcc)
    if item.get_closest_marker("cuda"):
        simulated = start_cuda()
        if item.get_closest_marker("simulated") and not simulated:
            pytest.skip("only the simulator counts what the driver does")


@pytest.fixture(autouse=True)
def _own_programs(request):
    """Tests share compiled code. They share no Programs, since many change the planner's rules."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program_cache, "own_code", lambda: request.node.nodeid)
        yield


@pytest.fixture(autouse=True)
def _separate_buffers(request):
    """For the sanitizer's sample, and for a third of the cases that take CUDA as their back end.

    The others keep the arena, whose reuse of memory needs testing too.
    """
    item = request.node
    in_share = (
        sampling.back_end(sampling.parameters_of(item)) == "cuda" and zlib.crc32(item.name.encode()) % 3 == 0
    )
    counts = item.get_closest_marker("simulated")  # the driver's calls, which this would add to
    with pytest.MonkeyPatch.context() as patch:
        if (
            item.get_closest_marker("cuda")
            and not counts
            and (in_share or item.get_closest_marker("sanitize"))
        ):
            separate_buffers(patch)
        yield


@pytest.fixture
def simulator():
    return start_cuda()


@pytest.fixture(params=["numpy", "cpu", CUDA, OPENCL])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", CUDA, OPENCL])
def native(request):
    """The back ends that generate code."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cache_dir(request, tmp_path, monkeypatch):
    """An empty cache. OpenCL's binaries go there too, as they do with a driver that keeps none itself."""
    if request.node.get_closest_marker("opencl"):
        monkeypatch.setattr("graphc.toolchain.opencl_compiler.has_src_build_cache", lambda device: False)
    monkeypatch.setattr(graphc.config, "cache_dir", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def planned(monkeypatch):
    """An entry for each Program that is planned."""
    made, program = [], Planner.program
    monkeypatch.setattr(Planner, "program", lambda *arguments: made.append(None) or program(*arguments))
    return made


@pytest.fixture
def driver():
    """PyCUDA, as another library in the process would use it."""
    import pycuda.driver

    pycuda.driver.init()
    (context := pycuda.driver.Device(0).retain_primary_context()).push()
    yield pycuda.driver
    context.pop()


@pytest.fixture(autouse=True)
def _without_theanos_quirks_afterwards():
    yield
    if quirks := sys.modules.get("graphc.compat.quirks"):
        quirks.remove()
