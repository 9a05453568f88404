"""The apply-node report, and what a failed or empty call leaves behind."""

import pickle
import re

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.tensor.signal.pool import pool_2d
from tests.models import reader, reader_batch
from tests.support import assert_matches


def report(error_type, f, *arguments):
    with pytest.raises(error_type) as caught:
        f(*arguments)
    assert isinstance(caught.value, graphc.GraphError)
    return str(caught.value)


def stem(images, w1, b1):
    return T.nnet.relu(T.nnet.conv2d(images, w1) + b1.dimshuffle("x", 0, "x", "x"))


def test_a_shape_error_gives_the_whole_report(device):
    images, w1 = T.ftensor4("images"), graphc.shared(np.ones((2, 4, 1, 1), "float32"), "w1")
    f = graphc.function([images], stem(images, w1, graphc.shared(np.ones(2, "float32"))), device=device)
    lines = report(ValueError, f, np.ones((8, 3, 5, 10), "float32")[..., ::2]).splitlines()
    position = "step 1 of 4" if device == "numpy" else "step 1 of 1, fused with add and relu"
    assert lines[:4] == [
        "Conv2d: `images` has 3 channels, but the filters `w1` expect 4.",
        f"  Apply node:  Conv2d(images, w1), {position}",
        "  Input 0:     images  float32  shape (8, 3, 5, 5)  strides (600, 200, 40, 8)",
        "  Input 1:     w1      float32  shape (2, 4, 1, 1)  strides (16, 4, 4, 4)  values "
        "[[[[1.]], [[1.]], [[1.]], [[1.]]], [[[1.]], [[1.]], [[1.]], [[1.]]]]",
    ]
    line = stem.__code__.co_firstlineno + 1
    assert re.fullmatch(rf"  Built at: +\S*test_errors.py:{line}, in stem:  return T.nnet.relu\(.*", lines[4])
    assert "Called from" in lines[5] and "f = graphc.function" in lines[5] and "Hint" in lines[-1]


def test_a_data_error_gives_the_whole_report(device):
    x, w, y = T.fmatrix("x"), graphc.shared(np.ones((2, 40), "float32")), T.ivector("y")
    costs = T.nnet.categorical_crossentropy(T.nnet.softmax(x.dot(w)), y)
    f = graphc.function([x, y], T.grad(costs.mean(), w), device=device)
    for label, error_type in [(40, ValueError), (-1, IndexError)]:
        text = report(error_type, f, np.ones((3, 2), "float32"), [0, label, 2])
        assert text.startswith(
            f"SoftmaxCrossEntropy: label {label}, at [1] in `y`, is out of range for 40 classes."
        )
        assert re.search(r"step \d+ of \d+", text) and ("fused with" in text) == (device != "numpy")
        assert "float32  shape (3, 40)  strides (160, 4)\n" in text
        assert re.search(rf"int32  shape \(3,\)  strides \(4,\)  values \[ ?0, {label}, 2\]", text)
        assert "costs = T.nnet.categorical_crossentropy" in text


@pytest.mark.sanitize
def test_an_index_out_of_range_names_the_node_that_met_it(device):
    table, i, j = T.dmatrix("table"), T.lvector("i"), T.lvector("j")
    read = table[i]
    written = T.inc_subtensor(table[:, j], 1)
    f = graphc.function([table, i, j], [read, written], device=device)
    text = report(IndexError, f, np.ones((3, 2)), [0, 2**40], [0])
    assert f"index {2**40}, at [1] in `i`, is out of range for axis 0 of `table`, of length 3" in text
    assert "read = table[i]" in text
    assert "written = T.inc_subtensor" in report(IndexError, f, np.ones((3, 2)), [0, -3], [-3])


@pytest.mark.sanitize
def test_ctc_names_the_example(device):
    x, labels, lengths = T.ftensor3("x"), T.imatrix("labels"), T.ivector("lengths")
    costs = T.nnet.ctc_loss(x, labels, lengths)
    f, logits = (
        graphc.function([x, labels, lengths], T.grad(costs.sum(), x), device=device),
        np.ones((4, 2, 3), "f"),
    )
    assert "example 1 has label 3 at position 0" in report(ValueError, f, logits, [[1], [3]], [4, 4])
    assert "example 0 has the blank" in report(ValueError, f, logits, [[0], [1]], [4, 4])
    assert "example 1 has input length 5" in report(ValueError, f, logits, [[1], [1]], [4, 5])
    assert "example 0 has input length -1" in report(ValueError, f, logits, [[1], [1]], [-1, 4])
    assert "batch of 2, but `labels` has 1" in report(ValueError, f, logits, [[1]], [4, 4])


def test_an_error_in_a_gradient_points_at_the_forward_line(device):
    x, g = T.dvectors("x", "g")
    y = T.exp(x)
    f = graphc.function([x, g], T.grad(None, x, known_grads={y: g}), device=device)
    assert re.search(r"Gradient of: .*y = T.exp\(x\)", report(ValueError, f, np.ones(2), np.ones(3)))


def test_a_node_that_a_rewrite_absorbed_is_still_placed(device):
    x, y = T.dmatrix("x"), T.lvector("y")
    f = graphc.function([x, y], T.nnet.categorical_crossentropy(T.nnet.softmax(x), y), device=device)
    text = report(ValueError, f, np.ones((3, 2)), [0, 1])
    assert re.search(
        r"has 3 rows, but `y` has 2 labels.*\n.*step 1 of \d, as part of SoftmaxCrossEntropy", text
    )


def test_plan_reports_shape_errors_from_shapes_alone():
    a, b = T.dmatrices("a", "b")
    with pytest.raises(ValueError, match=r"(?s)`a` has 3 columns, but `b` has 2 rows.*shape \(2, 3\)"):
        graphc.function([a, b], a.dot(b)).plan((2, 3), (2, 3), target="sm_90")


def test_a_report_survives_pickling():
    x = T.dvector("x")
    with pytest.raises(IndexError) as caught:
        x[3].eval({x: [1.0]})
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_failed_call_changes_nothing(device, rng):
    (f, parameters), (images, labels) = reader(device), reader_batch(rng)
    before = [p.get_value() for p in parameters]
    report(ValueError, f, images, labels + 5)
    report(ValueError, f, images[:, :1], labels)
    for p, value in zip(parameters, before, strict=True):
        np.testing.assert_array_equal(p.get_value(), value)
    f(images, labels)
    assert not np.array_equal(parameters[0].get_value(), before[0])


def test_an_empty_batch_gives_empty_outputs_and_zero_gradients(device, rng):
    f, parameters = reader(device)
    costs, *gradients = f(*reader_batch(rng, count=0))
    assert costs.shape == (0,)
    for gradient, p in zip(gradients, parameters, strict=True):
        assert_matches(gradient, np.zeros_like(p.get_value()))


def test_an_empty_batch_passes_through_a_classifier(device):
    x, y, w = T.dtensor3("x"), T.lvector("y"), graphc.shared(np.ones((6, 4)))
    p = T.nnet.softmax(x.reshape((x.shape[0], -1)).dot(w))
    cost = -T.mean(T.log(p)[T.arange(y.shape[0]), y])
    got = graphc.function([x, y], [p, p.argmax(1), T.grad(cost, w)], device=device)(np.ones((0, 2, 3)), [])
    assert [value.shape for value in got] == [(0, 4), (0,), (6, 4)] and not got[2].any()


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([np.ones(2), 1], {}, r"argument 0 \(`x`\) of function `f`: expected float32, got float64"),
        ([np.ones((2, 2), "float32"), 1], {}, r"argument 0 \(`x`\).*expected 1 dimensions, got 2"),
        ([[1], 1.5], {}, r"argument 1 \(`n`\).*expected int32"),
        ([[1], "one"], {}, r"argument 1 \(`n`\).*got str"),
        ([[[1], []], 1], {}, r"argument 0 \(`x`\).*rectangular"),
        ([[1]], {}, r"is missing argument 1 \(`n`\)"),
        ([[1], 1, 2], {}, r"takes 2 arguments \(x, n\), got 3"),
        ([[1], 1], {"x": [2]}, r"got argument 0 \(`x`\) twice"),
        ([[1], 1], {"m": 2}, "has no input named `m`"),
    ],
)
def test_a_bad_argument_is_named(arguments, keywords, message):
    x, n = T.fvector("x"), T.iscalar("n")
    with pytest.raises(TypeError, match=message):
        graphc.function([x, n], x * n, name="f")(*arguments, **keywords)


def test_a_missing_input_is_traced_to_the_line_that_needs_it():
    x, forgotten = T.dvectors("x", "forgotten")
    total = x + forgotten
    with pytest.raises(graphc.MissingInputError, match=r"(?s)`forgotten` is needed.*total = x \+ forgotten"):
        graphc.function([x], total)


def test_an_axis_that_only_becomes_empty_later_is_treated_as_empty(device):
    x, i = T.dmatrix("x"), T.lvector("i")
    h = x[:, :-2]

    def narrow_after_wide(output):
        f = graphc.function([x, i], output, device=device, on_unused_input="ignore")
        f(np.ones((2, 9)), [0])
        return f(np.ones((2, 2)), [0])

    assert narrow_after_wide(pool_2d(h, (2, 4), True, None, (1, 2))).shape == (2, 0)
    assert narrow_after_wide(h.reshape((h.shape[1], -1))).shape == (0, 2)
    for output in (T.inc_subtensor(h[:, i], 1), h.argmax(1), x[:: h.shape[1]]):
        with pytest.raises(graphc.GraphError, match=r"is empty|out of range|cannot be zero"):
            narrow_after_wide(output)
