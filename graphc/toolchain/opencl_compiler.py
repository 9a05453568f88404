"""Building OpenCL C with the device's driver, through the cache."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from graphc.toolchain import cache
from graphc.toolchain.failures import failure

# How drivers name their input. PoCL puts the word "error" first.
_PLACE = re.compile(r"(error: )?(?:\S+\.cl|<source>|<kernel>|<?program.source>?):(\d+):(\d+)\S*")


def built(context: Any, device: Any, source: str, driver: Sequence[str], has_float64: bool) -> cl.Program:
    options = ["-cl-std=CL1.2", "-w"]
    if not has_float64:
        options.append("-cl-single-precision-constant")
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def from_source() -> cl.Program:
        try:
            return cl.Program(context, source).build(options, [device], cache_dir=False)
        except cl.RuntimeError as error:
            said = _PLACE.sub(lambda m: f"<stdin>:{m[2]}:{m[3]}:" + " error:" * bool(m[1]), str(error))
            raise failure(f"the driver of {device.name.strip()}", said, source, ".cl") from None

    def binary() -> bytes:
        program = from_source()
        devices, binaries = map(program.get_info, (cl.program_info.DEVICES, cl.program_info.BINARIES))
        return bytes(binaries[devices.index(device)])

    if has_src_build_cache(device):  # asking PoCL for a binary would compile each kernel twice
        return from_source()
    image = cache.cached(".clbin", [source, *options], binary, driver).code
    return cl.Program(context, [device], [image]).build(options, [device])
