"""How much memory the host has. Linux grants more than that, and kills the process that comes to use it."""

from __future__ import annotations

import gc
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

WORTH_ASKING = 2**27  # bytes, which take far longer to fill than the system takes to answer
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def _numbers(path: Path) -> dict[str, int]:
    with suppress(OSError):
        return {name: int(n) for name, n in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}
    return {}


@cache
def _limits() -> dict[Path, int]:
    """Of the control groups around this process, such as a container's or a batch job's."""
    limits = {}
    with suppress(OSError):
        for version_1, name in re.findall(r"^\d+:(memory)?:/(.*)", (_PROC / "self/cgroup").read_text(), re.M):
            for group in (Path(name), *Path(name).parents):
                file = _CGROUPS / version_1 / group / ("memory.limit_in_bytes" if version_1 else "memory.max")
                with suppress(OSError, ValueError):  # it says "max"
                    limits[file.parent] = int(file.read_text())
    return limits


@cache
def total() -> int:
    swap = 1024 * _numbers(_PROC / "meminfo").get("SwapTotal", 0)
    return swap + min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_limits().values()])


def free() -> int:
    system = _numbers(_PROC / "meminfo")
    available = [1024 * system["MemAvailable"] if "MemAvailable" in system else total()]
    for group, limit in _limits().items():
        used = _numbers(group / "memory.stat")  # cached files give way, so they do not count
        available.append(limit - used.get("anon", used.get("total_rss", 0)))
    return 1024 * system.get("SwapFree", 0) + min(available)


def require(nbytes: int) -> None:
    if nbytes >= WORTH_ASKING and nbytes > free():
        gc.collect()  # dropped functions may hold enough
        if nbytes > free():
            raise MemoryError
