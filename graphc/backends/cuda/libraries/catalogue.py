"""The routines on offer for one device. Use them with its context current, from one thread at a time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence

from graphc.backends.cuda.libraries.cublas import Cublas
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn import Cudnn
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.backends.cuda.libraries.descriptors import GemmDescriptor, ProblemDescriptor, Routine, RoutineKey
from graphc.backends.cuda.libraries.routine import MAX_WORKSPACE_BYTES
from graphc.graph.errors import DeviceError
from graphc.runtime.cuda.launcher import External

_CHOICES = 3
_KEPT = 1024  # routines, besides those that the functions' latest shapes hold


class Libraries:
    def __init__(self) -> None:
        self._cublas, self._cudnn = Cublas(), Cudnn()
        self._built: OrderedDict[RoutineKey, Routine] = OrderedDict()

    def routines(self, problem: ProblemDescriptor) -> list[Routine]:
        """Up to three deterministic routines, best first by the library's heuristic.

        A library that is absent, or cannot do the problem, gives none. One that cannot start raises a
        `DeviceError`.
        """
        found: dict[str, Routine] = {}
        for routine in self._ranked(problem):
            if routine.workspace_bytes <= MAX_WORKSPACE_BYTES:
                found.setdefault(routine.name, routine)
            if len(found) == _CHOICES:
                break
        return list(found.values())

    def routine(self, key: RoutineKey, workspace_bytes: int = MAX_WORKSPACE_BYTES) -> Routine | None:
        """The one of that name. It may have won at other sizes; if it refuses these, the best other one."""
        library = CUBLAS if isinstance(key.problem, GemmDescriptor) else CUDNN
        if not key.name.startswith(library.title):
            return None
        return next((each for each in self._candidates(key) if each.workspace_bytes <= workspace_bytes), None)

    def find(self, key: Hashable, sizes: Sequence[int]) -> External | None:
        """What a Program names, at one call's sizes. These, and the buffers, are `LibraryCall.launch`'s."""
        assert isinstance(key, RoutineKey)
        try:
            routine = self.routine(RoutineKey(key.problem.resized(sizes[1:]), key.name), sizes[0])
        except DeviceError:
            return None  # so the call is planned anew, which warns of the error and does without the library
        if not routine:
            return None
        has_bias = key.problem.bias
        return lambda stream, at: routine(stream, at[0], at[1], at[2], at[4] if has_bias else 0, at[3])

    def versions(self) -> str:
        """For cache keys. Empty if neither library is present."""
        return ", ".join(filter(None, (CUBLAS.version(), CUDNN.version())))

    def _candidates(self, key: RoutineKey) -> Iterator[Routine]:
        problem, name = key
        if not (named := self._built.get(key)):
            if isinstance(problem, GemmDescriptor):
                named = self._cublas.named(problem, name)
            else:
                named = self._cudnn.named(problem, name)
        if named:
            yield self._kept(problem, named)
        yield from self._ranked(problem)

    def _ranked(self, problem: ProblemDescriptor) -> Iterator[Routine]:
        for routine in (
            self._cublas.ranked(problem)
            if isinstance(problem, GemmDescriptor)
            else self._cudnn.ranked(problem)
        ):
            yield self._kept(problem, routine)

    def _kept(self, problem: ProblemDescriptor, routine: Routine) -> Routine:
        self._built[key := RoutineKey(problem, routine.name)] = routine
        self._built.move_to_end(key)
        if len(self._built) > _KEPT:
            self._built.popitem(last=False)
        return routine
