"""Problems, which say what to compute; methods, which say how; and the one chooser between methods."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from graphc.graph.sizes import Shape, Size, atomic, equal
from graphc.graph.tape import nearby_values
from graphc.ops.conv import Geometry
from graphc.plan.expr import Buffer
from graphc.plan.index import Axis
from graphc.plan.kernels import Kernel, LoopKernel, is_empty
from graphc.plan.layout import channels_last
from graphc.plan.loops import Parallelism
from graphc.plan.operands import Epilogue, Operand

Copies = dict[Hashable, Buffer]  # of operands, which later problems of the same segment or loop body may use


@dataclass(frozen=True, kw_only=True)
class Problem:
    name: str
    left: Operand
    right: Operand
    epilogue: Epilogue
    parallelism: Parallelism
    copies: Copies

    @property
    def shape(self) -> Shape:
        return self.epilogue.shape

    @property
    def dtype(self) -> str:
        return self.epilogue.dtype

    @property
    def result_order(self) -> tuple[int, ...]:
        """The order of axes that comes naturally."""
        return tuple(range(len(self.shape)))


@dataclass(frozen=True, kw_only=True)
class GemmProblem(Problem):
    """`left @ right`, over any leading axes."""


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """The operands are (images, filters), (filters, maps) and (images, maps) for the three kinds."""

    kind: Literal["forward", "images", "weights"]
    geometry: Geometry

    @property
    def kernel(self) -> Shape:
        return {"forward": self.right.shape, "images": self.left.shape, "weights": self.shape}[self.kind][2:]

    @property
    def windowed(self) -> Operand:
        """The operand that a window slides over."""
        return self.right if self.kind == "images" else self.left

    @property
    def result_order(self) -> tuple[int, ...]:
        return channels_last(len(self.shape))


class Method(NamedTuple):
    name: str
    kernels: Callable[[], Sequence[Kernel] | None]  # None if it turns out not to apply
    suits: Size = 1  # its cost rule: 1 at sizes for which it beats the methods listed after it, else 0


class Backend(Protocol):
    """All that planning knows of a device."""

    @property
    def parallelism(self) -> Parallelism: ...

    def methods(self, problem: Problem) -> Iterable[Method]:
        """In order of preference. The last must always suit."""


def choose(methods: Iterable[Method]) -> list[Kernel]:
    """The kernels of the first method that suits.

    Which one that is may depend on sizes that vary. Then each that wins at nearby sizes is planned, inside a
    loop of one step or none. So the choice follows from a call's sizes alone, and crossing from one method
    to another costs no compilation.
    """
    chosen: list[tuple[Size, Sequence[Kernel]]] = []
    is_open: Size = 1
    for method in methods:
        wins = atomic(is_open * method.suits)
        if nearby_values(wins) == {0} and equal(wins, 0):
            continue
        if (kernels := method.kernels()) is None:
            continue
        chosen.append((wins, kernels))
        is_open = atomic(is_open - wins)
        if nearby_values(is_open) == {0} and equal(is_open, 0):
            break
    if len(chosen) == 1:
        return list(chosen[0][1])
    return [
        LoopKernel(Axis("step", wins), [], [k for k in own if not is_empty(k)], None) for wins, own in chosen
    ]
