"""One random graph. It is evaluated as it grows, so each move can choose operands that fit."""

import contextlib
from typing import NamedTuple

import numpy as np

import graphc
import graphc.tensor as T
from graphc.graph.traversal import leaves, toposort
from tests.fuzz import arrays, moves, views
from tests.fuzz.oracle import as_written

_MOVES = [*moves.WEIGHTED, *views.WEIGHTED]


class Call(NamedTuple):
    values: list  # of the case's leaves
    expected: list | Exception


class Case:
    def __init__(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.leaves, self._values, self._drawers = [], [], []
        self.pool, self.shapes, self.outputs = [], {}, []
        self.large = self.chance(0.08)  # enough for threads, sums in parts, bands and Winograd's method
        middle = self.choice([0, 0, 0, 0.5, 1])
        self.sizes = [
            self.choice(arrays.MIDDLE) if self.chance(middle) else arrays.size(self.rng) for _ in range(3)
        ]
        self.sizes[: 2 * self.large] = [
            self.choice([64, 100, 521, 1024, 4099]) for _ in range(2 * self.large)
        ]
        self._most = 600_000 if self.large else 20_000
        self._keep(self.new())
        for _ in range(self.between(3, 10) if self.chance(0.9) else 30):
            self._grow(self.choice(_MOVES))
        self.outputs += [self.pool[-1], *(self.choice(self.pool) for _ in range(self.rng.integers(3)))]
        for _ in range(self.choice([0, 0, 0, 0, 0, 1, 1, 1, 1, 2])):
            self._differentiate()
        self.updates = {x: self._update(x) for x in self.leaves if isinstance(x, graphc.SharedVariable)}
        self.results = [*self.outputs, *self.updates.values()]

    def choice(self, items):
        return arrays.choice(self.rng, items)

    def chance(self, p):
        return self.rng.random() < p

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, x):
        if x not in self.shapes:
            self.shapes[x] = as_written(self.leaves, [x], self._values)[0].shape
        return self.shapes[x]

    def new(self, shape=None, dtype=None, draw=arrays.values, broadcastable=None):
        """A leaf: an input, or now and then a shared variable or a constant."""
        if shape is None:
            shape = [self.choice(self.sizes) for _ in range(self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))]
            while np.prod(np.maximum(shape, 1)) > self._most // 2:
                shape[np.argmax(shape)] = arrays.size(self.rng, 7)
        value = draw(self.rng, tuple(shape), dtype or arrays.dtype(self.rng))
        flags = broadcastable or [n == 1 and self.chance(0.5) for n in shape]
        if self.chance(0.05) and value.size < 50:
            return T.constant(value)
        name = f"x{self.seed}_{len(self.leaves)}"
        if self.chance(0.25):
            x = graphc.shared(value, name, broadcastable=flags)
        else:
            x = T.TensorType(value.dtype, flags)(name)
        self.leaves.append(x), self._values.append(value), self._drawers.append(draw)
        self.shapes[x] = value.shape
        return x

    def pick(self, fits=lambda x: True):
        """A variable of the graph so far, most often a recent one."""
        found = list(filter(fits, self.pool))
        return found[-min(len(found), self.rng.geometric(0.55))] if found else None

    def partner(self, x, dtype=None):
        """An operand that broadcasts against `x`."""
        shape = self.shape(x)
        if self.chance(0.15):
            return self.choice([0, 1, 2, -1, 3, 0.5, -0.0, np.float32(1.5), np.uint8(200), True])
        if (
            self.chance(0.55)
            and (y := self.pick(lambda y: y is not x and self.shape(y) == shape)) is not None
        ):
            return y
        if self.chance(0.15):
            return x
        ones = [self.chance(0.25) for _ in shape][self.between(0, len(shape)) * self.chance(0.3) :]
        own = [1 if one else n for one, n in zip(ones, shape[len(shape) - len(ones) :], strict=True)]
        return self.new(own, dtype or (x.dtype if self.chance(0.6) else None), broadcastable=ones)

    def shown(self, x):
        """Makes it an output, since later moves could drop it, or bury it in a larger kernel."""
        self.shape(x)  # an error here ends the move
        self.outputs.append(x)
        return x

    def _keep(self, x):
        if np.prod(np.maximum(self.shape(x), 1)) <= self._most and x.ndim <= 5:
            self.pool.append(x)

    def _grow(self, move):
        """A move that does not suit its operands may say so with a `GraphError`, and in no other way."""
        with contextlib.suppress(graphc.GraphError):
            if (x := move(self)) is not None:
                self._keep(x)

    def _differentiate(self):
        if (y := self.pick(lambda y: y.dtype.startswith("float") and y.owner)) is None:
            return
        targets = [x for x in leaves([y]) if x in self.leaves and x.dtype.startswith("float")][:3]
        with contextlib.suppress(graphc.GraphError):
            cost = (y * self.partner(y, y.dtype)).sum()
            gradients = T.grad(cost, targets, disconnected_inputs="ignore")
            as_written(self.leaves, gradients, self._values)
            self.outputs += gradients
            self.pool += gradients

    def _update(self, x):
        """Another leaf or result, so that updates swap and alias; or a step from the old value."""
        alike = [y for y in dict.fromkeys([*self.leaves, *self.pool]) if y.type == x.type]
        y = self.choice(alike)
        if self.chance(0.5) and self.shape(y) == self.shape(x):
            return x + self.choice([y, y, y[::-1] if y.ndim else y])
        return y

    def call(self, values):
        try:
            return Call(values, as_written(self.leaves, self.results, values))
        except graphc.GraphError as error:
            return Call(values, error)

    def errors(self, values):
        """The kinds that any of its nodes raises. Which comes first is left open."""
        kinds = set()
        for node in toposort(self.results):
            try:
                as_written(self.leaves, node.outputs, values)
            except graphc.GraphError as error:
                kinds.add(type(error))
        return kinds

    def first(self):
        return self.call(self._values)

    def redrawn(self, resized, share=0.6, least=0, apart=False):
        """Other values. With `resized`, axes that were equal still are, but others may no longer fit.

        With `apart`, one axis gets a length of its own.
        """
        sizes = {n for value in self._values for n in value.shape} if resized else ()
        new = {n: max(least, arrays.size(self.rng, max(n, 8))) for n in sorted(sizes) if self.chance(share)}
        odd = self.choice(self.leaves) if apart and self.leaves else None
        values = []
        for x, old, draw in zip(self.leaves, self._values, self._drawers, strict=True):
            shape = [1 if one else new.get(n, n) for n, one in zip(old.shape, x.broadcastable, strict=True)]
            if x is odd and (axes := [axis for axis, one in enumerate(x.broadcastable) if not one]):
                shape[self.choice(axes)] = arrays.size(self.rng, 8)
            values.append(draw(self.rng, tuple(shape), x.dtype))
        return self.call(values)

    def spoiled(self):
        """The first values, with an extreme in one integer leaf. If that is an index, the call must fail."""
        values, whole = list(self._values), []
        for i, draw in enumerate(self._drawers):
            whole += [i] if isinstance(draw, moves.Positions) and not draw.is_size and values[i].size else []
        if whole:
            i = self.choice(whole)
            limits, values[i] = np.iinfo(values[i].dtype), values[i].copy()
            values[i].flat[-1] = self.choice([limits.max, limits.min, min(limits.max, self._drawers[i].high)])
        return self.call(values)
