"""float64 on a device that has none: as pairs of floats (pairs.cl.j2)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.backends.spelling import Helpers, Spelling, call, cast, literal, type_name
from graphc.graph.types import FLOATS
from graphc.runtime.opencl.pairs import as_pairs

# Any other function is computed in float32.
_ON_PAIRS = {"add", "sub", "mul", "fma", "moment", "true_div", "neg", "abs", "sqr", "inv", "sqrt", "pow"}
_ON_PAIRS |= {"eq", "neq", "lt", "le", "gt", "ge", "maximum", "minimum", "clip", "floor", "ceil", "trunc"}


class PairSpelling(Spelling):
    def literal(self, value: Any, dtype: str) -> str:
        if dtype != "float64":
            return literal(value, dtype)
        high, low = (literal(part, "float32") for part in as_pairs(np.array(value, "float64")))
        return f"((f64)({high}, {low}))"

    def cast(self, x: str, source: str, target: str) -> str:
        if source == target == "float64":
            return x
        if target == "float64":
            if source in FLOATS or source == "bool":
                return f"(f64)({cast(x, source, 'float32')}, 0)"
            return f"pair_from_{'u64' if source == 'uint64' else 'i64'}({x})"
        if source != "float64":
            return cast(x, source, target)
        if target in FLOATS or target == "bool":
            return cast(f"{x}.x", "float32", target)
        return f"({type_name(target)})pair_to_i64({x})"

    def call(
        self, function: str, arguments: Sequence[str], dtypes: Sequence[str], result: str, helpers: Helpers
    ) -> str:
        both = list(zip(arguments, dtypes, strict=True))
        if "float64" not in (*dtypes, result) or function == "switch":
            return call(function, arguments, dtypes[-1], helpers)
        if function in _ON_PAIRS:
            return f"pair_{function}({', '.join(self.cast(x, dtype, 'float64') for x, dtype in both)})"
        narrowed = [f"{x}.x" if dtype == "float64" else x for x, dtype in both]
        text = call(function, narrowed, "float32" if dtypes[-1] == "float64" else dtypes[-1], helpers)
        return f"(f64)({text}, 0)" if result == "float64" else text
