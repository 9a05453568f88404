"""Users' own ops, test values, and pickles."""

import copy
import pickle

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import gradient
from graphc.ifelse import ifelse
from tests.support import assert_matches, run_python


class Scaled(graphc.Op):
    """(x, factor) -> x * factor, computed in place."""

    __props__ = ()

    def make_node(self, x, factor):
        return graphc.Apply(self, [x, factor], [x.type()])

    def perform(self, node, inputs, output_storage):
        if inputs[1] < 0:
            raise KeyError("a negative factor")
        inputs[0] *= inputs[1]
        output_storage[0][0] = inputs[0]

    def grad(self, inputs, output_grads):
        return [self(output_grads[0], inputs[1]), gradient.grad_undefined(self, 1, inputs[1])]


@graphc.as_op(T.dvector, T.dvector)
def positives(x):
    return x[x > 0]


def test_an_op_runs_between_segments_and_cannot_change_its_arguments(device):
    x, k, w = T.dvector("x"), T.dscalar("k"), graphc.shared(np.ones(2))
    y = Scaled()(x, k) * Scaled()(w, k)
    f = graphc.function([x, k], [positives(y) + 1, T.grad(y.sum(), x)], device=device)
    for pair in zip(f(value := np.array([1.0, -1]), 3), [[10], [9, 9]], strict=True):
        assert_matches(*pair)
    assert value.tolist() == [1, -1] and w.get_value().tolist() == [1, 1]
    assert "positives on NumPy" in str(f.latest_plan())


def test_an_ops_own_error_gets_the_report_as_a_note():
    x, k = T.dvector("x"), T.dscalar("k")
    with pytest.raises(
        KeyError, match=r"(?s)a negative factor.*Scaled: raised KeyError.*shape \(1,\).*test_extending"
    ):
        Scaled()(x, k).eval({x: [1], k: -1})
    with pytest.raises(
        TypeError, match=r"(?s)declared float64\(\?\), but perform stored float64 of shape \(\)"
    ):
        graphc.as_op(T.dvector, T.dvector)(np.sum)(x).eval({x: [1]})


def test_a_missing_gradient_is_an_error_only_if_it_is_needed():
    x, k = T.dmatrix("x"), T.dscalar("k")
    cost = graphc.map(lambda row: Scaled()(row, k), x)[0].sum()
    assert_matches(T.grad(cost, x).eval({x: [[1], [2]], k: 3}), [[3], [3]])
    with pytest.raises(graphc.UndefinedGradientError, match="Scaled has no gradient for input 1"):
        T.grad(cost, k)


def test_a_subgraphs_gradient_can_be_replaced_at_any_time_and_it_still_fuses():
    a, b, x = T.dvectors("a", "b", "x")
    block = graphc.OpFromGraph([a, b], [a * b])
    y = block(x, T.exp(x))
    assert_matches(T.grad(y.sum(), x).eval({x: [1]}), [2 * np.e])
    block.grad = lambda inputs, grads: (grads[0] * 5, T.zeros_like(inputs[1]))
    f = graphc.function([x], [y + 1, T.grad(y.sum(), x)], device="cpu")
    assert_matches(f([1])[1], [5])
    assert "NumPy" not in str(f.latest_plan())
    partly = graphc.OpFromGraph(
        [a, b], [a * b], grad_overrides=["default", lambda inputs, grads: grads[0] * 7]
    )
    assert_matches(T.grad(partly(x, x).sum(), x).eval({x: [2]}), [9])


def test_verify_grad_tells_right_from_wrong():
    point = [np.array([0.3, 2], "float32")]
    gradient.verify_grad(T.tanh, point)
    with pytest.raises(gradient.GradientError, match=r"input 0 at \[0\]"):
        gradient.verify_grad(lambda x: gradient.grad_scale(x, 1.1), point)


def test_test_values_reach_into_loops_and_gradients(monkeypatch):
    monkeypatch.setattr(graphc.config, "compute_test_value", "raise")
    x, seen = T.dmatrix("x"), []
    x.tag.test_value = [[1, 2], [3, 4]]

    def step(row, total):
        seen.append((result := total + row**2).tag.test_value.tolist())
        return result

    y = graphc.scan(step, x, T.zeros_like(x[0]))[0]
    slope = T.grad(y[-1].sum(), x)
    assert seen == [[1, 4]] and y.tag.test_value.tolist() == [[1, 4], [10, 20]]
    assert_matches((slope + 0).tag.test_value, [[2, 4], [6, 8]])
    assert_matches(graphc.function([x], slope, device="cpu")([[5]]), [[10]])


def test_a_function_with_loops_branches_and_ops_loads_in_another_process(device, tmp_path):
    x, total = T.dvector("x"), graphc.shared(1.0)
    y = graphc.scan(lambda v, s: s + v, ifelse(x[0], positives(x), x), total)[0]
    f = graphc.function([x], y, updates={total: y[-1]}, device=device)
    f([1, -1, 2])
    (tmp_path / "f").write_bytes(stored := pickle.dumps(f))
    assert b"cuda" not in stored.replace(bytes(__file__, "utf8"), b"")
    script = "import pickle, sys; f = pickle.load(open(sys.argv[1], 'rb')); print(f([1, -1, 2]), f.device)"
    assert run_python("-c", script, tmp_path / "f", flags="device=numpy").stdout == "[5. 7.] numpy\n"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_a_deep_graph_is_copied_without_recursion(duplicate):
    x = y = T.dvector("x")
    for _ in range(1000):
        y = y[::-1] + x
    for _ in range(2):
        twin, source = duplicate([y, x])
    assert source is not x and twin.eval({source: [1, 1]}).tolist() == [1001, 1001]


def test_rop_uses_an_ops_own_rule_and_not_its_gradient():
    class Cube(graphc.Op):
        itypes = otypes = (T.dvector,)

        def perform(self, node, inputs, output_storage):
            output_storage[0][0] = inputs[0] ** 3

        def R_op(self, inputs, tangents):
            return [3 * inputs[0] ** 2 * tangents[0]]

    x, v = T.dvectors("x", "v")
    square = graphc.OpFromGraph([x], [x * x], grad_overrides=lambda inputs, grads: grads)
    steered = graphc.OpFromGraph([x], [x * x], rop_overrides=lambda inputs, tangents: [tangents[0] * 7])
    tangents = T.Rop([Cube()(x) * 2, square(x), steered(x)], x, v)
    assert [t.tolist() for t in graphc.function([x, v], tangents)([2], [10])] == [[240], [40], [70]]
