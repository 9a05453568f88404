"""What a node was built inside: modules, or in plain Theano code the calls of the user's functions."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from types import FrameType
from typing import NamedTuple, TypeAlias

FUNCTION = "function"  # the kind of a scope that is a call

_NOT_USERS = ("graphc", "contextlib", "functools", "threading", "concurrent")

serials = count(1)


class Scope(NamedTuple):
    name: str
    kind: str = ""  # a module's class, where that is known
    serial: int = 0  # tells namesakes apart, in the order of building


Path: TypeAlias = tuple[Scope, ...]  # the outermost first


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_USERS


@dataclass(frozen=True)
class _Mark:
    """Kept as a frame's trace function, which does nothing here.

    Two calls from one line differ only in their frames. Holding a frame would keep its locals alive, and a
    weak reference to one is not possible, so the frame holds its path instead.
    """

    path: Path

    def __call__(self, *event: object) -> None:
        pass


def _is_part_of_caller(frame: FrameType) -> bool:
    """A lambda, a comprehension, or the step function of a loop."""
    is_step = frame.f_back is not None and frame.f_back.f_globals.get("__name__") == "graphc.tensor.scan"
    return is_step or frame.f_code.co_name.startswith("<")


def calls_to(frame: FrameType | None) -> Path:
    """From the script down to `frame`. Under a debugger, the calls of one function count as one."""
    unmarked = []
    while frame and not isinstance(frame.f_trace, _Mark) and frame.f_code.co_name != "<module>":
        unmarked += [frame] if is_users(frame) else []
        frame = frame.f_back
    path = frame.f_trace.path if frame and isinstance(frame.f_trace, _Mark) else ()
    for frame in reversed(unmarked):
        if not _is_part_of_caller(frame):
            # A method goes by its class, which in a library of layers is the layer.
            name = frame.f_code.co_qualname.rpartition("<locals>.")[2].partition(".")[0]
            # A call from within itself goes beside itself, so a path is short however deep the recursion.
            depth = next((n for n, scope in enumerate(path) if scope.name == name), len(path))
            path = (*path[:depth], Scope(name, FUNCTION, 0 if frame.f_trace else next(serials)))
        frame.f_trace = frame.f_trace or _Mark(path)
    return path
