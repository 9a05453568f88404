"""Programs on disk: a warm start plans nothing, and no Program serves a graph or a target but its own."""

import dataclasses
import shutil

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.execute.program_cache import GraphKey
from graphc.ops.reduce import Sum
from tests.models import reader, reader_batch
from tests.support import ROOT, assert_matches, run_python

SCRIPT = """
import sys, numpy as np, graphc, graphc.tensor as T
x, w = T.fmatrix(), graphc.shared(np.ones((3, 3), "float32"))
h = graphc.scan(lambda row, h: h.dot(w) + row, x, T.zeros(3, "float32"))[0][-1]
f = graphc.function([x], h.sum(), updates={w: w / 2}, device="cpu", profile=False)
print(*(f(np.ones((rows, 3), "float32")) for rows in (2, 3, 4)), "jinja2" in sys.modules)
"""


def test_a_second_process_plans_nothing_until_graphcs_own_code_changes(tmp_path):
    flags = f"cache_dir={tmp_path / 'cache'}"
    results = "12.0 14.25 8.203125"
    assert run_python("-c", SCRIPT, flags=flags).stdout == f"{results} True\n"
    assert run_python("-c", SCRIPT, flags=flags).stdout == f"{results} False\n"  # no template was rendered

    shutil.copytree(ROOT / "graphc", tmp_path / "graphc")
    assert run_python("-c", SCRIPT, flags=flags, cwd=tmp_path).stdout == f"{results} False\n"
    with open(tmp_path / "graphc/backends/cpu/templates/map.c.j2", "a") as template:
        template.write("{# changed #}")
    assert run_python("-c", SCRIPT, flags=flags, cwd=tmp_path).stdout == f"{results} True\n"


def test_another_function_of_the_same_graph_plans_nothing(native, rng, planned):
    batches = [reader_batch(rng, 3, width) for width in (12, 14, 9)]
    first = [f(*batch) for f in [reader(native)[0]] for batch in batches]
    count = len(planned)
    again = [f(*batch) for f in [reader(native)[0]] for batch in batches]
    assert len(planned) == count > 0
    for a, b in zip(first, again, strict=True):
        assert all(map(np.array_equal, a, b))


def loop(x, step):
    return graphc.scan(step, x, T.zeros_like(x[0]))[0]


def test_graphs_that_differ_in_one_thing_each_get_their_own_results(rng, planned):
    a, b = rng.normal(size=(2, 3, 3))
    cases = [
        (lambda x, y: x - y, a - b),
        (lambda x, y: y - x, b - a),
        (lambda x, y: x * 2 + y, a * 2 + b),
        (lambda x, y: x * 3 + y, a * 3 + b),
        (lambda x, y: (x + y).sum(0), (a + b).sum(0)),
        (lambda x, y: (x + y).sum(1), (a + b).sum(1)),
        (lambda x, y: (x + y)[1:], (a + b)[1:]),
        (lambda x, y: (x + y)[:2], (a + b)[:2]),
        (lambda x, y: x.dot(a) + y.dot(b), a @ a + b @ b),
        (lambda x, y: x.dot(b) + y.dot(a), a @ b + b @ a),  # the same Program, with other constants
        (lambda x, y: x.dot(a) + y.dot(a), a @ a + b @ a),
        (lambda x, y: loop(x + y, lambda row, h: h + row), (a + b).cumsum(0)),
        (lambda x, y: loop(x + y, lambda row, h: h - row), -(a + b).cumsum(0)),
    ]
    for build, expected in cases:
        x, y = T.dmatrices(2)
        assert_matches(graphc.function([x, y], build(x, y), device="cpu")(a, b), expected)
    assert len(planned) == len(cases) - 1


def test_a_mode_an_update_or_a_setting_is_part_of_the_key(planned, monkeypatch):
    def call(update=False, **options):
        w = graphc.shared(np.array([1.0, -1.0]))
        root = T.sqrt(w) + 1
        graphc.function(
            [], [] if update else root, updates={w: root} if update else {}, device="cpu", **options
        )()
        return w.get_value()[0]

    assert (call(), call(update=True), call()) == (1, 2, 1) and len(planned) == 2
    with pytest.raises(graphc.NanError):
        call(mode="nan_guard")
    call(profile=True), call(mode=graphc.Mode(without="fusion"))
    monkeypatch.setattr(graphc.config, "winograd", "off")
    call()
    assert len(planned) == 6


def test_a_users_subclass_of_an_op_is_never_keyed():
    @dataclasses.dataclass(frozen=True)
    class Own(Sum):
        pass

    x = T.dvector()
    assert (
        GraphKey([x], [Sum((0,), "float64")(x)]).digest
        and not GraphKey([x], [Own((0,), "float64")(x)]).digest
    )


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"X" + data[1:]])
def test_a_damaged_program_is_planned_again(cache_dir, planned, damage):
    x = T.dvector()
    graphc.function([x], x * 5, device="cpu")([1, 2])
    (path,) = cache_dir.glob("*.program")
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert list(graphc.function([x], x * 5, device="cpu")([1, 2])) == [5, 10]
    assert len(planned) == 2


def test_a_program_that_others_could_have_written_is_not_loaded(cache_dir, planned):
    x = T.dvector()
    graphc.function([x], x * 5, device="cpu")([1, 2])
    next(cache_dir.glob("*.program")).chmod(0o666)
    with pytest.warns(UserWarning, match="does not trust its cache"):
        assert list(graphc.function([x], x * 5, device="cpu")([1, 2])) == [5, 10]
    assert len(planned) == 2


def test_the_nan_guard_knows_which_constant_holds_an_infinity():
    def call(mask, value):
        x = T.fvector()
        return graphc.function([x], x + np.float32(mask), device="cpu", mode="nan_guard")(np.float32(value))

    call([1, 2], [1, 1])
    assert list(call([-np.inf, 2], [1, 1])) == [-np.inf, 3]
    with pytest.raises(graphc.NanError):
        call([3e38, 2], [3e38, 1])


def test_a_graph_with_a_subgraph_as_an_op_is_planned_once(planned):
    for _ in range(2):
        x = T.dvector()
        twice = graphc.OpFromGraph([x], [2 * x])
        assert list(graphc.function([x], twice(x), device="cpu")([1, 2])) == [2, 4]
    assert len(planned) == 1
