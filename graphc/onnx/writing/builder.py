"""ONNX graphs under construction, and values on which Python's operators add nodes to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.graph.types import HALVES, Array, converted, numpy_dtype
from graphc.graph.variable import Apply
from graphc.onnx.writing.dtypes import holds, kernel_dtype

_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf")
_RESULTS = dict.fromkeys(_TESTS, "bool") | {"ArgMax": "int64", "Shape": "int64"}
# The inputs that hold axes, sizes, indices or conditions. All others have the dtype that the op computes in.
_SETTINGS: dict[str, tuple[int, ...]] = {
    "Where": (0,),
    "Slice": (1, 2, 3, 4),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("CumSum", "Gather", "GatherElements", "ScatterElements", "TopK"), (1,)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), (1,)),
}
# Arithmetic on sizes that are known leaves no node.
_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
}
_LARGEST_MERGED = 4096  # bytes of a constant


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: a.builder.op(name, *((b, a) if reflected else (a, b)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the file. A Python number beside it takes its dtype, and `/` truncates integers."""

    builder: Builder
    name: str
    dtype: str
    data: Array | None = None  # of a constant
    is_fixed: bool = False  # it depends on no input, so a runtime computes it once
    widens: Value | None = None  # what it is an exact cast of
    # Only a value that stands for a variable has these. Each size is an int or a SymPy symbol.
    shape: tuple[Any, ...] | None = None
    size: Any = None  # of an integer scalar

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    equals, at_least, at_most = _operator("Equal"), _operator("Max"), _operator("Min")

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __abs__(self) -> Value:
        return self.op("Abs")

    def __invert__(self) -> Value:
        return self.op("Not")

    def op(self, name: str, *others: Any, **attributes: Any) -> Value:
        return self.builder.op(name, self, *others, **attributes)

    @property
    def dims(self) -> tuple[Any, ...]:
        assert self.shape is not None
        return self.shape

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def number(self) -> Any:
        """The value of a constant with one element, or None."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None

    def like(self, data: Any) -> Value:
        return self.builder.constant(data, self.dtype)

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if self.data is not None:
            with np.errstate(all="ignore"):
                return self.builder.constant(converted(self.data, dtype), dtype)
        if self.widens and (self.widens.dtype == dtype or holds(dtype, self.dtype)):
            return self.widens.cast(dtype)
        source = self.cast("float32") if dtype in HALVES else self  # as graphc rounds
        (result,) = self.builder.node("Cast", [source], [dtype], to=numpy_dtype(dtype))
        widens = self if holds(dtype, self.dtype) else None
        return Value(self.builder, result.name, dtype, is_fixed=self.is_fixed, widens=widens)

    def where(self, if_true: Any, if_false: Any) -> Value:
        return self.op("Where", if_true, if_false)

    def length(self, axis: int) -> Value:
        """As an int64 scalar. It is taken from the earliest tensor known to have it."""
        known = self.builder.measured(self.shape[axis]) if self.shape else None
        return known or self.op("Shape").op("Gather", axis)

    def lengths(self) -> list[Value]:
        return [self.length(axis) for axis in range(self.ndim)]

    def reshape(self, sizes: Any) -> Value:
        return self.op("Reshape", sizes, allowzero=1)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", axes) if axes else self

    def squeeze(self, *axes: int) -> Value:
        return self.op("Squeeze", axes) if axes else self

    def transpose(self, order: Sequence[int]) -> Value:
        return self if list(order) == sorted(order) else self.op("Transpose", perm=tuple(order))

    def reduce(self, name: str, axes: Sequence[int], keep: bool = False) -> Value:
        return self.op(name, tuple(axes), keepdims=int(keep)) if axes else self

    def cut(self, axis: int, start: Any, stop: Any) -> Value:
        return self.op("Slice", [start], [stop], [axis])


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    source: Apply | None
    refusal: str = ""  # why the source cannot be written


@dataclass(eq=False)
class Graph:
    """The model's graph, a loop's body or a side of a branch. Each sees the values of those around it."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    made: dict[Hashable, Any] = field(default_factory=dict)  # so that nothing is computed twice


class Builder:
    def __init__(self) -> None:
        self.graphs = [Graph()]  # from the outermost to the one that gets new nodes
        self.initializers: dict[str, Array] = {}
        self.source: Apply | None = None  # the node that is being converted
        self.narrowed: list[Apply | None] = []  # those of float64 that will be computed in float32
        self._names: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._constants: dict[Hashable, Value] = {}

    @property
    def constant_names(self) -> set[str]:
        return {value.name for value in self._constants.values()}

    def unique(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._names.add(name)
        return name

    def recall(self, key: Hashable) -> Any:
        return next((graph.made[key] for graph in self.graphs[::-1] if key in graph.made), None)

    def remember(self, key: Hashable, made: Any) -> None:
        self.graphs[-1].made[key] = made

    @contextmanager
    def subgraph(self) -> Iterator[Graph]:
        self.graphs.append(graph := Graph())
        try:
            yield graph
        finally:
            self.graphs.pop()

    def input(self, name: str, dtype: str, shape: tuple[Any, ...] | None = None) -> Value:
        self.graphs[-1].inputs.append(value := Value(self, self.unique(name), dtype, shape=shape))
        return value

    def output(self, value: Value, name: str = "") -> None:
        """`name` must come from `unique`."""
        name = name or self.unique("result")
        self.graphs[-1].nodes.append(Node("Identity", [value.name], [name], {}, self.source))
        self.graphs[-1].outputs.append(Value(self, name, value.dtype, shape=value.shape))

    def weight(self, name: str, array: Array) -> Value:
        self.initializers[name := self.unique(name)] = array
        return Value(self, name, array.dtype.name, is_fixed=True, shape=array.shape)

    def constant(self, data: Any, dtype: str = "int64") -> Value:
        array = np.asarray(data, numpy_dtype(dtype))
        key = (dtype, array.shape, array.tobytes() if array.nbytes <= _LARGEST_MERGED else id(array))
        if key not in self._constants:
            name = self.weight("constant", array).name
            self._constants[key] = Value(self, name, dtype, array, True, shape=array.shape)
        return self._constants[key]

    def vector(self, sizes: Sequence[int | Value]) -> Value:
        """Of ints and integer scalars."""
        numbers = [size.number if isinstance(size, Value) else size for size in sizes]
        if None not in numbers:
            return self.constant(numbers)
        parts = [
            size.cast("int64").unsqueeze(0) if isinstance(size, Value) and n is None else self.constant([n])
            for size, n in zip(sizes, numbers, strict=True)
        ]
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def count_to(self, stop: Value) -> Value:
        return self.op("Range", 0, stop, 1)

    def measured(self, size: Any) -> Value | None:
        """A size of a shape as a scalar, if it is a number or a tensor in sight has it."""
        if isinstance(size, int):
            return self.constant(size)
        x, axis = self.recall(size) or (None, 0)
        return x and x.op("Shape").op("Gather", axis)

    def op(self, name: str, *inputs: Any, **attributes: Any) -> Value:
        """One node with one result, between casts if there is no kernel for its dtype."""
        operands, dtype, working = self.operands(name, inputs)
        arrays = [x.data for x in operands if x and x.data is not None and not x.data.ndim]
        if (dtype, working) == ("float64", "float32"):
            self.narrowed.append(self.source)
        if name in _FOLDS and len(arrays) == len(operands):
            with np.errstate(all="ignore"):
                result = self.constant(_FOLDS[name](*arrays), _RESULTS.get(name, working))
        else:
            (result,) = self.node(name, operands, [_RESULTS.get(name, working)], **attributes)
        return result.cast(_RESULTS.get(name, dtype))

    def operands(self, name: str, inputs: Sequence[Any]) -> tuple[list[Value | None], str, str]:
        """The inputs as values; their dtype; and the one that they were cast to."""
        settings = _SETTINGS.get(name, ())
        dtype = next(x.dtype for n, x in enumerate(inputs) if isinstance(x, Value) and n not in settings)
        working = kernel_dtype(name, dtype)

        def operand(x: Any, is_setting: bool) -> Value | None:
            if isinstance(x, Value):
                return x if is_setting else x.cast(working)
            if isinstance(x, list | tuple):
                return self.vector(x)
            return None if x is None else self.constant(x, "int64" if is_setting else working)

        return [operand(x, n in settings) for n, x in enumerate(inputs)], dtype, working

    def node(
        self, name: str, inputs: Sequence[Value | None], dtypes: Sequence[str], **attributes: Any
    ) -> list[Value]:
        names = [x.name if x else "" for x in inputs]
        key = (name, *names, *attributes.items())
        if (results := self.recall(key)) is None:
            has_body = any(isinstance(attribute, Graph) for attribute in attributes.values())
            is_fixed = not has_body and all(x.is_fixed for x in inputs if x)
            results = [Value(self, self.unique(name), dtype, is_fixed=is_fixed) for dtype in dtypes]
            self.graphs[-1].nodes.append(
                Node(name, names, [x.name for x in results], attributes, self.source)
            )
            self.remember(key, results)
        return list(results)

    def refuse(self, inputs: Sequence[Value], dtypes: Sequence[str], reason: str) -> list[Value]:
        """Stands in for what cannot be written, so that the rest of the graph is still looked at."""
        results = [Value(self, self.unique("refused"), dtype) for dtype in dtypes]
        names = [x.name for x in inputs], [x.name for x in results]
        self.graphs[-1].nodes.append(Node("", *names, {}, self.source, reason))
        return results

    def loop(
        self,
        steps: Value,
        initial: Sequence[Value],
        step: Callable[..., tuple[Sequence[Value], Sequence[Value], Value | None]],
    ) -> list[Value]:
        """The final states and the stacks. `step(t, *states)` gives new states, rows and whether to stop."""
        with self.subgraph() as body:
            t, going = self.input("step", "int64", ()), self.input("going", "bool", ())
            states, rows, stop = step(t, *(self.input("state", x.dtype, x.shape) for x in initial))
            for result in (~stop if stop else going, *states, *rows):
                self.output(result)
        inputs = [steps, self.constant(True, "bool"), *initial]
        return self.node("Loop", inputs, [x.dtype for x in body.outputs[1:]], body=body)
