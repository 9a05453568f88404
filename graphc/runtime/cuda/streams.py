"""Ordering graphc's kernels, which are all on the default stream, with work on other streams."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_void_p

from graphc.graph.errors import DeviceError
from graphc.runtime.cuda.driver import call
from graphc.runtime.cuda.gpu import Gpu

LEGACY_STREAM = 1  # the default stream, on which graphc launches; the driver also takes 0 for it


def _wait(gpu: Gpu, waiter: int, other: int) -> None:
    """Have one stream wait, on the GPU, for what another holds now."""
    call("cuEventCreate", byref(event := c_void_p()), int(gpu.driver.event_flags.DISABLE_TIMING))
    try:
        call("cuEventRecord", event, c_void_p(other))
        call("cuStreamWaitEvent", c_void_p(waiter), event, 0)
    except DeviceError as error:
        raise DeviceError(
            f"the stream {max(waiter, other):#x} cannot be used on {gpu.name}: {error}"
        ) from None
    finally:
        call("cuEventDestroy_v2", event)  # the driver keeps it until the wait is over


def _others(streams: Iterable[int]) -> list[int]:
    return sorted(set(streams) - {0, LEGACY_STREAM})


def before_our_work(gpu: Gpu, streams: Iterable[int]) -> None:
    """What graphc launches from now on comes after what the streams hold."""
    for stream in _others(streams):
        with gpu.current():
            _wait(gpu, LEGACY_STREAM, stream)


def after_our_work(gpu: Gpu, streams: Iterable[int]) -> None:
    """What the streams are given from now on comes after what graphc has launched."""
    for stream in _others(streams):
        with gpu.current():
            _wait(gpu, stream, LEGACY_STREAM)


@contextmanager
def in_order_with(gpu: Gpu, streams: Sequence[int]) -> Iterator[None]:
    with gpu.current():
        before_our_work(gpu, streams)
        yield
        after_our_work(gpu, streams)
