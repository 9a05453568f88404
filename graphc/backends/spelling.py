"""How dtypes, numbers and scalar functions are written. C, CUDA and OpenCL agree on all of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.types import FLOATS, HALVES, integer_route, itemsize

Helpers = set[tuple[str, str]]  # the functions that a module must define, each with a dtype

_WRAPPING = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}", "sqr": "{0} * {0}"}
_ON_BOOL = {"add": "{} | {}", "mul": "{} & {}", "sqr": "{}", "abs": "{}", "invert": "!{}"}
_INLINE = {
    "true_div": "{} / {}",
    "inv": "1 / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "neq": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "invert": "~{}",
    "isnan": "{0} != {0}",
    "switch": "{} ? {} : {}",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "clip": "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}",
    "sgn": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "rectify": "{0} < 0 ? 0 : {0}",
    "multiply_add": "MADD({}, {}, {})",
    "bfloat16_pair": "bits_float((u32){} | (u32){} << 16)",
    "moment": "(f64){} * ((f64){} - {})",
    "round_tf32": "__uint_as_float(to_tf32({}))",
    "magnitude_bits": "to_bitsf({}) & 0x7fffffff",
    "strided": "{} * {}",
    "bit": "1u << ({} & 31)",
    "from_bits": "from_bitsf({})",
    "rectify_grad": "{1} > 0 ? {0} : 0",
    "relu_mask": "{0} > 0 ? 2 : {0} == 0 ? 1 : 0",
    "relu_grad": "{1} > 0 ? {0} * ({1} / 2) : 0",
}
_ON_INTEGERS = {"abs": "{0} < 0 ? -(u64){0} : {0}", "isinf": "false", "ordinal": "{}"}
_RENAMED = {
    "abs": "fabs",
    "gamma": "tgamma",
    "gammaln": "lgamma",
    "round_half_to_even": "rint",
    "round_half_away_from_zero": "round",
}
# In templates/scalar_functions.j2.
_HELPERS = {"int_div", "mod", "sigmoid", "softplus", "logaddexp", "isinf", "ordinal"}
# In templates/special_functions.j2. C converts the arguments and the result of those that have only one form.
_HELPERS |= {"erfinv"}
_IN_FLOAT64 = {"erfcinv", "erfcx", "psi", "zeta", "i0", "i1", "gammainc", "gammaincc", "count_quantile"}


def type_name(dtype: str) -> str:
    return DTYPE_TABLE[dtype].value


def storage_name(dtype: str) -> str:
    return DTYPE_TABLE[dtype].storage


def literal(value: Any, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype in HALVES:
        return f"to_{dtype}({literal(value, 'float32')})" if str(float(value)) != "0.0" else "(u16)0"
    if dtype not in FLOATS:
        suffix = "u" if value >= 2**63 else ""  # OpenCL has no `long long`, and each dialect finds a width
        return f"({type_name(dtype)})" + ("((u64)1 << 63)" if value == -(2**63) else f"{int(value)}{suffix}")
    if math.isnan(value):
        return f"({type_name(dtype)})NAN"
    if math.isinf(value):
        return f"({type_name(dtype)}){'-' if value < 0 else ''}INFINITY"
    text = f"{np.float32(value)!s}f" if dtype == "float32" else repr(float(value))
    return f"({text})" if text.startswith("-") else text


def cast(x: str, source: str, target: str) -> str:
    if source in HALVES or target in HALVES:  # in halves.j2
        return f"from_{source}({x})" if source in HALVES else f"to_{target}({x})"
    if target == "bool":
        return f"{x} != 0"
    if source == "bool":
        return f"{x} ? 1 : 0"  # gcc does not vectorise a direct conversion to float
    if source not in FLOATS or target in FLOATS:
        return f"({type_name(target)}){x}"
    # As `converted` has it. Out of range, C's own conversion is undefined, and CUDA's saturates.
    f, bits = "f" * (source == "float32"), integer_route(target)
    if target == "uint64":
        x = f"({x} >= 0x1p63{f} ? fmin{f}({x}, 0x1p64{f}) - 0x1p64{f} : {x})"
    limit = f"0x1p{bits - 1}{f}"
    return f"({type_name(target)})(i{bits})(fabs{f}({x}) < {limit} ? {x} : -{limit})"


def call(function: str, arguments: Sequence[str], dtype: str, helpers: Helpers) -> str:
    """`function` on arguments of working dtype `dtype`. Any helper that it needs is added to `helpers`."""
    is_float = dtype in FLOATS
    if dtype == "bool" and function in _ON_BOOL:
        return _ON_BOOL[function].format(*arguments)
    if function in _WRAPPING:
        unsigned = "" if is_float else f"(u{max(32, 8 * itemsize(dtype))})"  # signed overflow is undefined
        return _WRAPPING[function].format(*(unsigned + x for x in arguments))
    if function in _INLINE:
        return _INLINE[function].format(*arguments)
    if not is_float and function in _ON_INTEGERS:
        return _ON_INTEGERS[function].format(*arguments)
    if function in _IN_FLOAT64:
        dtype = "float64"
    if function in _HELPERS | _IN_FLOAT64 or not is_float:
        helpers.add((function, dtype))
        return f"{function}_{type_name(dtype)}({', '.join(arguments)})"
    name = _RENAMED.get(function, function.replace("arc", "a"))
    return f"{name}{'f' if dtype == 'float32' else ''}({', '.join(arguments)})"


class Spelling:
    """What the printer and the templates use. A device that lacks a dtype has one of its own."""

    def literal(self, value: Any, dtype: str) -> str:
        return literal(value, dtype)

    def cast(self, x: str, source: str, target: str) -> str:
        return cast(x, source, target)

    def call(
        self, function: str, arguments: Sequence[str], dtypes: Sequence[str], result: str, helpers: Helpers
    ) -> str:
        return call(function, arguments, dtypes[-1], helpers)
