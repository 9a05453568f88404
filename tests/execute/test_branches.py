"""`ifelse`, and the other nodes that cut a function into segments."""

import cProfile
import pickle
import pstats

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.ifelse import ifelse
from graphc.printing import Print
from tests.support import assert_matches


def spy(x, name, seen):
    return Print(global_fn=lambda op, value: seen.append(name))(x)


def test_only_the_side_that_is_taken_runs_in_the_gradient_too(device):
    c, x, w, seen = T.iscalar("c"), T.dvector("x"), T.dvector("w"), []
    h = spy(T.exp(x), "both", seen)
    cost = ifelse(c, (spy(h, "then", seen) * w).sum(), (spy(T.log(x - 1), "else", seen) * h).sum())
    f = graphc.function([c, x, w], [cost, *T.grad(cost, [x, w])], device=device)
    for got, expected in zip(f(1, [0, 1], [2, 3]), [2 + 3 * np.e, [2, 3 * np.e], [1, np.e]], strict=True):
        assert_matches(got, expected)  # the other side has a NaN here
    assert seen.count("both") == 1 and "else" not in seen
    seen.clear()
    for got, expected in zip(f(0, [2], [1, 2, 3]), [0, [np.e**2], [0, 0, 0]], strict=True):
        assert_matches(got, expected)  # and this one a shape error
    assert "then" not in seen


def test_measuring_a_side_does_not_compute_it(device):
    x, i = T.dmatrix("x"), T.lscalar("i")
    f = graphc.function([x, i], ifelse(i < x.shape[0], x[i], T.zeros_like(x[i])), device=device)
    assert [f([[1, 2]], i).tolist() for i in (0, 5)] == [[1, 2], [0, 0]]


@pytest.mark.parametrize("depth", [3, 40])
def test_chains_of_branches_match_switch(rng, depth):
    x, flags = T.dvector("x"), T.bvector("flags")

    def build(choose):
        a, b = x, T.cos(x)
        for level in range(depth):
            c = flags[level] > 0
            inner = choose(flags[level - 1], T.sin(b), a * b)
            a, b = choose(c, a + T.tanh(b), inner), choose(c, choose(c, b, a), T.sin(a))
        cost = (a * b).sum()
        return graphc.function([x, flags], [cost, T.grad(cost, x)])

    lazy, eager = build(ifelse), build(T.switch)
    for _ in range(4):
        values = rng.normal(size=3), rng.integers(0, 2, depth, "int8")
        for pair in zip(lazy(*values), eager(*values), strict=True):
            assert_matches(*pair)


# From a choice, its condition, the value so far, and a layer.
CHAINS = {
    "a layer or none": lambda choose, c, h, layer: choose(c, h + layer(h), h),
    "one layer or another": lambda choose, c, h, layer: choose(c, layer(h), T.sin(h)),
    "a nest": lambda choose, c, h, layer: choose(c, layer(h), T.ones(3)),
    "by the data": lambda choose, c, h, layer: choose(c & (h.sum() < 99), h + layer(h), h),
    "early exits": lambda choose, c, h, layer: layer(h),
}


def chain(name, length, choose, runs):
    x, keep, rng = T.dvector("x"), T.bvector("keep"), np.random.default_rng(0)
    weights, h, exits = [graphc.shared(rng.normal(size=(3, 3))) for _ in range(length)], x, 0
    for k, w in enumerate(weights):
        h = CHAINS[name](choose, keep[k] > 0, h, lambda h, w=w: T.tanh(spy(h.dot(w), "layer", runs)))
        exits += choose(keep[k] > 0, h.sum(), np.float64(0))
    return [x, keep], T.grad(exits if name == "early exits" else h.sum(), [x, *weights])


@pytest.mark.parametrize("name", CHAINS)
def test_the_gradient_of_a_chain_of_branches_takes_linear_work(name):
    def calls(length):
        with cProfile.Profile() as profile:
            f = graphc.function(*chain(name, length, ifelse, runs := []))
            f(np.ones(3), np.ones(length, "int8"))
        assert length <= len(runs) <= 2 * length
        return pstats.Stats(profile).total_calls

    assert calls(80) < 4.6 * calls(20)


@pytest.mark.parametrize("name", CHAINS)
def test_deferred_values_are_right(device, rng, name):
    lazy = graphc.function(*chain(name, 5, ifelse, []), device=device)
    eager = graphc.function(*chain(name, 5, T.switch, []))
    for keep in ([1, 1, 1, 1, 1], [1, 0, 1, 1, 1], [1, 1, 0, 1, 0], [0, 0, 0, 0, 0]):
        for pair in zip(lazy(x := rng.normal(size=3), keep), eager(x, keep), strict=True):
            assert_matches(*pair)


def test_what_no_taken_side_needs_is_not_computed():
    x, keep, seen = T.dvector("x"), T.bvector("keep"), []
    shared = spy(T.exp(x), "shared", seen)
    y = x
    for k in range(4):
        y = ifelse(keep[k], y + shared, y)
    f = graphc.function([x, keep], y, profile=True)
    assert "deferred0" in graphc.debugprint(f, file="str")
    assert f([0], [0, 0, 0, 0]) == 0 and not seen
    assert f([0], [1, 0, 1, 1]) == 3 and len(seen) == 1
    assert "Defer" in str(f.latest_plan()) and "Force" in str(f.profile)


def test_a_deep_nest_of_branches_needs_no_deep_recursion():
    n, x = T.lscalar("n"), T.dscalar("x")
    y = x
    for k in range(600):
        y = ifelse(T.eq(n, k), x * k, y + x)
    f = graphc.function([n, x], [y, T.grad(y, x)])
    assert f(-1, 2) == [1202, 601] and f(500, 2) == [1198, 599]
    assert "Defer" in str(f.latest_plan()) and pickle.loads(pickle.dumps(f))(599, 1) == [599, 599]


def test_a_failure_in_a_later_segment_changes_nothing(device):
    x, i, total = T.dvector("x"), T.lscalar("i"), graphc.shared(0.0)
    picked = x[x > 0][i]
    f = graphc.function([x, i], picked, updates={total: total + x.sum()}, device=device)
    with pytest.raises(IndexError, match=r"(?s)index 2 is out of range.*picked = x\[x > 0\]\[i\]"):
        f([1, -1, 2], 2)
    assert total.get_value() == 0 and f([1, -1, 2], 1) == 2 and total.get_value() == 2


def test_a_size_from_data_is_computed_by_kernels_and_only_once(native):
    x = T.dmatrix("x")
    h = T.tanh(x.dot(x))
    f = graphc.function([x], h[: (h > 0).sum() // 2], device=native)
    assert_matches(f(np.eye(4)), np.tanh(np.eye(4))[:2])
    steps = f.latest_plan().steps
    assert sum(step.ops.count("MatMul") for step in steps) == 1 and "Fetch to the host" in [
        s.title for s in steps
    ]
    assert "planned when a call reaches them" in str(f.plan((4, 4)))


def test_rules_see_across_segments(device):
    x, seen = T.dmatrix("x"), []
    p = T.nnet.softmax(x)
    f = graphc.function([x], [spy(p, "p", seen), T.log(p)], device=device)
    assert_matches(f([[0, 2000]])[1], [[-2000, 0]])


def test_assert_names_its_message_and_line(device):
    x = T.dvector("x")
    f = graphc.function([x], T.Assert("x must be positive")(x, (x > 0).all()) * 2, device=device)
    assert_matches(f([1]), [2])
    with pytest.raises(AssertionError, match=r"(?s)Assert: x must be positive.*test_branches.py"):
        f([-1])


def test_print_shows_values_and_attributes(capsys):
    x = T.dvector("x")
    Print("size", ["shape"])(Print("x")(x)).eval({x: [1, 2]})
    assert capsys.readouterr().out == "x __str__ = [1. 2.]\nsize shape = (2,)\n"


def test_debugprint_shows_what_is_inside_loops_and_branches():
    x = T.dvector("x")
    y = graphc.map(T.tanh, ifelse(x[0], T.exp(x), x))[0]
    for shown in (y, graphc.function([x], y)):
        text = graphc.debugprint(shown, file="str")
        assert "IfElse" in text and "exp(" in text and "    row0 = tanh(" in text
