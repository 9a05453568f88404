"""Which line of the user's program built a node."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

_DEPTH = 3  # a layer function, the model that calls it, and the script


class Frame(NamedTuple):
    file: str
    line: int  # 0 where there are no lines, and `file` names the place: a node of an ONNX file, say
    function: str


@dataclass(frozen=True, eq=False)
class Origin:
    """One per node as written. Rewrites hand it on, so it also links a node to what became of it."""

    frames: tuple[Frame, ...]
    gradient: bool = False


_inherited: ContextVar[tuple[Origin, bool] | None] = ContextVar("origin", default=None)
_layer: ContextVar[tuple[Frame, ...]] = ContextVar("layer", default=())
_records: ContextVar[tuple[set[Origin], ...]] = ContextVar("records", default=())


@contextmanager
def inherit(origin: Origin, *, gradient: bool = False) -> Iterator[None]:
    """Nodes built inside take `origin`, or with `gradient` are marked as the gradient of its line."""
    token = _inherited.set((origin, gradient))
    try:
        yield
    finally:
        _inherited.reset(token)


@contextmanager
def within(layer: tuple[Frame, ...]) -> Iterator[None]:
    """Nodes built inside also name `layer`: where a library's layer was made, which is not on the stack."""
    token = _layer.set(layer)
    try:
        yield
    finally:
        _layer.reset(token)


@contextmanager
def recording() -> Iterator[set[Origin]]:
    """Collects the origins of the nodes that are built inside."""
    token = _records.set((*_records.get(), record := set[Origin]()))
    try:
        yield record
    finally:
        _records.reset(token)


def current() -> Origin:
    if inherited := _inherited.get():
        origin, gradient = inherited
        return _recorded(Origin(origin.frames, True)) if gradient else origin
    frames: list[Frame] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(frames) < _DEPTH:
        if frame.f_globals.get("__name__", "").partition(".")[0] != "graphc":
            frames.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            if frame.f_code.co_name == "<module>":
                break
        frame = frame.f_back
    return _recorded(Origin(tuple(dict.fromkeys([*_layer.get(), *frames]))))


def _recorded(origin: Origin) -> Origin:
    for record in _records.get():
        record.add(origin)
    return origin
