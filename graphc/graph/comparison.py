"""`==` and `!=` on variables, which have two meanings.

To Python they compare by identity, so `in`, dicts and `if a == b` work. As a tensor they compare elements.
Two shared variables give a plain bool, since `decay * (p != bias)` means identity. So do any two
variables under `import theano`, as they did there. Making a tensor of such a bool is warned of.
"""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Number
from typing import Any

import numpy as np

from graphc.graph import origin
from graphc.graph.operators import late
from graphc.graph.shared import SharedVariable
from graphc.graph.types import Array
from graphc.graph.variable import Variable

_COMPARABLE = (Variable, Number, np.ndarray, np.generic, list, tuple)
as_in_theano = False  # set by `import theano`
_latest: ContextVar[tuple[bool, origin.Frame] | None] = ContextVar("latest comparison", default=None)


def compare(name: str, x: Variable, other: Any) -> Any:
    """`name` is "eq" or "neq"."""
    if not isinstance(other, _COMPARABLE):
        return NotImplemented
    answer = (x is other) == (name == "eq")
    are_shared = isinstance(x, SharedVariable) and isinstance(other, SharedVariable)
    if are_shared or (as_in_theano and isinstance(other, Variable)):
        caller = sys._getframe(2)
        _latest.set((answer, origin.Frame(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)))
        return answer
    return Comparison(answer, name, x, other)


def warn_if_compared(value: bool) -> None:
    """`value` is becoming a constant. It may be what the user's function last got from `==` or `!=`."""
    if (latest := _latest.get()) is None or latest[0] != value:
        return
    file, line, function = latest[1]
    if any((frame.file, frame.function) == (file, function) for frame in origin.current().frames[:1]):
        _latest.set(None)
        message = f"comparing two variables with == or != gave {value}; use T.eq or T.neq to compare elements"
        warnings.warn_explicit(message, UserWarning, file, line)


def _with_both_meanings(symbol: str, name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Comparison, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        if not isinstance(other, Comparison | int | float):
            return compare(name, self, other) if name in ("eq", "neq") else late(name)(*operands)
        values = (x.python_value if isinstance(x, Comparison) else x for x in operands)
        try:
            return Comparison(getattr(operator, symbol)(*values), name, *operands)
        except ArithmeticError:  # as in `1 / (y != 0)`, which can only mean the tensor
            return late(name)(*operands)

    return method


class Comparison(Variable):
    """A Python value, until something asks for its type or its node. From then on it is a plain variable.

    Arithmetic with numbers keeps both meanings, for `sum(x == w for x in weights)` and for `1 - (y == 0)`.
    """

    def __init__(self, python_value: float, function: str, *operands: Any) -> None:
        self.python_value, self._function, self._operands = python_value, function, operands

    def __getattr__(self, name: str) -> Any:
        if name not in ("type", "name", "owner", "index", "tag"):
            return object.__getattribute__(self, name)  # fails again, with its own message
        result = late(self._function)(*self._operands)
        result.owner.outputs = (self,)
        for own in ("python_value", "_function", "_operands"):
            del vars(self)[own]
        self.__dict__ = vars(result) | vars(self)
        self.__class__ = Variable  # type: ignore[assignment]
        return getattr(self, name)

    def __bool__(self) -> bool:
        return bool(self.python_value)

    def __int__(self) -> int:
        return int(self.python_value)

    def __index__(self) -> int:
        return operator.index(self.python_value)  # type: ignore[arg-type]

    def __float__(self) -> float:
        return float(self.python_value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.python_value, dtype)

    def __format__(self, spec: str) -> str:
        return format(self.python_value, spec)

    def __repr__(self) -> str:
        return repr(self.python_value)

    __hash__ = Variable.__hash__
    __eq__, __ne__ = _with_both_meanings("eq", "eq"), _with_both_meanings("ne", "neq")
    __lt__, __le__ = _with_both_meanings("lt", "lt"), _with_both_meanings("le", "le")
    __gt__, __ge__ = _with_both_meanings("gt", "gt"), _with_both_meanings("ge", "ge")
    __add__, __radd__ = _with_both_meanings("add", "add"), _with_both_meanings("add", "add", True)
    __sub__, __rsub__ = _with_both_meanings("sub", "sub"), _with_both_meanings("sub", "sub", True)
    __mul__, __rmul__ = _with_both_meanings("mul", "mul"), _with_both_meanings("mul", "mul", True)
    __and__, __rand__ = _with_both_meanings("and_", "and_"), _with_both_meanings("and_", "and_", True)
    __or__, __ror__ = _with_both_meanings("or_", "or_"), _with_both_meanings("or_", "or_", True)
    __xor__, __rxor__ = _with_both_meanings("xor", "xor"), _with_both_meanings("xor", "xor", True)
    __truediv__ = _with_both_meanings("truediv", "true_div")
    __rtruediv__ = _with_both_meanings("truediv", "true_div", True)
