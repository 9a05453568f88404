"""A variable's operators and methods.

They mean functions of `graphc.tensor`, which sits above this package, so they are looked up by name
when called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.habits import OF_VARIABLES, explain_keywords, explain_missing

if TYPE_CHECKING:
    from graphc.graph.types import Array
    from graphc.graph.variable import Variable

_NUMPY_NAMES = {
    "subtract": "sub", "multiply": "mul", "divide": "true_div", "floor_divide": "int_div", "remainder": "mod",
    "negative": "neg", "absolute": "abs_", "sign": "sgn", "reciprocal": "inv", "rint": "round",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip


@cache
def late(name: str, module: str = "graphc.tensor") -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(import_module(module), name)
    return function


def _method(name: str, module: str = "graphc.tensor") -> Callable[..., Variable]:
    def method(self: Variable, *args: Any, **options: Any) -> Variable:
        try:
            result: Variable = late(name, module)(self, *args, **options)
        except TypeError:
            explain_keywords(name, options)
            raise
        return result

    method.__doc__ = f"See `{module}.{name}`."
    return method


def _reflected(name: str) -> Callable[[Any, Any], Variable]:
    def method(self: Variable, other: Any) -> Variable:
        result: Variable = late(name)(other, self)
        return result

    return method


def _comparison(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Variable, other: Any) -> Any:
        return late("compare", "graphc.graph.comparison")(name, self, other)

    return method


def _spread(args: tuple[Any, ...]) -> Any:
    """Both `x.transpose(1, 0)` and `x.transpose((1, 0))` are allowed."""
    return args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args


class Operators:
    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """`np.exp(x)`, and `array * x`. With `array += x`, the name is bound to the result."""
        name = _NUMPY_NAMES.get(ufunc.__name__, ufunc.__name__)
        if name in ("equal", "not_equal"):  # `array == x`, which `array in [x]` also asks
            other = inputs[inputs[0] is self]
            return self == other if name == "equal" else self != other
        if (
            method != "__call__"
            or set(options) - {"out"}
            or not hasattr(import_module("graphc.tensor"), name)
        ):
            return NotImplemented
        return late(name)(*inputs)

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("sub"), _reflected("sub")
    __mul__, __rmul__ = _method("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _method("true_div"), _reflected("true_div")
    __floordiv__, __rfloordiv__ = _method("int_div"), _reflected("int_div")
    __mod__, __rmod__ = _method("mod"), _reflected("mod")
    __pow__, __rpow__ = _method("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("and_"), _reflected("and_")
    __or__, __ror__ = _method("or_"), _reflected("or_")
    __xor__, __rxor__ = _method("xor"), _reflected("xor")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _comparison("eq"), _comparison("neq")
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs_"), _method("invert")
    __divmod__, __rdivmod__ = _method("divmod"), _reflected("divmod")
    __floor__, __ceil__, __trunc__ = _method("floor"), _method("ceil"), _method("trunc")
    __getitem__ = _method("subtensor", "graphc.tensor.indexing")

    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    var, std, norm, ptp = _method("var"), _method("std"), _method("norm"), _method("ptp")
    max, min, argmax, argmin = _method("max"), _method("min"), _method("argmax"), _method("argmin")
    all, any = _method("all"), _method("any")
    astype, clip, round, dot = _method("cast"), _method("clip"), _method("round"), _method("dot")
    flatten, ravel = _method("flatten"), _method("flatten")
    squeeze, swapaxes, take = _method("squeeze"), _method("swapaxes"), _method("take")
    repeat, diagonal, trace = _method("repeat"), _method("diagonal"), _method("trace")
    sort, argsort, cumsum, cumprod = (
        _method("sort"),
        _method("argsort"),
        _method("cumsum"),
        _method("cumprod"),
    )
    nonzero, nonzero_values = _method("nonzero"), _method("nonzero_values")
    zeros_like, ones_like, copy = _method("zeros_like"), _method("ones_like"), _method("copy")
    choose, fill, searchsorted = _method("choose"), _method("fill"), _method("searchsorted")
    get_scalar_constant_value = _method("get_scalar_constant_value")

    floor, ceil, trunc = __floor__, __ceil__, __trunc__
    exp, exp2, expm1, sqrt = map(_method, ["exp", "exp2", "expm1", "sqrt"])
    log, log2, log10, log1p = map(_method, ["log", "log2", "log10", "log1p"])
    sin, cos, tan, deg2rad, rad2deg = map(_method, ["sin", "cos", "tan", "deg2rad", "rad2deg"])
    arcsin, arccos, arctan = map(_method, ["arcsin", "arccos", "arctan"])
    sinh, cosh, tanh = map(_method, ["sinh", "cosh", "tanh"])
    arcsinh, arccosh, arctanh = map(_method, ["arcsinh", "arccosh", "arctanh"])

    @property
    def shape(self) -> Variable:
        return _method("shape")(self)

    @property
    def size(self) -> Variable:
        count: Variable = late("element_count", "graphc.graph.variable")(self)
        return count

    @property
    def T(self) -> Variable:
        return self.transpose()

    def reshape(self, *args: Any, **options: Any) -> Variable:
        """See `graphc.tensor.reshape`."""
        try:
            return _method("reshape")(self, *args, **options)
        except (TypeError, ShapeError) as error:
            if len(args) < 2 or isinstance(args[0], list | tuple) or getattr(args[0], "ndim", 0) > 0:
                raise
            kind = ShapeError if isinstance(error, ShapeError) else GraphTypeError
            raise kind(f"reshape takes the shape as one argument: use x.reshape({args})") from None

    def transpose(self, *axes: Any) -> Variable:
        try:
            return _method("transpose")(self, _spread(axes) or None)
        except ShapeError:
            if len(axes) != 2 or self.ndim <= 2:
                raise
            raise ShapeError(
                f"transpose takes the new order of all the axes: to swap two, use x.swapaxes{axes}"
            ) from None

    def dimshuffle(self, *pattern: Any) -> Variable:
        """Reorder axes; "x" inserts a broadcastable one, and a broadcastable one may be left out."""
        return _method("dimshuffle")(self, _spread(pattern))

    def compress(self, condition: Any, axis: int | None = None) -> Variable:
        result: Variable = late("compress", "graphc.tensor.extra_ops")(condition, self, axis)
        return result

    def eval(self, inputs_to_values: dict[Variable, Any] | None = None) -> Array:
        """Compile a function for this variable, once per set of inputs, and call it."""
        result: Array = late("evaluate_variable", "graphc.compile.function")(self, inputs_to_values or {})
        return result

    def __iter__(self) -> Iterator[Variable]:
        entries: list[Variable] | None = late("entries", "graphc.ops.shape")(self)
        if entries is None:
            raise TypeError(f"cannot iterate over {self}: its length is not known until the function runs")
        return iter(entries)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a variable cannot be changed; use x = set_subtensor(x[...], value)")


explain_missing(Operators, "a variable", OF_VARIABLES)
