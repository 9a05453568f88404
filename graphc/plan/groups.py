"""What fusion makes: for each step, the nodes that it computes and the values that pass through memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from graphc.graph.variable import Apply, Variable


class Apart(Enum):
    """Why a value passes through memory, from the step that computes it to one that reads it."""

    OFF = "fusion is turned off"
    BOTH_ANCHORS = "each needs kernels of its own"
    STORED = "the value has to be stored anyway, as a result or for the NaN guard"
    SHARED = "the value has several readers, and each would compute it again"
    REPEATED = "each element is read many times, and would be computed each time"
    FREE_THERE = "the value costs less in the store of the product before it"
    TOO_LARGE = "the kernel would be too large"
    NO_HOOK = "the earlier step's kernels take no further work"
    ELSEWHERE = "the reader needs other elements than the one just computed"
    TOO_EARLY = "the reader also needs the result of a later step"
    TAKEN = "the reader was fused with another of its inputs"


class Place(NamedTuple):
    """Where a value's elements lie in its group's loop: those of `root`, rearranged by `views`."""

    root: Variable
    views: tuple[Apply, ...] = ()


class Joint(Enum):
    """How the parts of a joint group work together (joints.py)."""

    ROWS = auto()
    POOLING = auto()  # a convolution, and its pooling
    SUMS = auto()  # perhaps a producer, and then totals
    TOTALS = auto()  # sums that are taken in one pass
    SEQUENCE = auto()  # one after the other


@dataclass(eq=False)
class Group:
    """The nodes of one step."""

    head: Apply  # its template op, or the pointwise op whose shape is looped over
    rank: float  # in the order of running
    members: dict[Apply, Place] = field(default_factory=dict)  # kept pointwise ops, each after those it reads
    nodes: list[Apply] = field(default_factory=list)  # everything that it computes, inlined or not
    # With its place, for what is read only at the element that is being computed there.
    reads: dict[Variable, Place | None] = field(default_factory=dict)
    writes: dict[Variable, None] = field(default_factory=dict)
    apart: dict[Variable, Apart] = field(default_factory=dict)  # for what it reads from other groups
    joint: Joint | None = None
    parts: Sequence[Group] = ()
    rows: tuple[int, ...] = ()  # in a part of a joint of rows: the axes of its loop that go through them
