"""Controlling where PyCUDA's objects die.

Each calls the driver from its destructor. On a thread without its context that warns and leaks, and in a
forked child it aborts the process. PyCUDA also aborts when a thread ends with a context pushed.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

_Key = TypeVar("_Key")


def never_destroy(value: object) -> None:
    """Not even when the interpreter shuts down. The driver takes back what a process held."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _references(values: Mapping[_Key, Any], key: _Key) -> int:
    return sys.getrefcount(values[key])


_ALONE = _references({0: object()}, 0)


def in_use(values: Mapping[_Key, Any]) -> list[_Key]:
    """The keys of the values that something else refers to as well."""
    return [key for key in values if _references(values, key) > _ALONE]


class Keeper(dict[Hashable, Any]):
    """Outlasts all other holders of its values. A finaliser would run on whichever thread lets go."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait

    def drop_unused(self) -> list[Any]:
        """Call it while the context is current."""
        if unused := [key for key in self if _references(self, key) == _ALONE]:
            self._wait()  # queued work may still need them
        return [self.pop(key) for key in unused]


class ExitGuard:
    """Takes a lock for good at exit, so that Python ends no daemon thread while that holds it.

    It does so when `atexit` drops it, which is after all handlers, since those may need the lock's users.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock, self._process, self._due = lock, os.getpid(), False
        atexit.register(self._exiting)

    def _exiting(self) -> None:
        self._due = os.getpid() == self._process  # in a forked child, the holder may not exist

    def __del__(self) -> None:
        if self._due:
            self._lock.acquire()
