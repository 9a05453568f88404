"""Names that NumPy removed in 1.24 and 2.x, and two calls that it used to accept."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from graphc.compat.hooks import supply

_RENAMED = {
    "Inf": "inf",
    "Infinity": "inf",
    "NAN": "nan",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "mat": "asmatrix",
    "product": "prod",
    "rank": "ndim",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
    "unicode_": "str_",
}


class _Casts:
    """`np.cast["float32"](x)`."""

    def __getitem__(self, dtype: Any) -> Any:
        return functools.partial(np.array, dtype=dtype)


def _asfarray(a: Any, dtype: Any = float) -> Any:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)


def mend(module: Any) -> None:
    supply(module, **{old: getattr(module, new) for old, new in _RENAMED.items() if hasattr(module, new)})
    supply(module, bool=bool, complex=complex, float=float, int=int, object=object, str=str, unicode=str)
    supply(module, NINF=-math.inf, math=math, cast=_Casts(), asfarray=_asfarray, asscalar=lambda a: a.item())
    supply(module, in1d=lambda *args, **options: np.isin(*args, **options).ravel())
    linspace, fromstring = module.linspace, module.fromstring

    @functools.wraps(linspace)
    def linspace_with_any_count(start: Any, stop: Any, num: Any = 50, *args: Any, **options: Any) -> Any:
        return linspace(start, stop, int(num), *args, **options)

    @functools.wraps(fromstring)
    def from_text_or_bytes(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        if sep:
            return fromstring(string, dtype, count, sep=sep)
        return np.frombuffer(string, dtype, count).copy()

    module.linspace, module.fromstring = linspace_with_any_count, from_text_or_bytes
