"""mode="nan_guard"."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.models import reader, reader_batch
from tests.support import assert_matches, line_of, run_python


def guarded(inputs, outputs, device, mode="nan_guard", **options):
    return graphc.function(inputs, outputs, mode=mode, device=device, **options)


def test_the_first_maker_is_named_though_no_result_shows_it(device):
    x = T.dvector("x")
    f = guarded([x], (T.sqrt(x) > 1).sum() + T.tanh(1 / x).sum(), device)
    assert_matches(f([4, 1]), 1 + np.tanh(0.25) + np.tanh(1))
    with pytest.raises(FloatingPointError, match=r"^sqrt: made NaN at \[1\], from -2.0 \(2 of 3 elements\)"):
        f([1, -2, -3])
    with pytest.raises(AssertionError, match=r"^true_div: made an infinity at \[2\], from 1 and 0.0"):
        f([1, 2, 0])
    with pytest.raises(graphc.NanError, match=r"its input `x` already holds NaN at \[0\]"):
        f([np.nan, 1, 1])


def test_a_gradient_is_traced_to_the_line_that_it_is_the_gradient_of(device):
    def build():
        w = graphc.shared(np.zeros(3), "w")
        norm = T.sqrt(T.sqr(w).sum())
        return w, guarded([], norm, device, updates={w: w - graphc.grad(norm, w)})

    w, f = build()
    with pytest.raises(graphc.NanError, match=rf"Gradient of: \S*{line_of(build, 'T.sqrt')}"):
        f()
    assert not w.get_value().any()


def test_what_is_discarded_or_meant_is_no_fault_but_what_is_chosen_is(device):
    x, keep = T.dmatrix("x"), T.bmatrix("keep")
    outputs = [
        T.switch(keep, 2 * T.log(x), 0),
        T.nnet.softmax(T.switch(keep, x, -np.inf) * 2),
        T.maximum(T.log(abs(x)), -100),
    ]
    f, values = guarded([x, keep], outputs, device), np.array([[-1.0, 0, 1]])
    for got, expected in zip(f(values, [[0, 0, 1]]), ([0, 0, 0], [0, 0, 1], [0, -100, 0]), strict=True):
        assert_matches(got, [expected])
    with pytest.raises(graphc.NanError, match=r"^log: made an infinity at \[0, 1\], from 0.0"):
        f(values, [[0, 1, 1]])
    with pytest.raises(graphc.NanError, match=r"^Softmax: made NaN"):
        f(values, [[0, 0, 0]])


def test_the_faults_can_be_chosen(device):
    x = T.dvector("x")
    only_nan, big = (guarded([x], T.exp(x) * x, device, graphc.Mode(nan_guard=k)) for k in ("nan", ["big"]))
    assert np.isinf(only_nan([1000])).all() and np.isnan(big([np.nan])).all()
    with pytest.raises(graphc.NanError, match=r"^mul: made NaN at \[0\], from 0.0 and -inf"):
        only_nan([-np.inf])
    with pytest.raises(graphc.NanError, match=r"^exp: made a value beyond 1e\+10"):
        big([30])
    with pytest.raises(ValueError, match="nan_guard may list nan, inf, big"):
        graphc.Mode(nan_guard="huge")


@pytest.mark.parametrize("on_host", [False, True])
def test_a_node_in_a_loop_is_named(device, on_host):
    def build():
        x, n = T.dvector("x"), T.lscalar("n")

        def step(t, h):
            return T.log(h) + (0 * h[:t].sum() if on_host else 0), graphc.until(h.sum() > 1e6)

        return guarded([x, n], graphc.scan(step, T.arange(n), x)[0], device)

    f = build()
    assert_matches(f([9.0, 1e7], 5), np.log([[9, 1e7]]))
    with pytest.raises(
        graphc.NanError, match=rf"(?s)^log: made NaN at \[1\].*{line_of(build, 'T.log')}"
    ) as caught:
        f([1e5, 2], 5)
    assert on_host or "at step 2 of the loop" in str(caught.value)


def test_ops_on_the_host_and_branches_are_guarded(device):
    @graphc.as_op([T.dvector], [T.dvector])
    def ratio(v):
        return v / v[0]

    x = T.dvector("x")
    f = guarded([x], graphc.ifelse.ifelse(x[1] > 0, ratio(x) + 1, T.arcsin(x)), device)
    assert_matches(f([2, 4]), [2, 3])
    with pytest.raises(graphc.NanError, match=r"(?s)^ratio: made NaN at \[0\].*on the host"):
        f([0, 4])
    with pytest.raises(graphc.NanError, match=r"^arcsin: made NaN at \[1\], from -4"):
        f([0, -4])


def test_a_guarded_step_trains_as_a_plain_one_does_and_keeps_its_other_errors(native, rng):
    f, oracle = reader(native)[0].copy(mode="nan_guard"), reader("numpy")[0]
    for _ in range(3):
        images, labels = reader_batch(rng)
        for got, expected in zip(f(images, labels), oracle(images, labels), strict=True):
            assert_matches(got, expected)
    with pytest.raises(graphc.LabelError):
        f(images, labels + 9)


def test_one_flag_guards_a_whole_program():
    script = "import graphc.tensor as T\nx = T.dscalar()\nprint(T.exp(T.log(x)).eval({x: -1}))"
    assert run_python("-c", script, flags="device=numpy").stdout == "nan\n"
    done = run_python("-c", script, flags="device=numpy,mode=nan_guard", check=False)
    assert "graphc.NanError: log: made NaN, from -1.0." in done.stderr and "<string>:3" in done.stderr


def test_neither_an_open_bound_nor_folding_hides_a_fault(device):
    x = T.dvector("x")
    with pytest.raises(graphc.NanError, match=r"^log: made an infinity at \[1\]"):
        guarded([x], T.log(T.clip(x, 0, np.inf)).sum(), device)([1, -1])
    with pytest.raises(graphc.NanError, match=r"^log: made NaN at \[1\], from -1"):
        guarded([x], x + T.log(np.array([1.0, -1])), device)([1, 2])
