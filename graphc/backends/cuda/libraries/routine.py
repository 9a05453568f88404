"""What the routines of both libraries share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

ALIGNMENT = 16  # of the addresses that a routine is given
WORKSPACE_ALIGNMENT = 256  # what cuBLASLt demands
USUAL_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for cuBLASLt on its newest GPUs
MAX_WORKSPACE_BYTES = 256 << 20


@dataclass(frozen=True)
class LibraryRoutine:
    name: str
    needed_bytes: int
    launch: Callable[[int, int, int, int, int, int], None]

    @property
    def workspace_bytes(self) -> int:
        """With room to move the start up to a boundary."""
        return self.needed_bytes and self.needed_bytes + WORKSPACE_ALIGNMENT - ALIGNMENT

    def __call__(self, stream: int, left: int, right: int, result: int, bias: int, workspace: int) -> None:
        self.launch(stream, left, right, result, bias, workspace + -workspace % WORKSPACE_ALIGNMENT)
