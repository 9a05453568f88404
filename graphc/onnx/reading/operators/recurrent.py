"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.onnx.errors import UnsupportedError
from graphc.onnx.reading.context import Context, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.ops import scalar
from graphc.ops.checks import Lengths
from graphc.ops.constants import like
from graphc.ops.half import widened
from graphc.ops.shape import alloc
from graphc.tensor.scan import run_loop

_Activation = Callable[[Variable], Variable]

# Each with the defaults of the settings that it takes, in the order alpha, beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Variable], tuple[float, ...]]] = {
    "sigmoid": (T.nnet.sigmoid, ()),
    "tanh": (T.tanh, ()),
    "relu": (scalar.rectify, ()),
    "softsign": (T.nnet.softsign, ()),
    "softplus": (T.nnet.softplus, ()),
    "elu": (T.nnet.elu, (1,)),
    "leakyrelu": (lambda x, a: T.switch(x > 0, x, a * x), (0.01,)),
    "thresholdedrelu": (lambda x, a: T.switch(x > a, x, 0), (1,)),
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "scaledtanh": (lambda x, a, b: a * T.tanh(b * x), (1, 1)),
    "hardsigmoid": (lambda x, a, b: T.clip(a * x + b, 0, 1), (0.2, 0.5)),
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Activation]:
    given = iter(alphas), iter(betas)
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"graphc does not have the activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = [np.float32(next(own, default)) for own, default in zip(given, defaults, strict=False)]
        yield partial(lambda function, settings, x: function(x, *settings), function, settings)


class _Cell(NamedTuple):
    """One direction's weights on the state, and its settings."""

    size: int
    weights: Variable
    bias: Variable
    peepholes: Variable | None
    activations: Sequence[_Activation]
    clip: float | None
    variant: int  # a GRU's linear_before_reset, or an LSTM's input_forget

    def gate(self, z: Variable, number: int, count: int = 1) -> Variable:
        return z[..., number * self.size : (number + count) * self.size]

    def act(self, number: int, z: Variable) -> Variable:
        return self.activations[number](
            z if self.clip is None else T.clip(z, like(-self.clip, z), like(self.clip, z))
        )

    def rnn(self, by_input: Variable, h: Variable) -> list[Variable]:
        return [self.act(0, by_input + h.dot(self.weights) + self.bias)]

    def gru(self, by_input: Variable, h: Variable) -> list[Variable]:
        taken = 3 if self.variant else 2
        by_state = h.dot(self.gate(self.weights, 0, taken)) + self.gate(self.bias, 0, taken)
        keep, reset = (self.act(0, self.gate(by_input, n) + self.gate(by_state, n)) for n in range(2))
        if self.variant:
            recalled = reset * self.gate(by_state, 2)
        else:
            recalled = (reset * h).dot(self.gate(self.weights, 2)) + self.gate(self.bias, 2)
        candidate = self.act(1, self.gate(by_input, 2) + recalled)
        return [candidate + keep * (h - candidate)]

    def lstm(self, by_input: Variable, h: Variable, cell: Variable) -> list[Variable]:
        total = by_input + h.dot(self.weights) + self.bias

        def opening(number: int, seen: Variable) -> Variable:
            z = self.gate(total, number)
            return self.act(0, z + self.gate(self.peepholes, number) * seen if self.peepholes else z)

        admit = opening(0, cell)
        cell = (1 - admit if self.variant else opening(2, cell)) * cell + admit * self.act(
            1, self.gate(total, 3)
        )
        return [opening(1, cell) * self.activations[2](cell), cell]


def _run(
    advance: Callable[..., list[Variable]],
    by_input: Variable,
    initial: Sequence[Variable],
    live: Variable | None,
    backwards: bool,
) -> list[Variable]:
    """The outputs, and then the final states."""

    def step(own: Variable, *rest: Variable) -> list[Variable]:
        states = rest[-len(initial) :]
        new = advance(own, *states)
        return (
            [T.switch(rest[0], *pair) for pair in zip(new, states, strict=True)] if live is not None else new
        )

    stacks, last, _ = run_loop(
        step, [by_input, *([live] if live is not None else [])], initial, go_backwards=backwards
    )
    y = stacks[0][::-1] if backwards else stacks[0]
    return [T.switch(live, y, 0) if live is not None else y, *last]


@converts(*_DEFAULTS)
def recurrent(
    c: Context,
    x: Variable,
    w: Variable,
    r: Variable,
    bias: Variable | None = None,
    lengths: Variable | None = None,
    first_h: Variable | None = None,
    first_cell: Variable | None = None,
    peepholes: Variable | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> Any:
    kind, size = c.node.op_type, hidden_size or c.length(r, 2, "hidden_size")
    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    each = len(_DEFAULTS[kind])
    functions = list(_activations(activations or _DEFAULTS[kind] * 2, activation_alpha, activation_beta))
    x = T.unbroadcast(widened(x.swapaxes(0, 1) if layout else x), 0, 1, 2)
    steps, batch, _ = c.sizes(x)
    live = (T.arange(steps)[:, None] < Lengths("length")(lengths, steps))[..., None] if lengths else None
    x, results = T.switch(live, x, 0) if live is not None else x, []
    for n, backwards in enumerate(ways):
        biases = bias[n].reshape((2, -1)) if bias else T.zeros([2, c.sizes(w)[1]], x.dtype)
        variant = linear_before_reset or input_forget
        cell = _Cell(
            size, r[n].T, biases[1], peepholes and peepholes[n], functions[n * each :], clip, variant
        )
        given = [s[:, n] if s and layout else s[n] if s else like(0, x) for s in (first_h, first_cell)]
        initial = [T.unbroadcast(alloc(T.cast(s, x.dtype), [batch, fixed_size(size)]), 0, 1) for s in given]
        by_input = x.dot(w[n].T) + biases[0]
        results.append(
            _run(getattr(cell, kind.lower()), by_input, initial[: 1 + (kind == "LSTM")], live, backwards)
        )
    outputs, *finals = zip(*results, strict=True)
    shape = (c.facts.shape(x)[0], len(ways), c.facts.shape(x)[1], size)
    y = c.facts.declare(T.stack(list(outputs), 1), shape)
    states = [c.facts.declare(T.stack(list(parts)), shape[1:]) for parts in finals]
    return (y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)) if layout else (y, *states)
