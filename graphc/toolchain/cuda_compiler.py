"""Running nvcc through PyCUDA, through the cache."""

from __future__ import annotations

import os
import shutil

from graphc.toolchain import cache
from graphc.toolchain.failures import NotCached, failure
from graphc.toolchain.wheels import in_wheel

# Multiply-adds only where the source asks for them, so that fusion does not change a value.
# Uncompressed, the PTX beside the machine code can be read by any tool.
OPTIONS = ("--no-compress", "--fmad=false", "-std=c++17", "-w")


USUAL_HOME = "/usr/local/cuda"
NO_NVCC = "nvcc is not on PATH, under CUDA_HOME or in NVIDIA's wheels"


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), USUAL_HOME]
    candidates = ["nvcc", *(os.path.join(home, "bin", "nvcc") for home in homes if home)]
    if found := next(filter(None, map(shutil.which, candidates)), None):
        return found
    wheel = in_wheel("nvidia-cuda-nvcc", "nvcc")
    return shutil.which(str(wheel[0])) if wheel else None


def compile_image(nvcc: str | None, source: str, architecture: str) -> bytes:
    """A fat binary with machine code for `architecture`, and PTX for any later one.

    With no nvcc, what any nvcc made will do.
    """
    flags = [
        os.environ.get(name, "")
        for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PYCUDA_DEFAULT_NVCC_FLAGS")
    ]
    # Code that asks for sm_90a's own instructions is built for that alone: -arch would add plain sm_90's PTX.
    specific = "sm_90a" if "__CUDA_ARCH_FEAT_SM90_ALL" in source else None
    ingredients = [source, architecture, *OPTIONS, *flags]
    if not nvcc:
        if not (entry := cache.find_from_any_tool(".fatbin", ingredients)):
            raise NotCached(NO_NVCC)
        return entry.code

    def build() -> bytes:
        import pycuda.compiler
        import pycuda.driver

        try:
            image: bytes = pycuda.compiler.compile(
                source,
                nvcc,
                list(OPTIONS),
                no_extern_c=True,
                arch="compute_90a" if specific else architecture,
                code=f"{specific},compute_90a" if specific else None,
                cache_dir=False,
                target="fatbin",
            )
        except pycuda.driver.CompileError as error:
            raise failure(nvcc, error.stderr or str(error), source, ".cu") from None
        return image

    return cache.cached(".fatbin", ingredients, build, [cache.tool_identity(nvcc)]).code
