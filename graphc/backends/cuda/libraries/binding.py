"""Finding and loading one of NVIDIA's libraries, and calling it with its statuses checked."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from graphc.graph.errors import DeviceError
from graphc.toolchain.wheels import in_wheel

INT_MAX = 2**31 - 1  # ctypes would wrap a larger `int` argument round in silence


class Descriptor(ctypes.c_void_p):
    """An object in a library's host memory."""


@dataclass(eq=False)
class Binding:
    """A shared library, from its wheel or else from the system. It is loaded at first need."""

    title: str
    wheel: str
    soname: str
    version_function: str  # size_t ()
    text_function: str  # const char* (status)
    prototypes: Mapping[str, Sequence[type]]  # the arguments of the functions that return a status

    @cached_property
    def in_wheel(self) -> tuple[Path, str] | None:
        """The library's file and its version."""
        return in_wheel(self.wheel, self.soname)

    @cached_property
    def library(self) -> ctypes.CDLL | None:
        try:
            library = ctypes.CDLL(str(self.in_wheel[0]) if self.in_wheel else self.soname)
            getattr(library, self.version_function).restype = ctypes.c_size_t
            getattr(library, self.text_function).restype = ctypes.c_char_p
            for name, arguments in self.prototypes.items():
                getattr(library, name).argtypes = arguments
        except (OSError, AttributeError):  # absent, or without a function that is needed
            return None
        return library

    def version(self) -> str:
        """Empty if the library is absent. Only the system's copy has to be loaded to be asked."""
        if self.in_wheel:
            return f"{self.title} {self.in_wheel[1]}"
        return f"{self.title} {getattr(self.library, self.version_function)()}" if self.library else ""

    def call(self, name: str, *arguments: object, refusals: Container[int] = ()) -> bool:
        """Whether the call succeeded. Any other status than those in `refusals` raises."""
        status = getattr(self.library, name)(*arguments)
        if status and status not in refusals:
            text = getattr(self.library, self.text_function)(status).decode()
            raise DeviceError(f"{name} failed: {text}")
        return not status

    def handle(self, create: str) -> ctypes.c_void_p:
        """It is never destroyed: that would wait for the GPU, and need its context to be current."""
        handle = ctypes.c_void_p()
        self.call(create, handle)
        return handle

    def descriptor(self, create: str, *arguments: object) -> Descriptor:
        """It is destroyed when dropped."""
        descriptor = Descriptor()
        self.call(create, descriptor, *arguments)
        destroy: Callable[[int | None], int] = getattr(self.library, create.replace("Create", "Destroy"))
        # Not at exit, when another thread may still be using it.
        weakref.finalize(descriptor, destroy, descriptor.value).atexit = False
        return descriptor
