"""Users' ops with templates, and the report when a compiler refuses."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

import graphc
import graphc.tensor as T
from examples.own_op_and_rule import Smooth, smooth
from tests.support import ROOT, assert_matches, line_of, run_python


def smoothed(x):
    return lfilter([0.25], [1, -0.75], x, axis=-1)


class Pairs(graphc.Op):
    """The sum of each two neighbours, and whether the first is the larger."""

    itypes, otypes = (T.fvector,), (T.fvector, T.TensorType("bool", [False]))
    c_template = cuda_template = """
        const f32 a = {{ inputs[0] }}[2 * i], b = {{ inputs[0] }}[2 * i + 1];
        {{ outputs[0] }}[i] = a + b, {{ outputs[1] }}[i] = a > b;"""

    def infer_shape(self, node, shapes):
        if shapes[0][0] % 2:
            raise ValueError(f"the length must be even, but is {shapes[0][0]}")
        return [(shapes[0][0] // 2,)] * 2

    def perform(self, node, inputs, outputs):
        a, b = inputs[0][::2], inputs[0][1::2]
        outputs[0][0], outputs[1][0] = a + b, a > b


def variant(base, *arguments, **changes):
    return type(base.__name__, (base,), changes)(*arguments)


def test_the_example(native):
    printed = run_python(ROOT / "examples" / "own_op_and_rule.py", flags=f"device={native}").stdout
    first_row = [float(x) for x in re.search(r"\[\[(.*)\]", printed)[1].split()]
    np.testing.assert_allclose(first_row, smoothed(np.tanh(np.arange(4)) + 1), rtol=1e-6)
    assert "smooth_once: add(Smooth" in printed and "NumPy" not in printed
    assert printed.count(f"by the {'C' if native == 'cpu' else 'CUDA'} template") == 2


def test_it_takes_views_feature_maps_and_sizes_that_vary_and_has_a_gradient(device, rng):
    x, w = T.dtensor4("x"), graphc.shared(np.eye(3).reshape(3, 3, 1, 1))
    y = smooth(T.nnet.conv2d(x, w).flatten(2))
    f = graphc.function([x], [y, smooth(x[0, 0].T) * 2, graphc.grad(y.sum(), x)], device=device)
    for shape in [(2, 3, 4, 5), (300, 3, 2, 5), (7, 3, 6, 5)]:
        values = rng.normal(size=shape)
        rows = values.reshape(shape[0], -1)
        slopes = smoothed(np.ones_like(rows))[:, ::-1].reshape(shape)
        for got, expected in zip(
            f(values), [smoothed(rows), 2 * smoothed(values[0, 0].T), slopes], strict=True
        ):
            assert_matches(got, expected)


def test_it_has_shapes_of_its_own_and_runs_natively_in_a_loop(device):
    x = T.fmatrix("x")
    f = graphc.function([x], graphc.scan(lambda row: Pairs()(row), x)[0], device=device)
    for columns in (4, 600, 0):
        values = np.sin(np.arange(3 * columns, dtype="float32")).reshape(3, columns)
        sums, larger = f(values)
        assert_matches(sums, values[:, ::2] + values[:, 1::2])
        assert_matches(larger, values[:, ::2] > values[:, 1::2])
    assert "host" not in str(f.latest_plan()) and "Pairs" in graphc.debugprint(Pairs()(x[0]), file="str")
    with pytest.raises(
        graphc.ShapeError, match=r"(?s)^Pairs: the length must be even, but is 3.*test_own_kernels"
    ):
        f(np.ones((2, 3), "float32"))


@pytest.mark.parametrize("lacking", ["c", "cuda"])
def test_a_device_with_no_template_runs_perform(native, lacking):
    calls, x = [], T.fvector("x")
    changes = {"perform": lambda *args: calls.append(Pairs.perform(*args)), f"{lacking}_template": None}
    f = graphc.function([x], variant(Pairs, **changes)(-x)[0] * 2, device=native)
    assert_matches(f([1, 2, 3, 4]), [-6, -14])
    lacks = native == "opencl" or (native == "cpu") == (lacking == "c")  # it needs both
    assert (
        len(calls) == lacks
        and ("no template for this device" in graphc.inspect.explain(f, file="str")) == lacks
    )


def test_debug_mode_holds_a_template_to_its_perform(native):
    text = Pairs.c_template.replace("a > b", "a >= b + 1")
    x = T.fvector("x")
    f = graphc.function([x], variant(Pairs, c_template=text, cuda_template=text)(x), "debug", device=native)
    with pytest.raises(
        graphc.KernelError, match=r"^Pairs: its kernel gives False where NumPy gives True at \[1\]"
    ):
        f([3, 1, 2.5, 2])


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        ({"c_template": "{{ inputs[3] }}"}, graphc.CompileError, "the C template of Pairs: .*no element 3"),
        ({"cuda_template": "\n{% if %}"}, graphc.CompileError, "the CUDA template of Pairs, line 2"),
        ({"perform": graphc.Op.perform}, TypeError, "needs a perform"),
        ({"infer_shape": lambda *_: [(2,)]}, graphc.ShapeError, r"cannot have the shapes \[\(2,\)\]"),
        ({"infer_shape": lambda *_: [(2,), (-1,)]}, graphc.ShapeError, "cannot have the shapes"),
        ({"infer_shape": lambda *_: [(2,), (3,)]}, graphc.ShapeError, "perform gives the shapes"),
    ],
)
def test_a_faulty_op_gets_a_clear_error(changes, error, complaint):
    x = T.fvector("x")
    with pytest.raises(error, match=complaint):
        graphc.function([x], variant(Pairs, **changes)(x))([1, 2, 3, 4])


@pytest.mark.parametrize("mistake", ["no_such_name = 1;", "no_such_function(i);"])
def test_a_refusal_names_the_node_the_message_and_the_kept_source(native, cache_dir, mistake):
    def build():
        x = T.dmatrix("x")
        y = variant(Smooth, 0.5, c_template=mistake, cuda_template=mistake)(T.nnet.softmax(x.dot(x)))
        return graphc.function([x], smooth(y).sum(), device=native)

    with pytest.raises(
        graphc.CompileError, match=r"^Smooth{decay=0.5}: its kernel, by the C.* does not compile"
    ) as caught:
        build()(np.eye(3))
    report = str(caught.value)
    assert line_of(build, "variant") in report and "shape (3, 3)  strides (24, 8)" in report
    path, line = re.search(r"(\S+failed-\w+\.c[ul]?)[:(](\d+).*error.*no_such", report).groups()
    assert Path(path).parent == cache_dir and mistake in Path(path).read_text().splitlines()[int(line) - 1]


def test_a_compiler_that_refuses_everything_is_reported_too(tmp_path):
    (compiler := tmp_path / "cc").write_text("#!/bin/sh\necho out of licences >&2\nexit 1\n")
    compiler.chmod(0o755)
    script = "import graphc.tensor as T\nx = T.dvector('x')\nT.exp(x).eval({x: [1]})"
    flags = f"device=cpu,cache_dir={tmp_path}"
    report = run_python("-c", script, flags=flags, environment={"CC": str(compiler)}, check=False).stderr
    assert "Apply node:  exp(x)" in report and "out of licences" in report and "graphc doctor" in report
    assert Path(re.search(r"could not compile (\S+):", report)[1]).exists()
