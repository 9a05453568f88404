"""The values of one call, wherever they lie."""

from __future__ import annotations

from typing import TypeAlias

from graphc.graph.errors import GraphError
from graphc.graph.shapes import Fetch
from graphc.graph.shared import Storage
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.runtime.executable import Value

Values: TypeAlias = dict[Variable, Value]  # of the leaves, for one call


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
