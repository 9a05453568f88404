"""The values of one call, wherever they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from graphc.graph.errors import GraphError
from graphc.graph.shapes import Fetch
from graphc.graph.shared import Storage, Stored
from graphc.graph.types import Array
from graphc.graph.variable import Variable

Value: TypeAlias = Array | Storage
Values: TypeAlias = dict[Variable, Value]  # of the leaves, for one call


class Runner(Protocol):
    def __call__(self, values: Values, into: Sequence[Any] = ()) -> list[Stored]:
        """The results. With `into`, they are written there, and a GPU is not waited for."""


def host_array(value: Value) -> Array:
    return value.host() if isinstance(value, Storage) else value


def on_host(values: Values) -> Fetch:
    def fetch(variable: Variable) -> Array:
        if variable not in values:
            raise GraphError(
                f"a shape in the graph depends on the value of `{variable}`, so give that, not a shape"
            )
        return host_array(values[variable])

    return fetch
