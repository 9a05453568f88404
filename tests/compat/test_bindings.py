"""What reached outside Python in Theano: a scalar op's C, cuDNN's ops and warp-ctc. And what quirks spare."""

import importlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc
from graphc import nn
from graphc.compat import quirks
from tests.support import ROOT


def test_a_scalar_op_that_has_only_c_runs_on_every_device(theano, T, device):
    class Round(theano.scalar.UnaryScalarOp):
        def c_code(self, node, name, inputs, outputs, sub):
            return f"{outputs[0]} = round(({node.inputs[0].type.dtype_specs()[1]}){inputs[0]});"

        def grad(self, inputs, output_grads):
            return output_grads

    x = T.fmatrix()
    y = importlib.import_module("theano.tensor.elemwise").Elemwise(Round(theano.scalar.same_out_nocomplex))(x)
    f = theano.function([x], [y, T.grad((y * x).sum(), x)], device=device)
    value, slope = f(np.array([[0.5, -2.5, 1.25]], "float32"))
    assert value.tolist() == [[1, -3, 1]] and slope.tolist() == [[1.5, -5.5, 2.25]]
    assert device == "numpy" or "on NumPy" not in str(f.latest_plan())


@pytest.mark.parametrize(
    ("code", "is_kernel"),
    [
        ("%(z)s = abs(%(x)s);", True),
        ("%(z)s = std::max(float(%(x)s), -%(x)s);", True),
        ("%(z)s = npy_fabs((npy_%(dtype)s)%(x)s);", True),
        ("if (%(x)s != %(x)s) %(fail)s; %(z)s = fabs(%(x)s);", False),
        ("%(z)s = fabs(static_cast<double>(%(x)s));", False),
    ],
)
def test_a_scalar_ops_cpp_is_a_kernel_or_gives_way_to_its_python(theano, T, code, is_kernel):
    class Magnitude(theano.scalar.UnaryScalarOp):
        def impl(self, x):
            return abs(x)

        def c_code(self, node, name, inputs, outputs, sub):
            return code % {"x": inputs[0], "z": outputs[0], "dtype": node.inputs[0].type, **sub}

    x = T.fvector()
    f = theano.function([x], T.Elemwise(Magnitude(theano.scalar.same_out))(x), device="cpu")
    assert f([-1.5, 0.25]).tolist() == [1.5, 0.25]
    assert ("on NumPy" not in str(f.latest_plan())) == is_kernel


def test_a_column_that_is_set_through_none_stays_a_matrix(T):
    x = T.dcol()
    assert T.set_subtensor(x[:2, None], 3).eval({x: [[0], [1], [2]]}).tolist() == [[3], [3], [2]]


@pytest.mark.parametrize("mode", ["conv", "cross"])
def test_cudnns_op_classes_are_a_convolution_and_its_gradients(theano, T, mode, rng):
    import torch

    cuda = importlib.import_module("theano.sandbox.cuda")
    x, w, g = (rng.normal(size=s).astype("float32") for s in [(2, 3, 8, 8), (4, 3, 5, 5), (2, 4, 4, 4)])
    images, filters = (torch.tensor(a, requires_grad=True) for a in (x, w))
    maps = torch.conv2d(images, filters.flip(2, 3) if mode == "conv" else filters, stride=2, padding=2)
    maps.backward(torch.tensor(g))
    settings = cuda.dnn.GpuDnnConvDesc(border_mode=(2, 2), subsample=(2, 2), conv_mode=mode)(x.shape, w.shape)
    empty = cuda.basic_ops.gpu_alloc_empty
    for got, expected in [
        (cuda.dnn.GpuDnnConv()(x, w, T.constant(g), settings, 2, 3), 2 * maps.detach().numpy() + 3 * g),
        (cuda.dnn.GpuDnnConvGradI()(w, g, empty(*x.shape), settings), images.grad),
        (cuda.dnn.GpuDnnConvGradW()(x, g, empty(*w.shape), settings), filters.grad),
        (
            cuda.dnn.GpuDnnPool()(x, cuda.dnn.GpuDnnPoolDesc((2, 2), (2, 2))()),
            torch.max_pool2d(images, 2).detach(),
        ),
    ]:
        assert_allclose(got.eval(), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["ragged", "empty_labels", "repeats"])
def test_warp_ctcs_binding_takes_labels_end_to_end(theano, T, name):
    import ctc

    case = np.load(ROOT / "tests" / "reference" / "ctc" / f"{name}.npz")
    rows = case["labels"]
    given = case["input_lengths"], rows[rows >= 0], (rows >= 0).sum(axis=1)
    x = T.ftensor3()
    costs = ctc.cpu_ctc_th(x, *given)
    f = theano.function([x], [costs, T.grad(costs.mean(), x)])  # the binding's is the gradient of the sum
    for found, gradient in (
        f(case["activations"].astype("float32")),
        ctc.cpu_ctc_np(case["activations"], *given),
    ):
        assert_allclose(found, case["costs"], rtol=1e-5)
        assert_allclose(gradient, case["grads"], atol=1e-4)


def test_quirks_hold_for_the_process_but_not_for_graphcs_own_code(T):
    def built():
        column, image = T.dcol(), graphc.tensor.TensorType("float32", (False, False, True, True))()
        layers = [nn.BatchNorm2d(2)(image), nn.GroupNorm(1, 2)(image), graphc.tensor.outer(column, column)]
        return column[:, None].ndim, graphc.debugprint(layers, file="str")

    rank, layers = built()
    saved = pickle.dumps(T.reshape)
    quirks.remove()
    assert (rank, built()) == (2, (3, layers)) and pickle.loads(saved) is graphc.tensor.reshape
    inside = eval("column[:, None]", {"__name__": "graphc.nn.any", "column": quirks.apply() or T.dcol()})
    assert inside.ndim == 3
