"""When a compiler refuses generated source: keeping that source, and finding the kernel at fault."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from graphc.graph.errors import CompileError
from graphc.toolchain import cache, scratch

_UNNAMED = re.compile(r"<stdin>|\bkernel\.cu\b")  # what cc and PyCUDA call their input
_FIRST_ERROR = re.compile(rf"(?:{_UNNAMED.pattern})[:(](\d+)\b.*\berror\b")


class NotCached(CompileError):
    """No compiler is installed, and the cache lacks the code."""

    def __init__(self, missing: str) -> None:
        super().__init__(f"{missing}, and the cache does not have this code")


class CompilerFailed(CompileError):
    def __init__(self, cause: str, message: str = "", source: str = "") -> None:
        super().__init__(cause)
        self._message, self._source = message, source

    def suspect(self, functions: Mapping[str, str]) -> str | None:
        """The function that holds the first error's line, or else that the message names."""
        if found := _FIRST_ERROR.search(self._message):
            offset = sum(len(line) + 1 for line in self._source.split("\n")[: int(found[1]) - 1])
            for name, text in functions.items():
                if 0 <= (start := self._source.find(text)) <= offset < start + len(text):
                    return name
        return next((name for name in functions if re.search(rf"\b{name}(?!\d)", self._message)), None)


def failure(compiler: str, message: str, source: str, suffix: str) -> CompileError:
    # A compiler may give a line of the source even for a failed write, so its words come first.
    if scratch.says_full(message) or (not _FIRST_ERROR.search(message) and scratch.is_full()):
        return scratch.disk_full(message)
    name = f"failed-{hashlib.sha256(source.encode()).hexdigest()[:16]}{suffix}"
    try:
        path = str(cache.write(name, source.encode()))
    except OSError as error:
        path = f"<a source that could not be kept: {error.strerror}>"
    said = _UNNAMED.sub(lambda _: path, message.strip()) or "(it gave no message)"
    return CompilerFailed(f"{compiler} could not compile {path}:\n{said}", message, source)
