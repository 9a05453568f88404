"""The system's temporary folder: a private place in it, and telling when it is full."""

from __future__ import annotations

import atexit
import errno
import os
import shutil
import signal
import tempfile
from pathlib import Path

from graphc.graph.errors import CompileError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE = 2**18  # bytes; about what the compiler writes for a large module

_folders: dict[int, Path] = {}  # by process, since a forked child may outlive its parent's folder


def private_folder() -> Path:
    """This process's own, which is removed when it ends."""
    pid = os.getpid()
    if pid not in _folders or not _folders[pid].is_dir():
        _folders[pid] = Path(tempfile.mkdtemp(prefix="graphc-"))
    return _folders[pid]


@atexit.register
def _remove() -> None:
    if folder := _folders.get(os.getpid()):
        shutil.rmtree(folder, ignore_errors=True)


def says_full(message: str) -> bool:
    phrases = [*map(os.strerror, _FULL), signal.strsignal(signal.SIGXFSZ) or "SIGXFSZ"]
    return any(phrase in message for phrase in phrases)


def is_full() -> bool:
    """For when a tool has failed in another language, or with no message."""
    try:
        with tempfile.TemporaryFile() as probe:
            probe.write(bytes(_PROBE))
    except OSError as error:
        return error.errno in (*_FULL, errno.ENOENT)  # the last: no folder would take even a few bytes
    return False


def disk_full(detail: str) -> CompileError:
    where = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return CompileError(
        f"there is no room for the compiler's files in {where}. Free some space, raise the quota or "
        f"`ulimit -f`, or set TMPDIR to another folder.\n{detail.strip()}".strip()
    )
