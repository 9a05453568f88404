"""PyOpenCL's arrays, in a context and on a queue that are the caller's."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.support import assert_matches, run_python

pytestmark = pytest.mark.opencl


@pytest.fixture
def cl():
    import pyopencl.array

    return pyopencl


def new_queue(cl, context=None, **options):
    from graphc.runtime.opencl.devices import default_number, numbered

    return cl.CommandQueue(context or cl.Context([numbered(default_number())]), **options)


@pytest.fixture
def queue(cl):
    return new_queue(cl)


@pytest.fixture
def put(cl, queue):
    return lambda x: cl.array.to_device(queue, np.asarray(x, "float32"))


@pytest.fixture
def transfers(monkeypatch):
    """An entry for each array that graphc sends to the device or fetches from it."""
    from graphc.runtime.opencl.array import OpenClArray

    seen = []
    for name in ("fill", "to_host", "copy"):
        method = getattr(OpenClArray, name)
        monkeypatch.setattr(
            OpenClArray, name, lambda *a, method=method: seen.append(a[0].shape) or method(*a)
        )
    return seen


def test_a_convolution_and_its_gradients_are_made_in_place(cl, queue, put, rng, transfers):
    import torch

    x, w, b, g = (rng.normal(size=s) for s in [(2, 4, 9, 8), (6, 2, 3, 3), (6,), (2, 6, 5, 4)])
    images, filters = (torch.tensor(a, requires_grad=True) for a in (x, w))
    (maps := torch.conv2d(images, filters, torch.tensor(b), stride=2, padding=1, groups=2)).backward(
        torch.tensor(g)
    )
    conv, whole = graphc.Convolution(stride=2, padding=1, groups=2), put(np.zeros(w.size + 3))
    last = put(x.transpose(0, 2, 3, 1).copy()).transpose((0, 3, 1, 2))
    y = conv.forward(last, put(w), put(b))
    dx = conv.input_gradient(put(g), put(w), x.shape)
    out = whole[1:-2].reshape(w.shape)
    assert conv.weight_gradient(put(g), put(x), out=out) is out
    assert isinstance(y, cl.array.Array) and y.queue == dx.queue == queue and not transfers
    assert_matches(y.get(), maps.detach())
    assert_matches(dx.get(), images.grad)
    assert_matches(whole.get(), np.r_[0, filters.grad.ravel(), 0, 0])


def test_a_function_runs_where_its_arguments_are_and_its_state_follows(cl, queue, put, transfers):
    x, total = T.fvector(), graphc.shared(np.zeros(3, "float32"))
    f = graphc.function([x], total + x, updates={total: total + x}, device="opencl", keep_on_device=True)
    first = f(put([1, 2, 3]))
    transfers.clear()
    second = f(first)
    assert second.queue == queue and not transfers
    assert (second + 1).get().tolist() == [3, 5, 7] and first.get().tolist() == [1, 2, 3]
    other = new_queue(cl)
    third = f(cl.array.to_device(other, np.ones(3, "float32")))
    assert third.context == other.context != queue.context and np.asarray(third).tolist() == [3, 5, 7]
    assert np.asarray(f([1, 1, 1])).tolist() == total.get_value().tolist() == [4, 6, 8]


@pytest.mark.parametrize("target", ["opencl", "cpu"])
def test_any_view_and_any_narrower_dtype_is_taken(cl, queue, put, target):
    x, grid = T.dmatrix(), np.arange(24.0).reshape(4, 6)
    f, whole = graphc.function([x], x * 2, device=target), put(grid)
    for view in (lambda a: a, lambda a: a[1:], lambda a: a.T, lambda a: a[::-2, 1::2], lambda a: a[:0]):
        assert_matches(f(view(whole)), 2 * view(grid))
    assert_matches(f(whole.with_queue(None)), 2 * grid)


@pytest.mark.parametrize("how", ["events", "another queue", "out of order"])
def test_a_call_waits_for_the_callers_work_but_does_not_block(cl, queue, put, how):
    conv, w, x = graphc.Convolution(), put([[[2]]]), put([[[0, 0]]])
    conv.forward(x, w).get()
    order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE * (how == "out of order")
    writer, gate, fresh = (
        new_queue(cl, queue.context, properties=order),
        cl.UserEvent(queue.context),
        put([3, 4]),
    )
    written = cl.enqueue_copy(writer, x.data, fresh.data, wait_for=[gate])
    try:
        if how == "events":
            x.add_event(written)
        y = conv.forward(x if how == "events" else x.with_queue(writer), w, stream=None if order else queue)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert y.get().tolist() == [[[6, 8]]]


def test_what_cannot_be_used_in_place_is_refused(cl, queue, put):
    conv, x = graphc.Convolution(), put(np.ones((1, 1, 4)))
    elsewhere = cl.array.to_device(new_queue(cl), np.ones((1, 1, 1), "float32"))
    fixed = cl.array.Array(
        queue, (1, 1, 4), "float32", data=cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, 16)
    )
    for call, error, message in [
        (lambda: conv.forward(x, elsewhere), graphc.DeviceError, "in one OpenCL context"),
        (lambda: conv.forward(x, np.ones((1, 1, 1), "float32")), TypeError, "host memory, but x .* OpenCL"),
        (lambda: conv.forward(x[:, :, ::2], x), TypeError, "x must be dense"),
        (lambda: conv.forward(x, put([[[1]]]), out=x), ValueError, "shares memory with x"),
        (lambda: conv.forward(x, put([[[1]]]), out=fixed), TypeError, "out is read-only"),
        (lambda: conv.forward(x, x, stream=7), graphc.DeviceError, "must be a CommandQueue"),
        (lambda: graphc.Convolution(device="cpu").forward(x, x), graphc.DeviceError, "does not suit"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_example_prints_one_number_three_times():
    numbers = run_python("examples/opencl_convolution.py").stdout.split()
    assert len(numbers) == 3 and len(set(numbers)) == 1 and float(numbers[0])


@pytest.mark.parametrize(("rows", "depth", "columns"), [(18, 4, 15), (18, 8, 5), (40, 20, 36)])
def test_a_product_touches_nothing_past_its_operands(put, rng, rows, depth, columns):
    """A masked vector load does, as LLVM 15 compiles it for AVX2."""

    def before_nans(x):
        return put(np.append(x, np.full(64, np.nan)))[: x.size].reshape(x.shape)

    a, b = T.fmatrices("a", "b")
    x, y = (rng.normal(size=(n, depth)).astype("float32") for n in (rows, columns))
    f = graphc.function([a, b], a.dot(b.T), device="opencl")
    assert_matches(f(before_nans(x), before_nans(y)), x @ y.T)


def test_an_overlap_through_a_sub_buffer_is_refused(cl, queue, put):
    x, w = put(np.ones((1, 2, 4, 4))), put(np.ones((2, 2, 1, 1)))
    out = cl.array.Array(queue, x.shape, "float32", data=x.base_data.get_sub_region(0, x.nbytes))
    with pytest.raises(ValueError, match="out shares memory with x"):
        graphc.Convolution().forward(x, w, out=out)


def test_an_empty_batch_stays_in_the_callers_context(cl, queue):
    x = T.dmatrix()
    f = graphc.function([x], [x * 2, x.sum(0)], device="opencl", keep_on_device=True)
    doubled, total = f(cl.array.empty(queue, (0, 3), "float32"))
    assert doubled.context == queue.context and np.asarray(doubled).shape == (0, 3)
    assert_matches(np.asarray(total), np.zeros(3))


def test_a_view_of_a_result_converts_but_a_callers_array_is_only_an_argument(put):
    x, values = T.fmatrix(), np.arange(12, dtype="float32").reshape(3, 4)
    kept = graphc.function([x], -x, device="opencl", keep_on_device=True)(values)
    for view in (lambda a: a[:, 1], lambda a: a[::-1, 1:], lambda a: a.T, lambda a: a[1, 2]):
        assert_matches(np.asarray(view(kept)), view(-values))
    assert_matches(graphc.shared(kept).get_value(), -values)
    with pytest.raises(graphc.GraphTypeError, match="only a call's argument"):
        graphc.shared(put(values))
