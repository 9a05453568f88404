"""Half precision. An op computes in float32 between two casts, so no op, rule or gradient knows of halves."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from graphc.graph.types import FLOATS, HALVES, upcast
from graphc.graph.variable import Variable
from graphc.ops.elemwise import Cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class ImplicitCast(Cast):
    """A rule for stability may look through it, though not through a cast that the user wrote."""

    is_implicit = True

    @property
    def name(self) -> str:
        return "Cast"


def widened(x: Any) -> Any:
    return ImplicitCast("float32")(x) if isinstance(x, Variable) and x.dtype in HALVES else x


def rounded(x: Variable, dtype: str) -> Variable:
    """A float32 result in `dtype`, if that is a half."""
    return ImplicitCast(dtype)(x) if dtype in HALVES and x.dtype == "float32" else x


def in_float32(function: _Function) -> _Function:
    """For a formula of many ops whose steps need float32: on halves, it is rounded only at its end."""

    @wraps(function)
    def wrapped(*args: Any, **options: Any) -> Any:
        floats = [
            x.dtype for x in (*args, *options.values()) if isinstance(x, Variable) and x.dtype in FLOATS
        ]
        result = function(*map(widened, args), **{name: widened(x) for name, x in options.items()})
        return rounded(result, upcast(*floats)) if floats else result

    return wrapped  # type: ignore[return-value]
