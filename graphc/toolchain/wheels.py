"""Finding NVIDIA's programs and libraries where pip put them."""

from __future__ import annotations

import re
from pathlib import Path

# The `nvcc` extra. A PyCUDA built against 13.0 loads with every driver for CUDA 13.
NVCC_WHEELS = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm,profiler]==13.0.*"


def in_wheel(wheel: str, name: str) -> tuple[Path, str] | None:
    """The file called `name` in an installed wheel, and that wheel's version."""
    from importlib import metadata  # slow to import

    for found in metadata.distributions(name=wheel):
        for file in found.files or ():
            if file.name == name:
                return Path(file.locate()), found.version
    return None


def overwritten_by(wheel: str) -> list[str]:
    """The installed wheels, with their versions, whose files `wheel` would replace.

    Those whose names differ only in a suffix such as -cu12 share a folder, and pip does not see the clash.
    """
    from importlib import metadata

    names = dict.fromkeys(re.sub(r"-cu\d+$", f"-cu{cuda}", wheel) for cuda in (11, 12, 13))
    return [f"{name} {found.version}" for name in names for found in metadata.distributions(name=name)]
