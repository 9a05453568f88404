"""Reading Theano's flags from `.theanorc` and `THEANO_FLAGS`."""

from __future__ import annotations

import codecs
import configparser
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from graphc.settings import quoted

_LONGEST_FILE = 2**20


class Flag(NamedTuple):
    name: str  # dotted, as in `nvcc.fastmath`
    value: str
    place: str  # where it was written, for messages


def given() -> Iterator[Flag]:
    """The user's flags. A later one overrides an earlier one."""
    for name in os.environ.get("THEANORC", f"~/.theanorc{os.pathsep}~/.theanorc.txt").split(os.pathsep):
        if os.path.isfile(path := os.path.expanduser(name)):
            yield from _from_file(Path(path))
    for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,"']+|[^,])+""", os.environ.get("THEANO_FLAGS", "")):
        if item.strip():
            name, equals, value = _unquoted(item).partition("=")
            if equals:
                yield Flag(name.strip(), _unquoted(value), "THEANO_FLAGS")
            else:
                warnings.warn(f"THEANO_FLAGS: {quoted(item)} has no value, and is ignored", stacklevel=1)


class _Parser(configparser.RawConfigParser):
    OPTCRE = re.compile(r"(?P<option>[^=:]*)(?P<vi>[=:])\s*(?P<value>.*)")  # its own is quadratic in spaces


def _from_file(path: Path) -> Iterator[Flag]:
    # Flags may come before any section. One that is indented is a flag too, and no part of the one above.
    lines = [re.sub(r"^\s+(?=\[|[\w.]+\s*[=:])", "", line) for line in re.split(r"\r\n?|\n", _text(path))]
    parser = _Parser(
        strict=False, comment_prefixes=("#", ";", "rem ", "REM "), inline_comment_prefixes=("#", ";")
    )
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        parser.read_file(["[global]", *lines])
        number = 0
    except configparser.ParsingError as error:
        number = error.errors[0][0] - 1
    if number:
        problem = f"expected [section] or name = value, got {quoted(lines[number - 1])}"
        raise ValueError(f"{path}, line {number}: {problem}")
    numbers = {re.split("[=:]", line)[0].strip(): number for number, line in enumerate(lines, 1)}
    for section in parser.sections():
        prefix = "" if section.strip().lower() in ("global", "default") else f"{section.strip()}."
        for name, value in parser.items(section):
            if not (prefix and name in parser.defaults()):
                value = _expanded(_unquoted(value), parser[section])
                yield Flag(prefix + name, value, f"{path}, line {numbers.get(name, '?')}")


def _text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        warnings.warn(f"{path} cannot be read ({error.strerror}), and is ignored", stacklevel=1)
        return ""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Read as file names are, a folder's name keeps its bytes in any locale.
    text = data.decode("utf-16", "replace") if wide else os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
    if "\0" in text or len(data) > _LONGEST_FILE:
        raise ValueError(f"{path} is not text in UTF-8, or is longer than {_LONGEST_FILE:,} bytes")
    return text


def _unquoted(text: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip())


def _expanded(value: str, section: Mapping[str, str]) -> str:
    """Theano filled in the section's other values, `%(user)s`, `%(pid)s` and the like."""
    if "%(" not in value:
        return value
    known = {**os.environ, "PID": str(os.getpid()), **{name.upper(): v for name, v in section.items()}}
    return re.sub(r"%\((\w+)\)s", lambda match: known.get(match[1].upper(), match[0]), value, count=100)
