"""Random values, and the many ways in which a caller may hold them."""

import numpy as np

from graphc.graph.types import DTYPES

# Empty axes, ones, primes, and both sides of a vector's and a warp's width.
_SIZES = {0: 1, 1: 4, 2: 5, 3: 6, 4: 4, 5: 5, 7: 4, 8: 2, 13: 2, 16: 2, 17: 2, 31: 1, 33: 1, 67: 1, 257: 1}
# A few vectors long, with or without a rest: loops that a compiler unrolls in whole or in part.
MIDDLE = [9, 10, 12, 18, 20, 24, 36, 48, 64, 100]


def choice(rng, items):
    return items[rng.integers(len(items))]


def size(rng, most=257):
    weights = np.array([weight * (n <= most) for n, weight in _SIZES.items()])
    return int(rng.choice(list(_SIZES), p=weights / weights.sum()))


def dtype(rng):
    return choice(rng, ["float32", "float32", "float64", choice(rng, DTYPES), choice(rng, DTYPES)])


def values(rng, shape, dtype):
    """Ordinary numbers, or whole ones that tie. A third of the arrays also hold extremes."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind == "f":
        x = rng.normal(size=shape) * choice(rng, [1, 1, 1, 0.01, 30])
        x, extremes = np.round(x * 2) if rng.random() < 0.3 else x, [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e10]
    else:
        limits = np.iinfo(dtype)
        x, extremes = rng.integers(-4 * (kind == "i"), 6, shape), [limits.min, limits.max, limits.max - 1, 0]
    x = np.array(x, dtype)
    if x.size and rng.random() < 0.35:
        count = rng.integers(1, 4)
        x.flat[rng.integers(x.size, size=count)] = rng.choice(np.array(extremes, dtype), count)
    return x


def _gapped(x):
    room = np.zeros([2 * n + 1 for n in x.shape], x.dtype)
    view = room[(..., *[slice(1, None, 2)] * x.ndim)]
    view[...] = x
    return view


def _unaligned(x):
    view = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, "uint8"), offset=1)
    view[...] = x
    return view


def _read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def _reversed(x):
    backwards = (..., *[slice(None, None, -1)] * x.ndim)
    return x[backwards].copy()[backwards]


# Each gives the same numbers in other memory.
HOLDERS = {
    "plain": np.copy,
    "Fortran-ordered": lambda x: x.copy("F"),
    "gapped": _gapped,
    "reversed": _reversed,
    "unaligned": _unaligned,
    "read-only": _read_only,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}
