"""mma, ldmatrix, stmatrix, cp.async and their conversions: what they compute, and faults planted in them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from .harness import driver, kernel, launch, refused, simulated

FILE = "matrices.cu"
GROUP, MEMBER = np.divmod(np.arange(32), 4)  # the PTX manual's groupID and threadID_in_group
SHAPES = [("tf32", 4), ("tf32", 8), ("bf16", 8), ("bf16", 16), ("f16", 8), ("f16", 16)]


def registers(matrix, kind, places):
    """Four registers of 32 lanes. `places` has the row and column of each lane's elements, in order."""
    values = np.array([matrix[place] for place in places], "float32")
    words = values.view("uint32")
    if kind != "tf32":
        halves = words >> 16 if kind == "bf16" else values.astype("float16").view("uint16").astype("uint32")
        words = halves[0::2] | halves[1::2] << 16
    return np.resize(words, (4, 32))


def mma(kind, a, b, c):
    depth = len(b)
    if kind == "tf32":
        in_a = [(GROUP + 8 * (i % 2), MEMBER + 4 * (i // 2)) for i in range(depth // 2)]
        in_b = [(MEMBER + 4 * i, GROUP) for i in range(depth // 4)]
    else:
        in_a = [(GROUP + 8 * (i // 2 % 2), 2 * MEMBER + i % 2 + 8 * (i // 4)) for i in range(depth // 2)]
        in_b = [(2 * MEMBER + i % 2 + 8 * (i // 2), GROUP) for i in range(depth // 4)]
    in_c = [(GROUP + 8 * (i // 2), 2 * MEMBER + i % 2) for i in range(4)]
    sums = np.array([c[place] for place in in_c], "float32")
    launch(FILE, f"mma_{kind}_{depth}", sums, registers(a, kind, in_a), registers(b, kind, in_b))
    result = np.empty((16, 8))
    for place, values in zip(in_c, sums, strict=True):
        result[place] = values
    return result


@pytest.mark.parametrize(("kind", "depth"), SHAPES)
@simulated
def test_mma_multiplies_and_adds(kind, depth):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-255, 256, shape) / 8 for shape in [(16, depth), (depth, 8), (16, 8)])
    assert_array_equal(mma(kind, a, b, c), a @ b + c)


@pytest.mark.parametrize(("kind", "depth"), SHAPES)
@simulated
def test_mma_keeps_infinities_nans_and_the_ends_of_float16(kind, depth):
    a, b = np.zeros((16, depth)), np.ones((depth, 8))
    a[:6, -1] = np.inf, -np.inf, np.nan, 2.0**-24, -(2.0**-15), 65280
    assert_array_equal(mma(kind, a, b, np.zeros((16, 8))), a[:, -1:].repeat(8, axis=1))


@simulated
def test_mma_drops_the_low_13_bits_of_tf32_operands_and_none_of_the_sum():
    a, c = np.full((16, 8), 1 + 2.0**-9 - 2.0**-23), np.full((16, 8), 2.0**-23)
    assert_array_equal(mma("tf32", a, np.eye(8) * a[0, 0], c), (1 + 2.0**-10) ** 2 + c)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
@simulated
def test_ldmatrix_deals_out_the_rows_that_its_first_lanes_name(count, transposed):
    rows, out = np.arange(256, dtype="uint16").reshape(32, 8), np.zeros((4, 32, 2), "uint16")
    chosen = np.random.default_rng(0).permutation(32).astype("int32")
    chosen[8 * count :] = 10**6
    launch(FILE, f"ldmatrix_{count}" + "_trans" * transposed, out, rows, chosen)
    for i, matrix in enumerate(rows[chosen[: 8 * count]].reshape(count, 8, 8)):
        for half in range(2):
            assert_array_equal(
                out[i, :, half], (matrix.T if transposed else matrix)[GROUP, 2 * MEMBER + half]
            )
    assert not out[count:].any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
@simulated
def test_stmatrix_fills_the_rows_that_its_first_lanes_name(count, transposed):
    matrices = np.arange(1, 257, dtype="uint16").reshape(4, 8, 8)
    held = np.stack([matrices[:, GROUP, 2 * MEMBER + half] for half in range(2)], axis=-1).copy()
    chosen = np.random.default_rng(0).permutation(32).astype("int32")
    chosen[8 * count :] = 10**6
    rows, expected = np.zeros((2, 32, 8), "uint16")
    expected[chosen[: 8 * count]] = np.vstack([m.T if transposed else m for m in matrices[:count]])
    launch(FILE, f"stmatrix_{count}" + "_trans" * transposed, rows, held, chosen)
    assert_array_equal(rows, expected)


def rounded(values, bits, to_integer):
    """With so many significant bits, and the range of float32."""
    unit = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - bits)
    return (to_integer(values / unit) * unit).astype("float32")


@simulated
def test_ties_round_to_even_but_with_rna_away_from_zero():
    bits = np.random.default_rng(0).integers(0, 2**32, 1024, "uint32")
    bits[:200] = bits[:200] >> 13 << 13 | 0x1000
    bits[200:400] = bits[200:400] >> 16 << 16 | 0x8000
    bits[-8:] = 0, 0x80000000, 0x7F800000, 0xFF800000, 0x7F7FFFFF, 0x7FFFFFFF, 0x7F800001, 0x00018000
    values, out = bits.view("float32"), np.zeros((1024, 4), "uint32")
    launch(FILE, "narrowed", out, values, block=128, grid=8)
    tf32, single, pair, even = out.T
    assert_array_equal(even.view("float32"), rounded(values, 11, np.rint))
    assert_array_equal(tf32.view("float32"), rounded(values, 11, lambda x: np.trunc(x + np.copysign(0.5, x))))
    assert_array_equal((single << 16).view("float32"), rounded(values, 8, np.rint))
    assert_array_equal(pair, single << 16 | single[np.arange(1024) ^ 1])


@pytest.mark.parametrize("form", ["4", "8", "16", "sized_4", "sized_8", "sized_16", "ignoring_16"])
@simulated
def test_cp_async_copies_what_it_is_told_to_and_fills_the_rest_with_zeros(form):
    kind, _, width = form.rpartition("_")
    width, lanes = int(width), np.arange(32, dtype="int32")
    sizes = {"": 0 * lanes + width, "sized": lanes % (width + 1), "ignoring": lanes % 2 * width}[kind]
    offsets = np.where(sizes, 16 * lanes[::-1], 2**40 + 1 + lanes.astype("int64"))
    source = np.random.default_rng(0).integers(1, 255, 512, "uint8")[: offsets[sizes > 0].max() + 16]
    out, expected = np.zeros((32, 16), "uint8"), np.full((32, 16), 255, "uint8")
    expected[:, :width] = 0
    for row, offset, size in zip(expected, offsets, sizes, strict=True):
        row[:size] = source[offset : offset + size]
    launch(FILE, f"copy_{form}", out, source, offsets, sizes)
    assert_array_equal(out, expected)


@simulated
def test_all_of_the_shared_memory_that_a_kernel_opts_in_to_works():
    limit = driver().Device(0).get_attribute(driver().device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    far_end, data = kernel(FILE, "far_end"), np.arange(64, dtype="int32")
    far_end.set_attribute(driver().function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
    far_end(driver().InOut(data), np.int32(limit // 4), block=(64, 1, 1), shared=limit)
    assert_array_equal(data, np.arange(64)[::-1])
    with refused("far_end", "out of bounds"):
        far_end(driver().InOut(data), np.int32(limit // 4 + 1), block=(64, 1, 1), shared=limit)


@simulated
def test_a_copy_that_one_block_never_waits_for_does_not_trouble_the_next():
    data = np.arange(32, dtype="int32")
    launch(FILE, "leaves_a_copy_behind", data, grid=2)
    assert_array_equal(data, np.arange(32))


NO_WAIT = "has not waited for its cp.async"
PLANTED = {
    "skipped_mma": r"thread \(63, 0, 0\): this thread does not arrive .* `mma",
    "mma_after_return": "all 32 lanes must take part, and lane 1 has returned",
    "skipped_ldmatrix": r"thread \(63, 0, 0\): this thread does not arrive .* `ldmatrix",
    "misaligned_ldmatrix": "read of 16 bytes .* misaligned",
    "ldmatrix_past_end": r"thread \(7, 0, 0\): read of 16 bytes .* out of bounds, at offset 512",
    "ldmatrix_before_barrier": "race with thread .* which wrote it .* `ldmatrix",
    "write_after_ldmatrix": r"race with thread \(7, 0, 0\), which read it with no __syncthreads",
    "missing_wait": f"read of 4 bytes .* {NO_WAIT}",
    "ldmatrix_before_wait": rf"thread \(40, 0, 0\) {NO_WAIT} .* `ldmatrix",
    "missing_commit": NO_WAIT,
    "wait_leaves_latest_group": NO_WAIT,
    "one_thread_commits_less": rf"thread \(63, 0, 0\) {NO_WAIT}",
    "barrier_before_wait": r"thread \(32, 0, 0\): read .* which wrote it with no __syncthreads",
    "wait_without_syncwarp": "which wrote it with no __syncwarp",
    "copy_over_read": "which read it with no __syncthreads .* `cp.async",
    "copy_over_copy": f"write of 4 bytes .* {NO_WAIT}",
    "copy_from_past_end": "read of 1 bytes .* offset 256 of an allocation of 256 bytes",
    "copy_to_past_end": "write of 4 bytes .* shared memory out of bounds",
    "copy_from_misaligned": "read of 16 bytes .* misaligned",
    "copy_to_misaligned": "write of 16 bytes .* misaligned",
    "copy_of_too_much": "read of 9 bytes .* more than the copy's 8 bytes",
}


@pytest.mark.parametrize("name", PLANTED)
@simulated
def test_planted_fault_is_caught_and_its_twin_passes(name):
    data = np.arange(64, dtype="int32")
    launch(FILE, name, data, 0, block=64)
    with refused(name, PLANTED[name]):
        launch(FILE, name, data, 1, block=64)
