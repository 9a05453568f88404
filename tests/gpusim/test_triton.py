"""Triton's pipelined matrix product gives NumPy's result on the simulator, and fails if it is sabotaged."""

import functools
import os
import re
import tempfile
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ..optional import require
from . import profile
from .harness import driver, refused, simulated

ROWS, COLUMNS, DEPTH = 80, 112, 176  # no multiples of the tile, so that copies fill with zeros
MMA = {"fp32": "m16n8k8.row.col.f32.tf32.tf32.f32", "bf16": "m16n8k16.row.col.f32.bf16.bf16.f32"}


@pytest.fixture(autouse=True)
def _triton():
    require("triton")


@functools.cache
def compiled(element, a_transposed, b_transposed):
    from . import triton_product

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        return triton_product.compiled(element, a_transposed, b_transposed)


def multiplied(ptx, shared, a, b):
    from .triton_product import TILE, WARPS

    out, product = np.zeros((ROWS, COLUMNS), "float32"), driver().module_from_buffer(ptx.encode())
    arguments = [driver().InOut(out), driver().In(a), driver().In(b), *np.int32([ROWS, COLUMNS, DEPTH])]
    scratch = [np.uintp(0)] * (len(re.findall(r"\.param \.", ptx)) - len(arguments))  # Triton's own, unused
    grid = -(-ROWS // TILE), -(-COLUMNS // TILE)
    product.get_function("product")(*arguments, *scratch, block=(32 * WARPS, 1, 1), grid=grid, shared=shared)
    return out


def operand(rng, shape, element, transposed):
    """What the kernel gets, and the values that the tensor cores should see in it."""
    bits = rng.normal(size=shape).astype("float32").view("uint32")
    stored, kept = (bits, 0xFFFFE000) if element == "fp32" else ((bits >> 16).astype("uint16"), 0xFFFF0000)
    return (stored.T if transposed else stored).copy(), (bits & kept).view("float32").astype("float64")


@pytest.mark.parametrize("b_transposed", [False, True])
@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("element", MMA)
@simulated
def test_triton_s_product_agrees_with_numpy(element, a_transposed, b_transposed):
    ptx, shared = compiled(element, a_transposed, b_transposed)
    assert f"mma.sync.aligned.{MMA[element]}" in ptx
    assert "cp.async.cg.shared.global" in ptx
    assert re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)  # several stages are under way at once
    # An operand whose summed axis is not contiguous needs .trans, which can only move 16-bit numbers.
    forms = set(re.findall(r"ldmatrix\.sync\.aligned\.m8n8\.x\d(\.trans)?", ptx))
    assert "" in forms or (a_transposed and not b_transposed)
    assert (".trans" in forms) == (element == "bf16" and (a_transposed or not b_transposed))

    rng = np.random.default_rng(0)
    a, left = operand(rng, (ROWS, DEPTH), element, a_transposed)
    b, right = operand(rng, (DEPTH, COLUMNS), element, b_transposed)
    with profile() as kernels:
        assert_allclose(multiplied(ptx, shared, a, b), left @ right, rtol=0, atol=2e-5, equal_nan=False)
    counts = kernels["product"]
    assert counts.main_loop.mma == 128 * 128 * 192 // (16 * 8 * (8 if element == "fp32" else 16))
    assert counts.load_bytes_used == counts.load_bytes_fetched == 2 * (a.nbytes + b.nbytes)
    if element == "bf16" or (b_transposed and not a_transposed):  # all by ldmatrix, which Triton swizzles for
        assert counts.main_loop.shared_requests > counts.main_loop.bank_conflicts == 0


@pytest.mark.parametrize(
    ("removed", "message"),
    [(r"cp\.async\.wait_group\s+\d+;", "has not waited"), (r"bar\.sync\s+0;", "has not waited|race")],
)
@simulated
def test_triton_s_product_faults_without_its_waits_or_barriers(removed, message):
    ptx, shared = compiled("bf16", False, False)
    a, b = np.zeros((ROWS, DEPTH), "uint16"), np.zeros((DEPTH, COLUMNS), "uint16")
    with refused("product", f"({message})"):
        multiplied(re.sub(removed, "", ptx), shared, a, b)
