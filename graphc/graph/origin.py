"""Which line of the user's program built a node, and inside which module."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import FrameType
from typing import NamedTuple

from graphc.graph.scopes import Path, calls_to, is_users, serials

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
    path: Path = ()
    loops: int = 0  # the step functions of `scan` that it was built inside
    serial: int = 0  # in the order of building


_inherited: ContextVar[tuple[Origin, bool] | None] = ContextVar("origin", default=None)
_layer: ContextVar[tuple[tuple[Frame, ...], Path]] = ContextVar("layer", default=((), ()))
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
def within(made_at: tuple[Frame, ...], path: Path) -> Iterator[None]:
    """Nodes built inside belong to the module at `path`.

    They also name `made_at`: where a library's layer was made, which is not on the stack.
    """
    token = _layer.set((made_at, path))
    try:
        yield
    finally:
        _layer.reset(token)


def module_path() -> Path:
    return _layer.get()[1]


@contextmanager
def in_step() -> Iterator[set[Origin]]:
    """Around a loop's step function. Collects the origins of the nodes that are built inside."""
    token = _records.set((*_records.get(), record := set[Origin]()))
    try:
        yield record
    finally:
        _records.reset(token)


def current() -> Origin:
    if inherited := _inherited.get():
        origin, gradient = inherited
        return _recorded(replace(origin, gradient=True)) if gradient else origin
    frames: list[Frame] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(frames) < _DEPTH:
        if is_users(frame):
            frames.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            if frame.f_code.co_name == "<module>":
                break
        frame = frame.f_back
    made_at, path = _layer.get()
    lines = tuple(dict.fromkeys([*made_at, *frames]))
    return _recorded(
        Origin(lines, False, path or calls_to(sys._getframe(1)), len(_records.get()), next(serials))
    )


def _recorded(origin: Origin) -> Origin:
    for record in _records.get():
        record.add(origin)
    return origin
