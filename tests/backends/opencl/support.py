"""The first OpenCL device, made to look like another."""

from contextlib import contextmanager
from unittest.mock import patch

import graphc.backends.devices
from graphc.runtime.opencl import devices, queue

# PoCL's own wide vectors and large local memory would leave the code that a GPU gets untested.
GPU = {"threads": 256, "local_bytes": 2**15, "vector_bytes": 4}
KINDS = {
    "gpu": GPU,
    "small": {**GPU, "threads": 32, "local_bytes": 2**14},
    "no_float64": {**GPU, "threads": 64, "has_float64": False},
    "processor": {"vector_bytes": 64},
}


@contextmanager
def limited(**limits):
    def forget():
        for cached in (queue.own_queue, queue.callers_queue, graphc.backends.devices._choose):
            cached.cache_clear()

    limits_of = devices.limits_of
    with patch.object(devices, "limits_of", lambda device: limits_of(device)._replace(**limits)):
        forget()
        try:
            yield
        finally:
            forget()
