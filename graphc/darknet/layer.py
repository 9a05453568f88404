"""What every section's module provides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from graphc.darknet.cfg import Section
from graphc.graph.errors import ShapeError
from graphc.nn.module import Module

WIDEST = 4096  # of a window, a stride or a padding

Stride = int | tuple[int, int]  # down and across


class Shape(NamedTuple):
    """Of one example. A flat one is (n, 1, 1)."""

    channels: int
    height: int = 1
    width: int = 1

    @property
    def size(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        return " x ".join(map(str, self))


class Block(NamedTuple):
    """A run of floats in a .weights file: the variable `name` of a layer, stored with its axes in `order`."""

    name: str
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layer(Module):
    """Takes and gives (batch, channels, height, width).

    The constructor only reads the section. Weights come with `allocate`, once every size has been checked.
    """

    training_options: ClassVar[tuple[str, ...]] = ()  # only Darknet's own losses and trainer read these
    unsupported_options: ClassVar[
        tuple[tuple[str, float | str], ...]
    ] = ()  # with the value that does nothing

    def __init__(self, section: Section, *inputs: Shape) -> None:
        self.section = section

    @classmethod
    def sources(cls, section: Section) -> tuple[int, ...]:
        """The layers that it reads; -1 is the network's input."""
        return (section.index - 1,)

    def link(self, earlier: Sequence[Layer]) -> None:
        """Meet the layers that come before it."""

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        """The shape of the result for inputs of any size, or a ShapeError."""
        return x

    def blocks(self, transposed: bool = False) -> list[Block]:
        """All its state, in file order. `transposed` says how the file holds dense matrices."""
        return []

    def skips(self, block: Block) -> bool:
        """Whether the cfg says that the file lacks this block."""
        return self.section.flag("dontload")

    def allocate(self) -> None:
        pass


def earlier_layers(section: Section, key: str, most: int = 256) -> tuple[int, ...]:
    """The indices of those that an option names. A negative one counts back from this layer."""
    if len(given := section.integers(key)) > most:
        raise section.error(f"`{key}` names {len(given):,} layers, and the limit is {most}", key)
    indices = tuple(index + section.index if index < 0 else index for index in given)
    for written, index in zip(given, indices, strict=True):
        if not 0 <= index < section.index:
            earlier = f"only layers 0 to {section.index - 1} come" if section.index else "no layer comes"
            raise section.error(
                f"{written} in `{key}` means layer {index}, but {earlier} before this one", key
            )
    return indices


def strides(section: Section) -> Stride:
    stride = section.integer("stride", 1, most=WIDEST)
    down, across = (section.integer(key, stride, most=WIDEST) for key in ("stride_y", "stride_x"))
    return down if down == across else (down, across)


def slid(x: Shape, channels: int, size: int, stride: Stride, padding: int) -> Shape:
    """After a sliding window. `padding` is the total of both sides."""
    if size > min(x.height, x.width) + padding:
        raise ShapeError(
            f"a window of size {size} does not fit in its input of {x}, with {padding} of padding"
        )
    steps = (stride, stride) if isinstance(stride, int) else stride
    return Shape(channels, *((n + padding - size) // step + 1 for n, step in zip(x[1:], steps, strict=True)))
