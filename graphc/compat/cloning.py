"""`theano.clone`, which can also give a graph new leaves or other types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import graphc
import graphc.tensor as T
from graphc.compile.definition import pairs
from graphc.graph.errors import GraphTypeError
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves, toposort
from graphc.graph.types import upcast
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.elemwise import Elemwise, Pointwise
from graphc.ops.python import Performed
from graphc.ops.scan import Scan
from graphc.ops.shape import rebroadcast

_STATE = ("lock", "storage")


class _Alias(SharedVariable):
    """Another variable for the same value. Lasagne hangs batch normalisation's default updates on one."""

    def __init__(self, original: SharedVariable) -> None:
        Variable.__init__(self, original.type, original.name)
        self.strict, self.allow_downcast = original.strict, original.allow_downcast
        self.default_update, self._original = None, original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name) if name in _STATE else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STATE:
            setattr(self._original, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def fresh(x: Variable) -> Variable:
    """A new leaf like `x`. A shared one has the same value, now and later."""
    if isinstance(x, Constant):
        return Constant(x.data, x.name, x.type)
    return _Alias(x) if isinstance(x, SharedVariable) else x.type(x.name)


def clone(output: Any, replace: Any = None, strict: bool = True, share_inputs: bool = True) -> Any:
    """As `graphc.clone`. Unless `share_inputs`, inputs are new too; a new shared one keeps the old's value.

    Unless `strict`, a replacement may have another type, which then passes on to what is computed from it.
    """
    replacements = dict(pairs(replace, "replace"))
    outputs = [output] if isinstance(output, Variable) else list(output)
    if not share_inputs:
        for x in leaves(outputs, replacements):
            if not isinstance(x, Constant):
                replacements.setdefault(x, fresh(x))
    outputs = graphc.clone(outputs, replacements) if strict else retyped(outputs, replacements)
    return outputs[0] if isinstance(output, Variable) else outputs


def retyped(outputs: Sequence[Variable], replacements: Mapping[Variable, Any]) -> list[Variable]:
    """`outputs`, with variables replaced by others of any type."""
    new = {old: T.as_tensor_variable(value) for old, value in replacements.items()}
    for node in toposort(outputs, replacements):
        inputs = [new.get(x, x) for x in node.inputs]
        is_alike = all(x.type == old.type for x, old in zip(inputs, node.inputs, strict=True))
        results = node.with_inputs(inputs).outputs if is_alike else _applied_again(node, inputs)
        for old, result in zip(node.outputs, results, strict=True):
            new.setdefault(old, result)
    return [new.get(x, x) for x in outputs]


def _applied_again(node: Apply, inputs: Sequence[Variable]) -> Sequence[Variable]:
    op, both = node.op, list(zip(inputs, node.inputs, strict=True))
    if isinstance(op, Elemwise):
        return [T.true_div(*inputs) if op.name == "true_div" else op(*inputs)]  # the op takes no integers
    if isinstance(op, Performed):
        return list(op.op(*inputs, return_list=True))
    if not isinstance(op, Pointwise) and any(x.ndim != old.ndim for x, old in both):
        raise GraphTypeError(f"{node} was built for inputs of other ranks than the replacements give it")
    if isinstance(op, Scan) or op.on_host:  # a body has its types built in
        return node.with_inputs(
            [rebroadcast(T.cast(x, old.dtype), old.broadcastable) for x, old in both]
        ).outputs
    # The operands that it took in one dtype get one again.
    read = op.reads(node)
    dtypes = {
        old.dtype: upcast(*(x.dtype for x, o in both if o.dtype == old.dtype and o in read)) for old in read
    }
    return op.apply(*(T.cast(x, dtypes[old.dtype]) if old in read else x for x, old in both)).outputs
