"""Telling a wrong value from one that was only rounded differently.

No fixed tolerance can: a sum may cancel, and a comparison may fall either way. So where two results differ,
the reference runs again with noise of a few hundred roundings at each node. An element is wrong if it is
much further off than that noise moves it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graphc.debug.wording import how_many, where
from graphc.graph.errors import GraphError
from graphc.graph.evaluate import Run, run_node
from graphc.graph.op import Op
from graphc.graph.types import FLOATS, HALVES, Array, kind_of
from graphc.graph.variable import Apply
from graphc.ops.conv import ConvOp
from graphc.ops.elemwise import Elemwise, Pointwise
from graphc.ops.matmul import MatMul
from graphc.ops.scan import Scan

_NOISE = {
    "float64": 2.0**-36,
    "float32": 2.0**-16,
    "tf32": 2.0**-10,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
}
_MARGIN = 8
_TRIES = 8


class Difference(NamedTuple):
    output: int
    expected: str
    got: str
    place: str  # such as " at [2, 0] (3 of 12 elements)"


def difference(
    got: Sequence[Array],
    reference: Callable[[Run], Sequence[Array]],
    precision: str = "float32",
    may_stabilise: bool = False,
) -> Difference | None:
    """The first of `got` that is not what `reference` gives, when it runs each node by its argument."""
    expected = reference(run_node)
    for output, (x, y) in enumerate(zip(expected, got, strict=True)):
        if x.shape != y.shape:
            return Difference(output, f"shape {x.shape}", f"shape {y.shape}", "")
    with np.errstate(all="ignore"):
        distances = list(map(_distance, expected, got))
        wrong = [d > _tolerance(x) for d, x in zip(distances, expected, strict=True)]
        if may_stabilise:  # what overflowed or underflowed
            wrong = [bad & np.isfinite(x) & (x != 0) for bad, x in zip(wrong, expected, strict=True)]
        for attempt in range(2 * _TRIES):
            if not any(bad.any() for bad in wrong):
                return None
            try:
                shaken = reference(_Noise(attempt // 2, (-1) ** attempt, precision))
            except (GraphError, ValueError):  # the noise reached an index or a size
                continue
            for output, (x, y) in enumerate(zip(expected, shaken, strict=True)):
                if x.shape == y.shape:
                    moved = _distance(x, y)
                    is_float = kind_of(x) == "f"
                    wrong[output] &= distances[output] > _MARGIN * moved if is_float else moved == 0
    for output, bad in enumerate(wrong):
        if bad.any():
            at = tuple(map(int, np.unravel_index(np.where(bad, distances[output], 0).argmax(), bad.shape)))
            place = where(at) + how_many(bad)
            return Difference(output, str(expected[output][at]), str(got[output][at]), place)
    return None


def _wide(x: Array) -> Array:
    return x.astype("float32") if x.dtype.name in HALVES else x


def _distance(a: Array, b: Array) -> Array:
    """Zero between two NaNs, and infinite between a NaN and a number."""
    if kind_of(a) != "f":
        return np.asarray(a != b, "float32")
    a, b = _wide(a), _wide(b)
    gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b))
    return np.where(np.isnan(gap), np.inf, gap)


def _tolerance(x: Array) -> Array | float:
    if kind_of(x) != "f":
        return 0
    limits = np.finfo(_wide(x).dtype)
    return np.where(np.isfinite(x), _NOISE[x.dtype.name] * abs(_wide(x)) + limits.tiny / limits.eps, 0)


class _Noise:
    """Runs a node on noisy inputs, and adds noise to its results. A seed is used with both signs."""

    def __init__(self, seed: int, sign: int, precision: str) -> None:
        self._random, self._sign, self._precision = np.random.default_rng(seed), sign, precision

    def __call__(self, node: Apply, inputs: Sequence[Array]) -> list[Array]:
        op = node.op
        if isinstance(op, Scan):
            return op.run(inputs, partial(op.evaluator, run=self))
        if op.is_view or op.selects:
            return run_node(node, inputs)
        # A comparison or a floor rounds nothing itself, so a tie between exact inputs must come out right.
        is_exact = node.out.dtype not in FLOATS or (isinstance(op, Elemwise) and not op.slopes)
        read, coarse = () if is_exact else op.reads(node), isinstance(op, MatMul | ConvOp)
        inputs = [
            self._shaken(x, abs(x), self._precision if coarse and x.dtype == "float32" else x.dtype.name)
            if variable in read
            else x
            for variable, x in zip(node.inputs, inputs, strict=True)
        ]
        return [self._shaken(x, _error_scale(op, x), x.dtype.name) for x in run_node(node, inputs)]

    def _shaken(self, x: Array, scale: Array, precision: str) -> Array:
        if kind_of(x) != "f":
            return x
        least = np.finfo(x.dtype if x.dtype.kind == "f" else "float32").smallest_subnormal * (x != 0)
        spread = _NOISE[precision] * np.nan_to_num(_wide(np.asarray(scale)), posinf=0) + least
        return np.asarray(x + self._sign * spread * self._random.standard_normal(x.shape), x.dtype)


def _error_scale(op: Op, x: Array) -> Array:
    """Where elements mix, a small one's error goes by the others; in Winograd's method, by the largest."""
    size: Array = np.nan_to_num(abs(_wide(x)), posinf=0)
    if isinstance(op, Pointwise) or not x.size:
        return size
    return np.asarray(size + size.mean() + (size.max() / 4 if isinstance(op, ConvOp) else 0))
