"""What the simulator counts. The classes mirror structs in src/, field by field."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Iterator

from .library import NAME


@dataclasses.dataclass(frozen=True)
class Counters:
    """Totals for this process. Subtract two to get what happened between them."""

    launches: int  # by the host: a kernel, or a whole graph
    bytes_to_device: int
    bytes_to_host: int
    bytes_on_device: int
    allocations: int
    frees: int
    modules: int
    host_waits: int
    graph_launches: int
    kernels: int  # those in graphs too
    unloads: int = 0  # of modules

    def __sub__(self, earlier: "Counters") -> "Counters":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Counters(*(now - then for now, then in pairs))


def counters() -> Counters:
    """What this process has asked of the simulator so far."""
    values = (ctypes.c_uint64 * len(dataclasses.fields(Counters)))()
    ctypes.CDLL(NAME).gpusimCounters(values)
    return Counters(*values)


@dataclasses.dataclass(frozen=True)
class Activity:
    """What some instructions did. An instruction or request counts once for a warp, not for each lane."""

    instructions: int
    arithmetic: int
    fma: int
    mma: int
    load_bytes_used: int
    load_bytes_fetched: int
    store_bytes_used: int
    store_bytes_fetched: int
    shared_requests: int
    bank_conflicts: int


@dataclasses.dataclass(frozen=True)
class KernelProfile(Activity):
    """The sum over a kernel's runs. `main_loop` is the part inside loops that hold an fma or an mma."""

    runs: int
    main_loop: Activity
    bytes_read: int  # of global memory, each counted once in a run
    bytes_written: int


@contextlib.contextmanager
def profile() -> Iterator[dict[str, KernelProfile]]:
    """Count what the kernels launched in the block do. The dict is filled, by kernel name, at its end."""
    simulator, kernels, size = ctypes.CDLL(NAME), {}, len(dataclasses.fields(Activity))

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
    def receive(name, values):
        runs, read, written, *counts = values[: 3 + 2 * size]
        kernels[name.decode()] = KernelProfile(*counts[:size], runs, Activity(*counts[size:]), read, written)

    _check(simulator.gpusimStartProfile())
    try:
        yield kernels
    finally:
        result = simulator.gpusimFinishProfile(receive)
    _check(result)


def _check(result: int) -> None:
    if result:
        text = ctypes.c_char_p()
        ctypes.CDLL(NAME).cuGetErrorString(result, ctypes.byref(text))
        raise RuntimeError(text.value.decode())
