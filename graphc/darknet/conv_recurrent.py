"""The fork's layers over sequences of maps."""

from __future__ import annotations

from typing import ClassVar

import graphc.tensor as T
from graphc.darknet.cfg import Section
from graphc.darknet.layer import WIDEST, Layer, Shape
from graphc.darknet.recurrent import Recurrent, Stepped
from graphc.darknet.weighted import Convolutional
from graphc.graph.variable import Variable
from graphc.ops.shape import size_of, sizes_of
from graphc.tensor.nnet import sigmoid


class _Convolving(Recurrent):
    """Its parts are convolutions that keep the size of the maps."""

    unsupported_options: ClassVar[tuple[tuple[str, float | str], ...]] = (("stride", 1), ("xnor", 0))
    default_activation: str

    def _part(self, channels: int, filters: int) -> Layer:
        keys = ("size", "pad", "padding", "dilation", "groups", "batch_normalize", "activation")
        section = self.section.part(keys, filters=filters, size=3, activation=self.default_activation)
        part = Convolutional(section, Shape(channels))
        if 2 * part.padding != part.size - 1:
            got = f"size {part.size} with a padding of {part.padding}"
            raise section.error(f"its convolutions must keep the size of the maps, and {got} does not")
        return part

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        return x._replace(channels=self.outputs)

    def _example(self, x: Variable) -> Variable:
        return x


class Crnn(_Convolving):
    default_activation = "logistic"

    def __init__(self, section: Section, x: Shape) -> None:
        self.section, self.shortcut = section, section.flag("shortcut")
        self.outputs, self.hidden = section.integer("output", 1), section.integer("hidden", 1)
        self.parts = {
            "u": self._part(x.channels, self.hidden),
            "w": self._part(self.hidden, self.hidden),
            "out": self._part(self.hidden, self.outputs),
        }

    def _widths(self) -> list[int]:
        return [self.outputs, self.hidden]

    def _step(self, x: Variable, *state: Variable) -> list[Variable]:
        return self._elman_step(x, state[1], self.shortcut)


class ConvLstm(_Convolving):
    """With `peephole`, the parts in v show the cell to the gates."""

    training_options = ("time_normalizer", "shortcut")  # the latter acts only on a bottleneck
    unsupported_options = (*_Convolving.unsupported_options, ("bottleneck", 0), ("lstm_activation", "tanh"))
    default_activation, states = "linear", 2

    def __init__(self, section: Section, x: Shape) -> None:
        self.section, self.outputs = section, section.integer("output", 1)
        self.limit = section.integer("state_constrain", 32, 0)
        names = ["vf", "vi", "vo"] * section.flag("peephole") + [a + b for a in "wu" for b in "figo"]
        self.parts = {
            name: self._part(x.channels if name[0] == "u" else self.outputs, self.outputs) for name in names
        }

    def _step(self, x: Variable, *state: Variable) -> list[Variable]:
        def gate(letter: str, cell: Variable) -> Variable:
            total, peephole = self._gate(letter, x, state[0]), self.parts.get(f"v{letter}")
            return sigmoid(total + peephole(cell) if peephole else total)

        cell = gate("f", state[1]) * state[1] + gate("i", state[1]) * T.tanh(self._gate("g", x, state[0]))
        kept = T.clip(cell, -self.limit, self.limit) if self.limit else cell
        return [gate("o", cell) * T.tanh(cell), T.cast(kept, cell.dtype)]


class History(Stepped):
    """Joins the channels of the latest `history_size` steps, newest first. Before the first are zeros."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.size = section.integer("history_size", 4, most=WIDEST)

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        return x._replace(channels=x.channels * self.size)

    def forward(self, x: Variable, steps: Variable) -> Variable:
        rows, batch = size_of(x, 0), size_of(x, 0) // steps
        padded = T.concatenate([T.zeros(((self.size - 1) * batch, *sizes_of(x)[1:]), x.dtype), x], 0)
        return T.concatenate([padded[i * batch : i * batch + rows] for i in reversed(range(self.size))], 1)
