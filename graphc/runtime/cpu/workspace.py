"""What a run needs beside its arena, and would not fit on a thread's stack, which may be as small as 64 KiB.

A workspace begins with the scratch of the calling thread's tasks. The runtime keeps its tables after that.
"""

from __future__ import annotations

from graphc.graph.types import Array
from graphc.runtime.cpu.results import aligned_bytes
from graphc.runtime.library import SCRATCH_BYTES

# All functions share them, so that the scratch stays in cache.
idle: list[Array] = []


def take(table_bytes: int) -> Array:
    """One that no other call is using. The caller appends it to `idle` afterwards."""
    try:
        if (workspace := idle.pop()).size >= SCRATCH_BYTES + table_bytes:
            return workspace
    except IndexError:
        pass
    return aligned_bytes(SCRATCH_BYTES + table_bytes)
