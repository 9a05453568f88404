"""The part that builds PyCUDA, installs what is missing and describes the machine.

It runs in a child, since a compiler, pip or the driver could hang.
"""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import gpusim
from tests.gpusim import pycuda_build
from tests.gpusim.toolchain import BuildError, call, cuda_include, pip
from tests.hardware.command import Command
from tests.hardware.process import ROOT
from tests.hardware.schedule import Result

# Not the `test` extra, whose PyTorch, Triton, cuBLAS and cuDNN are far too large to carry in a folder.
TEST_PACKAGES = ("pytest", "jinja2", "sympy", "networkx", "safetensors", "setuptools")
# Only some tests need these, and only NumPy with them. Without one, those tests are skipped.
OPTIONAL_PACKAGES = ("scipy", "mlxtend", "pillow", "tqdm")
NO_GPU = "There is no real GPU here: no NVIDIA driver offers a device. --rehearse uses the simulator."

CARD_PROBE = """
import pycuda.driver as cuda
cuda.init()
card, version = cuda.Device(0), cuda.get_driver_version()
print(f"{card.name()}, sm_%d%d, {card.total_memory() >> 20} MiB" % card.compute_capability())
print(f"CUDA {version // 1000}.{version % 1000 // 10}")
"""


class SetUp(Command):
    def __init__(
        self, scratch: Path, wheels: Path | None, also: list[str], rehearse: bool, gpu: bool
    ) -> None:
        """Without `gpu`, none is looked for."""
        super().__init__("set-up", scratch)
        self._task = json.dumps([wheels and str(wheels), also, rehearse, gpu])

    def words(self, path: str, seconds_left: float) -> list[str]:
        return [sys.executable, "-m", __name__, path, self._task]

    def result(self) -> Result:
        if self.status is None:
            return Result("unfinished", round(self.seconds))
        if self.status:
            last_words = self.process.output().strip().splitlines()[-5:]
            return Result(f"FAILED with status {self.status}", round(self.seconds), details=last_words)
        return Result("passed", round(self.seconds))

    def adopt(self) -> None:
        """Put what it has built on this process's path, and on its children's."""
        os.environ.update(self.findings()["environment"])
        sys.path += [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path not in sys.path]


def fill(folder: Path, python: str, machine: str, also: list[str], optional: bool) -> None:
    """Download what a machine with no network needs."""
    folder.mkdir(parents=True, exist_ok=True)
    pycuda_build.download_archive(folder)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    target = ["--python-version", python, *(f"--platform={tag}_{machine}" for tag in tags)]
    packages = [*pycuda_build.REQUIREMENTS, *TEST_PACKAGES, *also]
    pip("download", "--only-binary=:all:", "--dest", folder, *target, *packages)
    if optional:
        pip("download", "--only-binary=:all:", "--no-deps", "--dest", folder, *target, *OPTIONAL_PACKAGES)
    (folder / "also.txt").write_text("".join(f"{name}\n" for name in also))
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    print(f"{folder}: {megabytes:.1f} MB for Python {python}")


def _version(requirement: str) -> str | None:
    found = importlib.metadata.distributions(name=re.match(r"[\w.-]+", requirement)[0])
    return next((distribution.version for distribution in found), None)


def _prepare(wheels: Path | None, also: list[str], rehearse: bool) -> None:
    def install_optional(name: str) -> list[Path]:
        if not _version(name) and (not wheels or any(wheels.glob(f"{name}-*.whl"))):
            with contextlib.suppress(BuildError):
                return [pycuda_build.installed(["--no-deps", name], wheels)]
        return []

    if wheels and (wheels / "also.txt").exists():
        also = [*also, *(wheels / "also.txt").read_text().split()]
    paths = [ROOT]
    if missing := sorted(name for name in {"numpy", *TEST_PACKAGES, *also} if not _version(name)):
        paths.append(pycuda_build.installed(missing, wheels))
        sys.path.append(str(paths[-1]))  # PyCUDA's build may need NumPy from there

    from graphc.toolchain.cuda_compiler import NO_NVCC, find_nvcc  # not sooner, since it needs those

    if not (nvcc := find_nvcc()):
        raise BuildError(NO_NVCC)
    if not shutil.which("nvcc"):
        os.environ["PATH"] += os.pathsep + os.path.dirname(nvcc)
    with ThreadPoolExecutor() as pool:  # while PyCUDA compiles
        optional = pool.map(install_optional, OPTIONAL_PACKAGES)
        simulated = gpusim.environment(wheels) if rehearse else {}
        paths += [*pycuda_build.import_paths(wheels), *(path for found in optional for path in found)]
    os.environ.update(simulated)
    os.environ["PYTHONPATH"] = gpusim.prepended("PYTHONPATH", paths)


def _find_sanitizer() -> str | None:
    """Look on PATH, then in nvcc's toolkit."""
    toolkit = [parent / "bin" for parent in cuda_include().parents[:3]]
    folders = [os.environ["PATH"], *map(str, toolkit)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def _describe_machine(rehearse: bool) -> dict[str, str]:
    from graphc.backends.cuda.libraries import Libraries

    def optional(*command: str) -> str:
        try:
            return call(*command, cwd=ROOT).strip().splitlines()[0]
        except BuildError:
            return "unknown"

    card, cuda_version = call(sys.executable, "-c", CARD_PROBE).splitlines()[-2:]
    release = optional("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return {
        "Card": card,
        "Driver": f"{'simulated' if rehearse else release}, for {cuda_version}",
        "nvcc": re.search(r"release .*", call("nvcc", "--version"))[0],
        "Libraries": Libraries().versions() or "none",
        "Python": f"{platform.python_version()}, PyCUDA {pycuda_build.VERSION}",
        "PyTorch": _version("torch") or "none",
        "Revision": optional("git", "describe", "--always", "--dirty"),
    }


def _main(path: str, task: str) -> None:
    wheels, also, rehearse, gpu = json.loads(task)
    if gpu and not (rehearse or gpusim.real_gpu_present()):
        raise BuildError(NO_GPU)
    before = set(os.environ.items())
    _prepare(wheels and Path(wheels), also, rehearse)
    machine = _describe_machine(rehearse) if gpu else {}
    changed = dict(os.environ.items() - before)
    findings = {"environment": changed, "sanitizer": _find_sanitizer(), "machine": machine}
    Path(path).write_text(json.dumps(findings))


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
