"""What each dtype is stored, computed and summed in, and how generated code spells it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int
    compute: str  # the dtype that arithmetic on its values is done in
    accumulator: str  # of a matrix product or a convolution
    # In generated code, in memory and in a register. prelude.j2 defines these names in each dialect.
    storage: str
    value: str


def _number(name: str, bits: int, accumulator: str) -> DType:
    spelling = f"{name[0]}{bits}"
    return DType(f"{name}{bits}", bits // 8, f"{name}{bits}", accumulator, spelling, spelling)


_ROWS = [
    DType("bool", 1, "bool", "uint32", "u8", "bool"),  # compilers do not vectorise loads of bool
    # Integers wrap alike at any width, so two accumulators serve them all.
    *(_number(name, bits, f"uint{max(32, bits)}") for name in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(_number("float", bits, f"float{bits}") for bits in (32, 64)),
    # Generated code holds these as bits, and converts them to compute.
    DType("bfloat16", 2, "float32", "float32", "u16", "u16"),
    DType("float16", 2, "float32", "float32", "u16", "u16"),
]
DTYPE_TABLE = {row.name: row for row in _ROWS}
