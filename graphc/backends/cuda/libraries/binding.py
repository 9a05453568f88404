"""Finding and loading one of NVIDIA's libraries, and calling it with its statuses checked."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from graphc.graph.errors import DeviceError
from graphc.runtime.cuda.driver import driver_version
from graphc.toolchain.wheels import in_wheel

INT_MAX = 2**31 - 1  # ctypes would wrap a larger `int` argument round in silence


class Descriptor(ctypes.c_void_p):
    """An object in a library's host memory."""

    parts: object = None  # what has to live as long as it does


class Build(NamedTuple):
    """A library as it comes for one major version of CUDA."""

    cuda: int
    wheel: str
    soname: str


class Copy(NamedTuple):
    """What to load: a wheel's file, or else a bare name, which the system looks for."""

    path: str
    soname: str
    version: str = ""  # of the wheel


def _is_loaded(path: str) -> bool:
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _driver_runs(cuda: int) -> bool:
    """With no driver to ask, nothing is ruled out."""
    try:
        return cuda <= driver_version().major
    except (OSError, DeviceError):
        return True


@dataclass(eq=False)
class Binding:
    """A shared library. It is loaded at first need."""

    title: str
    builds: Sequence[Build]  # the newest first
    version_function: str  # size_t ()
    cuda_function: str  # size_t (): the version of CUDA that it was built with
    text_function: str  # const char* (status)
    prototypes: Mapping[str, Sequence[type]]  # the arguments of the functions that return a status

    def suitable_builds(self) -> list[Build]:
        return [build for build in self.builds if _driver_runs(build.cuda)]

    @cached_property
    def copies(self) -> list[Copy]:
        """The best first: one that another package has loaded, then a wheel's, then the system's."""
        builds = self.suitable_builds()
        wheels = [
            Copy(str(found[0]), build.soname, f"{found[1]} for CUDA {build.cuda}")
            for build in builds
            if (found := in_wheel(build.wheel, build.soname))
        ]
        system = dict.fromkeys(Copy(build.soname, build.soname) for build in builds)
        return sorted([*wheels, *system], key=lambda copy: not _is_loaded(copy.path))

    @cached_property
    def library(self) -> ctypes.CDLL | None:
        for copy in self.copies:
            # cuDNN finds its parts by name, so a second copy would be mixed with the first.
            if _is_loaded(copy.soname) and not _is_loaded(copy.path):
                continue
            with suppress(OSError, AttributeError):  # absent, or without a function that is needed
                library = self._declared(ctypes.CDLL(copy.path))
                # cuDNN's name does not tell its CUDA, nor does a wheel whose files another has overwritten.
                if _driver_runs(getattr(library, self.cuda_function)() // 1000):
                    return library
        return None

    def _declared(self, library: ctypes.CDLL) -> ctypes.CDLL:
        for name in self.version_function, self.cuda_function:
            getattr(library, name).restype = ctypes.c_size_t
        getattr(library, self.text_function).restype = ctypes.c_char_p
        for name, arguments in self.prototypes.items():
            getattr(library, name).argtypes = arguments
        return library

    def version(self) -> str:
        """Empty if the library is absent. Only the system's copy has to be loaded to be asked."""
        if self.copies and self.copies[0].version:
            return f"{self.title} {self.copies[0].version}"
        if not self.library:
            return ""
        own, cuda = (getattr(self.library, name)() for name in (self.version_function, self.cuda_function))
        return f"{self.title} {own} for CUDA {cuda // 1000}"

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
        return self.owned(descriptor, create.replace("Create", "Destroy"))

    def owned(self, descriptor: Descriptor, destructor: str) -> Descriptor:
        destroy: Callable[[int | None], int] = getattr(self.library, destructor)
        # Not at exit, when another thread may still be using it.
        weakref.finalize(descriptor, destroy, descriptor.value).atexit = False
        return descriptor
