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
from graphc.backends.cuda.libraries import GemmDescriptor, Libraries, RoutineKey
from graphc.backends.cuda.libraries.cublas_api import CUBLAS
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.backends.gpu import autotuner as contest
from graphc.runtime.cuda.array import CudaArray
from graphc.runtime.cuda.driver import Graph
from tests.backends.cuda.driver_support import the_gpu
from tests.backends.cuda.gpu_routines import FAULTS, Routine, offer
from tests.gpu_support import PRECISIONS, by_numpy, convolution, in_effect, methods, variables

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:graphc")]
FENCE = 272  # bytes around a result and a workspace; it leaves them aligned as badly as is allowed
KINDS = ["forward", "forward with bias", "images", "weights"]
# By name: the operands' dtype, the result's, and whether TF32 is allowed.
FORMS = {
    "float32": ("float32", "float32", False),
    "tf32": ("float32", "float32", True),
    "bfloat16": ("bfloat16", "bfloat16", False),
    "float16": ("float16", "float16", False),
    "bfloat16 to float32": ("bfloat16", "float32", False),
    "float16 to float32": ("float16", "float32", False),
}
# By name: the settings, and whether cuDNN must offer something in every pass.
LAYERS = {
    "plain": ({"space": (9, 10), "window": (3, 3), "channels": (16, 32), "padding": (1, 1)}, True),
    "first": ({"space": (23, 19), "window": (7, 5), "channels": (3, 20), "stride": (3, 3)}, True),
    "pointwise": ({"space": (9, 8), "window": (1, 1), "channels": (24, 40), "stride": (2, 2)}, True),
    "uneven": ({"channels": (8, 16), "padding": (0, 1), "post_padding": (1, 2), "stride": (2, 1)}, False),
    "odd groups": ({"channels": (15, 21), "groups": 3, "dilation": (2, 2), "padding": (1, 1)}, False),
    "one axis": ({"space": (40,), "window": (5,), "channels": (8, 12), "padding": (2,)}, False),
    "volumes": ({"space": (5, 6, 7), "window": (2, 3, 3), "channels": (8, 16)}, False),
}


@pytest.fixture
def offers(simulator, monkeypatch):
    """A function that gives a problem's routines."""
    if simulator:
        offer(monkeypatch, lambda problem: [Routine(problem, "")])
    return Libraries().routines


def installed(binding, simulator):
    if not (simulator or binding.library):
        assert not any(copy.version for copy in binding.copies), (
            f"{binding.title} is installed, and cannot be loaded"
        )
        pytest.skip(f"{binding.title} is not installed")


def integers(rng, shape, bits=3):
    """Sums of these are exact in any order. With 13 bits they are too long for TF32."""
    return rng.integers(1 - 2**bits, 2**bits, shape).astype("float32")


def bits_of(form):
    return 13 if form == "float32" else 7


def stored(x, dtype):
    """As it lies in memory, rounded to the nearest, with ties to even. NumPy has no bfloat16."""
    x = np.ascontiguousarray(x, "float32")
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return x.astype(dtype)
    bits = x.view("uint32")
    return np.where(np.isnan(x), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype("uint16")


def values_in(memory):
    return (memory.astype("uint32") << 16).view("float32") if memory.dtype == "uint16" else memory


def skip_if_too_old(form):
    if form != "float32" and in_effect("tf32") != "tf32":
        pytest.skip("graphc takes the tensor cores from sm_80 on")


def with_nan(x):
    x = x.copy()
    x.flat[[0, x.size // 2]] = np.nan
    return x


def assert_computes(routine, operands, exact, dtype):
    """`operands` are the left, the right and the bias or None, as they lie in memory.

    The sums are exact in float32, so a half result must be the float64 one, rounded once.
    """
    gpu, memory = the_gpu(), stored(exact, dtype)
    expected = values_in(memory)
    arrays = [None if x is None else CudaArray.of(gpu, x) for x in operands]
    left, right, bias = (0 if array is None else array.address for array in arrays)
    sizes = memory.nbytes, routine.workspace_bytes
    result, workspace = fenced = [CudaArray(gpu, (size + 2 * FENCE,), "uint8") for size in sizes]

    def queue(stream):
        addresses = left, right, result.address + FENCE, bias, workspace.address + FENCE
        routine(stream.handle if stream else 0, *addresses)

    def check(how, launch):
        for array in fenced:
            gpu.driver.memset_d8(array.address, 0xFF, array.nbytes)  # NaN, wherever it stores nothing
        launch()
        copies = [array.to_host() for array in fenced]
        intact = all((x[:FENCE] == 0xFF).all() and (x[-FENCE:] == 0xFF).all() for x in copies)
        assert intact, f"{routine.name}, {how}, writes outside its buffers"
        got = values_in(copies[0][FENCE:-FENCE].view(memory.dtype)).reshape(expected.shape)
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
                    assert_computes(routine, operands, expected, problem.result_dtype)
            except (AssertionError, graphc.DeviceError) as error:
                failures.append(f"{routine.name}: " + str(error).splitlines()[0].removeprefix(routine.name))
    assert not failures, f"{'; '.join(failures)}; in {problem}"
    assert routines or not required, f"no routine is offered for {problem}"
    return [routine.name for routine in routines]


def product_case(rng, sizes, transposed, form, bias, varies=False):
    (batch, rows, columns, depth), (dtype, *_) = sizes, FORMS[form]
    a, b = integers(rng, (batch, rows, depth), bits_of(form)), integers(rng, (batch, depth, columns), 1)
    vector = integers(rng, columns) if bias else None

    def laid_out(x, turned):
        return stored(x.swapaxes(1, 2) if turned else x, dtype)

    def strides(outer, inner, turned):
        return (outer * inner, 1, outer) if turned else (outer * inner, inner, 1)

    def case(a, b):
        return (*map(laid_out, (a, b), transposed), vector), a.astype("float64") @ b + (vector if bias else 0)

    along = strides(rows, depth, transposed[0]), strides(depth, columns, transposed[1])
    problem = GemmDescriptor(*sizes, *along, *FORMS[form], bias, varies)
    return problem, [case(a, b), case(with_nan(a), with_nan(b))]


@pytest.mark.parametrize("bias", [False, True], ids=["bare", "with bias"])
@pytest.mark.parametrize("form", FORMS)
def test_cublas(rng, offers, simulator, record_property, form, bias):
    installed(CUBLAS, simulator)
    skip_if_too_old(form)
    sizes = [(3, 8, 16, 24)]
    if not simulator:  # whole tiles with edges, and a depth that is worth splitting
        sizes += [(1, 24, 40, 56), (1, 520, 264, 328), (1, 32, 48, 2040)]
    for size, transposed in itertools.product(sizes, itertools.product([False, True], repeat=2)):
        problem, cases = product_case(rng, size, transposed, form, bias)
        for name in check_routines(offers, problem, cases, not bias or problem.result_dtype == "float32"):
            record_property("routine", name)


def convolution_case(rng, kind, form, **settings):
    (kind, bias), (dtype, result, tf32) = (kind.split()[0], kind.endswith("bias")), FORMS[form]
    conv = convolution(kind, dtype=dtype, result_dtype=result, tf32=tf32, bias=bias, **settings)
    # The operand that the window slides over has the long numbers, and the NaNs.
    moving, shapes = 2 if kind == "images" else 0, (conv.images, conv.filters, conv.maps)
    clean = [integers(rng, shape, bits_of(form) if i == moving else 1) for i, shape in enumerate(shapes)]
    vector = integers(rng, conv.maps[1]) if bias else None

    def case(x, w, g):
        y, dx, dw = by_numpy(conv, x, w, g)
        arrays = {"forward": (x, w, y), "images": (w, g, dx), "weights": (x, g, dw)}[kind]
        left, right, expected = (np.moveaxis(array, 1, -1) for array in arrays)
        return (stored(left, dtype), stored(right, dtype), vector), expected + (vector if bias else 0)

    return conv, [case(*clean), case(*(with_nan(x) if i == moving else x for i, x in enumerate(clean)))]


def is_precompiled(conv):
    """cuDNN compiles a kernel for the other forms, for some shapes only."""
    return conv.dtype == conv.result_dtype and (conv.dtype == "float32" or not conv.bias)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_cudnn(rng, offers, simulator, record_property, form, kind):
    installed(CUDNN, simulator)
    skip_if_too_old(form)
    small = {"space": (5, 4), "padding": (1, 0), "post_padding": (0, 1), "stride": (2, 1)}
    for name, (settings, is_ordinary) in ({"small": (small, True)} if simulator else LAYERS).items():
        problem, cases = convolution_case(rng, kind, form, **settings)
        if is_precompiled(problem) or name in ("plain", "small"):  # compiling takes a second or more
            found = check_routines(offers, problem, cases, is_ordinary and is_precompiled(problem))
            for routine in found or [f"none for the layer '{name}'"]:
                record_property("routine", routine)


def check_at_other_sizes(offers, record_property, tuned, *others):
    """Each routine of the first size, or what takes its place, at the others."""
    with the_gpu().current():
        names = [routine.name for routine in offers(tuned[0])]
    assert names, f"no routine is offered for {tuned[0]}"

    def taken(problem):
        return [*filter(None, (Libraries().routine(RoutineKey(problem, name)) for name in names))]

    for problem, cases in others:
        for name in check_routines(taken, problem, cases):
            record_property("routine", name if name in names else f"{name}, in another's place")


@pytest.mark.parametrize("form", FORMS)
def test_cublas_at_other_sizes(rng, offers, simulator, record_property, form):
    installed(CUBLAS, simulator)
    skip_if_too_old(form)
    sizes = [(1, 16, 16, 24), (1, 3, 16, 24)]
    sizes = sizes if simulator else [(1, 256, 128, 512), *sizes, (1, 1001, 128, 512), (2, 37, 72, 2040)]
    cases = (product_case(rng, size, (False, True), form, False, varies=True) for size in sizes)
    check_at_other_sizes(offers, record_property, *cases)


@pytest.mark.parametrize("kind", ["forward", "images", "weights"])
@pytest.mark.parametrize("form", list(FORMS)[:4])
def test_cudnn_at_other_sizes(rng, offers, simulator, record_property, form, kind):
    installed(CUDNN, simulator)
    skip_if_too_old(form)
    sizes = [(2, (4, 3)), (1, (3, 5))] if simulator else [(8, (14, 14)), (2, (3, 2)), (5, (9, 41))]
    settings = {"channels": (4, 6) if simulator else (32, 64), "padding": (1, 1), "varies": True}
    cases = (convolution_case(rng, kind, form, batch=n, space=space, **settings) for n, space in sizes)
    check_at_other_sizes(offers, record_property, *cases)


@pytest.mark.parametrize(
    ("precision", "varies"),
    [
        ("float32", False),
        ("tf32", True),
        *(pytest.param(name, False, marks=pytest.mark.sweep) for name in PRECISIONS[1:]),
    ],
)
@pytest.mark.parametrize("binding", [CUBLAS, CUDNN], ids=["cublas", "cudnn"])
def test_a_plan_calls_the_library_in_every_pass(
    rng, offers, simulator, monkeypatch, binding, precision, varies
):
    """The clock says that each candidate is quicker than the one before, and the libraries come last."""
    installed(binding, simulator)
    times = itertools.count(0, -1)
    monkeypatch.setattr(measurement, "seconds", lambda gpu, launch: (launch(), next(times))[1])
    monkeypatch.setattr(graphc.config, "tune", "on")
    monkeypatch.setattr(graphc.config, "tune_seconds", 1000)
    monkeypatch.setattr(contest, "_LEAST_WORK", 0)
    monkeypatch.setattr(autotuner, "_TILES", 0)
    monkeypatch.setattr(Libraries, "versions", lambda self: __name__)  # so no other test gets these winners
    if binding is CUBLAS:
        shapes = (24, 40), (40, 16), (16,), (24, 16)
    else:
        shapes = (1, 8, 4, 5), (8, 8, 3, 3), (8,), (1, 8, 4, 5)
    x, w, b, g = inputs = variables([integers(rng, shape) for shape in shapes])
    y = x.dot(w) + b if binding is CUBLAS else T.nnet.conv2d(x, w, border_mode=1) + b[:, None, None]
    outputs = [T.nnet.relu(y), *graphc.grad(None, [x, w], known_grads={y: g})]
    f = graphc.function(
        inputs, outputs, device="cuda", precision=precision, dynamic_axes={x: 0, g: 0} if varies else {}
    )
    oracle = graphc.function(inputs, outputs, device="numpy")
    for call in range(8 if varies else 5):  # launched, then recorded and replayed
        more = varies * (1 + call // 4)
        values = [integers(rng, (n + more * (i in (0, 3)), *rest)) for i, (n, *rest) in enumerate(shapes)]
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
