"""What a loop's body costs, and how its vectors step along it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphc.graph.sizes import Size
from graphc.graph.types import FLOATS, itemsize
from graphc.plan.expr import Call, Fold, Load, Store, walk
from graphc.plan.index import Axis
from graphc.plan.target import Target

# Those of vector_math.j2, which vectorise.
_OWN = {
    "exp",
    "exp_negative",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "pow",
    "erf",
    "erfc",
    "i0",
    "i1",
}
_OWN |= {"sin", "cos", "tan", "sinh", "cosh", "tanh", "sigmoid", "softplus", "logaddexp"}
_OWN |= {"arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"}
_SLOW = _OWN | {"erfinv", "erfcinv", "erfcx", "gamma", "gammaln", "psi", "j0", "j1", "threefry"}
# One is for moderate arguments, and vectorises.
_IN_TWO_FORMS = {(name, dtype) for name in ("sin", "cos", "tan", "mod", "int_div") for dtype in FLOATS}
_IN_TWO_FORMS |= {("gammaln", "float32"), ("erfinv", "float64")}
_WORTH_UNROLLING = 4096  # points


class Stride(NamedTuple):
    lanes: int
    vectors: int  # whose instructions are interleaved


def work(stores: Sequence[Store]) -> int:
    """Roughly the instructions for a point."""
    return sum(16 if x.function in _SLOW else 1 for x in walk(stores) if isinstance(x, Call))


def _reads_its_stores(stores: Sequence[Store]) -> bool:
    return not {x.buffer for x in stores}.isdisjoint(x.buffer for x in walk(stores) if isinstance(x, Load))


def is_retried(stores: Sequence[Store]) -> bool:
    """Whether a task has a quick form, and does no harm if it then runs a second time."""
    calls = {(x.function, x.dtype) for x in walk(stores) if isinstance(x, Call)}
    return not calls.isdisjoint(_IN_TWO_FORMS) and not _reads_its_stores(stores)


def stride(stores: Sequence[Store], axis: Axis, length: Size, points: Size, target: Target) -> Stride | None:
    """For runs of `length` or more along `axis`. None leaves the loop to the C compiler."""
    items = walk(stores)
    moving = [x for x in items if isinstance(x, Store) or axis in x.axes]
    slow = [x for x in moving if isinstance(x, Call) and x.function in _SLOW]
    # The last vector overlaps the one before, so some points are done twice.
    if (
        not isinstance(length, int)
        or length < 1
        or _reads_its_stores(stores)
        or any(isinstance(x, Fold) for x in moving)
        or any(x.function not in _OWN or x.dtype not in FLOATS for x in slow)
    ):
        return None
    narrowest = min((itemsize(x.buffer.dtype) for x in moving if isinstance(x, Load | Store)), default=4)
    lanes = target.vector_bytes // narrowest
    # The processor cannot look far enough ahead to overlap one long chain of arithmetic with the next.
    large = not isinstance(points, int) or points >= _WORTH_UNROLLING
    if 0 < len(slow) < 3 and narrowest >= 4 and large and (length >= 16 * lanes or length % (4 * lanes) == 0):
        return Stride(lanes, 4)
    return Stride(lanes, 1) if length > lanes and length % lanes else None
