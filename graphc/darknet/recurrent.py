"""Recurrent layers. Their gates are whole connected layers, unlike those of `nn.GRU` and `nn.LSTM`."""

from __future__ import annotations

from typing import ClassVar

import graphc.tensor as T
from graphc import nn
from graphc.darknet.activations import Loggy
from graphc.darknet.cfg import Section
from graphc.darknet.layer import Block, Layer, Shape
from graphc.darknet.weighted import Connected
from graphc.graph.variable import Variable
from graphc.ops.shape import sizes_of
from graphc.tensor.nnet import sigmoid
from graphc.tensor.scan import scan


class Stepped(Layer):
    """The batch axis holds all examples of the first step, then all of the next. `forward` takes `steps`."""


class Recurrent(Stepped):
    """States start as zeros."""

    training_options: ClassVar[tuple[str, ...]] = ("hidden",)  # in stock cfgs, though only the fork reads it
    names: ClassVar[tuple[str, ...]]  # of the parts, in file order; those in u read the input
    states: ClassVar[int] = 1
    activated: ClassVar[bool] = False

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.outputs = section.integer("output", 1)
        self.parts: dict[str, Layer] = {
            name: Connected(
                section,
                x if name[0] == "u" else Shape(self.outputs),
                None if self.activated else nn.Identity(),
            )
            for name in self.names
        }

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        next(part for name, part in self.parts.items() if name[0] == "u").output(x)
        return Shape(self.outputs)

    def blocks(self, transposed: bool = False) -> list[Block]:
        return [
            block._replace(name=f"parts.{name}.{block.name}")
            for name, part in self.parts.items()
            for block in part.blocks(transposed)
        ]

    def allocate(self) -> None:
        for part in self.parts.values():
            part.allocate()

    def _gate(self, letter: str, x: Variable, state: Variable) -> Variable:
        total: Variable = self.parts[f"u{letter}"](x) + self.parts[f"w{letter}"](state)
        return total

    def _elman_step(self, x: Variable, before: Variable, shortcut: bool) -> list[Variable]:
        hidden = self._gate("", x, before)
        hidden = hidden + before if shortcut else hidden
        return [self.parts["out"](hidden), hidden]

    def _widths(self) -> list[int]:
        """The channels of each state."""
        return [self.outputs] * self.states

    def _example(self, x: Variable) -> Variable:
        """As the parts take it."""
        return T.flatten(x, 2)

    def _step(self, x: Variable, *state: Variable) -> list[Variable]:
        """The next states. The first is the output."""
        raise NotImplementedError

    def forward(self, x: Variable, steps: Variable) -> Variable:
        x = self._example(x)
        rows, channels, *space = sizes_of(x)
        sequence = T.unbroadcast(T.reshape(x, [steps, rows // steps, channels, *space]), *range(x.ndim + 1))
        zeros = [
            T.unbroadcast(T.zeros((rows // steps, width, *space), x.dtype), *range(x.ndim))
            for width in self._widths()
        ]
        stacks, _ = scan(self._step, [sequence], zeros, name=self.section.name, return_list=True)
        return T.reshape(stacks[0], [rows, self.outputs, *space, *[1] * (2 - len(space))])


class Rnn(Recurrent):
    names, states, activated = ("u", "w", "out"), 2, True

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x)
        self.shortcut = section.flag("shortcut")

    def _step(self, x: Variable, *state: Variable) -> list[Variable]:
        return self._elman_step(x, state[1], self.shortcut)


class ForkRnn(Rnn):
    """Its state has a size of its own, and `logistic` picks the activation of the part that reads it."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x)
        self.hidden = section.integer("hidden", 1)
        activation = [None, nn.Sigmoid(), Loggy()][section.integer("logistic", 0, 0, 2)]
        self.parts = {
            "u": Connected(section, x, outputs=self.hidden),
            "w": Connected(section, Shape(self.hidden), activation, self.hidden),
            "out": Connected(section, Shape(self.hidden)),
        }

    def _widths(self) -> list[int]:
        return [self.outputs, self.hidden]


class Gru(Recurrent):
    names = ("wz", "wr", "wh", "uz", "ur", "uh")

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x)
        self.tanh = not section.fork and section.flag("tanh")

    def _step(self, x: Variable, *state: Variable) -> list[Variable]:
        keep, reset = (sigmoid(self._gate(letter, x, state[0])) for letter in "zr")
        candidate = (T.tanh if self.tanh else sigmoid)(self._gate("h", x, reset * state[0]))
        return [keep * state[0] + (1 - keep) * candidate]


class ForkGru(Gru):
    names = ("uz", "ur", "uh", "wz", "wr", "wh")


class Lstm(Recurrent):
    names, states = ("wi", "wf", "wo", "wg", "ui", "uf", "uo", "ug"), 2

    def _step(self, x: Variable, *state: Variable) -> list[Variable]:
        admit, keep, show, candidate = (self._gate(letter, x, state[0]) for letter in "ifog")
        cell = sigmoid(keep) * state[1] + sigmoid(admit) * T.tanh(candidate)
        return [sigmoid(show) * T.tanh(cell), cell]


class ForkLstm(Lstm):
    names = ("wf", "wi", "wg", "wo", "uf", "ui", "ug", "uo")
