"""One Program for a family of shapes: guards, `dynamic_axes`, and what a new shape costs."""

import math
import operator
import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.execute import segment
from graphc.graph import sizes, tape
from graphc.graph.sizes import Family, Free
from graphc.ifelse import ifelse
from graphc.runtime.library import library
from tests import gpusim
from tests.fuzz.families import Walk
from tests.models import reader, reader_batch
from tests.support import assert_matches, compiled_modules
from tests.torch_oracle import torch


@pytest.fixture
def empty_cache(request):
    library()  # so that the runtime is not counted, whichever test runs first
    return request.getfixturevalue("cache_dir")


def recurrent_reader(device, dynamic=False):
    """f(images, labels) -> the loss of conv + pool + BiLSTM + CTC, with an update of all its weights."""
    nn.manual_seed(0)
    features = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    lstm, output = nn.LSTM(6, 4, bidirectional=True), nn.Linear(8, 5)
    images, labels = T.ftensor4("images"), T.imatrix("labels")
    frames = features(images).dimshuffle(3, 0, 1, 2).flatten(3)
    loss = nn.CTCLoss()(output(lstm(frames)[0]), labels)
    weights = [*features.parameters(), *lstm.parameters(), *output.parameters()]
    axes = {images: (0, 3), labels: 1} if dynamic else None
    updates = graphc.optim.SGD(weights, 0.1).updates(loss)
    return graphc.function([images, labels], loss, updates=updates, device=device, dynamic_axes=axes)


def line(rng, batch, width, symbols):
    return rng.normal(size=(batch, 1, 4, width)).astype("float32"), rng.integers(
        1, 5, (batch, symbols), "int32"
    )


def test_a_declared_reader_is_planned_and_compiled_once(native, rng, planned, empty_cache):
    f, oracle = recurrent_reader(native, dynamic=True), recurrent_reader("numpy")
    # At first the batch, the height and the labels' length are all equal, by chance.
    for shape in [(4, 24, 4), (4, 25, 3), (4, 38, 2), (3, 31, 5), (2, 16, 2), (7, 64, 6)]:
        batch = line(rng, *shape)
        assert_matches(f(*batch), oracle(*batch), shape, tolerance=1e-4)
    assert len(planned) == compiled_modules(empty_cache) == 1


def test_an_undeclared_reader_stops_planning_once_each_size_has_varied(rng, planned):
    f, oracle = recurrent_reader("cpu"), recurrent_reader("numpy")
    for number, width in enumerate(rng.permutation(np.arange(20, 60))):
        batch = line(rng, 3, width, 2 + number % 3)
        assert_matches(f(*batch), oracle(*batch), width, tolerance=1e-4)
    assert len(planned) == 2


def test_zero_and_one_get_programs_of_their_own_and_the_others_stay(native, rng, planned):
    x, w = T.dmatrix("x"), graphc.shared(rng.normal(size=(3, 2)))
    f = graphc.function([x], [x.dot(w).sum(0), x[1:].cumsum(0)], device=native, dynamic_axes={x: 0})
    for rows in (5, 0, 1, 2, 9, 1, 0, 2, 300):
        got = f(value := rng.normal(size=(rows, 3)))
        assert_matches(got[0], (value @ w.get_value()).sum(0))
        assert_matches(got[1], value[1:].cumsum(0))
    assert len(planned) == 4  # of 2 rows, one is left


def test_a_shape_error_within_a_family_has_the_report_of_a_first_call(native):
    def report(*earlier):
        x, y = T.dmatrix("x"), T.dvector("y")
        f = graphc.function([x, y], x.dot(y)[2], device=native)
        for rows, columns in earlier:
            f(np.ones((rows, columns)), np.ones(columns))
        errors = []
        for shapes in ([(4, 5), (6,)], [(2, 5), (5,)]):
            with pytest.raises(graphc.GraphError) as caught:
                f(*map(np.ones, shapes))
            errors.append((type(caught.value), str(caught.value)))
        return errors

    assert report((3, 2), (7, 4)) == report()


def test_a_tensor_that_outgrows_the_machine_is_reported_within_a_family():
    n = T.lscalar("n")
    f = graphc.function([n], T.ones((n, n)).cumsum(0)[-1, -1], device="cpu")
    assert (f(2), f(3)) == (2, 3)
    for huge in (2**24, 2**40):
        with pytest.raises(graphc.OutOfMemoryError, match="Apply node"):
            f(huge)
    assert f(4) == 4


def test_methods_change_with_the_sizes_inside_one_program_and_give_a_fresh_functions_bits(rng, planned):
    x, w = T.ftensor4("x"), graphc.shared(rng.normal(size=(48, 48, 3, 3)).astype("float32") / 20)
    y = T.nnet.conv2d(x, w, border_mode="half", filter_flip=False)
    f = graphc.function([x], y, device="cpu", dynamic_axes={x: 3})
    images = [rng.normal(size=(4, 48, 16, width)).astype("float32") for width in (40, 20, 121)]
    results, shown = zip(*((f(value), "Winograd" in str(f.latest_plan())) for value in images), strict=True)
    assert len(planned) == 1
    methods = []
    for value, got in zip(images, results, strict=True):
        fresh = graphc.function([x], y, device="cpu")
        np.testing.assert_array_equal(got, fresh(value))
        expected = torch.nn.functional.conv2d(torch.tensor(value), torch.tensor(w.get_value()), padding=1)
        assert_matches(got, expected.numpy(), tolerance=1e-4)
        methods.append("Winograd" in str(fresh.latest_plan()))
    assert methods == list(shown) == [False, False, True]


def test_a_loop_over_growing_prefixes_does_not_plan_each_step(native, rng, planned):
    x = T.dvector("x")
    sums, _ = graphc.scan(lambda t: T.tanh(x[:t]).sum(), T.arange(x.shape[0]))
    f = graphc.function([x], sums, device=native)
    assert_matches(f(value := rng.normal(size=40)), np.cumsum([0, *np.tanh(value[:-1])]))
    assert len(planned) <= 6  # before and after the loop; prefixes of 0, 1 and 2, and the rest


def test_sizes_from_data_run_no_shape_rules_once_their_family_is_known(rng, monkeypatch, planned):
    x, start, stop = T.dmatrix("x"), T.iscalar("start"), T.iscalar("stop")
    f = graphc.function([x, start, stop], T.exp(x[start:stop])[:, :stop].sum(0), device="cpu")
    f(np.ones((9, 8)), 1, 4), f(np.ones((12, 11)), 2, 7), f(np.ones((13, 5)), 2, 9)
    count = len(planned)
    monkeypatch.setattr(graphc.graph.shapes.ShapeAnalysis, "infer", None)
    for rows, columns, a, b in [(20, 6, 3, 17), (7, 30, 1, 5), (8, 9, 2, 99)]:
        value = rng.normal(size=(rows, columns))
        assert_matches(f(value, a, b), np.exp(value[a:b])[:, :b].sum(0))
    assert len(planned) == count


def test_declared_axes_reach_later_segments_and_branches(rng, planned):
    x, c = T.dmatrix("x"), T.iscalar("c")
    y = ifelse(c, T.tanh(2 * x).sum(1), T.exp(x).max(1))
    f = graphc.function([x, c], y.cumsum(), device="cpu", dynamic_axes={x: 0})
    f(np.ones((4, 3)), 1)
    count = len(planned)
    assert_matches(f(value := rng.normal(size=(9, 3)), 1), np.tanh(2 * value).sum(1).cumsum())
    assert len(planned) - count <= 1  # what the branch hands back is seen to vary


def test_a_shared_cache_may_be_declared_and_the_declaration_is_copied_and_pickled(planned, monkeypatch):
    monkeypatch.setattr(graphc.config, "device", "cpu")
    x, seen = T.dvector("x"), graphc.shared(np.zeros((2, 3)))
    f = graphc.function(
        [x], seen.sum(), updates={seen: T.concatenate([seen, x[None]])}, dynamic_axes={seen: -2}
    )
    for g in (pickle.loads(pickle.dumps(f)), f.copy(swap={seen: graphc.shared(np.zeros((2, 3)))}), f):
        planned.clear()
        assert [g(np.ones(3)) for _ in range(4)] == [0, 3, 6, 9] and len(planned) <= 1


@pytest.mark.parametrize(
    ("axes", "said"),
    [
        (lambda x: {x: 2}, "has 2 dimensions, and so no axis 2"),
        (lambda x: {x: (1.0,)}, "no axis 1.0"),
        (lambda x: {x: 0}, "axis 0 of `x` is broadcastable"),
        (lambda x: {T.dvector("y"): 0}, "`y`, which is no input"),
        (lambda x: {"x": 1}, "`x`, which is no input"),
        (lambda x: [1], "must be a dict"),
    ],
)
def test_bad_dynamic_axes_are_a_clear_error(axes, said):
    x = T.drow("x")
    with pytest.raises(TypeError, match=said):
        graphc.function([x], x + 1, dynamic_axes=axes(x))


@pytest.mark.simulated
def test_a_new_shape_on_a_gpu_allocates_loads_and_plans_nothing(rng, planned):
    f = reader("cuda")[0]
    for width in (40, 38, 39):
        f(*reader_batch(rng, 3, width))
    before, count = gpusim.counters(), len(planned)
    for width in range(20, 38):
        f(*reader_batch(rng, 3, width))
    used = gpusim.counters() - before
    assert (used.allocations, used.modules, len(planned)) == (0, 0, count) and used.kernels > 18


def test_the_settings_are_frozen_at_the_first_call_or_plan(monkeypatch):
    x, w = T.ftensor4("x"), T.ftensor4("w")
    early, late = (graphc.function([x, w], T.nnet.conv2d(x, w), device="cpu") for _ in range(2))
    shapes = (8, 64, 30, 30), (64, 64, 3, 3)
    early.plan(*shapes)
    monkeypatch.setattr(graphc.config, "winograd", "off")
    assert "Winograd" in str(early.plan((9, *shapes[0][1:]), shapes[1])) and "Winograd" not in str(
        late.plan(*shapes)
    )


def test_the_runtime_binds_as_python_does(rng):
    formulas = [operator.add, operator.mul, operator.floordiv, min, max, sizes.below, math.gcd]
    formulas += [sizes.divisor_up_to, tape.wrapping_add, tape.wrapping_mul, sizes.times_float]
    formulas += [operator.eq, operator.ne, operator.lt, operator.ge]
    numbers = [0, 1, -1, 2, 7, -7, 12, 360, 2**62, 2**63 - 1, -(2**63)]
    for formula in formulas:
        code = np.array(tape.encoded([tape.Instruction(formula, (0, 1))]))
        for a in numbers:
            for b in numbers:
                if formula in (math.gcd, sizes.divisor_up_to) and not 0 <= min(a, b) <= max(a, b) < 1000:
                    continue
                b = int(np.float64(b / 10).view("int64")) if formula is sizes.times_float else b
                holds, registers = (
                    tape.run([tape.Instruction(formula, (0, 1))], ours := [a, b]),
                    np.array([a, b, 0]),
                )
                bound = library().graphc_bind(code.ctypes.data, 1, registers.ctypes.data, 2)
                is_extreme = formula is sizes.times_float and ours[-1] == -(2**63)
                assert (bound == holds or is_extreme) and (not bound or registers[2] == ours[2]), (
                    formula,
                    a,
                    b,
                )


def test_each_look_at_a_value_leaves_a_guard():
    n, m = (family := Family((Free(0), Free(1)), (6, 10))).sizes()
    assert n < m and sizes.equal(m % 2, 0) and not sizes.equal(n, 7)
    (code := tape.Tape(family)).check_guards()
    served = {(a, b) for a in range(12) for b in range(12) if tape.run(code.instructions, [a, b])}
    assert served == {(a, b) for a in range(2, 12) for b in range(12) if a < b and b % 2 == 0 and a != 7}


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_agree_with_numpy_across_their_guards(native, seed):
    assert Walk(seed, native).check() == []


def test_margins_that_are_0_or_1_by_turns_share_one_program(native, rng, planned):
    x = T.dmatrix("x")
    rows, columns = (size // 2 * 2 for size in (x.shape[0], x.shape[1]))
    top, left = x.shape[0] - rows, (x.shape[1] - columns) // 2
    padded = T.set_subtensor(T.zeros_like(x)[top : top + rows, left : left + columns], x[:rows, :columns])
    f = graphc.function([x], padded, device=native, dynamic_axes={x: (0, 1)})
    for height, width in [(6, 9), (7, 9), (8, 4), (5, 6)]:
        expected, value = np.zeros((height, width)), rng.normal(size=(height, width))
        expected[height % 2 :, : width // 2 * 2] = value[: height // 2 * 2, : width // 2 * 2]
        assert_matches(f(value), expected)
    assert len(planned) == 1


@pytest.mark.parametrize("build", [lambda x, n: x[::n], lambda x, n: T.arange(0, 9, n)])
def test_a_step_that_becomes_zero_within_a_family_is_an_error(build):
    x = T.dvector("x")
    f = graphc.function([x], build(x, x.shape[0] - 5), device="cpu", dynamic_axes={x: 0})
    f(np.ones(7)), f(np.ones(6))
    with pytest.raises(graphc.ShapeError, match="cannot be zero"):
        f(np.ones(5))


def test_a_loop_whose_count_is_arithmetic_on_sizes_may_come_to_have_no_steps():
    x = T.dvector("x")
    total = graphc.reduce(lambda i, total: total + x[i + 4], T.arange(x.shape[0] - 4), np.float64(0))[0]
    rows = graphc.scan(lambda h: 2 * h, outputs_info=x[0], n_steps=x.shape[0] - 4)[0]
    f = graphc.function([x], [total, rows], device="cpu", dynamic_axes={x: 0})
    for length in (7, 4, 5, 9, 4):
        got = f(value := np.arange(1.0, length + 1))
        assert got[0] == value[4:].sum() and list(got[1]) == [2**n for n in range(1, length - 3)]


def test_weighing_a_large_batched_product_runs_no_shape_rules_at_a_new_length(rng, monkeypatch):
    monkeypatch.setattr(segment, "_MOST_BATCHED", 0)
    x, w = T.dmatrix("x"), rng.normal(size=(3, 3))
    h = graphc.scan(lambda row, h: T.tanh(h + row.dot(w)), x, T.zeros(3))[0]
    f, oracle = (graphc.function([x], h, device=device) for device in ("cpu", "numpy"))
    f(np.ones((4, 3))), f(np.ones((5, 3)))
    expected = oracle(value := rng.normal(size=(9, 3)))
    monkeypatch.setattr(graphc.graph.shapes.ShapeAnalysis, "infer", None)
    assert f.maker.region.segments[0].has_guessed
    assert_matches(f(value), expected)


def test_a_declared_datasets_short_last_batch_needs_no_new_program(native, rng, planned):
    x, y, number = T.dmatrix("x"), T.dvector("y"), T.lscalar("number")
    data, labels = graphc.shared(a := rng.normal(size=(21, 3))), graphc.shared(b := rng.normal(size=21))
    rows = slice(number * 8, number * 8 + 8)
    givens = {x: data[rows], y: labels[rows]}
    f = graphc.function([number], y @ T.tanh(x), givens=givens, device=native, dynamic_axes={data: 0})
    assert_matches(sum(map(f, range(3))), b @ np.tanh(a))
    assert len(planned) == 1
