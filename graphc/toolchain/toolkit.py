"""Whether nvcc suits the driver and the GPU, and what it should compile for."""

from __future__ import annotations

import json
import re
import subprocess
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from graphc.graph.errors import DeviceError
from graphc.toolchain import cache
from graphc.toolchain.cuda_compiler import NO_NVCC

_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: Version
    architectures: tuple[int, ...]  # 90 stands for sm_90

    @classmethod
    def of(cls, nvcc: str) -> Toolkit:
        release = re.search(r"release (\d+)\.(\d+)", _ask(nvcc, "--version"))
        codes = re.findall(r"\bsm_(\d+)\b", _ask(nvcc, "--list-gpu-code"))
        if not (release and codes):
            raise DeviceError(f"{nvcc} does not tell its version and its GPUs; install CUDA 12 or newer")
        return cls(nvcc, Version(*map(int, release.groups())), tuple(map(int, codes)))

    def __str__(self) -> str:
        return f"{self.nvcc} is of CUDA {self.version}"

    def _check_driver(self, driver: Version) -> None:
        """Machine code runs on any driver of the same major version, or a later one."""
        if driver.major < (major := self.version.major):
            release = f" (release {_FIRST_DRIVERS[major]} or later)" if major in _FIRST_DRIVERS else ""
            raise DeviceError(
                f"{self}, but the driver is for CUDA {driver}; install a driver for CUDA {major}{release}, "
                f"or nvcc of CUDA {driver} with a PyCUDA built against it"
            )

    def target(self, architecture: int, driver: Version) -> str:
        """A GPU that is newer than nvcc gets the code of the newest that nvcc knows."""
        self._check_driver(driver)
        if not (earlier := [known for known in self.architectures if known <= architecture]):
            raise DeviceError(
                f"{self}, which supports GPUs from sm_{min(self.architectures)} on, and this one is "
                f"sm_{architecture}; install an older CUDA toolkit (CUDA 12 goes back to sm_50)"
            )
        # Machine code serves one generation. For a later one the driver has to compile the PTX.
        if max(earlier) // 10 != architecture // 10 and driver < self.version:
            raise DeviceError(
                f"{self}, which does not know sm_{architecture}, and a driver for CUDA {driver} cannot read "
                f"its PTX; install a newer CUDA toolkit, or a driver for CUDA {self.version}"
            )
        return f"sm_{max(earlier)}"


def matched(nvcc: str | None, architecture: int, driver: Version) -> tuple[str, str, str]:
    """nvcc's identity, version and target. They are cached, so a warm start runs nothing; a refusal is not.

    With no nvcc, they are those of the last one that served such a GPU and driver.
    """

    def ask(program: str) -> bytes:
        toolkit = Toolkit.of(program)
        answers = cache.tool_identity(program), str(toolkit.version), toolkit.target(architecture, driver)
        return json.dumps(answers).encode()

    key = [str(architecture), str(driver)]
    if nvcc:
        entry = cache.cached(".toolkit", key, partial(ask, nvcc), [cache.tool_identity(nvcc)])
    elif earlier := cache.find_from_any_tool(".toolkit", key):
        entry = earlier
    else:
        raise DeviceError(NO_NVCC)
    identity, version, target = json.loads(entry.code)
    return identity, version, target


def _ask(nvcc: str, option: str) -> str:
    try:
        return subprocess.run(
            [nvcc, option], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
        ).stdout
    except OSError as error:
        raise DeviceError(f"{nvcc} cannot be run ({error})") from None
