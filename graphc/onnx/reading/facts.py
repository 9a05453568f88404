"""What is known of each variable while a graph is being built: its shape, and perhaps its value.

ONNX computes ranks, axes and shapes with ordinary nodes, and broadcasts whatever has length 1, where graphc
needs to know the first two and the last beforehand. So shapes are followed in SymPy, by the ops' own rules.
A small tensor of sizes is followed cell by cell, which keeps its arithmetic out of kernels.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import sympy

from graphc.graph.errors import GraphError
from graphc.graph.evaluate import output_shapes, run_node
from graphc.graph.op import Known
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import Shape, Size, symbol, wrapped
from graphc.graph.traversal import toposort
from graphc.graph.types import INTEGERS, Array
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops import scalar
from graphc.ops.branch import IfElse
from graphc.ops.constants import constant
from graphc.ops.elemwise import Cast, Elemwise, cast
from graphc.ops.indexing import Gather, Slice
from graphc.ops.reduce import Max, Min, Prod, Sum
from graphc.ops.scan import Scan
from graphc.ops.shape import Join, rebroadcast, reshape, size_of, vector_of

_MOST_CELLS = 32
_MOST_FOLDED = 2**10  # elements; more are left to the rewrite rules, which know what is worth storing
_WITH_CELLS = ("int64", "int32", "bool")
_FOLDS = {Sum: scalar.add, Prod: scalar.mul, Max: scalar.maximum, Min: scalar.minimum}
_TESTS: dict[str, Callable[[Any, int], Any]] = {
    "eq": sympy.Eq,
    "neq": sympy.Ne,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


class _UnknownError(Exception):
    """Only a call can tell."""


def fixed_size(number: int) -> Variable:
    return constant(number, dtype="int64")


class Facts:
    """Sizes are integers, or polynomials in symbols that stand for the lengths of axes."""

    def __init__(self) -> None:
        self._shapes: dict[Variable, Shape] = {}
        self._values: dict[Variable, Array] = {}
        self._sizes: dict[Variable, Size] = {}  # of scalars that are arithmetic on shapes
        self._cells: dict[Variable, Array] = {}  # arrays of such scalars, and of constant ones
        self._symbols: dict[Hashable, Size] = {}
        self._sources: dict[Size, frozenset[Size]] = {}

    def named(self, key: Hashable) -> Size:
        """The same symbol for the same key."""
        return self._symbols.get(key) or self._symbols.setdefault(key, symbol(f"n{len(self._symbols)}"))

    def unknown(self, key: Hashable = None) -> Size:
        """A length that data decides. Unlike an input's, it is often 0."""
        new = sympy.Symbol(f"n{len(self._symbols)}", integer=True, nonnegative=True)
        return self._symbols.setdefault(object() if key is None else key, new)

    def declare(self, x: Variable, shape: Sequence[Size]) -> Variable:
        self._shapes[x] = tuple(shape)
        return x

    def shape(self, x: Variable) -> Shape:
        if x not in self._shapes:
            for node in toposort([x], self._shapes):
                self._learn(node)
        if x not in self._shapes:
            self._learn_leaf(x)
        return self._shapes[x]

    def value(self, x: Variable) -> Array | None:
        self.shape(x)
        return self._values.get(x)

    def size(self, x: Variable) -> Size | None:
        """The value of an integer scalar, if it follows from shapes alone."""
        self.shape(x)
        return self._sizes.get(x)

    def sizes_of(self, x: Variable) -> list[Variable]:
        shape = self.shape(x)
        return [fixed_size(n) if isinstance(n, int) else size_of(x, axis) for axis, n in enumerate(shape)]

    def cells(self, x: Variable) -> Array | None:
        value = self.value(x)
        if (
            x not in self._cells
            and value is not None
            and x.dtype in _WITH_CELLS
            and value.size <= _MOST_CELLS
        ):
            self._cells[x] = np.asarray(np.frompyfunc(fixed_size, 1, 1)(value), object)
        return self._cells.get(x)

    def settled(self, x: Variable) -> Variable:
        """`x` as a constant, as scalars side by side, or else with its axes of length 1 flagged."""
        if x.owner and (value := self.value(x)) is not None:
            return Constant(value)
        shape = self.shape(x)
        if x.owner and (cells := self._cells.get(x)) is not None and cells.size:
            whole = vector_of(list(cells.flat)) if x.ndim else cells.item()
            return cast(reshape(whole, list(map(fixed_size, cells.shape))) if x.ndim > 1 else whole, x.dtype)
        return rebroadcast(x, [size == 1 for size in shape])

    def _learn_leaf(self, x: Variable) -> None:
        if isinstance(x, Constant):
            self._know(x, x.data)
        else:
            lengths = [1 if flag else self.named((x, axis)) for axis, flag in enumerate(x.broadcastable)]
            self.declare(x, x.storage.shape if isinstance(x, SharedVariable) else lengths)

    def _any_shape(self, x: Variable) -> Shape:
        return tuple(1 if flag else self.unknown() for flag in x.broadcastable)

    def _know(self, x: Variable, value: Array) -> None:
        self._shapes[x], self._values[x] = value.shape, value
        if not x.ndim and x.dtype in INTEGERS:
            self._sizes[x] = int(value)

    def _learn(self, node: Apply) -> None:
        known = [self._known(node, x) for x in node.inputs]
        for x, shape in zip(node.outputs, self._output_shapes(node, known), strict=True):
            self._shapes.setdefault(x, shape)
        if node.op.on_host or isinstance(node.op, Scan | IfElse):
            return
        with suppress(GraphError, _UnknownError):  # a call raises the first with its full report
            if (rule := node.op.size_rule(node)) and all(x in self._sizes for x in node.op.reads(node)):
                self._learn_size(node.out, sympy.sympify(rule(*known)))
            elif self._is_foldable(node):
                values = [self._values[x] for x in node.inputs]
                for x, value in zip(node.outputs, run_node(node, values), strict=True):
                    self._know(x, value)
            elif node.out.dtype in _WITH_CELLS and self._count(node.out) <= _MOST_CELLS:
                self._learn_cells(node.out, np.asarray(self._cells_from(node), object))

    def _known(self, node: Apply, x: Variable) -> Known:
        shape, size = self.shape(x), self._sizes.get(x)
        if x.dtype in INTEGERS and size is None and x in node.op.sized_by(node):
            size = sympy.Dummy(integer=True)
        elif isinstance(node.op, Slice) and isinstance(size, sympy.Expr) and size.is_negative is None:
            bound = sympy.Symbol(f"({size})", integer=True)  # a bound's sign decides what it counts from
            if all(own.is_positive for own in size.free_symbols):
                self._sources[bound] = self.sources(size)
            size = bound
        return Known(x, shape, self._fetch, size)

    def _fetch(self, x: Variable) -> Array:
        if x not in self._values:
            raise _UnknownError
        return self._values[x]

    def _output_shapes(self, node: Apply, known: Sequence[Known]) -> list[Shape]:
        if not (node.op.on_host or isinstance(node.op, Scan | IfElse)):
            with suppress(GraphError, _UnknownError):
                shapes = zip(node.outputs, output_shapes(node, known), strict=True)
                return [tuple(map(self.length, shape, x.broadcastable)) for x, shape in shapes]
        return [self._any_shape(x) for x in node.outputs]

    def length(self, size: Any, flag: bool = False) -> Size:
        """Anything but a plain product gets a symbol of its own, since SymPy is slow on nested floors."""
        if flag or isinstance(size, int | np.integer) or size.is_Integer:
            return 1 if flag else int(size)
        is_plain = size.is_nonnegative and not size.has(
            sympy.Add, sympy.floor, sympy.Min, sympy.Max, sympy.Dummy
        )
        if is_plain:
            return size  # type: ignore[no-any-return]
        if not all(own.is_positive or own in self._sources for own in size.free_symbols):
            return self.unknown(size)
        self._sources[self.named(size)] = self.sources(size)
        return self.named(size)

    def sources(self, size: Any) -> frozenset[Size]:
        """The lengths that it is worked out from: those of the inputs, and those that data decides."""
        symbols = sympy.sympify(size).free_symbols
        return frozenset().union(*(self._sources.get(own, [own]) for own in symbols))

    def _count(self, x: Variable) -> float:
        shape = self._shapes[x]
        return math.prod(map(int, shape)) if all(isinstance(size, int) for size in shape) else math.inf

    def _is_foldable(self, node: Apply) -> bool:
        is_small = all(self._count(x) <= _MOST_FOLDED for x in node.outputs)
        return is_small and all(x in self._values for x in node.inputs)

    def _learn_size(self, x: Variable, size: Any) -> None:
        if size.is_Integer:
            self._know(x, np.array(wrapped(int(size))))
        else:
            self._sizes[x], self._cells[x] = size, np.array(x, object)

    def _learn_cells(self, x: Variable, cells: Array) -> None:
        values = [self.value(cell) for cell in cells.flat]
        if all(value is not None for value in values):
            self._know(x, np.array(values).astype(x.dtype).reshape(cells.shape))
        elif x.dtype != "bool":
            self._cells[x] = cells

    def _need_cells(self, x: Variable) -> Array:
        if (cells := self.cells(x)) is None:
            raise _UnknownError
        return cells

    def _cells_from(self, node: Apply) -> Any:
        op, (x, *others) = node.op, node.inputs
        if op.is_view or isinstance(op, Gather):
            return op.reference(self._need_cells(x), *map(self._fetch, others))
        operands = list(map(self._need_cells, node.inputs))
        if isinstance(op, Join):
            return op.reference(*operands)
        if isinstance(op, Cast) and op.dtype != "bool":
            return operands[0]
        if isinstance(op, Elemwise):
            return np.frompyfunc(lambda *cells: self._cell(op, *cells), len(operands), 1)(*operands)
        if type(op) in _FOLDS and operands[0].size and self._count(node.out) == 1:
            total = reduce(lambda a, b: self._cell(_FOLDS[type(op)], a, b), operands[0].flat)
            return np.full([1] * node.out.ndim, total, object)
        raise _UnknownError

    def _cell(self, op: Elemwise, *cells: Variable) -> Variable:
        sizes: list[Any] = [self.size(cell) for cell in cells]
        if op == scalar.switch and isinstance(sizes[0], int):
            return cells[1 if sizes[0] else 2]
        if op.function in _TESTS:
            gap = sympy.sympify(sizes[0] - sizes[1])
            may_be_empty = {s: sympy.Dummy(integer=True, nonnegative=True) for s in gap.free_symbols}
            answer = _TESTS[op.function](gap.xreplace(may_be_empty), 0)
            if answer in (sympy.true, sympy.false):
                return fixed_size(bool(answer))
        elif op.signature(*["int64"] * len(cells))[1] == "int64":
            result = op(*cells)
            if result.owner and (op.size_rule(result.owner) or all(isinstance(n, int) for n in sizes)):
                return self.settled(result)
        raise _UnknownError
