"""Steering the collector of cycles, which counts objects and knows nothing of their sizes."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_COLLECTING = 2**26  # bytes
_held = 0


def note_held(nbytes: int) -> None:
    """A graph is a cycle, so a dropped one keeps its arrays until a full collection, which may be far off."""
    global _held
    if _held >= _WORTH_COLLECTING and gc.isenabled():
        _held = 0
        gc.collect()
    _held += nbytes


@contextmanager
def collected_later() -> Iterator[None]:
    """Compiling makes millions of objects. Searching them for cycles would take a quarter of its time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
