"""mode="debug", turning rules off, and users' rules."""

import dataclasses

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends import spelling
from graphc.graph.traversal import toposort
from graphc.rewrite import STAGES, optional_names, pipeline
from tests.fuzz.oracle import as_written
from tests.gpu_support import need
from tests.models import reader, reader_batch
from tests.support import assert_matches, line_of


def ops(f):
    return [node.op.name for node in toposort(f.maker.region.rewritten()) if not node.op.is_view]


def test_a_right_training_step_passes_and_trains(native, rng):
    f, oracle = reader(native)[0].copy(mode="debug"), reader("numpy")[0]
    for width in (12, 12, 16):
        batch = reader_batch(rng, width=width)
        for got, expected in zip(f(*batch), oracle(*batch), strict=True):
            assert_matches(got, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_tensor_cores_are_allowed_their_rounding(precision, rng):
    need(precision)
    a, b = T.fmatrices("a", "b")
    f = graphc.function(
        [a, b], [T.nnet.relu(a.dot(b)), a.dot(b) > 0], "debug", device="cuda", precision=precision
    )
    x, y = rng.normal(size=(2, 64, 64)).astype("float32")
    assert 1e-4 < abs(f(x, y)[0] - np.maximum(x @ y, 0)).max() < 0.5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_rule_of_graphcs_is_blamed_at_extreme_values(dtype, rng):
    x, sizes = T.matrix("x", dtype), [0, 1e-30, 1e-9, 1e-3, 1, 17, 40, 95, 103, 720, 744, 1e6]
    for rule in (rule for stage in STAGES for rule in stage.rules):
        f = graphc.function([x], y := rule.example(x), "debug")
        for _ in range(12):
            assert f((rng.choice(sizes, (6, 6)) * rng.choice([-1, 1], (6, 6))).astype(dtype)).dtype == y.dtype


def test_a_wrong_kernel_is_named_and_changes_nothing(native, monkeypatch):
    def build():
        x, total = T.fvector("x"), graphc.shared(np.float32(0))
        y = T.sqrt(x) + 1
        return total, graphc.function([x], y, "debug", {total: total + y.sum()}, device=native)

    monkeypatch.setitem(spelling._INLINE, "sqrt", "sqrtf({0}) * ({0} == 9 ? 1.002f : 1)")
    total, f = build()
    assert_matches(f([1, 4, 16]), [2, 3, 5])
    with pytest.raises(
        graphc.KernelError, match=r"gives 4.006\d* where NumPy gives 4.0 at \[1\] \(1 of 3"
    ) as caught:
        f([1, 9, 16])
    assert line_of(build, "T.sqrt") in str(caught.value) and total.get_value() == 10
    with pytest.raises(graphc.KernelError, match=r"^sqrt: its kernel gives 3.006"):
        f.copy(mode=graphc.Mode(debug=True, without="fusion"))([1, 9, 16])


@graphc.rule(lambda x: T.tanh(x))
def tanh_is_nearly_linear(x):
    return x


def test_a_wrong_rule_is_found_inside_a_loop_and_behind_an_op_on_the_host(device):
    def build(where):
        x = T.dvector("x")
        y = graphc.as_op([T.dvector], [T.dvector])(np.negative)(x * 2)
        if where == "loop":
            y = graphc.scan(lambda h: 10 * T.tanh(h), outputs_info=y, n_steps=9)[0][-1]
        else:
            y = T.tanh(y * 1e8)
        return graphc.function([x], y, graphc.Mode(debug=True, rules=[tanh_is_nearly_linear]), device=device)

    for where, text in (("loop", "10 * T.tanh"), ("after", "1e8")):
        f = build(where)
        assert abs(f([1e-20])) < 1e-10
        with pytest.raises(
            graphc.RewriteError, match=rf"(?s)tanh_is_nearly_linear changed.*{line_of(build, text)}"
        ):
            f([1e-9])


@pytest.mark.parametrize(
    ("replace", "complaint"),
    [
        (lambda x: T.exp2(x / np.log(2))[1:], r"changed shape \(3,\) to shape \(2,\)"),
        (lambda x: x[1:] + x, "made a graph that fails: axis 0 has length 2"),
        (lambda x: T.log(-x), "to nan"),
        (lambda x: 3.0, "returned 3.0, which is not a symbolic variable"),
    ],
)
def test_other_ways_for_a_rule_to_be_wrong(replace, complaint):
    x, rule = T.dvector("x"), graphc.rule(lambda x: T.exp(x))(replace)
    with pytest.raises(graphc.RewriteError, match=complaint):
        graphc.function([x], T.exp(x), graphc.Mode(debug=True, rules=[rule]))([1, 2, 3])


def test_a_wrong_pass_is_named(monkeypatch):
    monkeypatch.setattr(pipeline, "cancel_transposes", lambda outputs: [x.T for x in outputs])
    x = T.dmatrix("x")
    with pytest.raises(graphc.RewriteError, match="the rewrite pass cancel_transposes changed"):
        graphc.function([x], -x, "debug")([[1, 2], [3, 4]])


def test_only_a_rule_that_says_so_may_remove_an_overflow():
    x, rule = T.dvector("x"), graphc.rule(lambda x: T.log(T.exp(x)))(lambda x: x)
    strict, lenient = (
        graphc.function(
            [x], T.log(T.exp(x)), graphc.Mode(debug=True, rules=[dataclasses.replace(rule, stabilises=s)])
        )
        for s in (False, True)
    )
    assert list(lenient([1e-20, 1000])) == [1e-20, 1000] and strict([1e-20]) == 1e-20
    with pytest.raises(graphc.RewriteError, match=r"changed inf to 1000\.0"):
        strict([1000])


def test_a_pattern_matches_any_dtype_rank_and_order_and_nothing_else():
    @graphc.rule(lambda x: T.sqr(x * 0.1).sum() + x.max())
    def found(x):
        return T.cos(x).sum(dtype=(T.sqr(x * 0.1)).dtype)

    def fires(x, y):
        return "cos" in ops(graphc.function([x], y, graphc.Mode(rules=found)))

    for x in (T.dvector(), T.ftensor3(), T.dmatrix()):
        assert fires(x, x.max() + T.sqr(0.1 * x).sum())
    x = T.dmatrix()
    assert not fires(x, T.sqr(x * 0.2).sum() + x.max()) and not fires(x, T.sqr(x * 0.1).sum() + (-x).max())
    assert not fires(x, T.sqr(x * 0.1).sum(0) + x.max(0))


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        (lambda x: x, "must apply an op"),
        (lambda x: 1, "must apply an op"),
        (lambda x, y: -x, "does not use its argument `y`"),
        (lambda x, w: T.nnet.conv2d(x, w), "does not accept.*give its types"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, complaint):
    with pytest.raises(TypeError, match=complaint):
        graphc.rule(pattern)


def test_a_rule_or_a_stage_can_be_turned_off(monkeypatch):
    x = T.dmatrix("x")
    y = T.log(T.nnet.softmax(x * 1)) ** 2
    for without, expected in [
        ([], ["LogSoftmax", "sqr"]),
        (["log_of_softmax"], ["Softmax", "log", "sqr"]),
        (["simplify", "specialise"], ["mul", "LogSoftmax", "pow"]),
    ]:
        assert ops(graphc.function([x], y, graphc.Mode(without=without))) == expected
    monkeypatch.setattr(graphc.config, "without", "stabilise:small_power")
    assert ops(graphc.function([x], y)) == ["Softmax", "log", "pow"]
    with pytest.raises(
        ValueError, match="no rule, stage or pass 'stabilize' to turn off; did you mean 'stabilise'"
    ):
        graphc.Mode(without=["stabilize"])
    with pytest.raises(ValueError, match=r"mode must be a graphc\.Mode or one of plain, nan_guard, debug"):
        graphc.function([x], y, "fast")
    with pytest.raises(TypeError, match=r"made by graphc\.rule"):
        graphc.Mode(rules=[len])


def test_with_everything_off_each_node_is_a_step_and_the_values_stay(native, rng):
    x, w = T.dtensor3("x"), T.dmatrix("w")
    cell = graphc.OpFromGraph([w], [T.tanh(w * 1)])
    h = graphc.scan(lambda row, h: cell(row.dot(w) + h), x, T.zeros_like(x[0]))[0]
    outputs = [h[-1], graphc.grad(T.log(T.nnet.softmax(h[-1])).sum(), w)]
    f = graphc.function([x, w], outputs, graphc.Mode(without=["fusion", *optional_names()]), device=native)
    values = [rng.normal(size=(3, 2, 4)), rng.normal(size=(4, 4))]
    for got, expected in zip(f(*values), as_written([x, w], outputs, values), strict=True):
        assert_matches(got, expected)
    assert not any(" + " in step.title for step in f.latest_plan().walk())


@pytest.mark.parametrize(
    ("pattern", "wrong"),
    [(lambda a, b: a >= b, lambda a, b: a > b), (lambda a, b: T.floor(a) + b, lambda a, b: a - 1 + b)],
)
def test_an_exact_tie_excuses_nothing_and_a_branch_adds_nothing_to_the_report(pattern, wrong):
    a, b = T.fvectors("a", "b")
    y = graphc.ifelse.ifelse(a[0] > 0, pattern(a, b), pattern(-a, b))
    with pytest.raises(graphc.RewriteError, match=r"(?s)^the rewrite rule <lambda> changed.*turns it off\.$"):
        graphc.function([a, b], y, graphc.Mode(debug=True, rules=graphc.rule(pattern)(wrong)))([1, 2], [1, 2])


def test_winograds_rounding_around_an_impulse_is_no_fault(rng):
    filters = rng.normal(size=(64, 64, 3, 3)).astype("float32")
    filters[1:, 3] = 0
    x, w = T.ftensor4("x"), graphc.shared(filters)
    f = graphc.function([x], T.nnet.conv2d(x, w, border_mode="half"), "debug", device="cpu")
    impulse = np.zeros((4, 64, 24, 24), "float32")
    impulse[1, 2, 9, 10] = impulse[:, 3] = 1  # only the first filter reads the plane, but no window is empty
    assert np.count_nonzero(f(impulse)[:, 1:]) > 63 * 9 and "Winograd" in str(f.latest_plan())


def test_a_wrong_kernel_in_a_loop_is_traced_to_its_node(native, monkeypatch):
    monkeypatch.setitem(spelling._INLINE, "sqrt", "sqrt({0}) * ({0} == 9 ? 2 : 1)")
    x = T.dvector("x")
    f = graphc.function([x], graphc.scan(T.sqrt, outputs_info=x, n_steps=3)[0], "debug", device=native)
    with pytest.raises(graphc.KernelError, match=r"^sqrt: its kernel gives 6\.0 where NumPy gives 3\.0"):
        f([4, 81])
