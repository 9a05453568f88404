"""The nodes of a graph: variables, constants, and applications of an op."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from graphc.graph import pickling
from graphc.graph.operators import Operators
from graphc.graph.origin import Origin
from graphc.graph.types import Array, TensorType

if TYPE_CHECKING:
    from graphc.graph.op import Op


_OF_ONE_GRAPH = ("access", "test_value")  # what a tag holds that follows from the inputs


class Variable(Operators):
    """A symbolic tensor. To Python, variables compare by identity. Users may set attributes on them."""

    def __init__(
        self, type: TensorType, name: str | None = None, owner: Apply | None = None, index: int = 0
    ) -> None:
        self.type = type
        self.name = name
        self.owner = owner
        self.index = index
        self.tag = SimpleNamespace()

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        return self.type.broadcastable

    def __bool__(self) -> bool:
        if self.owner and self.dtype == "bool":
            raise TypeError("a symbolic condition has no truth value; use switch(), or & and | to combine")
        return True

    def __repr__(self) -> str:
        if self.name:
            return self.name
        if self.owner and self.owner.op.is_view and self.owner.inputs[0].name:
            return f"{self.owner.op.name}({self.owner.inputs[0].name})"
        if self.owner:
            return f"{self.owner.op_name}.{self.index}" if self.index else f"{self.owner.op_name}.out"
        return f"<{self.type}>"


class ElementCount(Variable):
    """What `x.size` gives. It is a plain variable but for its answer to PyTorch's `x.size(0)`."""

    def __call__(self, dim: Any = None) -> NoReturn:
        spelling = "x.shape" if dim is None else f"x.shape[{dim}]"
        raise TypeError(f"x.size is the number of elements, and not a method: use {spelling}")


def element_count(x: Variable) -> Variable:
    count = x.shape.prod()
    if type(count) is Variable:
        count.__class__ = ElementCount
    return count


class Constant(Variable):
    """A fixed value. It keeps a read-only copy, and its axes of length 1 broadcast."""

    def __init__(self, data: Any, name: str | None = None, type: TensorType | None = None) -> None:
        self.data: Array = np.array(data, dtype=type.dtype if type else None, order="C")
        super().__init__(type or TensorType(self.data.dtype, (n == 1 for n in self.data.shape)), name)
        self.data = self.data.astype(self.dtype, copy=False)  # native byte order
        self.data.flags.writeable = False

    @property
    def value(self) -> Array:
        return self.data

    def __repr__(self) -> str:
        if self.name:
            return self.name
        return str(self.data.flat[0]) if self.data.size == 1 else f"constant{self.data.shape}"


class Apply:
    """An op applied to inputs. It is never changed: a rewrite builds a new one."""

    __slots__ = ("inputs", "op", "origin", "outputs")
    inputs: tuple[Variable, ...]

    def __init__(
        self, op: Op, inputs: Sequence[Variable], types: Sequence[TensorType], origin: Origin
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.outputs = tuple(Variable(type, None, self, index) for index, type in enumerate(types))
        self.origin = origin

    @property
    def out(self) -> Variable:
        return self.outputs[0]

    @property
    def op_name(self) -> str:  # what reports call its op
        return self.op.name if self.origin.gradient else self.op.forward_name

    @property
    def op_label(self) -> str:  # the same, with its settings
        return str(self.op).replace(self.op.name, self.op_name, 1)

    def with_inputs(self, inputs: Sequence[Variable]) -> Apply:
        """This node on other inputs of the same types; itself if they are the same."""
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        node = Apply(self.op, inputs, [output.type for output in self.outputs], self.origin)
        for new, old in zip(node.outputs, self.outputs, strict=True):
            new.name = old.name
            if tag := vars(old.tag):  # frameworks note roles there
                vars(new.tag).update((key, tag[key]) for key in tag if key not in _OF_ONE_GRAPH)
        return node

    def __getstate__(self) -> tuple[Any, ...] | None:
        return pickling.state_of(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.op, self.inputs, self.outputs, self.origin = state

    def __repr__(self) -> str:
        return f"{self.op_label}({', '.join(map(repr, self.inputs))})"
