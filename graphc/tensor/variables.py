"""Making symbolic inputs, and turning values into variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.graph.errors import GraphTypeError
from graphc.graph.types import DTYPES, FLOATS, HALVES, INTEGERS, TensorType, upcast
from graphc.graph.variable import Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import cast
from graphc.ops.shape import Join, pad_left, restore_axes

_PREFIXES = {"b": "int8", "w": "int16", "i": "int32", "l": "int64", "f": "float32", "d": "float64"}
_KINDS = {
    "scalar": (),
    "vector": (False,),
    "row": (True, False),
    "col": (False, True),
    "matrix": (False, False),
    **{f"tensor{ndim}": (False,) * ndim for ndim in range(3, 8)},
}


def tensor(dtype: Any, broadcastable: tuple[bool, ...], name: str | None = None) -> Variable:
    """A symbolic input with one axis for each flag in `broadcastable`."""
    return TensorType(dtype, broadcastable)(name)


def _one(flags: tuple[bool, ...]) -> Callable[..., Variable]:
    def make(name: str | None = None, dtype: Any = None) -> Variable:
        """A symbolic input. The dtype defaults to `config.floatX`."""
        return tensor("floatX" if dtype is None else dtype, flags, name)

    return make


def _several(one: Callable[..., Variable]) -> Callable[..., Variable | list[Variable]]:
    def make(*names: Any) -> Variable | list[Variable]:
        """Several inputs: from names, from a string of one-letter names, or from a count."""
        if len(names) == 1:
            names = (None,) * names[0] if isinstance(names[0], int) else tuple(names[0])
        return one(names[0]) if len(names) == 1 else [one(name) for name in names]

    return make


def constructors() -> dict[str, Callable[..., Any]]:
    """`matrix`, `fmatrix`, `matrices`, `fmatrices` and so on, for each kind and dtype prefix."""
    made: dict[str, Callable[..., Any]] = {}
    for kind, flags in _KINDS.items():
        made[kind] = _one(flags)
        made |= {prefix + kind: TensorType(dtype, flags) for prefix, dtype in _PREFIXES.items()}
    return made | {name.replace("matrix", "matrice") + "s": _several(one) for name, one in made.items()}


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, Variable) or (isinstance(x, list | tuple) and any(map(_is_symbolic, x)))


def as_tensor_variable(x: Any, name: str | None = None, ndim: int | None = None) -> Variable:
    """A variable as it is, a list of variables stacked, and anything else as a constant."""
    if not _is_symbolic(x):
        return constant(x, name, ndim)
    variable = x if isinstance(x, Variable) else stacked([as_tensor_variable(item) for item in x], 0)
    return variable if ndim is None else pad_left(variable, ndim)


def stacked(parts: list[Variable], axis: int) -> Variable:
    if len({part.ndim for part in parts}) != 1:
        raise GraphTypeError(f"stack needs one or more tensors of one rank, got {[p.ndim for p in parts]}")
    dtype = upcast(*(part.dtype for part in parts))
    return Join(axis)(*(restore_axes(cast(part, dtype), [axis]) for part in parts))


as_tensor = as_tensor_variable

int_dtypes, uint_dtypes = ([name for name in INTEGERS if name[0] == kind] for kind in "iu")
integer_dtypes, discrete_dtypes, all_dtypes = list(INTEGERS), ["bool", *INTEGERS], [*DTYPES, *HALVES]
float_dtypes = continuous_dtypes = list(FLOATS)
