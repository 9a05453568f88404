"""Matrix products in Triton, whose compiler knows the tensor cores independently of the simulator."""

import os
import tempfile
from unittest import mock

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def negative(x):
    bits: tl.constexpr = x.dtype.primitive_bitwidth
    word = x.to(tl.uint16 if bits == 16 else tl.uint32, bitcast=True)
    return (word ^ (1 << (bits - 1))).to(x.dtype, bitcast=True)


@triton.jit
def product(
    out,
    a,
    b,
    rows,
    columns,
    depth,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    NEGATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
):
    i = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    j = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, depth, SLICE):
        across = start + tl.arange(0, SLICE)[None, :]
        down = start + tl.arange(0, SLICE)[:, None]
        in_a = across * rows + i if A_TRANSPOSED else i * depth + across
        in_b = j * depth + down if B_TRANSPOSED else down * columns + j
        left = tl.load(a + in_a, (i < rows) & (across < depth), other=0.0)
        right = tl.load(b + in_b, (down < depth) & (j < columns), other=0.0)
        if NEGATED:  # which keeps the product, but takes both operands through registers
            left, right = negative(left), negative(right)
        total = tl.dot(left, right, total, input_precision="tf32")
    tl.store(out + i * columns + j, total, (i < rows) & (j < columns))


@triton.jit
def chain(out, q, k, v, keys, SIZE: tl.constexpr):
    """(q k') v as attention computes it: one product's sums are the next one's A, and the total is scaled."""
    square = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    queries, total = tl.load(q + square), tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, keys * SIZE, SIZE * SIZE):
        scores = tl.dot(queries, tl.load(k + start + square).T, input_precision="tf32")
        values = tl.load(v + start + square)
        total = tl.dot(scores.to(values.dtype), values, total * 0.5, input_precision="tf32")
    tl.store(out + square, total.to(queries.dtype))


def compiled(function, types: list[str], constants: dict, architecture: int, warps: int):
    """Triton's compiled kernel. Pointers and sizes must be multiples of 16."""
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = ASTSource(function, signature, constants, aligned)
    options = {"num_warps": warps, "num_stages": 3, "enable_fp_fusion": False}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        return triton.compile(source, GPUTarget("cuda", architecture, 32), options)
