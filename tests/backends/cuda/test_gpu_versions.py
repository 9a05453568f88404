"""A driver, an nvcc and a GPU that may not suit each other."""

import re

import numpy as np
import pytest

import graphc
from graphc.runtime.cuda import gpu
from graphc.toolchain.cuda_compiler import find_nvcc
from graphc.toolchain.toolkit import Toolkit, Version
from tests.backends.cuda.driver_support import script, the_gpu
from tests.gpu_support import architecture


def test_the_target_is_the_newest_that_nvcc_knows_and_the_gpu_runs():
    toolkit, old, new = Toolkit("nvcc", Version(12, 4), (50, 80, 86, 90)), Version(12, 2), Version(13, 0)
    assert [toolkit.target(n, old) for n in (50, 86, 89)] == ["sm_50", "sm_86", "sm_86"]
    assert toolkit.target(120, new) == "sm_90"
    with pytest.raises(graphc.DeviceError, match=r"does not know sm_120.*a driver for CUDA 12.4"):
        toolkit.target(120, old)
    with pytest.raises(graphc.DeviceError, match=r"a driver for CUDA 12 \(release 525 or later\)"):
        toolkit.target(86, Version(11, 8))
    with pytest.raises(graphc.DeviceError, match=r"from sm_50 on, and this one is sm_37; install an older"):
        toolkit.target(37, new)


def wrapped_nvcc(folder, monkeypatch, codes):
    """nvcc, but for the list of GPUs that it knows."""
    wrapper = folder / "nvcc"
    wrapper.write_text(
        f'#!/bin/sh\n[ "$1" = --list-gpu-code ] && exec echo {codes}\nexec {find_nvcc()} "$@"\n'
    )
    wrapper.chmod(0o700)
    monkeypatch.setattr(gpu, "find_nvcc", lambda: str(wrapper))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("codes", "advice"),
    [("sm_100 sm_120", "install an older CUDA toolkit"), ("", "install CUDA 12 or newer")],
)
def test_an_nvcc_that_cannot_serve_the_gpu_is_refused_on_opening(tmp_path, monkeypatch, codes, advice):
    wrapped_nvcc(tmp_path, monkeypatch, codes)
    with pytest.raises(graphc.DeviceError, match=f"CUDA is not available: .*{advice}"):
        gpu.Gpu(0)


@pytest.mark.sweep
@pytest.mark.simulated
def test_a_gpu_that_is_newer_than_nvcc_runs_its_ptx(tmp_path, monkeypatch):
    newest = min(architecture(), 80)
    wrapped_nvcc(tmp_path, monkeypatch, "sm_75 sm_80")
    device, result = gpu.Gpu(0), np.zeros(1, "int32")
    image = device.compiled('extern "C" __global__ void tell(int* out) { *out = __CUDA_ARCH__; }')
    with device.current():
        device.module(image)  # as graphc loads it
        device.driver.module_from_buffer(image).get_function("tell")(
            device.driver.Out(result), block=(1, 1, 1)
        )
    assert result[0] == 10 * newest


@pytest.mark.simulated
def test_auto_falls_back_on_the_cpu_if_the_driver_is_a_major_version_behind():
    done = script(
        """
from graphc.backends.devices import choose
print(choose("auto").name, choose("auto").reason)
used()
""",
        GPUSIM_DRIVER_VERSION="11080",
    )
    reason = r"CUDA is not available: .*nvcc is of CUDA .*, but the driver is for CUDA 11.8; install a driver"
    assert re.match(f"cpu {reason}", done.stdout) and re.search(f"DeviceError: {reason}", done.stderr)


@pytest.mark.simulated
def test_code_that_the_driver_refuses_is_a_device_error_with_both_versions(monkeypatch):
    device = the_gpu()
    monkeypatch.setenv("GPUSIM_DRIVER_VERSION", "12000")
    message = r"unsupported PTX version.*nvcc is of CUDA .* the driver is for CUDA .*install a driver"
    with pytest.raises(graphc.DeviceError, match=message), device.current():
        device.module(b".version 8.8\n.target sm_75\n")


@pytest.mark.cuda
def test_pycudas_errors_reach_no_user():
    with pytest.raises(graphc.DeviceError, match="cuda:0: cuMemAlloc failed"), the_gpu().current():
        the_gpu().driver.mem_alloc(0)
