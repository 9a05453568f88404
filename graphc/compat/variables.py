"""Theano's classes of variable, node and op, for `isinstance` and for `pickle`.

In Theano, neither a shared variable nor a constant was a `TensorVariable`, and programs branch on that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import graphc
from graphc.compat.quirks.loops import AfterInitial
from graphc.graph import variable as nodes
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.variable import Constant, Variable
from graphc.ops.indexing import Slice


class _ByTest(type):
    """For a class that counts as its instances whatever passes its `holds`."""

    holds: Callable[[Any], bool]

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.holds(instance)


class Apply(metaclass=_ByTest):
    holds = staticmethod(lambda x: isinstance(x, nodes.Apply))

    def __new__(cls, op: Any, inputs: Any, outputs: Any) -> Any:
        return graphc.Apply(op, inputs, outputs)


class Subtensor(metaclass=_ByTest):
    holds = staticmethod(lambda op: isinstance(op, Slice | AfterInitial))


class RandomStateSharedVariable(metaclass=_ByTest):
    holds = staticmethod(lambda x: isinstance(x, SharedVariable) and hasattr(x.tag, "is_rng"))


class TensorVariable(Variable, metaclass=_ByTest):
    """Every input and every result of an op counts as an instance."""

    holds = staticmethod(lambda x: isinstance(x, Variable) and not isinstance(x, Constant | SharedVariable))


class TensorSharedVariable(Variable, metaclass=_ByTest):
    """Every shared variable counts as an instance, and an unpickled instance turns into a real one."""

    holds = staticmethod(lambda x: isinstance(x, SharedVariable))

    def __setstate__(self, state: dict[str, Any]) -> None:
        container = state.pop("container")
        value = np.asarray(container.storage[0])
        variable = shared(
            value.astype(value.dtype.newbyteorder("="), copy=False),
            strict=container.strict,
            allow_downcast=getattr(container, "allow_downcast", None),
            broadcastable=state.pop("type").broadcastable,
        )
        vars(variable.tag).update(vars(state.pop("tag")))
        vars(self).update(
            vars(variable), **{k: v for k, v in state.items() if k not in ("auto_name", "index")}
        )
        self.__class__ = SharedVariable  # type: ignore[assignment]
