"""wgmma: what it computes from each layout, the modules that may hold it, and faults planted in its use."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from . import profile
from .harness import RUN, driver, image, launch, refused, simulated
from .test_driver import outside

FILE = "warpgroups.cu"
THREAD = np.arange(128)
ROW, MEMBER = THREAD // 32 * 16 + THREAD % 32 // 4, THREAD % 4
MODES = {16: 0, 32: 3, 64: 2, 128: 1}  # by the bytes in a row of the swizzle; 16 is none
A_START, B_START, SHARED_BYTES = 0, 16384, 49152
ONES = np.full(4, 0x3F80, "uint16")


def encoded(matrix, kind):
    values = np.ascontiguousarray(matrix, "float32")
    if kind == "bf16":
        return (values.view("uint32") >> 16).astype("uint16")
    return values.view("uint32") if kind == "tf32" else values.astype("float16").view("uint16")


def place(shared, start, matrix, width, mn_major):
    """Lay out an (M or N, K) matrix in the PTX manual's atoms of eight rows, and return its descriptor."""
    lines = np.ascontiguousarray(matrix.T if mn_major else matrix).view("uint8")
    chunks = lines.reshape(len(lines), -1, 16)
    per_row = width // 16
    down = 2 * 8 * width  # from an atom to the next eight rows: not the least, so that a mix-up shows
    across = down * len(lines) // 8 + 8 * width
    for row, column in np.ndindex(chunks.shape[:2]):
        swizzled = column % per_row ^ row % 8 * per_row // 8
        at = start + row // 8 * down + column // per_row * across + row % 8 * width + swizzled * 16
        shared[at : at + 16] = chunks[row, column]
    leading, stride = (down, across) if mn_major and width == 16 else (across, down)
    base_offset = start >> 7 & 7
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | base_offset << 49 | MODES[width] << 62


def module(instruction, sums, target="sm_90a"):
    """A kernel that fills shared memory, d and a from its arguments, runs the instruction, and stores d."""
    loads = "".join(f"ld.global.b32 d{i}, [d_at+{512 * i}];" for i in range(sums))
    loads += "".join(f"ld.global.b32 a{i}, [a_at+{512 * i}];" for i in range(4))
    stores = "".join(f"st.global.b32 [d_at+{512 * i}], d{i};" for i in range(sums))
    return f"""
.version 8.0
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 tiles[];
.entry product(.param .u64 d_in, .param .u64 a_in, .param .u64 tiles_in,
               .param .u64 a_layout, .param .u64 b_layout, .param .u32 adding) {{
  .reg .b32 d<{sums}>, a<4>, t;
  .reg .b64 d_at, a_at, from, offset, base, to, word, a_desc, b_desc;
  .reg .pred more, adds;
  mov.u32 t, %tid.x; mul.wide.u32 offset, t, 4; mov.u64 base, tiles;
  ld.param.u64 d_at, [d_in]; add.u64 d_at, d_at, offset;
  ld.param.u64 a_at, [a_in]; add.u64 a_at, a_at, offset;
  mul.wide.u32 offset, t, 8;
fill:
  ld.param.u64 from, [tiles_in]; add.u64 from, from, offset; add.u64 to, base, offset;
  ld.global.b64 word, [from]; st.shared.b64 [to], word;
  add.u64 offset, offset, 1024; setp.lt.u64 more, offset, {SHARED_BYTES}; @more bra fill;
  fence.proxy.async; bar.sync 0;
  shr.u64 base, base, 4;
  ld.param.u64 a_desc, [a_layout]; add.u64 a_desc, a_desc, base;
  ld.param.u64 b_desc, [b_layout]; add.u64 b_desc, b_desc, base;
  ld.param.u32 t, [adding]; setp.ne.u32 adds, t, 0;
  {loads}
  wgmma.fence.sync.aligned; {instruction}; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
  {stores}
  ret;
}}
""".encode()


def run(ptx, sums, fragments, shared, descriptors=(0, 0), adds=True, threads=128):
    cuda = driver()
    arguments = cuda.InOut(sums), cuda.In(fragments), cuda.In(shared), *np.uint64(descriptors), np.int32(adds)
    product = cuda.module_from_buffer(ptx).get_function("product")
    product(*arguments, block=(threads, 1, 1), shared=SHARED_BYTES)


def wgmma(kind, a, b, c, a_layout=(128, False), b_layout=(128, False), signs=(1, 1), adds=True, shift=0):
    """A layout is the swizzle's width and whether the matrix is MN-major. None puts A in registers."""
    depth, columns = b.shape
    shared, left = np.full(SHARED_BYTES, 0xFF, "uint8"), encoded(a, kind)
    words = left.view("uint32")
    fragments = np.array([words[ROW + 8 * (i % 2), MEMBER + 4 * (i // 2)] for i in range(4)])
    descriptors = (
        place(shared, A_START + shift, left, *a_layout) if a_layout else 0,
        place(shared, B_START + shift, encoded(b.T, kind), *b_layout),
    )
    in_c = [(ROW + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * MEMBER + i % 2) for i in range(columns // 2)]
    sums = np.array([c[at] for at in in_c], "float32")
    flags = [] if kind == "tf32" else [int(layout[1]) for layout in (a_layout, b_layout) if layout]
    operands = [
        "{" + ", ".join(f"d{i}" for i in range(len(sums))) + "}",
        "a_desc" if a_layout else "{a0, a1, a2, a3}",
        *map(str, ["b_desc", "adds", *signs, *flags]),
    ]
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind}"
    run(module(f"{name} {', '.join(operands)}", len(sums)), sums, fragments, shared, descriptors, adds)
    result = np.empty((64, columns))
    for at, values in zip(in_c, sums, strict=True):
        result[at] = values
    return result


def operands(kind, columns):
    """Numbers whose products and sums are exact."""
    rng, depth = np.random.default_rng(0), 8 if kind == "tf32" else 16
    return [rng.integers(-255, 256, shape) / 8 for shape in [(64, depth), (depth, columns), (64, columns)]]


@pytest.mark.parametrize("width", MODES)
@pytest.mark.parametrize("kind", ["tf32", "bf16", "f16"])
@simulated
def test_wgmma_multiplies_and_adds_from_every_layout(kind, width):
    a, b, c = operands(kind, 88)
    layouts = [(width, False)] if kind == "tf32" else [(width, False), (width, True)]
    for a_layout in [None, *layouts]:
        for b_layout in layouts:
            assert_array_equal(wgmma(kind, a, b, c, a_layout, b_layout), a @ b + c)


@simulated
def test_wgmma_takes_every_multiple_of_8_columns():
    for columns in range(8, 257, 8):
        a, b, c = operands("bf16", columns)
        assert_array_equal(wgmma("bf16", a, b, c, b_layout=(32, columns % 16 == 8)), a @ b + c)


@pytest.mark.parametrize("width", [32, 64, 128])
@simulated
def test_the_base_offset_moves_the_start_of_the_swizzle(width):
    a, b, c = operands("f16", 64)
    assert_array_equal(wgmma("f16", a, b, c, (width, False), (width, True), shift=3 * 128), a @ b + c)


@simulated
def test_wgmma_negates_its_operands_and_drops_the_old_sums_when_told_to():
    a, b, c = operands("bf16", 16)
    for signs in [(-1, 1), (1, -1), (-1, -1)]:
        assert_array_equal(wgmma("bf16", a, b, c, signs=signs), signs[0] * signs[1] * a @ b + c)
    assert_array_equal(wgmma("bf16", a, b, c * np.nan, adds=False), a @ b)


@pytest.mark.parametrize("a_layout", [None, (128, False)])
@simulated
def test_wgmma_drops_the_low_13_bits_of_tf32_operands_and_none_of_the_sum(a_layout):
    a, c = np.full((64, 8), 1 + 2.0**-9 - 2.0**-23), np.full((64, 8), 2.0**-23)
    assert_array_equal(wgmma("tf32", a, np.eye(8) * a[0, 0], c, a_layout), (1 + 2.0**-10) ** 2 + c)


def run_on_zeros(instruction, target="sm_90a", threads=128):
    sums, fragments = np.zeros((2, 4, 128), "uint32")
    run(module(instruction, 4, target), sums, fragments, np.zeros(SHARED_BYTES, "uint8"), threads=threads)


@pytest.mark.parametrize(
    "form",
    [
        "m64n16k16.f32.f16.f16 D, a_desc, b_desc, adds, 1, 1, 0, 0",
        "m64n8k8.f32.f16.f16 D, a_desc, b_desc, adds, 1, 1, 0, 0",
        "m64n8k16.f32.f16.bf16 D, a_desc, b_desc, adds, 1, 1, 0, 0",
        "m64n8k16.f32.f16.f16 D, a_desc, b_desc, adds, 2, 1, 0, 0",
        "m64n8k16.f32.f16.f16 D, {a0, a1, a2, a3}, b_desc, adds, 1, 1, 0, 0",
        "m64n8k8.f32.tf32.tf32 D, a_desc, b_desc, adds, 1, 1, 0, 1",
    ],
)
@simulated
def test_a_malformed_wgmma_is_refused(form):
    with refused("product", "unknown instruction"):
        run_on_zeros("wgmma.mma_async.sync.aligned." + form.replace("D", "{d0, d1, d2, d3}"))


@simulated
def test_wgmma_needs_its_own_target_and_a_whole_warpgroup():
    with refused("product", "wgmma needs `.target sm_90a`"):
        run_on_zeros("wgmma.fence.sync.aligned", target="sm_90")
    with refused("product", "all 128 threads .* the block has only 96"):
        run_on_zeros("wgmma.fence.sync.aligned", threads=96)


def load_on_sm_89():
    driver().init()
    context = driver().Device(0).make_context()
    with pytest.raises(driver().Error, match="for sm_90a, and this device is sm_89"):
        driver().module_from_buffer(module("ret", 4))
    with pytest.raises(driver().Error, match="no uncompressed PTX for sm_89"):
        driver().module_from_buffer(image(FILE))
    context.pop()


@pytest.mark.sweep
@pytest.mark.needs_nvcc
def test_code_for_sm_90a_loads_on_no_other_device():
    program = f"import {__name__} as tests; tests.load_on_sm_89()"
    done = outside(RUN, sys.executable, "-c", program, GPUSIM_ARCHITECTURE="89")
    assert done.returncode == 0, done.stderr


@simulated
def test_a_pipelined_loop_runs_and_is_the_profile_s_main_loop():
    out = np.zeros(256, "float32")
    with profile() as kernels:
        launch(FILE, "pipelined", out, ONES, 7, block=256, grid=2, shared=1024 + 3 * 2048)
    assert_array_equal(out, 7 * 16)
    assert kernels["pipelined"].mma == kernels["pipelined"].main_loop.mma == 2 * 8 * 7


ABSENT = r"all 128 threads of the warpgroup must take part, and thread \({}, 0, 0\) does not arrive"
ACCUMULATING = "no wgmma.wait_group has covered the wgmma that accumulates in this register, in `{}"
TOUCHED = "an accumulator was touched with no wgmma.fence since"
BEING_READ = "a wgmma of warpgroup {} reads this shared memory, with no wgmma.wait_group {}since, in `{}"
UNFENCED = r"thread \({}, 0, 0\) wrote this shared memory with no fence.proxy.async since"
PLANTED = {  # the sum that the twin makes, and the fault
    "warp_skips_product": (16, ABSENT.format(192)),
    "lane_skips_fence": (16, ABSENT.format(r"\d+")),
    "warp_skips_wait": (16, ABSENT.format(0)),
    "descriptors_differ": (16, r"thread \(32, 0, 0\): a matrix descriptor differs within the warpgroup"),
    "no_first_fence": (16, "no wgmma.fence before the first wgmma"),
    "sum_read_before_wait": (16, ACCUMULATING.format("st.global")),
    "copy_of_sum_read_before_wait": (16, ACCUMULATING.format("neg")),
    "sum_zeroed_before_wait": (16, ACCUMULATING.format("mov")),
    "no_commit": (16, ACCUMULATING.format("st.global")),
    "wait_leaves_latest_group": (16, ACCUMULATING.format("neg")),
    "other_shape_before_wait": (32, ACCUMULATING.format("wgmma.*m64n16")),
    "other_shape_without_fence": (32, TOUCHED),
    "sum_written_after_fence": (16, TOUCHED),
    "sum_read_after_fence": (32, TOUCHED),
    "a_written_after_fence": (16, "a register of A was written with no wgmma.fence since"),
    "a_written_before_wait": (16, "the wgmma that reads A from this register, in `or"),
    "store_before_wait": (16, BEING_READ.format(0, "", "st.shared")),
    "copy_before_wait": (16, BEING_READ.format(0, "", "cp.async")),
    "store_without_barrier": (16, BEING_READ.format(1, "and then __syncthreads ", "st.shared")),
    "barrier_before_wait": (16, BEING_READ.format(1, "and then __syncthreads ", "st.shared")),
    "product_before_barrier": (16, "read of A .* race with thread .* which wrote it"),
    "product_before_copy_is_done": (16, "read of A .* has not waited for its cp.async"),
    "own_rows_without_syncwarp": (16, r"thread \(32, 0, 0\): read of A .* which wrote it with no __syncwarp"),
    "no_proxy_fence_after_store": (16, UNFENCED.format(0)),
    "no_proxy_fence_after_copy": (16, UNFENCED.format(0)),
    "proxy_fence_before_copy_is_done": (16, UNFENCED.format(0)),
    "one_writer_skips_proxy_fence": (16, UNFENCED.format(201)),
    "one_proxy_fence_without_second_barrier": (16, UNFENCED.format(0)),
    "proxy_fence_for_global_memory": (16, UNFENCED.format(0)),
    "descriptor_past_end": (16, "read of B .* out of bounds, at offset 2048 of .* which has 2048 bytes"),
}


@pytest.mark.parametrize("name", PLANTED)
@simulated
def test_planted_fault_is_caught_and_its_twin_passes(name):
    out, (total, message) = np.zeros(256, "float32"), PLANTED[name]
    launch(FILE, name, out, ONES, 0, block=256, grid=2)
    assert_array_equal(out, total)
    with refused(name, message):
        launch(FILE, name, out, ONES, 1, block=256)
