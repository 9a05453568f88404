"""Routines of our own in the libraries' place, which the simulator can run, and which can be given a fault.

They are plain CUDA that reads its operands as the problem describes them, so they also check that
description, and the copies around a library's call.
"""

import functools
from pathlib import Path

import graphc
from graphc.backends.cuda.libraries import GemmDescriptor, Libraries
from graphc.backends.devices import choose
from graphc.runtime.cuda.lifetimes import never_destroy

FAULTS = ["", "drops a term", "leaves a cell", "loses NaN", "spreads NaN", "rounds to TF32", "refuses"]
DTYPES = ["float32", "bfloat16", "float16"]


def offer(monkeypatch, routines):
    """`routines` gives a problem's, in the place of both libraries."""

    def named(self, key, workspace_bytes=2**30):
        found = (each for each in routines(key.problem) if each.name == key.name)
        return next((each for each in found if each.workspace_bytes <= workspace_bytes), None)

    monkeypatch.setattr(Libraries, "routines", lambda self, problem: routines(problem))
    monkeypatch.setattr(Libraries, "routine", named)


@functools.cache
def _module(gpu):
    image = gpu.compiled(Path(__file__).with_name("routines.cu").read_text())
    never_destroy(module := gpu.driver.module_from_buffer(image))
    return module


class Routine:
    workspace_bytes = 64

    def __init__(self, problem, fault):
        self.problem, self.fault, self.name = problem, FAULTS.index(fault), f"one that {fault or 'works'}"
        gpu, name = (
            choose("cuda").device.gpu,
            "gemm" if isinstance(problem, GemmDescriptor) else "convolution",
        )
        self.kernel, self.gpu = _module(gpu).get_function(name), gpu

    def __call__(self, stream, *addresses):
        p = self.problem
        if FAULTS[self.fault] == "refuses":
            raise graphc.DeviceError("NOT_SUPPORTED")
        if isinstance(p, GemmDescriptor):
            numbers = [p.batch, p.rows, p.columns, p.depth, *p.left, *p.right]
        else:
            kind = ["forward", "images", "weights"].index(p.kind)
            numbers = [
                kind,
                *p.images,
                *p.filters,
                *p.maps[2:],
                *p.stride,
                *p.dilation,
                *p.pre_padding,
                p.groups,
            ]
        self.kernel.prepare("P" * 5 + "i" * (len(numbers) + 4))
        self.kernel.prepared_async_call(
            (4, 1, 1),
            (64, 1, 1),
            self.gpu.recorder if stream else None,
            *addresses,
            p.bias,
            self.fault,
            *map(DTYPES.index, (p.dtype, p.result_dtype)),
            *numbers,
        )
