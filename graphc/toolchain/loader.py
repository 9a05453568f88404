"""Loading a shared object from its bytes.

The cache's own file is never mapped: another process may remove or change it at any time, and its mount may
forbid running code.
"""

from __future__ import annotations

import _ctypes
import ctypes
import hashlib
import os
import re
import tempfile
from pathlib import Path

from graphc.graph.errors import CompileError
from graphc.toolchain import cache, eviction, trust


def load(code: bytes) -> ctypes.CDLL:
    failures = []
    for way in (_from_memory, _from_temporary_folder, _from_cache_folder):
        try:
            return way(code)
        except OSError as error:
            failures.append(error.strerror or re.sub(r"^/proc/\S+ ", "", str(error)))
        except trust.Untrusted as error:
            failures.append(error.cause)
    memory, temporary, cached = failures
    raise CompileError(
        f"the compiled code cannot be loaded from memory ({memory}), from the temporary folder ({temporary}) "
        f"or from the cache's ({cached})"
    )


def unload(library: ctypes.CDLL) -> None:
    """A process can map only so many. The system counts the loads of each, and this undoes one."""
    _ctypes.dlclose(library._handle)


def _from_memory(code: bytes) -> ctypes.CDLL:
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no files in memory")
    with open(os.memfd_create("graphc"), "wb") as file:
        file.write(code)
        file.flush()
        # dlopen answers a name that it has seen with the library it has, and descriptors are used again.
        # So the path spells the code's hash, in steps that lead nowhere.
        bits = f"{int.from_bytes(hashlib.sha256(code).digest()[:16]):0128b}"
        steps = bits.replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"{os.path.realpath('/proc/self')}/fd/{steps}{file.fileno()}")


def _from_temporary_folder(code: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="graphc-") as folder:
        (path := Path(folder, f"{hashlib.sha256(code).hexdigest()}.so")).write_bytes(code)
        return ctypes.CDLL(str(path))


def _from_cache_folder(code: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(dir=cache.trusted_folder(create=True), prefix=eviction.PARTIAL) as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name)
