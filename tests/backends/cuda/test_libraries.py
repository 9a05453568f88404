"""The bindings to cuBLASLt and cuDNN, against the real headers and descriptors. No GPU is needed."""

import ctypes
import dataclasses
import gc
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from graphc.backends.cuda.libraries import GemmDescriptor, Libraries, cublas_api, cudnn_api
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.graph.errors import DeviceError
from graphc.toolchain.cuda_compiler import find_nvcc
from tests import optional
from tests.backends.cuda import library_stand_in
from tests.backends.cuda import test_library_routines as on_a_gpu
from tests.gpu_support import by_numpy, convolution

STREAM = 0x7000_0000_2000
KINDS = ["forward", "images", "weights"]
GEMM = GemmDescriptor(1, 3, 5, 7, (0, 7, 1), (0, 5, 1), "float32", tf32=False, bias=False)


@pytest.fixture
def wheels():
    if not all(binding.in_wheel and binding.library for binding in (CUBLAS, CUDNN)):
        optional.lacking("cuBLAS or cuDNN is missing; they come with graphc's `libraries` extra")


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


def run(routine, left, right, shape, bias=None, stream=STREAM):
    """The result starts as NaN. The workspace is aligned as badly as is allowed, and has a fence round it."""
    result = np.full(shape, np.nan, "float32")
    arena = np.zeros(routine.workspace_bytes + 1024, "uint8")
    start = -arena.ctypes.data % 256 + 16
    addresses = [0 if array is None else array.ctypes.data for array in (left, right, result, bias)]
    routine(stream, *addresses, arena.ctypes.data + start)
    assert not arena[:start].any() and not arena[start + routine.workspace_bytes :].any()
    return result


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
    "cudnnConvolutionFwdAlgoPerf_t": cudnn_api.Performance,
    "cudnnConvolutionBwdDataAlgoPerf_t": cudnn_api.Performance,
    "cudnnConvolutionBwdFilterAlgoPerf_t": cudnn_api.Performance,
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
        if isinstance(value, int):
            yield f"{name} == {value}"
    for name, structure in STRUCTURES.items():
        yield matches(name, structure)
        for field, ctype in structure._fields_:
            yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
            yield matches(f"decltype({name}::{field})", ctype)
    for binding in CUBLAS, CUDNN:
        others = {binding.version_function: (), binding.text_function: (ctypes.c_int,)}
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
    includes = [f"-I{binding.in_wheel[0].parents[1] / 'include'}" for binding in (CUBLAS, CUDNN)]
    command = [find_nvcc(), "-std=c++17", "-w", "-c", *includes, "probe.cpp"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    errors = [line for line in said.splitlines() if "error:" in line]
    assert len(errors) == 1 and false in errors[0], said


# Products


def operand(rng, shape, dtype, transposed, padding, shared):
    """Small integers, which bfloat16 holds exactly; their memory, with NaN in the gaps; and their strides."""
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
    if dtype == "bfloat16":
        memory = (memory.view("uint32") >> 16).astype("uint16")
    return values, memory, tuple(strides)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("padding", [0, 3])
def test_products_match_numpy(cublas, rng, dtype, transposed, padding):
    sizes = itertools.product([1, 2], [1, 3], [1, 5], [1, 7])
    for (batch, rows, columns, depth), shared in itertools.product(sizes, ["", "left", "right"]):
        a, left, along_a = operand(rng, (batch, rows, depth), dtype, transposed[0], padding, shared == "left")
        b, right, along_b = operand(
            rng, (batch, depth, columns), dtype, transposed[1], padding, shared == "right"
        )
        gemm = GemmDescriptor(batch, rows, columns, depth, along_a, along_b, dtype, False, False)
        np.testing.assert_array_equal(run(Libraries().routines(gemm)[0], left, right, (a @ b).shape), a @ b)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bias", [False, True])
def test_each_product_routine_applies_its_own_call_s_bias_and_stream(cublas, rng, dtype, bias):
    a, left, along_a = operand(rng, (2, 3, 7), dtype, False, 0, False)
    b, right, along_b = operand(rng, (2, 7, 5), dtype, True, 1, False)
    routines = Libraries().routines(GemmDescriptor(2, 3, 5, 7, along_a, along_b, dtype, False, bias))
    vectors = rng.integers(-50, 50, (3, 5)).astype("float32")
    for i, (routine, vector, stream) in enumerate(zip(routines, vectors, [STREAM, 0, 1], strict=True)):
        expected = a @ b + vector * bias
        result = run(routine, left, right, expected.shape, vector if bias else None, stream)
        np.testing.assert_array_equal(result, expected)
        assert (cublas.algorithm, cublas.stream) == (i, stream)


@pytest.mark.parametrize(
    ("dtype", "tf32", "compute"),
    [("float32", False, "32F"), ("float32", True, "32F_FAST_TF32"), ("bfloat16", True, "32F")],
)
def test_products_use_tf32_only_where_allowed(cublas, dtype, tf32, compute):
    Libraries().routines(dataclasses.replace(GEMM, dtype=dtype, tf32=tf32))
    assert cublas.asked.compute_type == cublas.names[f"CUBLAS_COMPUTE_{compute}"]


def test_the_heuristic_is_told_the_layouts_and_the_limits(cublas):
    Libraries().routines(GemmDescriptor(2, 3, 5, 7, (2**33, 1, 4), (44, 6, 1), "bfloat16", False, True))
    stored = [(m.rows, m.cols, m.ld, m.batch_count, m.strided_batch_offset) for m in cublas.layouts]
    assert stored == [(5, 7, 6, 2, 44), (3, 7, 4, 2, 2**33), (5, 3, 5, 2, 15), (5, 3, 5, 2, 15)]
    assert (cublas.asked.transa, cublas.asked.transb) == (0, 1)
    assert cublas.asked.bias_pointer % 32 == 16
    assert [getattr(cublas.preference, f"min_alignment_{m}_bytes") for m in "abcd"] == [8, 16, 4, 4]
    assert 0 < cublas.preference.max_workspace_bytes < 256 << 20
    assert not cublas.preference.reduction_scheme_mask & cublas.names["CUBLASLT_REDUCTION_SCHEME_INPLACE"]


def test_a_failed_choice_is_left_out_and_renames_no_other(cublas):
    cublas.choices[1] = cublas.names["CUBLAS_STATUS_NOT_SUPPORTED"], 0
    assert names(GEMM) == ["cuBLASLt choice 1", "cuBLASLt choice 3"]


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
    function = getattr(torch, f"conv{len(conv.stride)}d")
    return function(x, w, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_convolutions_and_their_gradients_match_pytorch(cudnn, rng, kind, geometry):
    conv = convolution(kind, **geometry)
    x, w, g = (integers(rng, shape) for shape in (conv.images, conv.filters, conv.maps))
    (y := convolve(conv, x, w)).backward(g)
    arrays = {"forward": (x, w, y), "images": (w, g, x.grad), "weights": (x, g, w.grad)}[kind]
    left, right, expected = map(channels_last, arrays)
    routine = Libraries().routines(conv)[-1]
    for stream in STREAM, 0:
        np.testing.assert_array_equal(run(routine, left, right, expected.shape, stream=stream), expected)
        assert cudnn.stream == stream
    algorithm = routine.name.replace("cuDNN ", "CUDNN_CONVOLUTION_" + "FWD_ALGO_" * (kind == "forward"))
    assert cudnn.algorithm == cudnn.names[algorithm]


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
def test_what_a_real_gpu_is_asked_for_is_what_cudnns_manual_gives(cudnn, rng, kind, layer):
    conv, cases = on_a_gpu.convolution_case(rng, kind, "float32", **on_a_gpu.LAYERS[layer][0])
    (left, right, bias), expected = cases[0]
    left, right = map(np.ascontiguousarray, (left, right))
    got = run(Libraries().routines(conv)[0], left, right, expected.shape, bias)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_fused_convolutions_match_pytorch_and_ask_to_keep_nan(cudnn, rng, geometry):
    conv = convolution(bias=True, **geometry)
    x, w, bias = (integers(rng, shape).detach() for shape in (conv.images, conv.filters, conv.maps[1]))
    bias[1:2] = np.nan
    y = convolve(conv, x, w, bias)
    left, right, expected = map(channels_last, (x, w, y))
    (routine,) = Libraries().routines(conv)
    np.testing.assert_array_equal(run(routine, left, right, expected.shape, bias.numpy()), expected)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_cudnn_finds_the_same_output_shape(cudnn, geometry):
    Libraries().routines(conv := convolution(**geometry))
    lifted = [1] * (len(conv.stride) == 1)
    assert cudnn.output_shape == cudnn.maps[0] == [*conv.maps[:2], *lifted, *conv.maps[2:]]


@pytest.mark.parametrize(("tf32", "math"), [(False, "CUDNN_FMA_MATH"), (True, "CUDNN_DEFAULT_MATH")])
def test_convolutions_use_tf32_only_where_allowed(cudnn, tf32, math):
    Libraries().routines(convolution(tf32=tf32))
    assert cudnn.math == cudnn.names[math]


def test_only_direct_deterministic_algorithms_are_offered_once_each_and_in_order(cudnn):
    cudnn.ranking = [(algorithm, 0, 1) for algorithm in (6, 1, 7, 1, 4, 2, 5, 3, 0, 2)]
    assert names(convolution()) == ["cuDNN IMPLICIT_PRECOMP_GEMM", "cuDNN GEMM", "cuDNN IMPLICIT_GEMM"]
    assert names(convolution("images")) == ["cuDNN BWD_DATA_ALGO_1"]
    assert names(convolution("weights")) == ["cuDNN BWD_FILTER_ALGO_1"]
    cudnn.ranking = [(0, 0, 0), (1, cudnn.names["CUDNN_STATUS_NOT_SUPPORTED"], 1), (2, 0, 1)]
    assert names(convolution()) == ["cuDNN GEMM"]


def test_an_algorithm_whose_workspace_is_refused_or_too_large_is_left_out(cudnn):
    cudnn.sizes = {1: 255 << 20, 2: 256 << 20}
    assert names(convolution()) == ["cuDNN IMPLICIT_PRECOMP_GEMM"]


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
    refusal = cudnn.names["CUDNN_STATUS_NOT_SUPPORTED_LAYOUT"]
    cudnn.replace("cudnnGetConvolutionForwardAlgorithm_v7", lambda *_: refusal)
    assert names(GEMM) == names(convolution()) == []


def test_a_failure_names_the_function_and_gives_the_library_s_text(cublas, cudnn):
    cublas.replace("cublasLtMatmul", lambda *_: cublas.names["CUBLAS_STATUS_ALLOC_FAILED"])
    with pytest.raises(DeviceError, match="cublasLtMatmul failed: the resource allocation failed"):
        Libraries().routines(GEMM)[0](0, 0, 0, 0, 0, 0)
    with pytest.raises(DeviceError, match="cudnnSetConvolutionGroupCount failed: CUDNN_STATUS_BAD_PARAM"):
        Libraries().routines(dataclasses.replace(convolution(), groups=-1))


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
    assert destroyed == [0, 0, 0]


def python(program, **environment):
    """What a fresh process prints."""
    start = "from graphc.backends.cuda.libraries.catalogue import *\n"
    command = [sys.executable, "-c", start + program]
    return subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()


def test_the_wheels_versions_are_known_without_loading_them(wheels):
    versions, loaded = python(
        "print(Libraries().versions()); print('/nvidia/' in open('/proc/self/maps').read())"
    )
    assert versions.startswith("cuBLASLt 13.") and ", cuDNN 9." in versions and loaded == "False"


def test_without_wheels_the_library_path_is_searched(wheels):
    path = os.pathsep.join(str(binding.in_wheel[0].parent) for binding in (CUBLAS, CUDNN))
    said = python(
        "CUBLAS.wheel = CUDNN.wheel = 'absent'; print(Libraries().versions())", LD_LIBRARY_PATH=path
    )
    assert said == [
        f"cuBLASLt {CUBLAS.library.cublasLtGetVersion()}, cuDNN {CUDNN.library.cudnnGetVersion()}"
    ]


@pytest.mark.parametrize("soname", ["libabsent.so.1", "libm.so.6"])  # the second lacks the functions
def test_absent_libraries_give_no_routines_and_no_version(soname):
    said = python(
        f"CUBLAS.soname = CUDNN.soname = {soname!r}; libraries = Libraries()\n"
        f"print([libraries.versions(), libraries.routines({GEMM}), libraries.routines({convolution()})])"
    )
    assert said == ["['', [], []]"]
