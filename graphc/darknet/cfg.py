"""The grammar of a .cfg file: sections of options, each of which remembers its line."""

from __future__ import annotations

import codecs
import difflib
import os
import re
import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

from graphc.graph.errors import GraphError
from graphc.settings import quoted

LARGEST = 2**31 - 1  # Darknet counts in C ints, so no real network has more of anything
_LONGEST_FILE = 2**20
_MOST_LAYERS = 4096  # the deepest stock network has about 300
_MOST_OPTIONS = 256  # in a section
_NUMBER = r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"
_SHORT = {
    "avg": "avgpool",
    "conn": "connected",
    "conv": "convolutional",
    "deconv": "deconvolutional",
    "local_avg": "local_avgpool",
    "lrn": "normalization",
    "max": "maxpool",
    "silence": "empty",
    "soft": "softmax",
}


class FormatError(GraphError, ValueError):
    """A .cfg or .weights file is malformed, does not fit the other, or asks for what is not supported."""


FormatError.__module__ = "graphc.darknet"


class Option(NamedTuple):
    text: str
    line: int


class Section:
    """`index` counts layers from 0, and is -1 for [net]. A default of None makes an option required."""

    fork = False  # whether it means what it does in AlexeyAB's fork
    _repeats: Mapping[str, int] = {}  # the line that sets a key again, to something else

    def __init__(self, file: str, line: int, name: str, index: int) -> None:
        self.file, self.line, self.name, self.index = file, line, name, index
        self.options: dict[str, Option] = {}
        self._read: set[str] = set()

    @property
    def kind(self) -> str:
        return _SHORT.get(self.name, self.name)

    def part(self, keys: Collection[str], **defaults: object) -> Section:
        """For a layer inside this one, which gets only the options in `keys`."""
        part = Section(self.file, self.line, self.name, self.index)
        part.options = {key: Option(str(value), self.line) for key, value in defaults.items()}
        part.options |= {key: self.options[key] for key in keys if self._text(key, False) is not None}
        part.fork = self.fork
        return part

    def add(self, key: str, option: Option) -> None:
        first = self.options.setdefault(key, option)
        if len(self.options) > _MOST_OPTIONS:
            raise self.error(f"it has more than {_MOST_OPTIONS} options", key)
        if first.text != option.text and key not in self._repeats:
            self._repeats = {**self._repeats, key: option.line}

    def __str__(self) -> str:
        return f"layer {self.index} [{self.name}]" if self.index >= 0 else f"[{self.name}]"

    def place(self, key: str = "") -> str:
        return f"{self.file}:{self.options[key].line if key in self.options else self.line}: {self}"

    def error(self, cause: str, key: str = "") -> FormatError:
        return FormatError(f"{self.place(key)}: {cause}")

    def warn(self, cause: str, line: int) -> None:
        warnings.warn_explicit(f"{self}: {cause}", UserWarning, self.file, line)

    def _text(self, key: str, required: bool) -> str | None:
        if key in self._repeats and key not in self._read:
            first = self.options[key].line
            self.warn(f"`{key}` was already set on line {first}, and that one counts", self._repeats[key])
        self._read.add(key)
        if key not in self.options and required:
            near = "".join(f"; write `{k}` in lower case" for k in self.options if k.lower() == key)
            raise self.error(f"`{key}` is missing{near}")
        return self.options[key].text if key in self.options else None

    def text(self, key: str) -> str:
        return self._text(key, True) or ""

    def _number(self, key: str, text: str, least: float, most: float, whole: bool) -> float:
        if not re.fullmatch(_NUMBER, text) or (whole and float(text) % 1):
            raise self.error(f"`{key}` must be a {'whole ' * whole}number, got {text[:40]!r}", key)
        if not least <= (value := float(text)) <= most:
            raise self.error(f"`{key}` must be from {least} to {most}, got {text[:40]}", key)
        return value

    def number(self, key: str, default: float, least: float = -LARGEST, most: float = LARGEST) -> float:
        text = self._text(key, False)
        return default if text is None else self._number(key, text, least, most, False)

    def integer(self, key: str, default: int | None, least: int = 1, most: int = LARGEST) -> int:
        text = self._text(key, default is None)
        return (default or 0) if text is None else int(self._number(key, text, least, most, True))

    def flag(self, key: str) -> bool:
        return self.integer(key, 0, -LARGEST) != 0

    def _list(self, key: str, least: int, most: int, whole: bool) -> list[float]:
        entries = self.text(key).removesuffix(",").split(",")
        return [self._number(key, entry, least, most, whole) for entry in entries]

    def numbers(self, key: str, least: int = -LARGEST) -> tuple[float, ...]:
        return tuple(self._list(key, least, LARGEST, False))

    def integers(self, key: str, least: int = -LARGEST, most: int = LARGEST) -> tuple[int, ...]:
        return tuple(map(int, self._list(key, least, most, True)))

    def word(self, key: str, default: str, allowed: Collection[str]) -> str:
        if (text := self._text(key, False)) is not None and text not in allowed:
            raise self.error(f"unknown {key} {quoted(text)}; {choices(text, allowed)}", key)
        return text or default

    def differs(self, key: str, value: float | str | None) -> bool:
        """Whether the option is there, with another value than this."""
        if key not in self.options:
            return False
        text = self.options[key].text
        return (float(text) if re.fullmatch(_NUMBER, text) else text) != value

    def refuse(self, key: str, idle: float | str | None, when: str = "") -> None:
        """`idle` is the value at which the option does nothing."""
        self._read.add(key)
        if self.differs(key, idle):
            option = f"{key}={self.options[key].text[:40]}"
            raise self.error(f"`{option}` would change the result, and is not supported{when}", key)

    def warn_of_unread(self, harmless: Collection[str]) -> None:
        for key, (_, line) in self.options.items():
            if key not in self._read and key not in harmless:
                near = difflib.get_close_matches(key.lower(), sorted(self._read), 1, 0.75)
                self.warn(f"`{key}` is ignored" + "".join(f"; did you mean `{k}`?" for k in near), line)


def choices(word: str, allowed: Collection[str]) -> str:
    near = difflib.get_close_matches(word.lower(), allowed, 1, 0.75)
    return f"did you mean {near[0]!r}?" if near else f"the known ones are {', '.join(sorted(allowed))}"


def _lines(file: str) -> list[str]:
    """Each line without its comment, and with no space anywhere."""
    with open(file, "rb") as stream:
        data = stream.read(_LONGEST_FILE + 1)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8", "replace")  # a comment may be in any code page
    if "\0" in text or len(data) > _LONGEST_FILE:
        raise FormatError(f"{file} is not a cfg: it is not text, or is longer than {_LONGEST_FILE:,} bytes")
    text = text.replace("\N{MINUS SIGN}", "-")
    return [re.sub(r"(#|;|//).*|[\s\ufeff\u200b\x1a]", "", line) for line in re.split(r"\r{0,2}\n|\r", text)]


def read_cfg(path: str | os.PathLike[str]) -> list[Section]:
    """[net], and then one or more layers."""
    file, sections = os.fspath(path), list[Section]()
    for number, line in enumerate(_lines(file), 1):
        if header := re.fullmatch(r"\[([^][]{0,80})\]", line):
            if len(sections) > _MOST_LAYERS:
                raise FormatError(f"{file}:{number}: there are more than {_MOST_LAYERS:,} layers")
            sections.append(Section(file, number, header[1], len(sections) - 1))
        elif sections and (pair := re.fullmatch(r"([^][=]{1,80})=(.*)", line)):
            sections[-1].add(pair[1], Option(pair[2], number))
        elif line:
            expected = "[section] or key=value" if sections else "[net]"
            raise FormatError(f"{file}:{number}: expected {expected}, got {line[:60]!r}")
    if sections and sections[0].name not in ("net", "network"):
        raise sections[0].error("the first section must be [net]")
    if len(sections) < 2:
        raise FormatError(f"{file} has no layers")
    return sections
