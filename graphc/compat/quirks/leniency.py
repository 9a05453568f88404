"""Calls that Theano let pass, or answered in another form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import graphc.tensor as T
from graphc.compat.quirks.patching import add, quirk
from graphc.compile.function import Function
from graphc.graph.traversal import leaves
from graphc.graph.variable import Variable


def _is_true(x: Variable) -> bool:
    """Only an ordering had no truth value. `if T.isnan(cost):` ran, and always took its branch."""
    if x.owner and x.owner.op.name in ("lt", "le", "gt", "ge"):
        raise TypeError("a symbolic condition has no truth value; use switch(), or & and | to combine")
    return True


add(Variable, __bool__=_is_true)


@quirk(T, "zeros_like", "ones_like", "fill")
def _counting_the_model(
    original: Callable[..., Variable], model: Any, *args: Any, **options: Any
) -> Variable:
    """graphc needs nothing of a model whose shape is known, but its inputs are not unused for that."""
    if isinstance(model, Variable) and all(model.broadcastable):
        for leaf in leaves([model]):
            leaf.tag.counts_as_used = True
    return original(model, *args, **options)


def _shape(x: Variable) -> Variable:
    if not x.owner and (any(x.broadcastable) or not x.ndim):
        x.tag.counts_as_used = True
    return T.shape(x)


add(Variable, shape=property(_shape))


@quirk(Function, "copy")
def _copy(original: Callable[..., Function], f: Function, *args: Any, **options: Any) -> Function:
    """A copy gives a list, even of one output."""
    twin = original(f, *args, **options)
    twin._form = list if twin._form is Variable else twin._form
    return twin


@quirk(T, "split")
def _split(original: Callable[..., list[Variable]], *args: Any, **options: Any) -> Any:
    parts = original(*args, **options)
    return parts[0] if len(parts) == 1 else parts
