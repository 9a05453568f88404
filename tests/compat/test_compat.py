"""`import theano`: module paths, graph helpers, the GPU back ends' ops and Theano's pickles."""

import importlib
import inspect
import io
import pickle
import sys

import numpy as np
import pytest
import scipy.signal

import graphc
import graphc.compat
import graphc.tensor as T
from tests.support import ROOT, Batch

PICKLES = ROOT / "tests" / "reference" / "pickles"


def test_each_module_is_the_same_by_attribute_and_by_import(theano):
    functions = set()
    for path in [path for path in sys.modules if path.startswith("theano.")]:
        parent, _, name = path.rpartition(".")
        if getattr(sys.modules[parent], name) is not importlib.import_module(path):
            functions.add(path)
    assert functions == {"theano.compile.function", "theano.tensor.sort", "theano.tensor.var"}  # as in Theano


def test_what_is_missing_says_so(theano):
    assert not hasattr(theano.tensor, "fft") and not hasattr(theano.config, "colour")
    with pytest.raises(ImportError, match=r"theano\.sparse\.basic is not supported by graphc"):
        import theano.sparse.basic
    with pytest.raises(ImportError, match=r"theano\.gof\.Optimizer is not supported by graphc"):
        from theano.gof import Optimizer  # noqa: F401


def test_function_takes_modes_and_old_inputs(theano):
    x, y = T.dscalars("x", "y")
    mode = theano.compile.get_default_mode().including("fusion").excluding("inplace")
    assert theano.function([x, theano.Param(y, default=2)], x * y, mode)(4) == 8
    assert {"givens", "on_unused_input"} <= set(inspect.getfullargspec(theano.function).args)
    with theano.change_flags(on_unused_input="ignore"):
        assert theano.function([x, y], -x)(1, 2) == -1
    with pytest.raises(theano.compile.UnusedInputError):
        theano.function([x, y], -x)
    with pytest.warns(UserWarning, match="MonitorMode is not supported"):
        theano.function([x], -x, mode=theano.compile.MonitorMode(post_func=print))


def test_modes_check_and_exclude(theano):
    x = T.dscalar("x")
    guard = theano.compile.nanguardmode.NanGuardMode(
        nan_is_error=True, inf_is_error=False, big_is_error=False
    )
    f = theano.function([x], T.log(x), mode=guard)
    assert f(0) == -np.inf
    with pytest.raises(AssertionError, match="log: made NaN"):
        f(-1)
    with theano.change_flags(mode="NanGuardMode"), pytest.raises(AssertionError, match="beyond 1e"):
        theano.function([x], T.exp(x))(40)
    assert theano.function([x], -x, mode="DebugMode").maker.setup.mode.debug
    unstable = theano.compile.get_default_mode().excluding("stabilize", "gpu")
    assert theano.function([x], T.log(1 + x), unstable)(1e-20) == 0
    assert theano.function([x], T.log(1 + x), unstable.including("stabilize"))(1e-20) == 1e-20
    with theano.change_flags(optimizer_excluding="local_log1p:log_of_one_plus"):
        assert theano.function([x], T.log(1 + x))(1e-20) == 0
    f = theano.function([x], graphc.grad(x**2, x), device="cpu")
    assert theano.pp(f.maker.fgraph.outputs[0]) == "(2.0 * x)"


def test_graphs_are_walked_in_theanos_order(theano):
    graph, (a, b, c) = theano.gof.graph, T.dscalars("abc")
    p, q = a * b, c + a
    assert graph.inputs(iter([p, q])) == [c, a, b] and graph.inputs([p, q], [q]) == [a, b]
    assert graph.ancestors([p, q]) == [q, c, a, p, b]
    assert graph.io_toposort([p], [top := p - q]) == [q.owner, top.owner]
    assert theano.pp(T.exp(p) + c) == "(exp((a * b)) + c)"


def test_graphs_are_compared_by_structure(theano):
    same, equal = theano.gof.graph.is_same_graph, theano.scan_module.scan_utils.equal_computations
    x, y = T.dmatrices("xy")
    assert same((x * 2).sum(0), (x * 2).sum(0))
    for other in ((x * 3).sum(0), (x * 2).sum(1), (y * 2).sum(0), (x + 2).sum(0)):
        assert not same((x * 2).sum(0), other)
    assert same(x + 1, y + 1, givens={x: y})
    assert equal([x - y], [y - x], [x, y], [y, x]) and not equal([x - y], [y - x])


def test_a_clone_of_a_shared_variable_has_its_value_but_its_own_default_update(theano):
    total, x = theano.shared(1.0), T.dscalar()
    running = theano.clone(total, share_inputs=False)
    running.default_update = running + x
    add, read = theano.function([x], x + 0 * running), theano.function([], total)
    assert (add(2), read(), read()) == (2, 3, 3)
    total.set_value(10)
    add, total = pickle.loads(pickle.dumps((add, total)))
    assert (add(5), total.get_value(), running.get_value()) == (5, 15, 10)


def test_only_a_variable_without_a_value_is_a_tensor_variable(theano):
    things = [T.vector(), -theano.shared(1), theano.shared(1), T.constant(1), np.ones(1)]
    assert [isinstance(x, theano.tensor.TensorVariable) for x in things] == [True, True, False, False, False]
    assert [isinstance(x, theano.Variable) for x in things] == [True, True, True, True, False]


def test_updates_join_unless_they_disagree(theano):
    a, b = theano.shared(1), theano.shared(2)
    theano.function([], updates=[(a, b)] + theano.OrderedUpdates({b: a}))()  # noqa: RUF005
    assert (a.get_value(), b.get_value()) == (2, 1)
    with pytest.raises(KeyError, match="would be updated twice"):
        theano.OrderedUpdates({a: b}) + {a: b + 1}
    assert theano.scalar.upcast("int32", np.float32) == "float64"


def test_the_gpu_back_ends_ops_run_anywhere(theano, rng):
    batch, dnn, old = Batch(), theano.gpuarray.dnn, theano.sandbox.cuda
    image, kernel, top = rng.normal(size=(6, 7)), rng.normal(size=(3, 3)), rng.normal(size=(4, 5))
    x, w, g = (batch.input(array[None, None]) for array in (image, kernel, top))
    convolve, correlate = scipy.signal.convolve2d, scipy.signal.correlate2d
    windows = np.lib.stride_tricks.sliding_window_view(image, (2, 2))
    standard = (image - image.mean()) / np.sqrt(image.var() + 0.01)
    one = T.ones((1, 1, 1, 1), "float64")
    for output, expected in [
        (dnn.dnn_conv(x, w, "full", algo="fft"), convolve(image, kernel)),
        (dnn.dnn_conv3d(x[None], w[None])[0], convolve(image, kernel, "valid")),
        (old.dnn.dnn_conv(x, w, "valid", (2, 1), "cross"), correlate(image, kernel, "valid")[::2]),
        (
            old.blas.GpuCorrMM(pad=(1, 1))(old.basic_ops.gpu_contiguous(x), w),
            correlate(image, kernel, "same"),
        ),
        (dnn.dnn_gradinput(w, g, x.shape, conv_mode="cross"), convolve(top, kernel)),
        (dnn.dnn_gradweight(x, g, w.shape, conv_mode="cross"), correlate(image, top, "valid")),
        (dnn.dnn_pool(x, (2, 2)), windows.max((2, 3))),
        (old.dnn.dnn_pool(x, (2, 2), (2, 2), "average"), windows.mean((2, 3))[::2, ::2]),
        (dnn.dnn_batch_normalization_train(x, 2 * one, one, "spatial", 0.01)[0], 2 * standard + 1),
        (dnn.dnn_batch_normalization_test(x, one, one, one, 3 * one, "spatial", 1), (image - 1) / 2 + 1),
        (theano.tensor.signal.downsample.max_pool_2d(x, (2, 2), True, (1, 1)), windows.max((2, 3))),
    ]:
        batch.expect(output[0, 0], expected)
    batch.run("numpy")


def test_relu_gives_numbers_for_numbers(theano):
    relu, values = theano.tensor.nnet.relu, np.array([-2.0, 3.0])
    assert relu(values, 0.5).tolist() == relu(T.constant(values), 0.5).eval().tolist() == [-1, 3]


def test_ctc_has_warp_ctcs_name(theano):
    case = np.load(ROOT / "tests" / "reference" / "ctc" / "ragged.npz")
    costs = theano.tensor.nnet.ctc.ctc(case["activations"], case["labels"], case["input_lengths"])
    np.testing.assert_allclose(costs.eval(), case["costs"], rtol=1e-5)


def assert_is_the_saved_model(model, theano):
    w, b, step = model["W"], model["b"], model["step"]
    assert type(w) is graphc.SharedVariable and isinstance(w, theano.tensor.sharedvar.TensorSharedVariable)
    assert model["tied"] is w and (w.name, w.tag.note) == ("W", "kept")
    assert (w.dtype, b.broadcastable, step.dtype) == ("float32", (True, False), "int64")
    f = theano.function([model["x"]], model["x"].dot(w) + b, updates={step: step + 1})
    np.testing.assert_allclose(f([[1, 2]]), [[1.5, 0.5, 6.1]], rtol=1e-15)
    assert step.get_value() == 4


@pytest.mark.parametrize("path", sorted(PICKLES.glob("python*")), ids=lambda path: path.name)
def test_theanos_pickles_load(path, theano):
    with path.open("rb") as file:
        zipped = path.suffix == ".zip"
        model = theano.misc.pkl_utils.load(file) if zipped else pickle.load(file, encoding="latin1")
    assert_is_the_saved_model(pickle.loads(pickle.dumps(model)), theano)
    assert_is_the_saved_model(model, theano)


def test_a_zipped_pickle_names_its_arrays(theano):
    model = pickle.loads((PICKLES / "python3_protocol4.pkl").read_bytes())
    theano.misc.pkl_utils.dump([model, theano.shared(7, "W")], file := io.BytesIO())
    model, namesake = theano.misc.pkl_utils.load(file)
    assert_is_the_saved_model(model, theano)
    file.seek(0)
    assert namesake.get_value() == 7 and np.load(file)["W"].tolist() == [[-2, -1, 0], [1, 2, 3]]


def test_spellings_that_lasagne_relies_on(rng):
    value, batch = rng.normal(size=(2, 3, 2)), Batch()
    x = batch.input(value)
    batch.expect(x[[slice(None), 1, slice(1, None)]], value[:, 1, 1:])
    batch.expect(T.tensordot(x, x, np.array([[0, 1], [2, 1]])), np.tensordot(value, value, ([0, 1], [2, 1])))
    batch.run("numpy")
    assert T.TensorType("float64", [False], name="label") == T.dvector
    size = x.shape[3]
    with pytest.raises(IndexError, match="out of range"):
        size.eval({x: value})
