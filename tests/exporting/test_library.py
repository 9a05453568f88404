"""What a C caller gets: state, errors, branches, files and symbols."""

import runpy
import subprocess

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.ifelse import ifelse
from tests.exporting import support
from tests.exporting.support import BAD_ARGUMENT, BAD_FILE, BAD_SIZE, BAD_VALUE, Failure, Library, built, make
from tests.support import ROOT, assert_matches

on_each_target = pytest.mark.parametrize("native", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def classifier():
    """A training step with a lookup, a counter and an edit in place."""
    rng = np.random.default_rng(1)
    table, w = (
        graphc.shared(rng.normal(size=s).astype("f"), n) for n, s in [("table", (9, 4)), ("w", (4, 3))]
    )
    seen, words, labels, steps = (
        graphc.shared(np.zeros(9, "int32"), "seen"),
        *T.ivectors("words", "labels"),
        T.lscalar("steps"),
    )
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(table[words] @ w), labels).sum()
    updates = [(p, p - np.float32(0.1) * graphc.grad(loss, p)) for p in (table, w)]
    updates.append((seen, T.inc_subtensor(seen[words], np.int32(1))))
    inputs = [words, labels, graphc.In(steps, value=5, update=steps + 1)]
    f = graphc.function(inputs, {"loss": loss, "step": steps}, updates=updates, dynamic_axes={words: 0})
    return f, (table, w, seen)


def fails(status, text, call, *arguments):
    with pytest.raises(Failure, match=text) as caught:
        call(*arguments)
    assert caught.value.status == status


@on_each_target
def test_a_training_step_keeps_and_saves_its_state_and_a_failure_changes_none(native, tmp_path, rng):
    f, variables = classifier()
    library = built(f, tmp_path, [(4,), (4,)], native)
    assert "labels  int32    (words_0)" in library.header and "words_0, from 0 to 65536" in library.header
    for count in (5, 0, 1, 40, 2):
        words, labels = rng.integers(9, size=count, dtype="int32"), rng.integers(3, size=count, dtype="int32")
        for got, wanted in zip(library(words, labels), f(words, labels).values(), strict=True):
            assert_matches(got, wanted)
    before = library.state()
    for variable in variables:
        assert_matches(before[variable.name], variable.get_value())
    assert before["steps"] == 10

    fails(
        BAD_VALUE, r"an index is out of range for `\w+` \(test_library.py:\d+\)", library, words + 9, labels
    )
    fails(BAD_VALUE, "a label in `labels` is out of range", library, words, labels + 3)
    fails(BAD_SIZE, "axis 0 of `labels` is 1, but must equal words_0, which is 2", library, words, labels[:1])
    fails(BAD_SIZE, "exported for 0 to 65536", library, *np.zeros((2, 65537), "int32"))
    np.testing.assert_equal(library.state(), before)
    resumed = Library(tmp_path, weights=tmp_path / "saved.safetensors")
    np.testing.assert_equal(resumed(words, labels), library(words, labels))
    assert Library(tmp_path)(words, labels)[1] == 5


@pytest.fixture(scope="module")
def affine(tmp_path_factory):
    x, w = T.fmatrix("x"), graphc.shared(np.arange(6, dtype="float32").reshape(3, 2), "w")
    f = graphc.function([x], x @ w + 1, dynamic_axes={x: 0})
    return built(f, tmp_path_factory.mktemp("affine"), [(1, 3)], name="affine")


def test_bad_arrays_get_a_code_and_a_message(affine):
    x, out = np.ones((4, 3), "float32"), np.zeros((4, 2), "float32")

    def run(change):
        change(inputs := affine.described([x]), outputs := affine.described([out]))
        affine.call("run", affine.context, inputs, outputs)

    fails(
        BAD_SIZE,
        "axis 0 of `x` is -4, but no size is negative",
        run,
        lambda i, o: i[0].shape.__setitem__(0, -4),
    )
    fails(BAD_SIZE, "axis 1 of `x` is 2, but must be 3", affine, x[:, :2])
    fails(
        BAD_ARGUMENT, "`x` has 47 bytes, but its shape takes 48", run, lambda i, o: setattr(i[0], "bytes", 47)
    )
    fails(BAD_ARGUMENT, "`output0` has 8 bytes", run, lambda i, o: setattr(o[0], "bytes", 8))
    fails(BAD_ARGUMENT, "`x` is null", run, lambda i, o: setattr(i[0], "data", None))
    fails(BAD_ARGUMENT, "not aligned", run, lambda i, o: setattr(i[0], "data", i[0].data + 1))
    fails(BAD_ARGUMENT, "`output0` overlaps `x`", run, lambda i, o: setattr(o[0], "data", i[0].data + 8))
    fails(BAD_ARGUMENT, "null", affine.call, "run", None, None, None)
    assert not out.any()
    run(lambda i, o: None)
    assert out.tolist() == [[7, 10]] * 4


def test_a_missing_short_long_damaged_or_foreign_file_is_an_error(affine, tmp_path):
    good, path = (affine.folder / "affine.safetensors").read_bytes(), tmp_path / "weights"
    fails(BAD_FILE, "cannot open .*weights: No such file", Library, affine.folder, "affine", path)
    fails(BAD_FILE, "cannot read", Library, affine.folder, "affine", tmp_path)
    x = T.fmatrix("x")
    f = graphc.function([x], x @ graphc.shared(np.ones((2, 3), "float32"), "w") + 1)
    graphc.export(f, tmp_path, [(1, 2)], name="affine")
    for content, text in [
        (b"", "too short"),
        (good[:40], "too short"),
        (good[:-1], "too short"),
        (good + b"\0", "too long"),
        (good[:-1] + b"\1", "checksum"),
        ((tmp_path / "affine.safetensors").read_bytes(), "does not hold the weights of affine"),
    ]:
        path.write_bytes(content)
        fails(BAD_FILE, text, Library, affine.folder, "affine", path)
    fails(BAD_FILE, "cannot write", affine.call, "save", affine.context, bytes(tmp_path / "no/such"))
    fails(BAD_FILE, "not a plain file", affine.call, "save", affine.context, bytes(tmp_path))


def test_weights_of_one_name_fit_only_the_same_graph(tmp_path):
    x, (v, w) = T.fvector("x"), (graphc.shared(np.full(2, n, "float32"), "__metadata__") for n in (1, 2))
    support.built(graphc.function([x], x * v + T.tanh(x * w)), tmp_path / "a", [(2,)])
    graphc.export(graphc.function([x], T.tanh(x * w) + x * v), tmp_path / "b", [(2,)])
    fails(BAD_FILE, "does not hold", Library, tmp_path / "a", "model", tmp_path / "b/model.safetensors")


def test_adaptive_pooling_at_sizes_that_a_name_makes_vary(tmp_path, rng):
    x = T.ftensor3("x")
    f = graphc.function([x], graphc.nn.AdaptiveAvgPool1d(3)(x))
    library = support.built(f, tmp_path, [(2, 2, 7)], ranges={"x": {2: (4, 12)}})
    for length in range(4, 13):
        value = rng.normal(size=(2, 2, length)).astype("float32")
        np.testing.assert_allclose(np.squeeze(library(value)), f(value), atol=1e-6)


def test_the_program_refuses_a_file_of_another_type(affine):
    for x in (np.ones((2, 3)), np.ones(3, "f"), np.ones((2, 3, 1), "f"), np.ones((3, 2), "f").T):
        done, _ = support.run_main(affine.folder, "affine", [[x]])
        assert done.returncode == BAD_FILE and "float32 with 2 axes, in C order" in done.stderr
    assert "usage: affine" in support.run_main(affine.folder, "affine", [])[0].stderr


def test_two_libraries_link_into_one_program(affine, tmp_path):
    x = T.fmatrix("x")
    f = graphc.function([x], x @ graphc.shared(np.ones((3, 2), "float32")) - 1, dynamic_axes={x: 0})
    graphc.export(f, tmp_path, [(1, 3)], name="other")
    make(tmp_path)
    libraries = [(affine.folder, "affine"), (tmp_path, "other")]
    for folder, name in libraries:
        listed = subprocess.check_output(
            ["nm", "-gP", "--defined-only", folder / f"build/lib{name}.a"], text=True
        )
        assert all(line.startswith(f"{name}_") for line in listed.splitlines() if not line.endswith(":"))
    source = support.__file__.replace("support.py", "two_libraries.c")
    options = [word for folder, name in libraries for word in (f"-I{folder}", folder / f"build/lib{name}.a")]
    subprocess.run(
        ["cc", "-Wall", "-Werror", source, *options, "-lm", "-pthread", "-o", tmp_path / "both"], check=True
    )
    weights = [folder / f"{name}.safetensors" for folder, name in libraries]
    assert subprocess.check_output([tmp_path / "both", *weights], text=True) == "17 23 5 5\n"


@on_each_target
def test_ifelse_runs_only_the_side_that_is_taken(native, tmp_path):
    x, i, total = T.fvector("x"), T.lscalar("i"), graphc.shared(np.float32(0), "total")
    picked = ifelse(i < x.shape[0], x[i] * x, ifelse(x.sum() > 0, x[:1], x.reshape((2, -1)).sum(0)))
    f = graphc.function([x, i], picked, updates=[(total, total + picked.sum())], dynamic_axes={x: 0})
    library = built(f, tmp_path, [(4,), ()], native, ranges={x: {0: (2, 9)}})
    for values, index in [([1, 2, 3], 1), ([1, 2, 3], 7), ([-1, -2, -3, -4], 4), ([-1, -2, -3], 0)]:
        assert_matches(library(np.float32(values), np.int64(index))[0], f(np.float32(values), index))
    fails(BAD_SIZE, "Reshape", library, np.float32([-1, -2, -3]), np.int64(3))
    fails(BAD_VALUE, "index", library, np.float32([1, 2]), np.int64(-3))
    assert library.state()["total"] == total.get_value()


def test_a_users_template_and_the_nan_guard_come_along(tmp_path):
    smooth = runpy.run_path(ROOT / "examples/own_op_and_rule.py")["smooth"]
    x, values = T.fmatrix("x"), np.float32([[1, 2, 3], [4, 5, 6]])
    f = graphc.function([x], smooth(T.log(x)) + 1, mode="nan_guard")
    library = built(f, tmp_path, [values])
    assert_matches(library(values)[0], f(values))
    fails(BAD_VALUE, "the NaN guard found", library, -values)
    with pytest.raises(graphc.GraphError, match="shape rule of Smooth"):
        graphc.export(f, tmp_path, [values], ranges={x: {0: (2, 9)}})


def test_state_that_would_change_its_shape_is_a_bad_size(tmp_path):
    x, last = T.fvector("x"), graphc.shared(np.zeros(3, "float32"), "last")
    library = built(graphc.function([x], [], updates=[(last, x * 2)], dynamic_axes={x: 0}), tmp_path, [(3,)])
    library(np.float32([1, 2, 3]))
    fails(BAD_SIZE, r"the update of `last` has shape \(500,\)", library, np.ones(500, "float32"))
    assert library.state()["last"].tolist() == [2, 4, 6]


def test_random_streams_halves_and_odd_names_need_no_input(tmp_path):
    noise = graphc.tensor.random.RandomStreams(3).uniform((5,), dtype="float32")
    scale = graphc.shared(np.float16(2), 'a "scale" \\ ??/ é\n')
    f = graphc.function([], {"a b": (noise * scale).astype("float16"), "A-b": noise > 0.5}, name="no name")
    library = built(f, tmp_path)
    for _ in range(3):
        np.testing.assert_equal(library(), list(f().values()))
    assert library.state()[scale.name] == 2
