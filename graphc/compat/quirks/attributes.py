"""Methods of Theano's variables, nodes, ops and functions that frameworks use."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphc.compat.cloning import fresh
from graphc.compat.quirks.patching import add, quirk
from graphc.compile.function import Function
from graphc.graph.operators import Operators
from graphc.graph.shared import SharedVariable
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Pointwise
from graphc.ops.scan import Scan


@dataclass
class Container:
    """A cell for a value, as `.data`, `.value` or `.storage[0]`."""

    read: Callable[[], Any]
    write: Callable[[Any], None]

    data = value = property(lambda self: self.read(), lambda self, value: self.write(value))
    storage = property(lambda self: self)

    def __getitem__(self, zero: int) -> Any:
        return [self.read()][zero]

    def __setitem__(self, zero: int, value: Any) -> None:
        self.write(value)


def _container(x: SharedVariable) -> Container:
    return Container(lambda: x.get_value(borrow=True), lambda value: x.set_value(value, borrow=True))


def _position(f: Function, key: Any) -> int:
    """Of an input, by its name, its variable or its position."""
    if isinstance(key, str):
        return f._signature.position(key)
    for position, spec in enumerate(f.maker.inputs):
        if key is spec.variable or (isinstance(key, int) and key == position):
            return position
    raise KeyError(f"the function has no input {key!r}")


def _cell(f: Function, key: Any) -> Container:
    if isinstance(key, SharedVariable):
        return _container(key)
    signature, position = f._signature, _position(f, key)

    def write(value: Any) -> None:
        signature.defaults[position] = signature.convert(position, value).copy()

    return Container(lambda: signature.defaults[position], write)


@dataclass
class _Containers:
    function: Function

    def __getitem__(self, key: Any) -> Container:
        return _cell(self.function, key)


@quirk(Function, "__getitem__")
def _default(original: Any, f: Function, key: Any) -> Any:
    return _cell(f, key).read()


@quirk(Function, "__setitem__")
def _set_default(original: Any, f: Function, key: Any, value: Any) -> None:
    _cell(f, key).write(value)


def _clone(x: Variable) -> Variable:
    twin = fresh(x)
    twin.tag = copy.copy(x.tag)
    return twin


add(
    Operators,
    clone=_clone,
    get_parents=lambda x: [x.owner] if x.owner else [],
    transfer=lambda x, target: x,
    conj=lambda x: x,
    conjugate=lambda x: x,
    real=property(lambda x: x),
    imag=property(lambda x: x.zeros_like()),
)
add(SharedVariable, container=property(_container))
add(
    Apply,
    get_parents=lambda node: list(node.inputs),
    nin=property(lambda node: len(node.inputs)),
    nout=property(lambda node: len(node.outputs)),
    default_output=lambda node: node.out,
)
add(Pointwise, scalar_op=property(lambda op: op))
add(Scan, inputs=property(lambda op: list(op.parameters)), outputs=property(lambda op: list(op.results)))
add(Function, container=property(_Containers), value=property(lambda f: f))
