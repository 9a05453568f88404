"""Every routine that cuBLASLt and cuDNN offer, launched directly and from a CUDA graph.

The tuner checks only the quickest, and goes on without one that fails. Here each must be exact, and a
library that is installed must offer something. The simulator cannot run machine code, so there our own
routines stand in for them.
"""

import itertools

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends.cuda import autotuner, measurement
from graphc.backends.cuda.libraries import GemmDescriptor, Libraries
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.driver import Graph
from tests.backends.cuda.driver_support import the_gpu
from tests.backends.cuda.gpu_routines import FAULTS, Routine
from tests.gpu_support import PRECISIONS, by_numpy, convolution, in_effect, methods, variables

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:graphc")]
FENCE = 272  # bytes around a result and a workspace; it leaves them aligned as badly as is allowed
KINDS = ["forward", "forward with bias", "images", "weights"]
# By name: the settings, and whether cuDNN must offer something in every pass.
LAYERS = {
    "plain": ({"space": (9, 10), "window": (3, 3), "channels": (16, 32), "padding": (1, 1)}, True),
    "first": ({"space": (23, 19), "window": (7, 5), "channels": (3, 20), "stride": (3, 3)}, True),
    "pointwise": ({"space": (9, 8), "window": (1, 1), "channels": (24, 40), "stride": (2, 2)}, True),
    "odd groups": ({"channels": (15, 21), "groups": 3, "dilation": (2, 2), "padding": (1, 1)}, False),
    "one axis": ({"space": (40,), "window": (5,), "channels": (8, 12), "padding": (2,)}, False),
    "volumes": ({"space": (5, 6, 7), "window": (2, 3, 3), "channels": (8, 16)}, False),
}


@pytest.fixture
def offers(simulator, monkeypatch):
    """A function that gives a problem's routines."""
    if simulator:
        monkeypatch.setattr(Libraries, "routines", lambda self, problem: [Routine(problem, "")])
    return Libraries().routines


def installed(binding, simulator):
    if not (simulator or binding.library):
        assert not binding.in_wheel, f"{binding.title} is installed, and cannot be loaded"
        pytest.skip(f"{binding.title} is not installed")


def integers(rng, shape, bits=3):
    """Sums of these are exact in any order. With 13 bits they are too long for TF32."""
    return rng.integers(1 - 2**bits, 2**bits, shape).astype("float32")


def bits_of(precision):
    return 13 if precision == "float32" else 7


def with_nan(x):
    x = x.copy()
    x.flat[[0, x.size // 2]] = np.nan
    return x


def assert_computes(routine, operands, expected):
    """`operands` are the left, the right and the bias or None, as they lie in memory."""
    gpu, expected = the_gpu(), np.ascontiguousarray(expected, "float32")
    arrays = [None if x is None else CudaArray.of(gpu, x) for x in operands]
    left, right, bias = (0 if array is None else array.address for array in arrays)
    sizes = expected.nbytes, routine.workspace_bytes
    result, workspace = fenced = [CudaArray(gpu, (size + 2 * FENCE,), "uint8") for size in sizes]

    def queue(stream):
        addresses = left, right, result.address + FENCE, bias, workspace.address + FENCE
        routine(stream.handle if stream else 0, *addresses)

    def check(how, launch):
        for array in fenced:
            gpu.driver.memset_d8(array.address, 0xFF, array.nbytes)  # NaN, wherever it stores nothing
        launch()
        stored = [array.to_host() for array in fenced]
        intact = all((x[:FENCE] == 0xFF).all() and (x[-FENCE:] == 0xFF).all() for x in stored)
        assert intact, f"{routine.name}, {how}, writes outside its buffers"
        got = stored[0][FENCE:-FENCE].view("float32").reshape(expected.shape)
        wrong = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
        assert not wrong.any(), (
            f"{routine.name}, {how}: {wrong.sum()} of {got.size} results are wrong, "
            f"such as {got[wrong][0]} for {expected[wrong][0]}"
        )

    check("direct", lambda: queue(None))
    graph = Graph(gpu.recorder, queue)
    try:
        check("captured", graph.launch)
        check("replayed", graph.launch)
    finally:
        graph.close()


def check_routines(offers, problem, cases, required=True):
    """Their names. One failure does not hide the next routine's."""
    failures = []
    with the_gpu().current():
        routines = offers(problem)
        for routine in routines:
            try:
                for operands, expected in cases:
                    assert_computes(routine, operands, expected)
            except (AssertionError, graphc.DeviceError) as error:
                failures.append(f"{routine.name}: " + str(error).splitlines()[0].removeprefix(routine.name))
    assert not failures, f"{'; '.join(failures)}; in {problem}"
    assert routines or not required, f"no routine is offered for {problem}"
    return [routine.name for routine in routines]


def product_case(rng, sizes, transposed, precision, bias):
    batch, rows, columns, depth = sizes
    a, b = integers(rng, (batch, rows, depth), bits_of(precision)), integers(rng, (batch, depth, columns), 1)
    vector = integers(rng, columns) if bias else None

    def stored(x, turned):
        x = np.ascontiguousarray(x.swapaxes(1, 2) if turned else x)
        return (x.view("uint32") >> 16).astype("uint16") if precision == "bfloat16" else x

    def strides(outer, inner, turned):
        return (outer * inner, 1, outer) if turned else (outer * inner, inner, 1)

    def case(a, b):
        return (*map(stored, (a, b), transposed), vector), a.astype("float64") @ b + (vector if bias else 0)

    dtype = "bfloat16" if precision == "bfloat16" else "float32"
    along = strides(rows, depth, transposed[0]), strides(depth, columns, transposed[1])
    return GemmDescriptor(*sizes, *along, dtype, precision == "tf32", bias), [
        case(a, b),
        case(with_nan(a), with_nan(b)),
    ]


@pytest.mark.parametrize("bias", [False, True], ids=["bare", "with bias"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_cublas(rng, offers, simulator, record_property, precision, bias):
    installed(CUBLAS, simulator)
    sizes = [(1, 24, 40, 56), (3, 8, 16, 24)]
    if not simulator:  # whole tiles with edges, and a depth that is worth splitting
        sizes += [(1, 520, 264, 328), (1, 32, 48, 2040)]
    for size, transposed in itertools.product(sizes, itertools.product([False, True], repeat=2)):
        problem, cases = product_case(rng, size, transposed, in_effect(precision), bias)
        for name in check_routines(offers, problem, cases):
            record_property("routine", name)


def convolution_case(rng, kind, precision, **settings):
    kind, bias = kind.split()[0], kind.endswith("bias")
    conv = convolution(kind, tf32=precision != "float32", bias=bias, **settings)
    # The operand that the window slides over has the long numbers, and the NaNs.
    moving, shapes = 2 if kind == "images" else 0, (conv.images, conv.filters, conv.maps)
    clean = [integers(rng, shape, bits_of(precision) if i == moving else 1) for i, shape in enumerate(shapes)]
    vector = integers(rng, conv.maps[1]) if bias else None

    def case(x, w, g):
        y, dx, dw = by_numpy(conv, x, w, g)
        arrays = {"forward": (x, w, y), "images": (w, g, dx), "weights": (x, g, dw)}[kind]
        left, right, expected = (np.moveaxis(array, 1, -1) for array in arrays)
        return (left, right, vector), expected + (vector if bias else 0)

    return conv, [case(*clean), case(*(with_nan(x) if i == moving else x for i, x in enumerate(clean)))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["float32", "tf32"])  # under bfloat16 it runs in TF32
def test_cudnn(rng, offers, simulator, record_property, precision, kind):
    installed(CUDNN, simulator)
    layers = (
        {"small": ({"space": (5, 4), "padding": (1, 0), "stride": (2, 1)}, True)} if simulator else LAYERS
    )
    for name, (settings, required) in layers.items():
        problem, cases = convolution_case(rng, kind, in_effect(precision), **settings)
        for routine in check_routines(offers, problem, cases, required) or [f"none for the layer '{name}'"]:
            record_property("routine", routine)


@pytest.mark.parametrize(
    "precision", ["float32", *(pytest.param(name, marks=pytest.mark.sweep) for name in PRECISIONS[1:])]
)
@pytest.mark.parametrize("binding", [CUBLAS, CUDNN], ids=["cublas", "cudnn"])
def test_a_plan_calls_the_library_in_every_pass(rng, offers, simulator, monkeypatch, binding, precision):
    """The clock says that each candidate is quicker than the one before, and the libraries come last."""
    installed(binding, simulator)
    times = itertools.count(0, -1)
    monkeypatch.setattr(measurement, "seconds", lambda gpu, launch: (launch(), next(times))[1])
    monkeypatch.setattr(graphc.config, "tune", "on")
    monkeypatch.setattr(graphc.config, "tune_seconds", 1000)
    monkeypatch.setattr(autotuner, "_LEAST_WORK", 0)
    monkeypatch.setattr(autotuner, "_TILES", 0)
    monkeypatch.setattr(Libraries, "versions", lambda self: __name__)  # so no other test gets these winners
    if binding is CUBLAS:
        shapes = (24, 40), (40, 16), (16,), (24, 16)
    else:
        shapes = (1, 8, 4, 5), (8, 8, 3, 3), (8,), (1, 8, 4, 5)
    x, w, b, g = inputs = variables([integers(rng, shape) for shape in shapes])
    y = x.dot(w) + b if binding is CUBLAS else T.nnet.conv2d(x, w, border_mode=1) + b[:, None, None]
    outputs = [T.nnet.relu(y), *graphc.grad(None, [x, w], known_grads={y: g})]
    f = graphc.function(inputs, outputs, device="cuda", precision=precision)
    oracle = graphc.function(inputs, outputs, device="numpy")
    for _ in range(5):  # launched, then recorded and replayed
        values = [integers(rng, shape) for shape in shapes]
        for got, expected in zip(f(*values), oracle(*values), strict=True):
            np.testing.assert_array_equal(got, expected)
    library = "one that works" if simulator else binding.title
    assert [method.startswith(library) for method in methods(f.latest_plan())] == [True] * 3


@pytest.mark.parametrize("fault", [*FAULTS[1:], "is absent", "cannot be captured"])
def test_these_checks_catch_a_routine_that(rng, fault):
    class Direct(Routine):
        def __call__(self, stream, *addresses):
            super().__call__(0, *addresses)

    def offers(problem):
        faulty = Direct(problem, "") if fault == "cannot be captured" else None
        return [] if fault == "is absent" else [Routine(problem, ""), faulty or Routine(problem, fault)]

    with pytest.raises(AssertionError, match=r"no routine is offered|wrong|NOT_SUPPORTED"):
        check_routines(offers, *product_case(rng, (1, 8, 8, 16), (False, False), "float32", False))
