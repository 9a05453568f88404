"""One GPU, through PyCUDA: its primary context, modules and memory. Kernels run on the default stream."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from graphc.graph.errors import DeviceError
from graphc.runtime.cuda.driver import NON_BLOCKING, CudaModule, Graph, call, driver_version
from graphc.runtime.cuda.lifetimes import ExitGuard, Keeper, never_destroy
from graphc.runtime.cuda.memory import MemoryPool, Workspace
from graphc.toolchain.cuda_compiler import NO_NVCC, compile_image, find_nvcc
from graphc.toolchain.toolkit import matched

_FORKED = "CUDA cannot be used after a fork; start processes with the 'spawn' method"


def installation(needs_nvcc: bool = False) -> tuple[Any, str | None]:
    """PyCUDA's driver module, and nvcc. The error names all that is missing."""
    missing = []
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        missing.append("NVIDIA's driver (libcuda.so.1) was not found, so there is no GPU")
    try:
        import pycuda.driver
    except ImportError as error:
        too_new = "undefined symbol: cu" in str(error)
        advice = "it needs a newer driver" if too_new else "`graphc build-pycuda` installs it"
        missing.append(f"PyCUDA cannot be imported ({error}); {advice}")
    if not (nvcc := find_nvcc()) and (missing or needs_nvcc):  # cached code runs without it
        missing.append(NO_NVCC)
    if missing:
        raise DeviceError(f"CUDA is not available: {'; '.join(missing)}")
    return pycuda.driver, nvcc


class Gpu:
    def __init__(self, number: int) -> None:
        """Raises a `DeviceError` that says why it cannot be used."""
        self.driver, self.nvcc = installation()
        try:
            self._open(number)
        except DeviceError as error:
            raise DeviceError(f"CUDA is not available: {error}") from None
        never_destroy(self)
        self.number, self.name = number, f"cuda:{number}"
        self.pool = MemoryPool(self.driver, self.wait)
        self.workspace = Workspace(self.driver, self.pool, self.wait)
        self.retired: list[Graph] = []
        self.given_back: list[object] = []  # arrays that another library's stream may still be reading
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._modules = Keeper(self.wait)
        ExitGuard(self._lock)

    def _open(self, number: int) -> None:
        try:
            self.driver.init()
            if number >= (count := self.driver.Device.count()):
                raise DeviceError(f"there is no GPU number {number}; {count} found")
            card, attributes = self.driver.Device(number), self.driver.device_attribute
            major, minor = card.compute_capability()
            toolkit = matched(self.nvcc, 10 * major + minor, driver_version())
            self.nvcc_identity, self._release, self.architecture = toolkit
            self.model: str = card.name()
            self.shared_bytes: int = card.get_attribute(attributes.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            self.processors: int = card.get_attribute(attributes.MULTIPROCESSOR_COUNT)
            self.most_blocks: int = card.get_attribute(attributes.MAX_GRID_DIM_X)
            self._context = card.retain_primary_context()
        except self.driver.Error as error:
            # This is all that the driver tells a child whose parent had started it.
            advice = f"; {_FORKED}" if "initialization error" in str(error) else ""
            raise DeviceError(f"the driver found no usable GPU ({error}){advice}") from None

    def current(self) -> AbstractContextManager[None]:
        """Threads take turns here, as their work would on the GPU anyway."""
        return self._entered(self._lock)

    def alongside(self, lock: threading.RLock) -> AbstractContextManager[None]:
        """Current without a turn, for work on a non-blocking stream. It must neither allocate nor free.

        `lock` needs an `ExitGuard`, and its holder must not ask for a turn.
        """
        return self._entered(lock)

    @contextmanager
    def _entered(self, lock: threading.RLock) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError(_FORKED)
        with lock:
            try:
                try:
                    self._context.push()  # inside, since Ctrl-C is raised as a call returns
                    if lock is self._lock and (self.retired or self.given_back):
                        self._tidy()
                    yield
                finally:
                    self._context.pop()
            except self.driver.MemoryError as error:
                raise MemoryError(f"{self.name} is out of memory ({error})") from None
            except self.driver.Error as error:
                raise DeviceError(f"{self.name}: {error}") from None

    def _tidy(self) -> None:
        while self.retired:
            self.retired.pop().close()
        if count := len(self.given_back):
            self.driver.Context.synchronize()  # since that stream may be gone by now
            del self.given_back[:count]

    def wait(self) -> None:
        """For the default stream. A wait for the context would spoil a graph that others are recording."""
        call("cuStreamSynchronize", None)

    @cached_property
    def recorder(self) -> Any:
        """A stream to record graphs on. It does not block, so others may use the default stream meanwhile."""
        return self.driver.Stream(NON_BLOCKING)

    def compiled(self, source: str) -> bytes:
        return compile_image(self.nvcc, source, self.architecture)

    def module(self, image: bytes) -> CudaModule:
        """It stays loaded at least while it is held."""
        if image not in self._modules:
            for unused in self._modules.drop_unused():
                unused.close()
            try:
                self._load(image)
            except MemoryError:
                self.pool.release()
                self._load(image)
        module: CudaModule = self._modules[image]
        return module

    def _load(self, image: bytes) -> None:
        try:
            self._modules[image] = CudaModule(image)
        except DeviceError as error:
            self.wait()  # an earlier kernel's fault is the likelier cause, and this reports it
            raise DeviceError(
                f"{self.name} cannot load code for {self.architecture} ({error}). {self.nvcc or 'nvcc'} is "
                f"of CUDA {self._release} and the driver is for CUDA {driver_version()}; install a driver "
                "that is at least as new as nvcc"
            ) from None
