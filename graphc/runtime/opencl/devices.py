"""The machine's OpenCL devices, numbered across its platforms, and what each allows."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from graphc.graph.errors import DeviceError


class Limits(NamedTuple):
    """By default, those that every GPU for OpenCL 1.2 is likely to meet."""

    threads: int = 256  # of a work-group
    local_bytes: int = 2**15
    parameter_bytes: int = 1024
    largest_allocation: int = 2**27
    memory: int = 2**29
    processors: int = 32
    vector_bytes: int = 4
    has_float64: bool = True


@cache
def _found() -> tuple[int, list[Any]]:
    try:
        import pyopencl
    except ImportError as error:
        raise DeviceError(f"PyOpenCL cannot be imported ({error}); pip install 'graphc[opencl]'") from None
    devices = []
    with suppress(pyopencl.Error):  # having no platform is an error, and so is a platform's having no device
        for platform in pyopencl.get_platforms():
            with suppress(pyopencl.Error):
                devices += platform.get_devices()
    return os.getpid(), devices


def all_devices() -> list[Any]:
    process, devices = _found()
    if process != os.getpid():
        raise DeviceError("OpenCL cannot be used after a fork; start processes with the 'spawn' method")
    return devices


def numbered(number: int) -> Any:
    if not (devices := all_devices()):
        raise DeviceError("no OpenCL device was found; `graphc doctor` says which driver to install")
    if number >= len(devices):
        raise DeviceError(f"there is no OpenCL device number {number}; {len(devices)} found")
    return devices[number]


def default_number() -> int:
    """The first GPU, or else the first device."""
    gpu = 1 << 2
    return next((number for number, device in enumerate(all_devices()) if device.type & gpu), 0)


def on_platform(platform: int, device: int) -> int:
    """The number of a device that is counted within its platform."""
    runs = [list(run) for _, run in groupby(enumerate(all_devices()), lambda pair: pair[1].platform)]
    if platform >= len(runs) or device >= len(runs[platform]):
        raise DeviceError(f"OpenCL has no device {device} on platform {platform}; `graphc doctor` lists them")
    return runs[platform][device][0]


def number_of(device: Any) -> int:
    devices = all_devices()
    return devices.index(device) if device in devices else number_of(device.parent_device)


def limits_of(device: Any) -> Limits:
    return Limits(
        min(device.max_work_group_size, *device.max_work_item_sizes[:2]),
        device.local_mem_size,
        device.max_parameter_size,
        device.max_mem_alloc_size,
        device.global_mem_size,
        device.max_compute_units,
        4 * device.native_vector_width_float,
        "cl_khr_fp64" in device.extensions.split(),
    )


def identity(device: Any) -> list[str]:
    """Of a device and its driver."""
    return [device.name, device.version, device.driver_version, device.platform.version]
