"""What a saved file looks like, and what is refused."""

import numpy as np
import onnx
import pytest

import graphc
import graphc.onnx
import graphc.tensor as T
from graphc import nn
from graphc.ifelse import ifelse
from graphc.onnx.writing import serialising
from graphc.tensor.random import MRG_RandomStreams
from tests.onnx.saving_support import Saved, assert_same, axes, check
from tests.support import line_of


def test_names_are_kept_and_made_unique(tmp_path, rng):
    x, nameless, again = T.fmatrix("x"), T.frow(), T.fscalar("x")
    first, second = (graphc.shared(rng.normal(size=(3, 3)).astype("float32"), "w") for _ in range(2))
    y = x.dot(first).dot(second) + nameless * again
    f = graphc.function([x, nameless, again], {"scores": y, "x": x, "w": first, "same": y})
    saved = Saved.of(f, tmp_path)
    graph = saved.model.graph
    assert {v.name: axes(v) for v in graph.input} == {"x": ["x_dim0", 3], "input1": [1, 3], "x_1": []}
    assert [v.name for v in graph.output] == ["scores", "x_2", "w", "same"]
    assert axes(graph.output[0]) == ["x_dim0", 3]
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    assert_same([weights["w_1"], weights["w_2"]], [first.get_value(), second.get_value()])
    arguments = np.ones((2, 3), "float32"), np.ones((1, 3), "float32"), np.float32(2)
    assert_same(saved(*arguments), list(f(*arguments).values()))
    assert (saved.model.ir_version, saved.model.opset_import[0].version) == (8, 18)


def test_a_branch_does_not_fix_an_axis(tmp_path):
    x, w = T.fmatrix("x"), graphc.shared(np.ones((3, 2), "float32"))
    calls = [[np.ones((2, n), "float32")] for n in (3, 4)]
    saved = check(tmp_path, [x], ifelse(T.eq(x.shape[1], 3), x.dot(w), x), *calls)
    assert axes(saved.model.graph.input[0]) == ["x_dim0", "x_dim1"]


def test_an_inputs_default_is_its_initializer(tmp_path):
    x, scale = T.fvector("x"), T.fscalar()
    saved = Saved.of(graphc.function([x, graphc.In(scale, "scale", 3)], x * scale), tmp_path)
    ones = np.ones(2, "float32")
    assert saved.session.run(None, {"x": ones})[0].tolist() == [3, 3]
    assert saved(ones, np.float32(5))[0].tolist() == [5, 5]


def test_what_is_constant_is_folded_and_takes_its_side(tmp_path):
    x, training = T.fvector("x"), T.bscalar("training")
    noisy = x + MRG_RandomStreams(1).normal(x.shape, dtype="float32")
    y = ifelse(training, noisy, T.switch(training, noisy, x)) * T.exp(T.constant(np.float32(2)))
    saved = Saved.of(graphc.function([x], y, givens={training: 0}), tmp_path)
    assert saved.ops == ["Mul", "Identity"]


def test_updates_that_no_output_reads_are_dropped(tmp_path, rng):
    x, calls, norm = T.fmatrix("x"), graphc.shared(0, "calls"), nn.BatchNorm1d(3)
    f = graphc.function([x], norm(x), updates={calls: calls + 1})
    saved, batch = Saved.of(f, tmp_path), rng.normal(size=(5, 3)).astype("float32")
    assert calls.get_value() == 0
    assert_same(saved(batch), f(batch))


def test_all_that_cannot_be_written_is_listed_with_its_line(tmp_path):
    @graphc.as_op([T.dmatrix], [T.dmatrix])
    def my_python(a):
        raise AssertionError("saving runs nothing")

    def build():
        x, total = T.dmatrix("x"), graphc.shared(0.0, "total")
        a = my_python(x) + my_python(T.constant(np.eye(2)))
        b = graphc.scan(lambda m: T.nlinalg.matrix_inverse(m), None, a, n_steps=2)[0]
        c = b + MRG_RandomStreams(1).uniform(x.shape)
        return graphc.function([x], c + total, updates={total: total + 1})

    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(
        graphc.onnx.UnsupportedError, match="cannot be written as ONNX, for 4 reasons"
    ) as caught:
        graphc.onnx.save(build(), path)
    lines = str(caught.value).splitlines()
    for subject, source in [
        ("my_python", "a = my_python"),
        ("Inverse", "b = graphc.scan"),
        ("A random draw", "c = b"),
        ("each call changes `total`", "return graphc"),
    ]:
        assert line_of(build, source) in lines[1 + next(n for n, line in enumerate(lines) if subject in line)]
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_weights_that_cannot_fit_are_refused(tmp_path):
    x, w = T.dmatrix("x"), graphc.shared(np.ones((3, 2)), "w")
    with pytest.raises(
        graphc.onnx.UnsupportedError, match=r"no call could succeed, since .* 2 columns, but `w` has 3"
    ):
        graphc.onnx.save(graphc.function([x], x.dot(w).dot(w)), tmp_path / "model.onnx")


def test_branches_too_deep_for_protobuf_are_refused(tmp_path):
    def nested(depth):
        y = x
        for k in range(depth):
            y = ifelse(x > k, y + 1, x)
        return y

    x = T.dscalar("x")
    check(tmp_path, [x], nested(30), [40.0], [3.5])
    with pytest.raises(graphc.onnx.UnsupportedError, match="more than 30 loops and branches"):
        graphc.onnx.save(graphc.function([x], nested(31)), tmp_path / "model.onnx")


def test_bad_arguments(tmp_path):
    class Wrapper:
        function = graphc.function([x := T.dvector()], x * 2)

    with pytest.raises(graphc.GraphTypeError, match="needs a compiled function, got a Variable"):
        graphc.onnx.save(Wrapper.x, tmp_path / "model.onnx")
    with pytest.raises(graphc.GraphTypeError, match="pass its attribute `function`"):
        graphc.onnx.save(Wrapper(), tmp_path / "model.onnx")
    with pytest.raises(graphc.onnx.UnsupportedError, match="has outputs"):
        graphc.onnx.save(graphc.function([], []), tmp_path / "model.onnx")
    with pytest.raises(FileNotFoundError, match=r"missing/model\.onnx"):
        graphc.onnx.save(Wrapper.function, tmp_path / "missing" / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_float64_convolution_warns_that_it_is_rounded(tmp_path, rng):
    x = T.dtensor4("x")
    f = graphc.function([x], T.nnet.conv2d(x, graphc.shared(rng.normal(size=(2, 2, 3, 3)))))
    with pytest.warns(UserWarning, match="Conv2d will be computed in float32") as caught:
        saved = Saved.of(f, tmp_path)
    assert caught[0].filename.endswith("saving_support.py")
    images = rng.normal(size=(1, 2, 5, 5))
    np.testing.assert_allclose(saved(images)[0], f(images), atol=1e-5, strict=True)


def test_weights_past_protobufs_limit_go_to_a_second_file(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(serialising, "LARGEST_FILE", 10_000)
    x, first, second = T.fmatrix("x"), nn.Linear(50, 41), nn.Linear(41, 30)
    saved = check(tmp_path, [x], second(first(x)), [rng.normal(size=(2, 50)).astype("float32")])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert sum(map(onnx.external_data_helper.uses_external_data, saved.model.graph.initializer)) == 2


def test_a_failed_write_leaves_the_old_files(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(serialising, "LARGEST_FILE", 0)
    monkeypatch.setattr(serialising.Path, "write_bytes", fail)
    for name in ("model.onnx", "model.onnx.data"):
        (tmp_path / name).write_text("old")
    x = T.fmatrix("x")
    with pytest.raises(OSError, match="No space"):
        graphc.onnx.save(graphc.function([x], nn.Linear(40, 40)(x)), tmp_path / "model.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old", "old"]
