"""Triton's pipelined matrix products give NumPy's results on the simulator, and fail when sabotaged."""

import functools
import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ..optional import require
from . import profile
from .harness import driver, refused, simulated

ROWS, COLUMNS, DEPTH = 80, 112, 176  # no multiples of the tile, so that copies fill with zeros
TILE = 64, 64, 32
MMA = {"fp32": "m16n8k8.row.col.f32.tf32.tf32.f32", "bf16": "m16n8k16.row.col.f32.bf16.bf16.f32"}
WGMMA = {"fp32": "k8.f32.tf32.tf32", "bf16": "k16.f32.bf16.bf16", "fp16": "k16.f32.f16.f16"}


@pytest.fixture(autouse=True)
def _triton():
    require("triton")


@functools.cache
def compiled(architecture, element, a_transposed, b_transposed, tile=TILE, negated=False):
    """With a warpgroup for each 64 rows of the tile."""
    from . import triton_product

    types = ["*fp32", f"*{element}", f"*{element}", "i32", "i32", "i32"]
    constants = {"A_TRANSPOSED": a_transposed, "B_TRANSPOSED": b_transposed, "NEGATED": negated}
    constants |= zip(["HEIGHT", "WIDTH", "SLICE"], tile, strict=True)
    return triton_product.compiled(triton_product.product, types, constants, architecture, tile[0] // 16)


def run(kernel, arguments, grid=(1, 1), removed=None):
    ptx, details = kernel.asm["ptx"], kernel.metadata
    ptx = re.sub(removed, "", ptx) if removed else ptx
    # Triton's swizzles rely on an alignment that a GPU gives and that Triton does not ask for.
    ptx = ptx.replace(".shared .align 16", ".shared .align 1024") if "wgmma" in ptx else ptx
    function = driver().module_from_buffer(ptx.encode()).get_function(details.name)
    function.set_attribute(driver().function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, details.shared)
    scratch = [np.uintp(0)] * (len(re.findall(r"\.param \.", ptx)) - len(arguments))  # Triton's own, unused
    function(*arguments, *scratch, block=(32 * details.num_warps, 1, 1), grid=grid, shared=details.shared)


def multiplied(kernel, a, b, tile=TILE, removed=None):
    out = np.zeros((ROWS, COLUMNS), "float32")
    arguments = [driver().InOut(out), driver().In(a), driver().In(b), *np.int32([ROWS, COLUMNS, DEPTH])]
    run(kernel, arguments, (-(-ROWS // tile[0]), -(-COLUMNS // tile[1])), removed)
    return out


def operand(rng, shape, element, transposed):
    """What the kernel gets, and the values that the tensor cores should see in it."""
    bits = rng.normal(size=shape).astype("float32").view("uint32")
    if element == "fp16":
        stored = seen = bits.view("float32").astype("float16")
    elif element == "bf16":
        stored, seen = (bits >> 16).astype("uint16"), (bits & 0xFFFF0000).view("float32")
    else:
        stored, seen = bits, (bits & 0xFFFFE000).view("float32")
    return (stored.T if transposed else stored).copy(), seen.astype("float64")


@pytest.mark.parametrize("b_transposed", [False, True])
@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("element", MMA)
@simulated
def test_triton_s_product_agrees_with_numpy(element, a_transposed, b_transposed):
    kernel = compiled(80, element, a_transposed, b_transposed)
    ptx = kernel.asm["ptx"]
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
        assert_allclose(multiplied(kernel, a, b), left @ right, rtol=0, atol=2e-5, equal_nan=False)
    counts = kernels["product"]
    assert counts.main_loop.mma == 128 * 128 * 192 // (16 * 8 * (8 if element == "fp32" else 16))
    assert counts.load_bytes_used == counts.load_bytes_fetched == 2 * (a.nbytes + b.nbytes)
    if element == "bf16" or (b_transposed and not a_transposed):  # all by ldmatrix, which Triton swizzles for
        assert counts.main_loop.shared_requests > counts.main_loop.bank_conflicts == 0


def hopper_cases():
    """Each format, way round and tile. Between them, those outside the sweep have every layout."""
    narrowest, narrow, middle, wide = (64, 8, 16), (64, 16, 16), (64, 32, 32), (128, 256, 64)
    usual = [
        ("bf16", False, False, narrowest, False),
        ("fp16", True, False, narrow, False),
        ("bf16", False, False, middle, False),
        ("fp16", False, True, wide, False),
        ("fp32", True, False, narrow, False),
        ("bf16", True, False, TILE, True),
        ("fp32", False, True, TILE, True),
    ]
    tilings = [(narrowest, False), (narrow, False), (middle, False), ((128, 128, 64), False), (TILE, True)]
    for element, a_transposed, b_transposed, tiling in itertools.product(
        WGMMA, *[[False, True]] * 2, tilings
    ):
        if (case := (element, a_transposed, b_transposed, *tiling)) not in usual:
            yield pytest.param(*case, marks=pytest.mark.sweep)
    yield from usual


@pytest.mark.parametrize(("element", "a_transposed", "b_transposed", "tile", "negated"), list(hopper_cases()))
@simulated
def test_triton_s_wgmma_product_agrees_with_numpy(element, a_transposed, b_transposed, tile, negated):
    kernel = compiled(90, element, a_transposed, b_transposed, tile, negated)
    (a_operand, *_) = re.findall(
        rf"wgmma.mma_async\S+m64n{tile[1]}{WGMMA[element]} {{.*?}}, (.)", kernel.asm["ptx"]
    )
    assert (a_operand == "{") == negated  # A is in registers
    # A swizzle is as wide as the tile's contiguous axis, which for tf32 is always the summed one.
    size = 4 if element == "fp32" else 2
    a_row = size * tile[0 if a_transposed and size == 2 else 2]
    b_row = size * tile[2 if b_transposed or size == 4 else 1]
    swizzles = {int(width) for width in re.findall(r"swizzlingByteWidth = (\d+)", kernel.asm["ttgir"])}
    assert swizzles >= {min(row, 128) if row > 16 else 0 for row in ([b_row] if negated else [a_row, b_row])}

    rng = np.random.default_rng(0)
    a, left = operand(rng, (ROWS, DEPTH), element, a_transposed)
    b, right = operand(rng, (DEPTH, COLUMNS), element, b_transposed)
    with profile() as kernels:
        assert_allclose(multiplied(kernel, a, b, tile), left @ right, rtol=0, atol=2e-5, equal_nan=False)
    counts = kernels["product"]
    padded = np.prod(-(-np.array([ROWS, COLUMNS, DEPTH]) // tile) * tile)
    assert counts.main_loop.mma == padded // (16 * tile[1] * 32 // size)
    assert (counts.bytes_read, counts.bytes_written) == (a.nbytes + b.nbytes, 4 * ROWS * COLUMNS)


@pytest.mark.parametrize("element", ["fp16", pytest.param("fp32", marks=pytest.mark.sweep)])
@simulated
def test_triton_s_chained_products_agree_with_numpy(element):
    from . import triton_product

    kernel = triton_product.compiled(triton_product.chain, [f"*{element}"] * 4 + ["i32"], {"SIZE": 64}, 90, 4)
    assert WGMMA[element] in kernel.asm["ptx"]
    rng, dtype = np.random.default_rng(0), element.replace("fp", "float")
    q, k, v = (rng.integers(-1, 2, shape).astype(dtype) for shape in [(64, 64), (5, 64, 64), (5, 64, 64)])
    out = np.zeros_like(q)
    run(kernel, [driver().InOut(out), *map(driver().In, (q, k, v)), np.int32(5 * 64)])
    exact = sum(0.5 ** (4 - i) * q.astype("float64") @ k[i].T @ v[i] for i in range(5))
    assert_array_equal(out, exact.astype(dtype))


@pytest.mark.parametrize(
    ("architecture", "removed", "message"),
    [
        (80, r"cp\.async\.wait_group\s+\d+;", "has not waited"),
        (80, r"bar\.sync\s+0;", "has not waited|race"),
        (90, r"cp\.async\.wait_group\s+\d+;", "has not waited"),
        (90, r"bar\.sync\s+0;", "race"),
        (90, r"fence\.proxy\S+;", "no fence.proxy.async"),
        (90, r"wgmma\.fence\S+;", "no wgmma.fence"),
        (90, r"wgmma\.commit_group\S+;", "reads this shared memory"),
        (90, r"wgmma\.wait_group\S+ 1;", "reads this shared memory"),
        (90, r"wgmma\.wait_group\S+ 0;", "no wgmma.wait_group"),
    ],
)
@simulated
def test_triton_s_product_faults_without_its_waits_fences_or_barriers(architecture, removed, message):
    a, b = np.zeros((ROWS, DEPTH), "uint16"), np.zeros((DEPTH, COLUMNS), "uint16")
    with refused("product", f"({message})"):
        multiplied(compiled(architecture, "bf16", False, False), a, b, removed=removed)
