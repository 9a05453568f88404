"""Which copy of a library is loaded, and what the doctor advises. The libraries are tiny ones made here."""

import ctypes
import dataclasses
import shlex
import subprocess
import sys
import tomllib
import uuid

import pytest

from graphc import doctor
from graphc.backends.cuda.libraries import binding as bindings
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.toolchain.c_compiler import find_compiler
from graphc.toolchain.toolkit import Version
from tests.support import ROOT


class Machine:
    """Its only wheels are those installed here. Sonames are its own, since a library stays loaded."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.prefix = folder, monkeypatch, uuid.uuid4().hex
        others = [path for path in sys.path if path and "-packages" not in path]
        monkeypatch.setattr(sys, "path", [str(folder), *others])

    def binding(self, real, driver):
        self.monkeypatch.setattr(bindings, "driver_version", lambda: Version(driver, 4))
        builds = [build._replace(soname=self.prefix + build.soname) for build in real.builds]
        return dataclasses.replace(real, builds=builds)

    def library(self, real, cuda, folder):
        soname = self.prefix + next(build.soname for build in real.builds if build.cuda == cuda)
        values = dict.fromkeys([*real.prototypes, real.text_function], 0)
        values |= {real.version_function: 777, real.cuda_function: cuda * 1000 + 40}
        source = "".join(f"long {name}(void) {{ return {value}; }}\n" for name, value in values.items())
        (path := self.folder / folder / soname).parent.mkdir(parents=True, exist_ok=True)
        command = [*find_compiler(), "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", path, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    def record(self, wheel, *files):
        (info := self.folder / f"{wheel.replace('-', '_')}-9.5.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {wheel}\nVersion: 9.5\n")
        (info / "RECORD").write_text("".join(f"{file.relative_to(self.folder)},,\n" for file in files))

    def install(self, real, cuda):
        """In the folders of NVIDIA's wheels."""
        folder = "cudnn" if real is CUDNN else {12: "cublas", 13: "cu13"}[cuda]
        path = self.library(real, cuda, f"nvidia/{folder}/lib")
        self.record(next(build.wheel for build in real.builds if build.cuda == cuda), path)
        return path


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def label(value):
    return value.title if isinstance(value, bindings.Binding) else str(value)


def loaded_cuda(binding):
    return binding.library and getattr(binding.library, binding.cuda_function)() // 1000


@pytest.mark.parametrize(
    ("real", "installed", "driver", "expected"),
    [
        (CUBLAS, [12], 12, 12),
        (CUBLAS, [12], 13, 12),
        (CUBLAS, [12, 13], 13, 13),
        (CUBLAS, [12, 13], 12, 12),
        (CUBLAS, [13], 12, None),
        (CUDNN, [12], 13, 12),
        (CUDNN, [13], 12, None),
    ],
    ids=label,
)
def test_the_newest_wheel_that_the_driver_runs_is_taken(machine, real, installed, driver, expected):
    for cuda in installed:
        machine.install(real, cuda)
    binding = machine.binding(real, driver)
    assert binding.version() == (f"{real.title} 9.5 for CUDA {expected}" if expected else "")
    assert loaded_cuda(binding) == expected


def test_a_wheel_that_another_package_has_loaded_comes_first(machine):
    machine.install(CUBLAS, 13)
    ctypes.CDLL(machine.install(CUBLAS, 12))
    binding = machine.binding(CUBLAS, 13)
    assert (binding.version(), loaded_cuda(binding)) == ("cuBLASLt 9.5 for CUDA 12", 12)


def test_so_does_a_copy_that_it_has_loaded_from_elsewhere(machine):
    machine.install(CUDNN, 13)
    ctypes.CDLL(machine.library(CUDNN, 12, "torch/lib"))
    binding = machine.binding(CUDNN, 13)
    assert (binding.version(), loaded_cuda(binding)) == ("cuDNN 777 for CUDA 12", 12)


def test_a_second_cudnn_is_not_loaded_beside_one_that_the_driver_cannot_run(machine):
    machine.install(CUDNN, 12)
    ctypes.CDLL(machine.library(CUDNN, 13, "torch/lib"))
    assert machine.binding(CUDNN, 12).library is None


def test_a_wheel_that_was_overwritten_is_judged_by_its_files(machine):
    machine.install(CUDNN, 12)
    machine.install(CUDNN, 13)
    assert machine.binding(CUDNN, 12).library is None


@pytest.mark.parametrize(
    ("real", "driver", "wheel"),
    [
        (CUDNN, 12, "nvidia-cudnn-cu12"),
        (CUDNN, 13, "nvidia-cudnn-cu13"),
        (CUDNN, 14, "nvidia-cudnn-cu13"),
        (CUBLAS, 12, "nvidia-cublas-cu12"),
        (CUBLAS, 13, "nvidia-cublas"),
    ],
    ids=label,
)
def test_the_doctor_advises_the_wheel_for_the_driver(machine, real, driver, wheel):
    finding = doctor._library("it", machine.binding(real, driver))
    assert finding.status == "missing" and shlex.split(finding.fix)[1:] == ["-m", "pip", "install", wheel]


@pytest.mark.parametrize("held", ["nvidia-cudnn-cu11", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"])
@pytest.mark.parametrize("driver", [11, 12, 13])
def test_the_doctor_never_advises_overwriting_a_cudnn(machine, held, driver):
    machine.record(held)  # with nothing that graphc can load, as when it is cuDNN 8
    finding = doctor._library("cuDNN", machine.binding(CUDNN, driver))
    assert finding.status == "missing" and "pip" not in finding.fix
    assert "driver for CUDA 12" in finding.fix if driver == 11 else f"{held} 9.5" in finding.text


def test_no_extra_installs_cudnn():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        *project["dependencies"],
        *(x for extra in project["optional-dependencies"].values() for x in extra),
    ]
    assert any("cublas" in x for x in wanted) and not any("cudnn" in x for x in wanted)
