"""The rewrite engine and its rules."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.graph.engine import Stage, rewrite
from graphc.graph.patterns import Node
from graphc.graph.traversal import toposort
from graphc.ops import scalar
from graphc.rewrite import STAGES, Pipeline
from tests.fuzz.oracle import as_written
from tests.support import assert_matches

RULES = [rule for stage in STAGES for rule in stage.rules]


def test_the_stages_have_their_names():
    assert [stage.name for stage in STAGES] == ["merge", "fold", "simplify", "stabilise", "specialise"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_rule_fires_on_its_example_and_keeps_the_value(rule, dtype, rng):
    x, pipeline = T.matrix("x", dtype), Pipeline()
    written = rule.example(x)
    rewritten = pipeline.optimise([written])
    assert rule.name in [entry.name for entry in pipeline.log]
    values = [rng.uniform(0.1, 0.9, (3, 3)).astype(dtype)]
    assert_matches(as_written([x], rewritten, values)[0], as_written([x], [written], values)[0])


def test_equal_nodes_and_constants_merge():
    x = T.dvector("x")
    a, b = Pipeline().optimise([T.exp(x * 2.5), T.exp(x * 2.5)])
    assert a is b and len(toposort([a])) == 2


def test_no_nan_is_simplified_away(device):
    x = T.dvector("x")
    for result in graphc.function([x], [x / x, 0 * x, x - x], device=device)([np.inf]):
        assert np.isnan(result).all()


def test_no_shape_error_is_simplified_away(device):
    a, b = T.dvectors("a", "b")
    f = graphc.function([a, b], [(a + b).shape, T.ones_like(a) * b], device=device)
    with pytest.raises(ValueError, match="axis 0 has length 2 in `a`, but 3 in `b`"):
        f(np.ones(2), np.ones(3))


def test_a_large_constant_is_not_made_by_folding():
    (zeros,) = Pipeline().optimise([T.zeros((1000, 1000)) + 1])
    assert all(x.owner or x.data.size == 1 for node in toposort([zeros]) for x in node.inputs) and zeros.owner


@pytest.mark.parametrize(
    ("replace", "complaint"),
    [
        (lambda node, x: 1 / 0, "raised ZeroDivisionError"),
        (lambda node, x: x.sum(), "changed the type"),
        (lambda node, x: T.exp(x + 0), "never settles"),
    ],
)
def test_a_broken_rule_is_an_error_that_names_the_users_line(replace, complaint):
    stage = Stage("broken")
    stage.rule(Node(scalar.exp, "x"), example=T.exp)(replace)
    with pytest.raises(graphc.RewriteError, match=rf"(?s){complaint}.*test_rewrites\.py"):
        rewrite([T.exp(T.dvector())], stage)


@pytest.mark.sweep
def test_a_deep_graph_needs_no_recursion():
    x = y = T.dvector("x")
    for _ in range(1500):
        y = (T.tanh(y) + x)[::-1]
    f = graphc.function([x], [y, T.grad(y.sum(), x)])
    assert len(graphc.debugprint(y, file="str").splitlines()) > 4500
    assert len(f.plan((3,), target="cpu").steps) > 100 and np.isfinite(f([0.1, 0.2, 0.3])).all()
