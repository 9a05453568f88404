"""What NVIDIA's libraries can be asked to compute, and the form of their answers.

They are never asked for a ReLU, since neither promises that its fused one keeps a NaN.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol


@dataclass(frozen=True)
class GemmDescriptor:
    """`left @ right + bias`, as dense float32 of shape (batch, rows, columns).

    Strides count elements. In each operand one of the last two is 1, and the other may be padded.
    The batch's may be 0, and that of an axis of length 1 may be anything.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    left: tuple[int, int, int]  # strides along batch, row, depth
    right: tuple[int, int, int]  # strides along batch, depth, column
    dtype: str  # of both operands, "float32" or "bfloat16"; sums are float32
    tf32: bool  # whether float32 operands may be rounded for the tensor cores
    bias: bool  # a float32 vector along the columns


@dataclass(frozen=True)
class ConvDescriptor:
    """A cross-correlation over 1 to 3 axes, or its gradient for the images or the weights.

    Shapes are logical. In memory all three arrays are dense, channels-last float32. A routine's left and
    right operands are (images, filters), (filters, maps) and (images, maps) for the three kinds.
    """

    kind: Literal["forward", "images", "weights"]
    images: tuple[int, ...]  # (N, C, *space)
    filters: tuple[int, ...]  # (F, C / groups, *space)
    maps: tuple[int, ...]  # (N, F, *space)
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # on both sides
    groups: int
    tf32: bool
    bias: bool  # forward only


class RoutineKey(NamedTuple):
    """Stands for a routine in a Program, which may outlive the process."""

    problem: GemmDescriptor | ConvDescriptor
    name: str


class Routine(Protocol):
    """One way to solve one problem."""

    @property
    def name(self) -> str:
        """Unique among the problem's routines, and the same in every process."""

    @property
    def workspace_bytes(self) -> int: ...

    def __call__(self, stream: int, left: int, right: int, result: int, bias: int, workspace: int) -> None:
        """Queue the work on `stream`, neither allocating nor waiting. Addresses are multiples of 16."""
