"""Test values: with `config.compute_test_value`, each node is run on NumPy as it is built."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from graphc.graph.operators import late
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import postorder
from graphc.graph.variable import Apply, Constant, Variable
from graphc.settings import config

_suspended = ContextVar("suspended", default=False)


@contextmanager
def suspended() -> Iterator[None]:
    """For the graphs that graphc builds for its own use."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def _own(x: Variable) -> Any:
    if isinstance(x, SharedVariable):
        return x.get_value()
    return x.data if isinstance(x, Constant) else getattr(x.tag, "test_value", None)


def attach(node: Apply) -> None:
    """Give the outputs of a new node their test values."""
    if _suspended.get():
        return
    known = {}
    for x in postorder(node.outputs, lambda x: x.owner.inputs if x.owner and _own(x) is None else ()):
        if (value := _own(x)) is not None and not isinstance(x, Constant | SharedVariable):
            known[x] = value
        elif value is None and not x.owner:
            message = f"`{x}`, which {node.op_name} needs, has no test value; set its tag.test_value"
            if config.compute_test_value == "raise":
                raise ValueError(message)
            if config.compute_test_value == "warn":
                warnings.warn(message, stacklevel=3)
            return
    with suspended():
        compile = late("function", "graphc.compile.function")
        run = compile(
            list(known),
            node.outputs,
            no_default_updates=True,
            on_unused_input="ignore",
            device="numpy",
            mode="plain",
            profile=False,
        )
        for output, value in zip(node.outputs, run(*known.values()), strict=True):
            output.tag.test_value = value


def tried(x: Variable) -> Variable:
    """`x`, with its test value even if it was built while they were suspended."""
    if config.compute_test_value != "off" and x.owner and _own(x) is None:
        attach(x.owner)
    return x


def copy_test_value(source: Variable, target: Variable, index: Any = ...) -> None:
    """Give a loop's parameter the test value of its first step, if there is one."""
    if config.compute_test_value != "off" and (value := _own(source)) is not None:
        array = source.type.filter(value)
        if index is ... or len(array):
            target.tag.test_value = array[index]
