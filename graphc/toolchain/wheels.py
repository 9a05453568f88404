"""Finding NVIDIA's programs and libraries where pip put them."""

from __future__ import annotations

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
