"""What a loop's body costs, and how its vectors step along it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.graph.sizes import Size
from graphc.graph.types import itemsize
from graphc.plan.expr import Call, Fold, Load, Store, walk
from graphc.plan.index import Axis
from graphc.plan.target import Target

# Those of vector_math.h, which vectorise in float32.
_OWN = {"exp", "exp_negative", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "softplus", "logaddexp"}
_SLOW = _OWN | {"pow", "sin", "cos", "erfc", "erfinv", "gamma", "gammaln", "threefry"}
_WORTH_UNROLLING = 4096  # points


class Stride(NamedTuple):
    lanes: int
    vectors: int  # whose instructions are interleaved


def work(stores: Sequence[Store]) -> int:
    """Roughly the instructions for a point."""
    return sum(16 if x.function in _SLOW else 1 for x in walk(stores) if isinstance(x, Call))


def stride(stores: Sequence[Store], axis: Axis, length: Size, points: Size, target: Target) -> Stride | None:
    """For runs of `length` or more along `axis`. None leaves the loop to the C compiler."""
    items = walk(stores)
    moving = [x for x in items if isinstance(x, Store) or axis in x.axes]
    slow = [x for x in moving if isinstance(x, Call) and x.function in _SLOW]
    # The last vector overlaps the one before, so some points are done twice.
    reads_its_stores = {x.buffer for x in items if isinstance(x, Load)} & {x.buffer for x in stores}
    if (
        not isinstance(length, int)
        or length < 1
        or reads_its_stores
        or any(isinstance(x, Fold) for x in moving)
        or any(x.function not in _OWN or x.dtype != "float32" for x in slow)
    ):
        return None
    narrowest = min((itemsize(x.buffer.dtype) for x in moving if isinstance(x, Load | Store)), default=4)
    lanes = target.vector_bytes // narrowest
    # The processor cannot look far enough ahead to overlap one long chain of arithmetic with the next.
    large = not isinstance(points, int) or points >= _WORTH_UNROLLING
    if 0 < len(slow) < 3 and narrowest == 4 and large and (length >= 16 * lanes or length % (4 * lanes) == 0):
        return Stride(lanes, 4)
    return Stride(lanes, 1) if length > lanes and length % lanes else None
