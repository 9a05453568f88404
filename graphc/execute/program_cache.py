"""Programs on disk, so that a warm start plans nothing. They are entries of the cache like compiled code."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import pickle
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np

from graphc.graph.traversal import toposort
from graphc.graph.variable import Constant, Variable
from graphc.plan.guard import has_infinity
from graphc.runtime.program import Program
from graphc.toolchain import cache as entries

_SUFFIX = ".program"
_MOST_FAMILIES = 64  # under one key
_SOURCE = re.compile(r"\w[\w.]*\.(py|j2|c|h|cuh)")
_PLANNING = ("graph", "ops", "plan", "backends", "cuda_templates", "runtime", "execute")


class GraphKey:
    """A digest of all in a graph that planning looks at, and the graph's constants in a matching order."""

    def __init__(self, leaves: Sequence[Variable], results: Sequence[Variable]) -> None:
        self.constants: dict[Constant, int] = {}
        self._is_foreign = False  # a user's code has a part in planning, and no key could cover that
        text = self._graph(leaves, results)
        self.digest = None if self._is_foreign else hashlib.sha256(text.encode()).hexdigest()

    def _graph(self, leaves: Sequence[Variable], results: Sequence[Variable]) -> str:
        numbers = {x: number for number, x in enumerate(leaves)}
        lines = [repr((x.dtype, x.broadcastable)) for x in leaves]

        def number(x: Variable) -> int:
            if x not in numbers:
                numbers[x] = len(numbers)
                lines.append(
                    repr((x.dtype, x.broadcastable, self._constant(x) if isinstance(x, Constant) else ()))
                )
            return numbers[x]

        for node in toposort(results):
            lines.append(
                f"{self._setting(node.op)} {[*map(number, node.inputs)]} {[*map(number, node.outputs)]}"
            )
        return "\n".join([str([*map(number, results)]), *lines])

    def _constant(self, x: Constant) -> tuple[object, ...]:
        """A single number is compiled in. Of a larger one, the NaN guard asks if it holds an infinity."""
        number = self.constants.setdefault(x, len(self.constants))
        return number, x.data.shape, x.data.tobytes() if x.data.size == 1 else has_infinity([x])

    def _setting(self, value: object) -> str:
        if value is None or isinstance(value, int | float | str | np.number | type):
            return repr(value)
        if isinstance(value, tuple):
            return f"({', '.join(map(self._setting, value))})"
        kind = type(value)
        if not kind.__module__.startswith("graphc.") or (
            not dataclasses.is_dataclass(value) and _state(value)
        ):
            self._is_foreign = True
            return ""
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        settings = [
            getattr(value, field.name)
            for field in fields
            if field.compare and field.metadata.get("planned", True)
        ]
        body = [x for each in settings if _is_body(each) for x in each]  # as a loop has
        parts = [str(len(each)) if _is_body(each) else self._setting(each) for each in settings]
        return f"{kind.__module__}.{kind.__qualname__}{parts}" + (self._graph((), body) if body else "")


def _state(value: object) -> object:
    return getattr(value, "__dict__", True)


def _is_body(setting: object) -> bool:
    return isinstance(setting, tuple) and any(isinstance(x, Variable) for x in setting)


@cache
def own_code() -> str:
    """Changes with any file of graphc's that has a part in planning."""
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    for package in _PLANNING:
        for folder, _, names in sorted(os.walk(root / package)):
            for name in sorted(filter(_SOURCE.fullmatch, names)):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(file.read())
    return digest.hexdigest()


class Shelf:
    """The Programs under one key. They differ in their guards."""

    def __init__(self, key: Sequence[str]) -> None:
        self._key = [own_code(), *key]

    def programs(self) -> Iterator[Program]:
        """The cache is trusted as far as the machine code in it is, so these may be pickles."""
        for number in count():
            if not (entry := entries.find(_SUFFIX, [*self._key, str(number)])):
                return
            yield pickle.loads(entry.code)

    def add(self, program: Program) -> None:
        others = list(self.programs())  # another process may just have added the same
        if len(others) < _MOST_FAMILIES and program not in others:
            entries.cached(_SUFFIX, [*self._key, str(len(others))], lambda: pickle.dumps(program))
