"""Moves that read one value through several views in one expression.

Such a kernel walks one pointer at several strides, which strains a C compiler's loop optimiser.
"""

from functools import reduce

import graphc
import graphc.tensor as T
from tests.fuzz import arrays
from tests.fuzz.moves import Positions

_COMBINE = [T.add, T.sub, T.sub, T.mul, T.maximum]
_FOLDS = [T.sum, T.sum, T.mean, T.max, T.min]


def _matrix(c):
    x = c.pick(lambda x: x.ndim == 2 and min(c.shape(x)) > 1 and x.dtype != "bool")
    if x is not None and c.chance(0.5):
        return x
    dtype = c.choice(["float32", "float32", "float64", "float64", "int32"])
    return c.new([c.choice([3, 8, *arrays.MIDDLE]) for _ in range(2)], dtype)


def _turned(c, x):
    """The same shape, with some axes reversed."""
    return x[tuple(slice(None, None, c.choice([1, -1])) for _ in range(x.ndim))]


def _per_row(c, x, width):
    """A column, or a fold along the rows."""
    x = _turned(c, x)
    if c.chance(0.4):
        return x[:, c.choice([0, 0, -1, c.between(0, width - 1)])]
    return c.choice(_FOLDS)(x[:, :: c.choice([1, 1, 1, 2, 3])], 1)


def _combined(c, terms):
    return reduce(lambda a, b: c.choice(_COMBINE)(a, b), terms)


def lines(c):
    x = _matrix(c)
    x = x.T if c.chance(0.3) else x
    rows, width = c.shape(x)
    step = c.choice([1, 1, 1, 2, 3])
    terms = [_per_row(c, x, width)[::step] for _ in range(c.between(2, 3))]
    if rows == width and c.chance(0.5):
        terms.append(c.choice([T.diagonal(x), _per_row(c, x.T, width)])[::step])
    return c.shown(_combined(c, terms))


def windows(c):
    """Reversed, shifted, strided and transposed parts of one shape, as in a stencil."""
    x = _matrix(c)
    shape = c.shape(x)
    cut = c.choice([1, 2])
    part = [max(1, n // cut - c.between(0, 2)) for n in shape]
    part = [min(part)] * 2 if c.chance(0.4) else part

    def window():
        key = []
        for n, length in zip(shape, part, strict=True):
            step = c.between(1, cut)
            start = c.between(0, n - 1 - (length - 1) * step)
            key.append(slice(start, start + (length - 1) * step + 1, step))
        view = _turned(c, x[tuple(key)])
        return view.T if part[0] == part[1] and c.chance(0.5) else view

    y = _combined(c, [window() for _ in range(c.between(2, 4))])
    if c.chance(0.3):
        y = y - c.choice(_FOLDS)(window(), c.between(0, 1), keepdims=True)
    return c.shown(c.choice(_FOLDS)(y, c.between(0, 1)) if c.chance(0.4) else y)


def temporal_difference(c):
    """A Q-learning loss, in which one table gives both the values and their targets; and its gradient."""
    q = _matrix(c)
    if not q.dtype.startswith("float"):
        return None
    rows, actions = c.shape(q)
    chosen = q[T.arange(q.shape[0]), c.new([rows], "int32", Positions(0, actions))]
    value = chosen if c.chance(0.5) else q[:, 0]
    later = c.choice(_FOLDS)(c.choice([q[::-1], T.roll(q, -1, 0)]), 1)
    later = graphc.gradient.disconnected_grad(later) if c.chance(0.3) else later
    loss = T.sqr(c.new([rows], q.dtype) + later / 2 - value).mean()
    c.shown(loss)
    return c.shown(T.grad(loss, q))


WEIGHTED = [lines] * 4 + [windows] * 2 + [temporal_difference]
