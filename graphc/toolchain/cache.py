"""The on-disk cache of compiled code, for every back end alike.

An entry is named by a hash of all that went into it. It appears by atomic rename, so no lock is needed,
and it ends in a checksum, so a damaged one is built again instead of being loaded. Callers get the bytes
that were checked, and so do not depend on what happens to the file afterwards.

The first digits of a name leave the compiler out. So a machine that has none can still find the entry.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from graphc.settings import config
from graphc.toolchain import eviction, scratch, trust

_CHECKSUM = hashlib.sha256().digest_size
_DIGITS, _WITHOUT_TOOL = 40, 20  # of a name


class Entry(NamedTuple):
    path: Path  # where it belongs; the file holds the code, then the checksum
    code: bytes


_unwritten: dict[Path, Entry] = {}  # those that the folder would not take
_warned: set[tuple[Path, type]] = set()


def folder() -> Path:
    if config.cache_dir:
        return Path(os.path.expanduser(config.cache_dir)).absolute()
    import platformdirs

    return platformdirs.user_cache_path("graphc")


def trusted_folder(create: bool = False) -> Path:
    """With links resolved, so that the folder which is used is the one that was checked."""
    trust.check_folder(real := Path(os.path.realpath(folder())), create)
    return real


def distrust() -> trust.Untrusted | None:
    """What is wrong with the folder, or else with the first entry that others could change."""
    try:
        for _, name, _ in eviction.own_files(directory := trusted_folder()):
            with suppress(FileNotFoundError):
                trust.check_file(directory / name, (directory / name).stat())
    except trust.Untrusted as error:
        return error
    except OSError:
        pass
    return None


def contents() -> dict[str, dict[Path, int]]:
    """The files of each kind, with their sizes."""
    found: dict[str, dict[Path, int]] = {kind: {} for kind in eviction.KINDS}
    for kind, name, status in eviction.own_files(folder()) if folder().exists() else ():
        found[kind][folder() / name] = status.st_size
    return found


def tool_identity(program: str) -> str:
    """Stands for a compiler's version, without the cost of running it."""
    path = os.path.realpath(program)
    stat = os.stat(path)
    return f"{path} {stat.st_size} {stat.st_mtime_ns}"


def find(suffix: str, ingredients: Sequence[str], tool: Sequence[str] = ()) -> Entry | None:
    """The entry that `tool`, a compiler, made from `ingredients`: source, flags and target."""
    return _entry(_name(suffix, ingredients, tool))


def find_from_any_tool(suffix: str, ingredients: Sequence[str]) -> Entry | None:
    """For when no compiler is installed. Of several entries, the one that was used last."""
    start, used = _digest(ingredients)[:_WITHOUT_TOOL], {}
    with suppress(OSError):
        for name in os.listdir(folder()):
            if name.startswith(start) and name.endswith(suffix):
                with suppress(FileNotFoundError):  # another process has just removed it
                    used[name] = (folder() / name).stat().st_mtime_ns
    return next(filter(None, map(_entry, sorted(used, key=used.__getitem__, reverse=True))), None)


def _entry(name: str) -> Entry | None:
    path = folder() / name
    try:
        stored = _read(trusted_folder() / path.name)
        if stored[-_CHECKSUM:] == _checksum(path.name, code := stored[:-_CHECKSUM]):
            return Entry(path, code)
    except trust.Untrusted as error:
        _warn(error)
    except OSError:
        pass
    return _unwritten.get(path)


def _read(path: Path) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hold it up
    try:
        trust.check_file(path, os.fstat(descriptor))
        with suppress(OSError):  # the folder may be read-only
            os.utime(descriptor)  # eviction goes by this time, since many mounts keep no time of access
        with open(descriptor, "rb", closefd=False) as file:
            return file.read()
    finally:
        os.close(descriptor)


def cached(
    suffix: str, ingredients: Sequence[str], build: Callable[[], bytes], tool: Sequence[str] = ()
) -> Entry:
    """As `find`, but `build` runs on a miss."""
    if entry := find(suffix, ingredients, tool):
        return entry
    try:
        entry = Entry(folder() / (name := _name(suffix, ingredients, tool)), build())
    except OSError as error:
        if scratch.says_full(str(error)) or scratch.is_full():
            raise scratch.disk_full(str(error)) from None
        raise
    if not _store(name, entry.code + _checksum(name, entry.code)):
        _unwritten[entry.path] = entry
    return entry


def _name(suffix: str, ingredients: Sequence[str], tool: Sequence[str]) -> str:
    whole = _digest([*ingredients, *tool])
    return _digest(ingredients)[:_WITHOUT_TOOL] + whole[_WITHOUT_TOOL:_DIGITS] + suffix


def _digest(ingredients: Sequence[str]) -> str:
    text = "\0".join(ingredients).encode(errors="surrogateescape")  # a compiler's path may be any bytes
    return hashlib.sha256(text).hexdigest()


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def write(name: str, data: bytes) -> Path:
    """Into the cache's folder, or a private temporary one if that cannot be used."""
    return folder() / name if _store(name, data) else _write_in(scratch.private_folder(), name, data)


def _store(name: str, data: bytes) -> bool:
    try:
        directory = trusted_folder(create=True)
        with suppress(FileNotFoundError):
            trust.check_file(directory / name, (directory / name).stat())
        eviction.make_room(directory, len(data), int(config.cache_limit_mb) * 2**20)
        _write_in(directory, name, data)
    except (OSError, trust.Untrusted) as error:
        _warn(error)
        return False
    return True


def _write_in(directory: Path, name: str, data: bytes) -> Path:
    descriptor, temporary = tempfile.mkstemp(dir=directory, prefix=eviction.PARTIAL)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, directory / name)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    return directory / name


def _warn(error: OSError | trust.Untrusted) -> None:
    if (key := (folder(), type(error))) in _warned:
        return
    _warned.add(key)
    if isinstance(error, OSError):
        message = f"graphc cannot write to its cache ({error.strerror}): {folder()}"
    else:
        message = f"graphc does not trust its cache, so it compiles again: {error.cause}; {error.remedy}"
    warnings.warn(message, stacklevel=1)
