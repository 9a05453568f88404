"""LSTM and GRU, with PyTorch's names and order of gates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError
from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.nn.arguments import count, input_of, weights
from graphc.nn.module import Module
from graphc.nn.normalisation import Dropout
from graphc.ops.checks import Lengths
from graphc.ops.shape import alloc, size_of
from graphc.tensor.arguments import of_rank
from graphc.tensor.nnet import sigmoid
from graphc.tensor.scan import run_loop


class _Recurrent(Module):
    """Takes (steps, batch, features), and returns the last layer's outputs and the final state.

    A state is (layers * directions, batch, hidden_size); it starts as zeros unless it is given. With
    `lengths`, each example stops at its own: its state stays, and its further outputs are zero.
    Its further inputs may hold anything, even NaN.
    """

    gates: ClassVar[int]
    states: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.input_size, self.hidden_size = count(input_size, "input_size"), count(hidden_size, "hidden_size")
        self.num_layers, self.batch_first = count(num_layers, "num_layers"), batch_first
        self.bidirectional, self.dropout = bidirectional, Dropout(dropout) if dropout else None
        rows = self.gates * hidden_size
        for layer in range(num_layers):
            columns = hidden_size * (1 + bidirectional) if layer else input_size
            shapes = {"weight_ih": [rows, columns], "weight_hh": [rows, hidden_size]}
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]} if bias else {}
            for suffix in self._suffixes(layer):
                vars(self).update(
                    {name + suffix: weights(s, hidden_size, dtype) for name, s in shapes.items()}
                )

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _cell(self, by_input: Variable, by_state: Variable, *state: Variable) -> list[Variable]:
        raise NotImplementedError

    def _gate(self, z: Variable, number: int) -> Variable:
        return z[:, number * self.hidden_size : (number + 1) * self.hidden_size]

    def forward(self, x: Any, state: Any = None, lengths: Any = None) -> tuple[Variable, Any]:
        """The last layer's outputs, and the final state. With `lengths`, each example stops at its own."""
        layout = "(batch, steps, features)" if self.batch_first else "(steps, batch, features)"
        y = input_of(self, x, 3, layout)
        y = T.cast(y.swapaxes(0, 1) if self.batch_first else y, upcast(y.dtype, self.parameters()[0].dtype))
        y = T.unbroadcast(y, 0, 1, 2)
        initial, live = self._initial(y, state), None if lengths is None else _live(y, lengths)
        if live is not None:  # a weight's gradient multiplies every step's input, and 0 * NaN is NaN
            y = T.switch(live, y, 0)
        finals: list[Sequence[Variable]] = []
        for layer in range(self.num_layers):
            outputs = []
            for suffix in self._suffixes(layer):
                output, final = self._run(suffix, y, [s[len(finals)] for s in initial], live)
                outputs.append(output)
                finals.append(final)
            y = T.concatenate(outputs, 2) if self.bidirectional else outputs[0]
            y = self.dropout(y) if self.dropout and layer + 1 < self.num_layers else y
        last = tuple(T.stack(list(parts)) for parts in zip(*finals, strict=True))
        return y.swapaxes(0, 1) if self.batch_first else y, last if self.states > 1 else last[0]

    def _initial(self, x: Variable, state: Any) -> list[Variable]:
        given = [0] * self.states if state is None else state
        given = given if isinstance(given, list | tuple) else [given]
        if len(given) != self.states:
            raise GraphTypeError(
                f"the state of {type(self).__name__} is {self.states} tensors, got {len(given)}"
            )
        sizes = [self.num_layers * (1 + self.bidirectional), size_of(x, 1), self.hidden_size]
        parts = [T.cast(s if state is None else of_rank(s, 3, "a state"), x.dtype) for s in given]
        return [T.unbroadcast(alloc(s, list(map(T.as_tensor_variable, sizes))), 0, 1, 2) for s in parts]

    def _run(
        self, suffix: str, x: Variable, initial: Sequence[Variable], live: Variable | None
    ) -> tuple[Variable, Sequence[Variable]]:
        """One layer in one direction: its outputs and its final state."""

        def affine(v: Variable, kind: str) -> Variable:
            product = v.dot(getattr(self, f"weight_{kind}{suffix}").T)
            bias = getattr(self, f"bias_{kind}{suffix}", None)
            return product + bias if bias else product

        def step(by_input: Variable, *rest: Variable) -> list[Variable]:
            state = rest[-self.states :]
            new = self._cell(by_input, affine(state[0], "hh"), *state)
            if live is None:
                return new
            return [T.switch(rest[0], *pair) for pair in zip(new, state, strict=True)]

        backwards = suffix.endswith("reverse")
        sequences = [affine(x, "ih"), *([] if live is None else [live])]
        stacks, last, _ = run_loop(step, sequences, initial, go_backwards=backwards, name=type(self).__name__)
        y = stacks[0][::-1] if backwards else stacks[0]
        return y if live is None else T.switch(live, y, 0), last


def _live(x: Variable, lengths: Any) -> Variable:
    """(steps, batch, 1): whether each example has that step."""
    ends, steps = of_rank(lengths, 1, "lengths"), size_of(x, 0)
    ends = Lengths("length")(ends, steps)
    return T.shape_padright(T.shape_padright(T.arange(steps)) < ends)


class LSTM(_Recurrent):
    """The state is a pair: hidden and cell. The gates are input, forget, candidate and output."""

    gates, states = 4, 2

    def _cell(self, by_input: Variable, by_state: Variable, *state: Variable) -> list[Variable]:
        total = by_input + by_state
        admit, keep, candidate, show = (self._gate(total, number) for number in range(4))
        cell = sigmoid(keep) * state[1] + sigmoid(admit) * T.tanh(candidate)
        return [sigmoid(show) * T.tanh(cell), cell]


class GRU(_Recurrent):
    """The gates are reset, update and candidate. The reset gate acts after the product with the state."""

    gates, states = 3, 1

    def _cell(self, by_input: Variable, by_state: Variable, *state: Variable) -> list[Variable]:
        reset, keep = (sigmoid(self._gate(by_input, n) + self._gate(by_state, n)) for n in range(2))
        candidate = T.tanh(self._gate(by_input, 2) + reset * self._gate(by_state, 2))
        return [candidate + keep * (state[0] - candidate)]
