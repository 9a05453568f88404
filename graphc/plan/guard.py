"""The NaN guard's part in a plan: which values are watched, and the kernels that test them."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from functools import reduce

import numpy as np

from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.patterns import uniform_value
from graphc.graph.traversal import leaves, toposort
from graphc.graph.types import FLOATS, Array
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.elemwise import Pointwise
from graphc.ops.scan import Scan
from graphc.plan.expr import Buffer, Expr, Literal, Load, Span, Store, call, cast
from graphc.plan.index import Axis, Index
from graphc.plan.kernels import Map

FAULTS = ("nan", "inf", "big")
BIG = 1e10
_ONLY_NAN = frozenset({"nan"})
# The inputs that an op may discard, or that it is there to test.
_DISCARDS = {"switch": (1, 2), "rectify_grad": (0,), "relu_grad": (0,), "isnan": (0,), "isinf": (0,)}
_DISCARDS |= {"maximum": (0, 1), "minimum": (0, 1), "clip": (0,)}
# Bounds that are there to have no effect.
_NO_LIMITS = {
    "clip": {1: -np.inf, 2: np.inf},
    "maximum": {0: -np.inf, 1: -np.inf},
    "minimum": {0: np.inf, 1: np.inf},
}
_BOUNDED = {
    "Softmax",
    "sigmoid",
    "tanh",
    "exp",
    "Attention",
    "AttentionGrad",
}  # where a mask of -inf has done its work


class Watch:
    """The faults that each variable must be free of.

    Two things are taken to be meant. A value that only reaches a `switch`, a `clip` or the like is tested
    after it, where what was discarded is gone. And what comes from an infinite constant may be infinite.
    """

    def __init__(
        self, outputs: Sequence[Variable], faults: frozenset[str], inputs: Container[Variable] = ()
    ) -> None:
        """Of the leaves only `inputs` are tested. The others were tested where they were made."""
        self._all = faults
        self._unbounded: set[Variable] = set()
        self.faults: dict[Variable, frozenset[str]] = {}
        if not faults:
            return
        nodes = toposort(outputs, follow=lambda node: node.op.reads(node))
        for node in nodes:
            if self._may_be_infinite(node) and node.op.name not in _BOUNDED:
                self._unbounded.update(x for x in node.outputs if x.dtype in FLOATS)
        for x in _exposed(nodes, outputs):
            # A loop's own body is watched.
            own = not (x.owner.op.is_view or isinstance(x.owner.op, Scan)) if x.owner else x in inputs
            kinds = faults & _ONLY_NAN if x in self._unbounded else faults
            if own and kinds and x.dtype in FLOATS:
                self.faults[x] = kinds

    def _may_be_infinite(self, node: Apply) -> bool:
        if isinstance(node.op, Scan) and has_infinity(node.op.results):
            return True
        limits = _NO_LIMITS.get(node.op.name, {})
        inputs = (x for i, x in enumerate(node.op.reads(node)) if uniform_value(x) != limits.get(i, 0))
        return any(x in self._unbounded or _is_infinite(x) for x in inputs)

    def inside(self, loop: Apply) -> frozenset[str]:
        """The faults to look for in a loop's body."""
        return self._all & _ONLY_NAN if self._all and self._may_be_infinite(loop) else self._all


def _is_infinite(x: Variable) -> bool:
    return isinstance(x, Constant) and x.dtype in FLOATS and bool(np.isinf(x.data).any())


def has_infinity(outputs: Sequence[Variable]) -> bool:
    return any(map(_is_infinite, leaves(outputs)))


def _exposed(nodes: Sequence[Apply], outputs: Sequence[Variable]) -> dict[Variable, None]:
    exposed = dict.fromkeys(outputs)
    for node in reversed(nodes):
        if node.out in exposed or not (node.op.is_view or isinstance(node.op, Pointwise)):
            discarded = _DISCARDS.get(node.op.name, ())
            exposed |= {x: None for i, x in enumerate(node.op.reads(node)) if i not in discarded}
    return exposed


def is_faulty(x: Array, fault: str) -> Array:
    found: Array = abs(x) > BIG if fault == "big" else getattr(np, f"is{fault}")(x)
    return found


def guard_kernel(buffer: Buffer, faults: Collection[str], failed: Buffer) -> Map:
    """Sets `failed` if any element `is_faulty`."""
    each = Axis("i", buffer.count)
    x = cast(Load(buffer.dtype, buffer, each.index), DTYPE_TABLE[buffer.dtype].compute)
    tests: list[Expr] = [
        call("gt", call("abs", x), Literal(x.dtype, BIG)) if fault == "big" else call(f"is{fault}", x)
        for fault in sorted(faults)
    ]
    bad = reduce(lambda a, b: call("or", a, b), tests)
    return Map(Span((), each), [Store(failed, Index(), Literal("int32", 1), bad)])
