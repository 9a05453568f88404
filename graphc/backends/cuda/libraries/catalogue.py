"""The routines on offer for one device."""

from __future__ import annotations

from collections.abc import Hashable

from graphc.backends.cuda.libraries.cublas import Cublas
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn import Cudnn
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.backends.cuda.libraries.descriptors import ConvDescriptor, GemmDescriptor, Routine, RoutineKey
from graphc.runtime.cuda.launcher import External
from graphc.runtime.executable import Outdated


class Libraries:
    def __init__(self) -> None:
        self._cublas, self._cudnn = Cublas(), Cudnn()

    def routines(self, problem: GemmDescriptor | ConvDescriptor) -> list[Routine]:
        """Up to three deterministic routines, best first by the library's heuristic.

        Call this with the device's context current, from one thread at a time. A library that is absent, or
        cannot do the problem, gives none. One that cannot start raises a `DeviceError`.
        """
        if isinstance(problem, GemmDescriptor):
            return self._cublas.routines(problem)
        return self._cudnn.routines(problem)

    def find(self, key: Hashable) -> External:
        """The routine that a Program names. Its buffers are in the order of `LibraryCall.launch`."""
        assert isinstance(key, RoutineKey)
        routine = next((each for each in self.routines(key.problem) if each.name == key.name), None)
        if not routine:
            raise Outdated(f"{key.name} is no longer on offer")
        has_bias = key.problem.bias
        return lambda stream, at: routine(stream, at[0], at[1], at[2], at[4] if has_bias else 0, at[3])

    def versions(self) -> str:
        """For cache keys. Empty if neither library is present."""
        return ", ".join(filter(None, (CUBLAS.version(), CUDNN.version())))
