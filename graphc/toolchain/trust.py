"""Whether anyone but this user, or root, could change a file or a folder."""

from __future__ import annotations

import grp
import os
import pwd
import shlex
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path


class Untrusted(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


def check_file(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode) or _is_foreign(status) or _others_can_write(path, status):
        raise Untrusted(f"{path} is not a file that only you can write to", "run `graphc cache clear`")


def check_folder(folder: Path, create: bool = False) -> None:
    """`folder` has no links in its path. Whoever can write to a folder above it could swap it for another.

    Without `create`, a level that is missing raises FileNotFoundError.
    """
    elsewhere = "set cache_dir in GRAPHC_FLAGS to a folder of your own"
    for level in (*reversed(folder.parents), folder):
        if create and not os.path.lexists(level):
            with suppress(FileExistsError):  # another process was first
                level.mkdir(0o700)
                level.chmod(0o700)  # whatever the umask
        status = level.lstat()
        if _is_foreign(status):
            raise Untrusted(f"{level} belongs to another user", elsewhere)
        guarded = level != folder and status.st_mode & stat.S_ISVTX  # as in /tmp: only its owner moves a file
        if not guarded and _others_can_write(level, status):
            may_change = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
            chmod = f"run `chmod go-w {shlex.quote(str(level))}`, or " * may_change
            raise Untrusted(f"other users can write to {level}", chmod + elsewhere)


def _is_foreign(status: os.stat_result) -> bool:
    # In a user namespace, root's files show another number.
    return status.st_uid not in (os.geteuid(), 0) and status.st_uid != os.stat("/").st_uid


def _others_can_write(path: Path, status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    return status.st_gid != _private_group(os.geteuid()) or _has_access_list(path)


def _has_access_list(path: Path) -> bool:
    """With one, the group's bits also stand for the users that it names."""
    try:
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


@cache
def _private_group(uid: int) -> int | None:
    """The group that has the user's name and no other member. Where there is one, the umask is often 002."""
    try:
        user = pwd.getpwuid(uid)
        group = grp.getgrgid(user.pw_gid)
    except KeyError:
        return None
    if group.gr_name != user.pw_name or set(group.gr_mem) - {user.pw_name}:
        return None
    shared = any(other.pw_gid == user.pw_gid and other.pw_uid != uid for other in pwd.getpwall())
    return None if shared else user.pw_gid
