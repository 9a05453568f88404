"""What programs rely on in Theano. This file uses nothing of graphc's, and passes on Theano 1.0.5 too."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

GRID = np.arange(1.0, 13.0).reshape(3, 4)


def test_none_in_an_index_drops_the_broadcastable_axes_that_it_does_not_reach(T):
    x, rows, deep = T.dmatrix(), T.lvector(), T.TensorType("float64", (False, False, True, True))()
    column = x.sum(axis=1, keepdims=True)
    assert (x / column[:, None]).sum().eval({x: GRID}) == pytest.approx(3)
    ranks = [column[None, 1:], column[0, None], deep[:, None, :], deep[:, :, None, 0], column[..., None]]
    assert [y.ndim for y in ranks] == [2, 1, 3, 3, 3]
    assert column[rows, None].ndim == column[:, None, :].ndim == 3
    assert T.inc_subtensor(column[1, None], 4).eval({x: GRID}).ravel().tolist() == [10, 30, 42]


PACKED = {
    "stack": lambda T, n: T.stack([1, n]),
    "list": lambda T, n: T.as_tensor_variable([1, n]),
    "cast_one": lambda T, n: (T.cast(T.constant(1), "int64"), n),
    "entry": lambda T, n: (T.stack([1, n])[0], n),
    "arithmetic": lambda T, n: (T.constant(2) - 1, n),
}


@pytest.mark.parametrize("packing", PACKED)
def test_the_ones_in_a_packed_shape_broadcast(theano, T, packing):
    x = T.dmatrix()
    shape, mean = PACKED[packing](T, x.shape[1]), x.mean(axis=0)
    made = [T.reshape(mean, shape), mean.reshape(shape), T.zeros(shape), T.ones(shape), T.alloc(0, *shape)]
    streams = importlib.import_module("theano.sandbox.rng_mrg").MRG_RandomStreams(1)
    assert {y.broadcastable for y in (*made, streams.uniform(shape))} == {(True, False)}
    assert_allclose((x - made[0]).eval({x: GRID}), GRID - GRID.mean(axis=0))


def test_a_draw_is_shared_by_the_rows_of_larger_parameters(theano, T):
    x, streams = T.dmatrix(), importlib.import_module("theano.sandbox.rng_mrg").MRG_RandomStreams(1)
    noise = streams.normal((4,), avg=x, std=2.0).eval({x: GRID}) - GRID
    assert_allclose(noise, noise[[0, 0, 0]], atol=1e-12)
    assert noise.std() > 0 and streams.binomial((1, 4), p=x / x).eval({x: GRID}).sum() == 12


def test_frameworks_walk_a_graph_and_meet_its_weights_in_theanos_order(theano, T):
    x, (a, b) = T.dvector("x"), (theano.shared(np.ones(2), name) for name in "ab")
    y = T.tanh(x * a) + T.exp(x * b)
    nodes = theano.gof.graph.io_toposort([x, a, b], [y])
    assert [v.name for node in nodes for v in node.inputs if v in (a, b)] == ["b", "a"]
    assert (
        y.get_parents() == [y.owner] and y.owner.get_parents() == list(y.owner.inputs) and not a.get_parents()
    )
    assert isinstance(y.owner, theano.Apply) and isinstance(y.owner.op, T.Elemwise)
    assert isinstance(x.copy().owner.op.scalar_op, theano.scalar.basic.Identity)


def test_a_clone_keeps_its_tags(theano, T):
    x, z = T.dvectors("x", "z")
    y = T.exp(x)
    y.tag.roles = ["output"]
    assert theano.clone(y + 1, {x: z}).owner.inputs[0].tag.roles == ["output"]


@pytest.mark.parametrize(
    ("taps", "initial", "expected"), [([-1], 1.0, [1, 1, 1]), ([-2, -1], [1.0, 2], [1, 2, 3, 5])]
)
def test_a_scans_output_is_a_slice_of_one_with_the_initial_values(theano, T, taps, initial, expected):
    start = T.TensorType("float64", (False,) * np.ndim(initial))()
    y, _ = theano.scan(lambda *h: sum(h), outputs_info={"initial": start, "taps": taps}, n_steps=2)
    assert isinstance(y.owner.op, T.subtensor.Subtensor)
    whole = y.owner.inputs[0]
    found = theano.function([start], [whole, y, T.grad(y[-1], start), T.grad(whole[-1], start)])(initial)
    assert (list(found[0]), list(found[1])) == (expected, expected[-2:])
    assert np.ravel(found[2]).tolist() == np.ravel(found[3]).tolist() == np.ravel(initial).tolist()


def test_a_scan_of_one_step_may_widen_its_state(theano, T):
    x, count = T.ivector(), theano.shared(0)
    y, updates = theano.scan(lambda item, total: (total + item, {count: count + 1}), x, 0, n_steps=1)
    assert list(theano.function([x], y, updates=updates)([300])) == [300] and count.get_value() == 1
    assert list(theano.scan(lambda h: h.sum(), outputs_info=x, n_steps=1)[0].eval({x: [1, 2]})) == [3]
    assert theano.scan(lambda h: h + x, outputs_info=0, n_steps=1)[0].eval({x: [1, 2]}).tolist() == [[1, 2]]


@pytest.mark.filterwarnings("ignore:the float32 weights")
def test_a_replacement_that_is_not_strict_passes_its_type_on(theano, T):
    wide, narrow, w = T.dmatrix(), T.fmatrix(), theano.shared(np.eye(4, dtype="float32"))
    y, x = T.tanh(wide[1:].T.T * 2).reshape((-1, 4)), GRID.astype("float32") / 9
    copy = theano.clone(y, replace={wide: narrow}, strict=False)
    widened = theano.clone(narrow.dot(w), replace={narrow: wide}, strict=False)
    assert (copy.dtype, widened.dtype) == ("float32", "float64")
    assert_allclose(copy.eval({narrow: x}), np.tanh(x[1:] * 2), rtol=1e-6)
    assert_array_equal(widened.eval({wide: GRID / 9}), GRID / 9)
    total = theano.shared(0.0)
    f = theano.function(
        [narrow], [y], givens={wide: narrow}, updates={total: total + y[0, 0]}, rebuild_strict=False
    )
    assert f(x)[0].dtype == "float32" and total.get_value() == pytest.approx(np.tanh(10 / 9))
    with pytest.raises(TypeError):
        theano.clone(y, replace={wide: narrow})
    whole = T.lmatrix()
    assert theano.clone(wide / 4, replace={wide: whole}, strict=False).eval({whole: [[3]]}) == 0.75


def test_a_scalar_op_of_ones_own_broadcasts_and_has_a_gradient(theano, T):
    scalar = theano.scalar

    class Hypotenuse(scalar.BinaryScalarOp):
        def impl(self, a, b):
            return (a * a + b * b) ** 0.5

        def grad(self, inputs, output_grads):
            assert inputs[0].type in scalar.float_types
            return [output_grads[0] * x / scalar.sqrt(inputs[0] ** 2 + inputs[1] ** 2) for x in inputs]

    x, v = T.dmatrix(), T.dvector()
    y = T.Elemwise(Hypotenuse(scalar.upgrade_to_float, name="hypotenuse"))(x, v)
    value, slope = theano.function([x, v], [y, T.grad(y.sum(), v)])(GRID, GRID[0])
    assert_allclose(value, np.hypot(GRID, GRID[0]))
    assert_allclose(slope, (GRID[0] / value).sum(axis=0))


def test_a_part_may_be_reshaped_or_transposed_before_it_is_set(T):
    x, expected = T.dmatrix(), GRID.copy()
    expected[[0, 2]] += np.arange(8).reshape(2, 4)
    assert_array_equal(T.inc_subtensor(x[[0, 2]].reshape((8,)), np.arange(8.0)).eval({x: GRID}), expected)
    expected = GRID.copy()
    expected[[0, 2]] = 0
    assert_array_equal(T.set_subtensor(x[[0, 2]].T, 0).eval({x: GRID}), expected.T)


def test_a_join_takes_a_symbolic_axis_and_a_bad_axis_is_an_index_error(theano, T):
    x, y, axis = T.dmatrix(), T.dmatrix(), T.lscalar()
    f = theano.function([x, y, axis], T.join(axis, x, y))
    assert f(GRID, GRID[:, :1], 1).shape == f(GRID, GRID[:, :1], -1).shape == (3, 5)
    assert f(GRID, GRID[:1], 0).shape == (4, 4)
    for call in (lambda: x.swapaxes(0, 5), lambda: f(GRID, GRID, -3)):
        with pytest.raises(IndexError):
            call()


def test_values_lie_in_containers(theano, T):
    x, gain, w = T.dscalar(), T.dscalar(), theano.shared(1.0)
    f = theano.function([x, theano.In(gain, value=2.0)], x * gain * w)
    assert f[gain] == f.container[gain].data == 2
    f[gain], w.container.value = 3.0, 5.0
    assert f(1) == 15 == 3 * w.container.storage[0] == 3 * w.clone().get_value()
    assert isinstance(f.copy()(1), list) and f.copy()(1, 3) == [15]


def test_what_ran_by_luck_still_runs(theano, T):
    s, row, v = T.dscalar(), T.drow(), T.dvector()
    assert T.isnan(s) and T.eq(s, 0)
    with pytest.raises(TypeError):
        bool(s > 0)
    assert list(theano.function([s, v], v + T.zeros_like(s * 2))(1, [2.0])) == [2]
    assert list(theano.function([row, v], v / row.shape[0])([[1.0, 2]], [2.0])) == [2]
    with pytest.raises(theano.compile.UnusedInputError):
        theano.function([row, T.dscalar(), v], v / row.shape[0])


def test_the_names_that_frameworks_import(theano, T):
    def get(module, name):
        return getattr(importlib.import_module(f"theano.{module}"), name)

    w, x = theano.shared(1.0), T.dvector()
    draw = get("tensor.shared_randomstreams", "RandomStreams")(1).uniform((2,))
    state = get("tensor.shared_randomstreams", "RandomStateSharedVariable")
    assert isinstance(draw.rng, state) and not isinstance(w, state)
    assert not isinstance(x, get("sparse", "SparseVariable")) and not isinstance(
        x.type, get("sparse", "SparseType")
    )
    assert get("gradient", "format_as")(False, True, [x]) == (x,) and callable(get("tensor.sort", "topk"))
    nodes = theano.gof.graph.io_toposort([x], [theano.scan(lambda item: item * w, x)[0]])
    (loop,) = (node.op for node in nodes if isinstance(node.op, get("scan_module.scan_op", "Scan")))
    assert [y.ndim for y in loop.outputs] == [0]
