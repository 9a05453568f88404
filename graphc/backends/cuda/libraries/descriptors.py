"""What NVIDIA's libraries can be asked to compute, and the form of their answers.

Sums and biases are always float32. The libraries are never asked for a ReLU, since neither promises that its
fused one keeps a NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple, Protocol, TypeAlias


@dataclass(frozen=True)
class GemmDescriptor:
    """`left @ right + bias`, as a dense array of shape (batch, rows, columns).

    Strides count elements. In each operand one of the last two is 1, and the other may be padded.
    The batch's may be 0, and that of an axis of length 1 may be anything.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    left: tuple[int, ...]  # strides along batch, row, depth
    right: tuple[int, ...]  # strides along batch, depth, column
    dtype: str  # of both operands: "float32", "bfloat16" or "float16"
    result_dtype: str  # "float32", or that of the operands
    tf32: bool  # whether float32 operands may be rounded for the tensor cores
    bias: bool  # a vector along the columns
    varies: bool = False  # whether calls may bring other sizes

    def resized(self, sizes: Sequence[int]) -> GemmDescriptor:
        """`sizes` holds the numbers of the first six fields, end to end."""
        batch, rows, columns, depth = sizes[:4]
        left, right = tuple(sizes[4:7]), tuple(sizes[7:])
        return replace(self, batch=batch, rows=rows, columns=columns, depth=depth, left=left, right=right)


@dataclass(frozen=True)
class ConvDescriptor:
    """A cross-correlation over 1 to 3 axes, or its gradient for the images or the weights.

    Shapes are logical. In memory all three arrays are dense and channels-last. A routine's left and
    right operands are (images, filters), (filters, maps) and (images, maps) for the three kinds.
    """

    kind: Literal["forward", "images", "weights"]
    images: tuple[int, ...]  # (N, C, *space)
    filters: tuple[int, ...]  # (F, C / groups, *space)
    maps: tuple[int, ...]  # (N, F, *space)
    pre_padding: tuple[int, ...]
    post_padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    dtype: str
    result_dtype: str
    tf32: bool
    bias: bool  # forward only
    varies: bool = False

    def resized(self, sizes: Sequence[int]) -> ConvDescriptor:
        """`sizes` holds the three shapes and the two paddings, end to end."""
        rest, axes = iter(sizes), len(self.stride)
        images, filters, maps, pre, post = (tuple(islice(rest, axes + n)) for n in (2, 2, 2, 0, 0))
        return replace(self, images=images, filters=filters, maps=maps, pre_padding=pre, post_padding=post)


ProblemDescriptor: TypeAlias = GemmDescriptor | ConvDescriptor


class RoutineKey(NamedTuple):
    """Stands for a routine in a Program, which may outlive the process."""

    problem: ProblemDescriptor  # at the sizes that were planned
    name: str


class Routine(Protocol):
    """One way to solve one problem. A CUDA graph that holds its work is valid only while it lives."""

    @property
    def name(self) -> str:
        """Tells its algorithm and settings, so it means the same in every process and at every size."""

    @property
    def workspace_bytes(self) -> int: ...

    def __call__(self, stream: int, left: int, right: int, result: int, bias: int, workspace: int) -> None:
        """Queue the work on `stream`, neither allocating nor waiting. Addresses are multiples of 16."""
