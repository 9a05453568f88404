"""How float64 lies in the memory of a device that has none: as two floats, whose sum it is."""

from __future__ import annotations

import numpy as np

from graphc.graph.types import Array


def as_pairs(x: Array) -> Array:
    """With a last axis of two."""
    with np.errstate(over="ignore", invalid="ignore"):
        high = x.astype("float32")
        return np.stack([high, np.where(np.isfinite(high), x - high, 0).astype("float32")], axis=-1)


def from_pairs(x: Array) -> Array:
    """`x` is float64 in name, and holds the pairs' bytes."""
    high, low = x.reshape(-1).view("float32").reshape(-1, 2).T
    sums: Array = np.where(low == 0, high, high.astype("float64") + low)  # a zero keeps its sign
    return sums.reshape(x.shape)
