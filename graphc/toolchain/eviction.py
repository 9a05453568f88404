"""Which files in the cache's folder are graphc's, and keeping them under the size limit."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PARTIAL = ".partial-"
# The names of what graphc writes. The folder may be one in which a user keeps other things too.
KINDS = {
    "CPU modules": re.compile(r"[0-9a-f]{40}\.so"),
    "CUDA modules": re.compile(r"[0-9a-f]{40}\.fatbin"),
    "OpenCL modules": re.compile(r"[0-9a-f]{40}\.clbin"),
    "programs": re.compile(r"[0-9a-f]{40}\.program"),
    "tuner's choices": re.compile(r"[0-9a-f]{40}\.choice"),
    "nvcc's answers": re.compile(r"[0-9a-f]{40}\.toolkit"),
    "failed sources": re.compile(r"failed-[0-9a-f]{16}\.c[lu]?"),
    "unfinished files": re.compile(r"\.partial-[a-z0-9_]{8}"),
}
_ABANDONED = 3600  # seconds after which an unfinished file's writer must have died
_BLOCK = 4096  # the least that a file takes on disk

_allowance: dict[tuple[Path, int], int] = {}  # by folder and limit, the bytes to write before the next count


def own_files(folder: Path) -> Iterator[tuple[str, str, os.stat_result]]:
    """The kind, name and status of each."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if kind := next((kind for kind, pattern in KINDS.items() if pattern.fullmatch(entry.name)), None):
                with suppress(FileNotFoundError):  # another process has just renamed or removed it
                    if not stat.S_ISDIR((status := entry.stat(follow_symlinks=False)).st_mode):
                        yield kind, entry.name, status


def make_room(folder: Path, size: int, limit: int) -> None:
    """For a file of `size` bytes.

    A process counts the folder before its first write, and again when the limit is near or it has written
    a sixteenth of it. That share is how far each other writer can take the folder past the limit.
    """
    size = max(size, _BLOCK)
    if (allowance := _allowance.get((folder, limit), 0)) < size:
        allowance = min(limit - _trim(folder, limit - size), size + limit // 16)
    _allowance[folder, limit] = allowance - size


def _trim(folder: Path, most: int) -> int:
    """Removes the least recently used files if there are over `most` bytes. Returns the bytes left."""
    total, finished = 0, []
    for _, name, status in own_files(folder):
        size = max(status.st_size, _BLOCK)
        if not name.startswith(PARTIAL):
            finished.append((status.st_mtime_ns, name, size))
        elif time.time() - status.st_mtime > _ABANDONED and _removed(folder / name):
            continue
        total += size
    if total > most:
        for _, name, size in sorted(finished):
            if total <= most * 0.9:  # or a full cache would be counted at every write
                break
            total -= size * _removed(folder / name)
    return total


def _removed(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
