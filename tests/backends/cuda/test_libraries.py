"""The bindings to cuBLASLt and cuDNN, against the real headers and descriptors. No GPU is needed."""

import ctypes
import dataclasses
import gc
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from graphc.backends.cuda.libraries import (
    GemmDescriptor,
    Libraries,
    RoutineKey,
    catalogue,
    cublas_api,
    cudnn_api,
)
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.backends.cuda.libraries.cudnn_graphs import operation_graph
from graphc.graph.errors import DeviceError
from graphc.toolchain.c_compiler import find_compiler
from graphc.toolchain.cuda_compiler import find_nvcc
from tests import optional
from tests.backends.cuda import library_stand_in
from tests.backends.cuda import test_library_routines as on_a_gpu
from tests.backends.cuda.test_library_routines import stored
from tests.gpu_support import by_numpy, convolution
from tests.support import run_python

STREAM = 0x7000_0000_2000
KINDS = ["forward", "images", "weights"]
GEMM = GemmDescriptor(1, 3, 5, 7, (0, 7, 1), (0, 5, 1), "float32", "float32", tf32=False, bias=False)
HALVES = ["bfloat16", "float16"]
TYPES = [("float32", "float32"), *((half, result) for half in HALVES for result in (half, "float32"))]


@pytest.fixture
def wheels():
    if not all(binding.library and binding.copies[0].version for binding in (CUBLAS, CUDNN)):
        optional.lacking("the wheel of cuBLAS or cuDNN is missing; `graphc doctor` says which to install")


@pytest.fixture
def cublas(wheels, monkeypatch):
    yield (stand_in := library_stand_in.Cublas(CUBLAS, monkeypatch))
    if stand_in.errors:
        raise stand_in.errors[0]


@pytest.fixture
def cudnn(wheels, monkeypatch):
    yield (stand_in := library_stand_in.Cudnn(CUDNN, monkeypatch))
    if stand_in.errors:
        raise stand_in.errors[0]


def run(routine, left, right, shape, bias=None, stream=STREAM, dtype="float32"):
    """The result starts as NaN. The workspace is aligned as badly as is allowed, and has a fence round it."""
    result = torch.full(shape, np.nan, dtype=getattr(torch, dtype))
    arena = np.zeros(routine.workspace_bytes + 1024, "uint8")
    start = -arena.ctypes.data % 256 + 16
    left, right, bias = (0 if array is None else array.ctypes.data for array in (left, right, bias))
    routine(stream, left, right, result.data_ptr(), bias, arena.ctypes.data + start)
    assert not arena[:start].any() and not arena[start + routine.workspace_bytes :].any()
    return result.float().numpy()


def rounded(x, dtype):
    return torch.tensor(x).to(getattr(torch, dtype)).float().numpy()


def names(problem):
    return [routine.name for routine in Libraries().routines(problem)]


# The headers

PROBE = """
#include <cstddef>
#include <tuple>
#include <type_traits>
#include <cublasLt.h>
#include <cudnn.h>
template <class> struct Of;
template <class R, class... A> struct Of<R(A...)> {
  using result = R;
  template <int i> using argument = std::tuple_element_t<i, std::tuple<A...>>;
  static constexpr int count = sizeof...(A);
};
"""
STRUCTURES = {
    "cublasLtMatmulAlgo_t": cublas_api.Algorithm,
    "cublasLtMatmulHeuristicResult_t": cublas_api.HeuristicResult,
}


def matches(c, ctype):
    """A C++ condition: that the type `c` is laid out and passed as `ctype` is."""
    if ctype in (ctypes.c_void_p, ctypes.c_char_p):
        return f"std::is_pointer_v<{c}>"
    if issubclass(ctype, ctypes._Pointer):
        return f"std::is_pointer_v<{c}> && {matches(f'std::remove_pointer_t<{c}>', ctype._type_)}"
    if issubclass(ctype, ctypes.Structure | ctypes.Array):
        kind = f"std::is_aggregate_v<{c}>"
    elif ctype in (ctypes.c_float, ctypes.c_double):
        kind = f"std::is_floating_point_v<{c}>"
    else:
        kind = f"(std::is_integral_v<{c}> || std::is_enum_v<{c}>)"
    return f"{kind} && sizeof({c}) == {ctypes.sizeof(ctype)}"


def claims():
    for name, value in (vars(cublas_api) | vars(cudnn_api)).items():
        if isinstance(code := getattr(value, "code", value), int):
            yield f"{name} == {code}"
    for name, structure in STRUCTURES.items():
        yield matches(name, structure)
        for field, ctype in structure._fields_:
            yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
            yield matches(f"decltype({name}::{field})", ctype)
    for binding in CUBLAS, CUDNN:
        others = {
            binding.version_function: (),
            binding.cuda_function: (),
            binding.text_function: (ctypes.c_int,),
        }
        for name, arguments in (binding.prototypes | others).items():
            yield matches(f"Of<decltype({name})>::result", getattr(binding.library, name).restype)
            yield f"Of<decltype({name})>::count == {len(arguments)}"
            for i, ctype in enumerate(arguments):
                yield matches(f"Of<decltype({name})>::argument<{i}>", ctype)


@pytest.mark.needs_nvcc
def test_constants_structures_and_prototypes_agree_with_the_headers(wheels, tmp_path):
    false = "CUDNN_FMA_MATH == CUDNN_DEFAULT_MATH"  # shows that the probe can fail
    lines = [f'static_assert({claim}, "{claim}");' for claim in (*claims(), false)]
    (tmp_path / "probe.cpp").write_text(PROBE + "\n".join(lines))
    includes = [f"-I{library_stand_in.headers(binding)}" for binding in (CUBLAS, CUDNN)]
    command = [find_nvcc(), "-std=c++17", "-w", "-c", *includes, "probe.cpp"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    errors = [line for line in said.splitlines() if "error:" in line]
    assert len(errors) == 1 and false in errors[0], said


# Products


def operand(rng, shape, dtype, transposed, padding, shared):
    """Small integers, which halves hold exactly; their memory, with NaN in the gaps; and their strides."""
    batch, *matrix = shape
    outer, inner = matrix[::-1] if transposed else matrix
    memory = np.full((1 if shared else batch, outer + padding, inner + padding), np.nan, "float32")
    values = memory[:, :outer, :inner]
    values[...] = rng.integers(-9, 10, values.shape)
    values = np.broadcast_to(values.swapaxes(1, 2) if transposed else values, shape)
    strides = [
        step // 4 if n > 1 else int(rng.choice([0, 1, 99]))
        for n, step in zip(shape, values.strides, strict=True)
    ]
    return values, stored(memory, dtype), tuple(strides)


@pytest.mark.parametrize(("dtype", "result"), TYPES)
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("padding", [0, 3])
def test_products_match_numpy(cublas, rng, dtype, result, transposed, padding):
    sizes = itertools.product([1, 2], [1, 3], [1, 5], [1, 7])
    for (batch, rows, columns, depth), shared in itertools.product(sizes, ["", "left", "right"]):
        a, left, along_a = operand(rng, (batch, rows, depth), dtype, transposed[0], padding, shared == "left")
        b, right, along_b = operand(
            rng, (batch, depth, columns), dtype, transposed[1], padding, shared == "right"
        )
        gemm = GemmDescriptor(batch, rows, columns, depth, along_a, along_b, dtype, result, False, False)
        got = run(Libraries().routines(gemm)[0], left, right, (a @ b).shape, dtype=result)
        np.testing.assert_array_equal(got, rounded(a @ b, result))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bias", [False, True])
def test_each_product_routine_applies_its_own_call_s_bias_and_stream(cublas, rng, dtype, bias):
    a, left, along_a = operand(rng, (2, 3, 7), dtype, False, 0, False)
    b, right, along_b = operand(rng, (2, 7, 5), dtype, True, 1, False)
    routines = Libraries().routines(
        GemmDescriptor(2, 3, 5, 7, along_a, along_b, dtype, "float32", False, bias)
    )
    vectors = rng.integers(-50, 50, (3, 5)).astype("float32")
    for i, (routine, vector, stream) in enumerate(zip(routines, vectors, [STREAM, 0, 1], strict=True)):
        expected = a @ b + vector * bias
        result = run(routine, left, right, expected.shape, vector if bias else None, stream)
        np.testing.assert_array_equal(result, expected)
        assert (cublas.tile, cublas.stream) == (5 + i, stream)


@pytest.mark.parametrize(
    ("dtype", "tf32", "compute"),
    [("float32", False, "32F"), ("float32", True, "32F_FAST_TF32"), ("bfloat16", True, "32F")],
)
def test_products_use_tf32_only_where_allowed(cublas, dtype, tf32, compute):
    Libraries().routines(dataclasses.replace(GEMM, dtype=dtype, tf32=tf32))
    assert cublas.asked.compute_type == cublas.names[f"CUBLAS_COMPUTE_{compute}"]


def test_the_heuristic_is_told_the_layouts_and_the_limits(cublas):
    Libraries().routines(
        GemmDescriptor(2, 3, 5, 7, (2**33, 1, 4), (44, 6, 1), "bfloat16", "float32", False, True)
    )
    sizes = [(m.rows, m.cols, m.ld, m.batch_count, m.strided_batch_offset) for m in cublas.layouts]
    assert sizes == [(5, 7, 6, 2, 44), (3, 7, 4, 2, 2**33), (5, 3, 5, 2, 15), (5, 3, 5, 2, 15)]
    assert (cublas.asked.transa, cublas.asked.transb) == (0, 1)
    assert cublas.asked.bias_pointer % 32 == 16
    assert [getattr(cublas.preference, f"min_alignment_{m}_bytes") for m in "abcd"] == [8, 16, 4, 4]
    assert 0 < cublas.preference.max_workspace_bytes < 256 << 20
    assert not cublas.preference.reduction_scheme_mask & cublas.names["CUBLASLT_REDUCTION_SCHEME_INPLACE"]


@pytest.mark.parametrize("half", HALVES)
def test_a_half_result_is_summed_in_float32_and_takes_no_float32_bias(cublas, half):
    assert names(gemm := dataclasses.replace(GEMM, dtype=half, result_dtype=half))
    assert cublas.preference.reduction_scheme_mask == cublas.names["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]
    assert not names(dataclasses.replace(gemm, bias=True))


def tile(number):
    return f"cuBLASLt algo=0 tile={number} cluster=3"


def test_a_failed_choice_is_left_out_and_renames_no_other(cublas):
    cublas.choices[6] = cublas.names["CUBLAS_STATUS_NOT_SUPPORTED"], 0
    assert names(GEMM) == [tile(5), tile(7), tile(8)]


def test_a_product_s_routine_is_found_at_any_rank_or_else_replaced(cublas):
    assert Libraries().routine(RoutineKey(GEMM, tile(8))).name == tile(8)
    assert Libraries().routine(RoutineKey(GEMM, tile(9))).name == tile(5)
    assert Libraries().routine(RoutineKey(GEMM, tile(7)), workspace_bytes=4000).name == tile(5)
    assert Libraries().routine(RoutineKey(GEMM, "64x64x16 tiles in 3 stages")) is None


def test_a_program_s_product_runs_at_another_call_s_sizes(cublas, rng):
    a, left, along_a = operand(rng, (2, 9, 4), "float32", True, 3, False)
    b, right, along_b = operand(rng, (2, 4, 6), "float32", False, 2, False)
    key, result = RoutineKey(dataclasses.replace(GEMM, varies=True), tile(8)), np.zeros((2, 9, 6), "float32")
    external = Libraries().find(key, [0, 2, 9, 6, 4, *along_a, *along_b])
    external(STREAM, [left.ctypes.data, right.ctypes.data, result.ctypes.data, 0])
    np.testing.assert_array_equal(result, a @ b)
    assert cublas.tile == 8 and Libraries().find(key, [0, 2, 0, 6, 4, *along_a, *along_b]) is None


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 2**31},
        {"batch": 2**32 + 1},
        {"depth": 0},
        {"left": (0, 2**31, 1)},
        {"left": (0, 0, 1)},  # one row, repeated
        {"left": (0, 6, 1)},  # rows that overlap
        {"right": (0, 10, 2)},
        {"batch": 2, "right": (-35, 5, 1)},
    ],
    ids=str,
)
def test_a_product_that_cublas_cannot_address_has_no_routines(cublas, change):
    assert names(GEMM) and not names(dataclasses.replace(GEMM, **change))


# Convolutions

GEOMETRIES = [
    {"space": (11,), "window": (3,)},
    {"space": (12,), "window": (3,), "stride": (2,), "dilation": (3,), "padding": (1,), "groups": 2},
    {},
    {"space": (9, 12), "stride": (2, 3), "dilation": (1, 2), "padding": (2, 1), "groups": 2},
    {"padding": (0, 1), "post_padding": (2, 0), "stride": (2, 1)},
    {"channels": (4, 8), "groups": 4},
    {"channels": (1, 1), "batch": 1},
    {"space": (1, 1), "window": (1, 1)},
    {"space": (5, 6, 7), "window": (2, 3, 1)},
    {
        "space": (5, 8, 7),
        "window": (2, 3, 2),
        "stride": (1, 2, 3),
        "dilation": (2, 1, 3),
        "padding": (0, 1, 2),
        "groups": 2,
    },
]


def channels_last(tensor):
    return np.ascontiguousarray(np.moveaxis(tensor.detach().numpy(), 1, -1))


def integers(rng, shape):
    return torch.tensor(rng.integers(-4, 5, shape), dtype=torch.float32, requires_grad=True)


def convolve(conv, x, w, bias=None):
    sides = [n for pair in zip(conv.pre_padding[::-1], conv.post_padding[::-1], strict=True) for n in pair]
    function = getattr(torch, f"conv{len(conv.stride)}d")
    return function(torch.nn.functional.pad(x, sides), w, bias, conv.stride, 0, conv.dilation, conv.groups)


def assert_convolves(routine, conv, rng, stream=STREAM):
    x, w, g, bias = (integers(rng, shape) for shape in (conv.images, conv.filters, conv.maps, conv.maps[1]))
    (bias := bias.detach())[1:2] = np.nan
    (y := convolve(conv, x, w, bias if conv.bias else None)).backward(g)
    arrays = {"forward": (x, w, y), "images": (w, g, x.grad), "weights": (x, g, w.grad)}[conv.kind]
    left, right, expected = map(channels_last, arrays)
    left, right = (stored(each, conv.dtype) for each in (left, right))
    got = run(routine, left, right, expected.shape, bias.numpy(), stream, conv.result_dtype)
    np.testing.assert_array_equal(got, rounded(expected, conv.result_dtype))


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_convolutions_and_their_gradients_match_pytorch(cudnn, rng, dtype, kind, geometry):
    conv = convolution(kind, dtype=dtype, result_dtype=dtype, varies=True, **geometry)
    routine = Libraries().routines(conv)[-1]
    for stream in STREAM, 0:
        assert_convolves(routine, conv, rng, stream)
        assert cudnn.stream == stream


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_the_oracle_of_the_gpus_tests_matches_pytorch(rng, geometry):
    conv = convolution(**geometry)
    x, w, g = tensors = [integers(rng, shape) for shape in (conv.images, conv.filters, conv.maps)]
    (y := convolve(conv, x, w)).backward(g)
    ours = by_numpy(conv, *(tensor.detach().numpy() for tensor in tensors))
    for got, expected in zip(ours, (y.detach(), x.grad, w.grad), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("layer", on_a_gpu.LAYERS)
@pytest.mark.parametrize("kind", on_a_gpu.KINDS)
@pytest.mark.parametrize("form", list(on_a_gpu.FORMS)[:4])
def test_what_a_real_gpu_must_offer_is_what_cudnn_offers_for_an_h100(cudnn, rng, form, kind, layer):
    settings, is_ordinary = on_a_gpu.LAYERS[layer]
    conv, cases = on_a_gpu.convolution_case(rng, kind, form, varies=True, **settings)
    routines, ((left, right, bias), expected) = Libraries().routines(conv), cases[0]
    assert routines or not (is_ordinary and on_a_gpu.is_precompiled(conv))
    for routine in routines[:1]:
        got = run(routine, left, right, expected.shape, bias, dtype=conv.result_dtype)
        np.testing.assert_array_equal(got, rounded(expected, conv.result_dtype))


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize(("dtype", "result"), TYPES)
def test_cudnn_accepts_the_graphs_with_a_bias_or_float32_results(cudnn, dtype, result, geometry):
    for kind, bias in ("forward", True), *((kind, False) for kind in KINDS):
        conv = convolution(kind, dtype=dtype, result_dtype=result, bias=bias, **geometry)
        descriptor = operation_graph(conv, library_stand_in.HANDLE)
        graph = cudnn.live[descriptor.value]
        assert cudnn.read(graph, "OPERATIONGRAPH_ENGINE_GLOBAL_COUNT", "INT64", ctypes.c_int64, 1) > [0]


def layer(kind="forward", batch=2, **settings):
    return convolution(kind, (8, 8), (3, 3), (64, 64), batch, padding=(1, 1), **settings)


@pytest.mark.parametrize("tf32", [False, True])
def test_a_convolution_takes_its_bias_and_keeps_a_nan_in_it(cudnn, rng, tf32):
    conv = layer(bias=True, tf32=tf32)
    assert_convolves(Libraries().routines(conv)[0], conv, rng)


# cuDNN loads a kernel as it builds the plan, so this driver gives out handles. It does nothing else.
LOADER = """
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuLibraryGetKernel(long* kernel) { return *kernel = 64, 0; }
int cuLibraryLoadData(long* library) { return *library = 64, 0; }
"""
COMPILED = """
import numpy, pytest
from tests.backends.cuda.test_libraries import *
cudnn, catalogue._CHOICES = library_stand_in.Cudnn(CUDNN, pytest.MonkeyPatch()), 1
conv = layer({kind!r}, dtype="bfloat16", result_dtype={result!r}, bias={bias})
assert not names(dataclasses.replace(conv, varies=True)) and not cudnn.plans
(routine,) = (libraries := Libraries()).routines(conv)
assert_convolves(routine, conv, numpy.random.default_rng(0))
assert libraries.routine(RoutineKey(conv, routine.name)) is routine and not cudnn.errors
print(routine.name == Libraries().routine(RoutineKey(conv, routine.name)).name)
"""


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "result", "bias"),
    [
        ("forward", "bfloat16", True),
        ("forward", "float32", True),
        *((kind, "float32", False) for kind in KINDS),
    ],
)
def test_an_engine_that_compiles_its_kernel_serves_only_fixed_sizes(wheels, tmp_path, kind, result, bias):
    engines = Path(CUDNN.copies[0].path).with_name("libcudnn_engines_runtime_compiled.so.9").read_bytes()
    wanted = {name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", engines)}
    others = "".join(
        f"int {name}(void) {{ return {0 if re.match('cu(Library|Kernel|Func)', name) else 100}; }}\n"
        for name in wanted
        if f"{name}(" not in LOADER
    )
    command = [*find_compiler(), "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=LOADER + others, text=True, check=True)
    program = COMPILED.format(kind=kind, result=result, bias=bias)
    assert run_python("-c", program, environment={"LD_LIBRARY_PATH": str(tmp_path)}).stdout == "True\n"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tf32"), [("float32", False), ("float32", True), ("float16", False)])
def test_no_engine_is_offered_or_found_whose_notes_break_the_rules(
    cudnn, rng, monkeypatch, kind, dtype, tf32
):
    monkeypatch.setattr(catalogue, "_CHOICES", 1000)
    conv = layer(kind, dtype=dtype, result_dtype=dtype, tf32=tf32, varies=True)
    notes, engines = set(), {routine.name.split("_")[0]: routine for routine in Libraries().routines(conv)}
    for routine in engines.values():
        assert_convolves(routine, conv, rng)
        notes |= cudnn.notes
        if "TENSOR_CORE" in cudnn.notes:
            on_tensor_cores = routine.name
    assert engines and notes - {"STRICT_NAN_PROP"} == ({"TENSOR_CORE"} if tf32 or dtype in HALVES else set())
    if tf32:
        exact = dataclasses.replace(conv, tf32=False, varies=False)
        assert_convolves(Libraries().routine(RoutineKey(exact, on_tensor_cores)), exact, rng)
        assert "TENSOR_CORE" not in cudnn.notes


def test_an_engine_whose_workspace_is_too_large_is_left_out(cudnn, monkeypatch):
    first, *_ = Libraries().routines(layer("weights", tf32=True))
    monkeypatch.setattr(catalogue, "MAX_WORKSPACE_BYTES", first.workspace_bytes - 1)
    assert (others := names(layer("weights", tf32=True))) and first.name not in others


def sizes_of(conv, workspace_bytes=32 << 20):
    return [workspace_bytes, *conv.images, *conv.filters, *conv.maps, *conv.pre_padding, *conv.post_padding]


@pytest.mark.parametrize("kind", KINDS)
def test_a_name_gives_the_same_engine_and_knobs_afresh_and_at_other_sizes(cudnn, rng, kind):
    tuned = layer(kind, dtype="bfloat16", result_dtype="bfloat16", varies=True)
    other = convolution(kind, (5, 11), (3, 3), (64, 64), 3, padding=(0, 1), post_padding=(2, 1))
    resized = tuned.resized(sizes_of(other)[1:])
    assert resized == dataclasses.replace(other, dtype="bfloat16", result_dtype="bfloat16", varies=True)
    for name in names(tuned):
        routine = Libraries().routine(RoutineKey(resized, name))
        assert_convolves(routine, resized, rng)
        assert cudnn.config == routine.name == name


def test_an_engine_that_refuses_a_size_is_replaced(cudnn, rng):
    libraries, tuned = Libraries(), layer(tf32=True, varies=True)
    name = names(tuned)[0]
    engine = [int(re.search(r"\d+", name)[0])]
    cudnn.refuses = lambda d: d.given.get("ENGINE_GLOBAL_INDEX") == engine and cudnn.names["STATUS_BAD_PARAM"]
    other = layer(batch=3, tf32=True, varies=True)
    assert_convolves(libraries.routine(RoutineKey(other, name)), other, rng)
    assert cudnn.config.split("_")[0] != name.split("_")[0]
    cudnn.refuses = lambda d: cudnn.is_a(d, "OPERATIONGRAPH") and cudnn.names["STATUS_INTERNAL_ERROR"]
    assert libraries.find(RoutineKey(tuned, name), sizes_of(layer(batch=4))) is None


def test_a_replacement_stays_within_the_workspace_that_was_reserved(cudnn):
    first, *_ = Libraries().routines(conv := layer("weights", tf32=True, varies=True))
    other = Libraries().routine(RoutineKey(conv, first.name), first.workspace_bytes - 1)
    assert other.workspace_bytes < first.workspace_bytes


def test_a_plan_is_built_once_for_each_size_and_only_the_latest_are_kept(cudnn, monkeypatch):
    monkeypatch.setattr(catalogue, "_KEPT", 2)
    key, libraries = RoutineKey(conv := layer(tf32=True, varies=True), names(conv)[0]), Libraries()
    for batch, built in (3, 1), (4, 1), (3, 0), (5, 1), (3, 0), (4, 1):
        cudnn.plans = 0
        assert libraries.find(key, sizes_of(layer(batch=batch))) and cudnn.plans == built


@pytest.mark.parametrize(
    "change",
    [
        {"batch": 2**24},
        {"batch": 0},
        {"stride": (2**32 + 1, 1)},
        {"stride": (2**30, 1), "padding": (2**30, 0)},
        {"padding": (-1, 0)},
        {"kind": "images", "bias": True},
    ],
    ids=str,
)
def test_a_convolution_that_cudnn_cannot_express_has_no_routines(cudnn, change):
    assert names(convolution()) and not names(convolution(**change))


# Both


def test_a_problem_that_the_heuristic_refuses_has_no_routines(cublas, cudnn):
    cublas.replace("cublasLtMatmulAlgoGetHeuristic", lambda *_: cublas.names["CUBLAS_STATUS_NOT_SUPPORTED"])
    cudnn.refuses = lambda d: cudnn.is_a(d, "ENGINEHEUR") and cudnn.names["STATUS_NOT_SUPPORTED_LAYOUT"]
    assert names(GEMM) == names(convolution()) == []


def test_a_failure_names_the_function_and_gives_the_library_s_text(cublas, cudnn):
    cublas.replace("cublasLtMatmul", lambda *_: cublas.names["CUBLAS_STATUS_ALLOC_FAILED"])
    with pytest.raises(DeviceError, match="cublasLtMatmul failed: the resource allocation failed"):
        Libraries().routines(GEMM)[0](0, 0, 0, 0, 0, 0)
    with pytest.raises(DeviceError, match="cudnnBackendFinalize failed: CUDNN_STATUS_BAD_PARAM"):
        Libraries().routines(dataclasses.replace(convolution(), maps=(2, 6, 9, 9)))


def test_each_handle_is_made_once_at_first_need(cublas, cudnn):
    libraries = Libraries()
    for problem, handles in (GEMM, (1, 0)), (convolution(), (1, 1)), (GEMM, (1, 1)), (convolution(), (1, 1)):
        libraries.routines(problem)
        assert (cublas.handles, cudnn.handles) == handles


def test_descriptors_live_as_long_as_their_routines(cublas):
    destroyed, destroy = [], CUBLAS.library.cublasLtMatrixLayoutDestroy
    cublas.replace("cublasLtMatrixLayoutDestroy", lambda layout: destroyed.append(destroy(layout)))
    routine = Libraries().routines(GEMM)[0]
    gc.collect()
    assert destroyed == []
    del routine
    gc.collect()
    assert destroyed == [0, 0, 0]


def python(program, **environment):
    """What a fresh process prints."""
    start = "from graphc.backends.cuda.libraries.catalogue import *\n"
    start += "from graphc.backends.cuda.libraries import *\n"
    command = [sys.executable, "-c", start + program]
    return subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()


def test_the_wheels_versions_are_known_without_loading_them(wheels):
    versions, loaded = python(
        "print(Libraries().versions()); print('/nvidia/' in open('/proc/self/maps').read())"
    )
    assert (
        re.fullmatch(r"cuBLASLt 1[\d.]+ for CUDA 1\d, cuDNN 9[\d.]+ for CUDA 1\d", versions)
        and loaded == "False"
    )


def test_without_wheels_the_library_path_is_searched(wheels):
    path = os.pathsep.join(os.path.dirname(binding.copies[0].path) for binding in (CUBLAS, CUDNN))
    program = "for b in CUBLAS, CUDNN: b.builds = [x._replace(wheel='absent') for x in b.builds]\n"
    (said,) = python(program + "print(Libraries().versions())", LD_LIBRARY_PATH=path)
    versions = CUBLAS.library.cublasLtGetVersion(), CUDNN.library.cudnnGetVersion()
    assert re.fullmatch(r"cuBLASLt {} for CUDA 1\d, cuDNN {} for CUDA 1\d".format(*versions), said)


@pytest.mark.parametrize("soname", ["libabsent.so.1", "libm.so.6"])  # the second lacks the functions
def test_absent_libraries_give_no_routines_and_no_version(soname):
    said = python(
        f"CUBLAS.builds = CUDNN.builds = [CUDNN.builds[-1]._replace(soname={soname!r})]\n"
        "libraries = Libraries()\n"
        f"print([libraries.versions(), libraries.routines({GEMM}), libraries.routines({convolution()})])"
    )
    assert said == ["['', [], []]"]
