"""Devices that allow less than PoCL does."""

import re

import numpy as np
import pytest
from scipy import special

import graphc
import graphc.tensor as T
from graphc import nn, optim
from graphc.runtime.opencl.queue import Queue
from graphc.tensor.random import RandomStreams
from tests.backends.opencl import every_kernel
from tests.backends.opencl.support import GPU, KINDS, limited
from tests.support import Batch, assert_matches

pytestmark = pytest.mark.opencl


@pytest.mark.parametrize(
    "kind", ["gpu", *(pytest.param(k, marks=pytest.mark.sweep) for k in ("small", "no_float64"))]
)
def test_products_in_a_gpus_tiles(kind):
    with limited(**KINDS[kind]):
        for group in (every_kernel.products, every_kernel.convolutions):
            sizes = re.findall(r"work_group_size\((\d+), (\d+)", every_kernel.checked(group).source)
            assert max(int(x) * int(y) for x, y in sizes) <= KINDS[kind]["threads"]


def test_too_small_a_device_is_refused():
    x = T.fvector()
    with limited(threads=1), pytest.raises(graphc.DeviceError, match=r"work-groups of 1 .* needs 32"):
        graphc.function([x], x + 1, device="opencl")([1])


def test_no_kernel_takes_more_arguments_than_allowed(rng):
    """Each lookup has a status word, and an edit in place waits for them all."""
    rows, table = [T.lscalar() for _ in range(70)], graphc.shared(rng.normal(size=(9, 3)))
    before, x = table.get_value(), T.dmatrix()
    edit = T.inc_subtensor(table[rows[0]], sum(x[i] for i in rows))
    f = graphc.function([x, *rows], [], updates={table: edit}, device="opencl", dynamic_axes={x: 0})
    with pytest.raises(graphc.IndexRangeError):
        f(before, *[1] * 69, 9)
    f(before, *[2] * 70)
    assert_matches(table.get_value(), before + 70 * before * (np.arange(9) == 2)[:, None])
    heads = re.findall(r"__kernel .*void \w+\((.*)\) \{", f.latest_plan().source)
    assert 100 < max(head.count(",") + 1 for head in heads) <= 128 and "bundle0" in "".join(heads)


def test_intermediates_lie_in_pieces_and_a_larger_tensor_is_named(rng, monkeypatch):
    asked, allocate = [], Queue.allocate
    monkeypatch.setattr(Queue, "allocate", lambda queue, n: asked.append(n) or allocate(queue, n))
    x, value = T.dmatrix("x"), rng.normal(size=(100, 100))
    stacks = [T.cumsum(x * n, 0) for n in (1, 2, 3, 4)]
    with limited(largest_allocation=200_000):
        f = graphc.function([x], sum(a.T * b for a in stacks for b in stacks), device="opencl")
        assert_matches(f(value), 100 * value.cumsum(0).T * value.cumsum(0))
        assert max(asked) <= 200_000 < f.latest_plan().arena_bytes
        with pytest.raises(graphc.OutOfMemoryError, match=r"(?s)allows 0.19 MiB in one buffer.*Apply node"):
            f(np.zeros((200, 200)))
        with pytest.raises(graphc.OutOfMemoryError, match="320,000 bytes is needed"):
            graphc.function([x], x.sum(), device="opencl")(np.zeros((200, 200)))


def test_a_plan_larger_than_the_memory_gets_the_report():
    x = T.dmatrix("x")
    a, b = T.cumsum(x, 0), T.cumsum(x, 1)
    with limited(memory=100_000), pytest.raises(graphc.OutOfMemoryError, match="Its largest buffers"):
        graphc.function([x], (a * b.T + a.T * b).sum(), device="opencl")(np.zeros((100, 100)))


@pytest.fixture
def no_float64(monkeypatch):
    monkeypatch.setattr(graphc.config, "floatX", "float32")
    with limited(**GPU, has_float64=False):
        yield


def test_float64_is_refused_where_the_user_would_see_it(no_float64):
    x, y, w = T.dvector("x"), T.fvector("y"), graphc.shared(np.zeros(1), "w")
    for f, named in [
        (graphc.function([x], x.astype("float32"), device="opencl"), "argument `x`"),
        (graphc.function([y], y.astype("float64"), device="opencl"), "result `out0`"),
        (graphc.function([y], [], updates={w: w + y}, device="opencl"), "result `new w`"),
    ]:
        with pytest.raises(graphc.DeviceError, match=f"{named} is float64.*floatX=float32"):
            f([1])


def test_without_float64_sums_keep_their_digits(no_float64, rng):
    batch, offset = Batch(), (rng.normal(size=(4000, 3)) + 3000).astype("float32")
    x, wide, big = batch.input(offset), offset.astype("float64"), np.array([2**40 + 3, -(2**33) - 1, 7])
    batch.expect(x.var(0), wide.var(0))
    batch.expect(T.cumsum(x[:, 0])[-1] - x[:, 0].sum(), 0.0)
    batch.expect((x.astype("float64").sum() - wide.sum()).astype("float32"), 0.0)
    batch.expect(
        (batch.input(big).astype("float64") * np.array([0.5, 1, 1 / 3])).astype("int64"),
        [2**39 + 1, big[1], 2],
    )
    batch.expect(T.psi(x[0]), np.log(wide[0]) - 0.5 / wide[0])
    source = batch.run("opencl").latest_plan().source
    assert "double" not in source and "fp64" not in source


def test_without_float64_a_network_trains_as_on_numpy(no_float64, rng):
    def losses(device):
        nn.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)), T.fmatrix()
        loss = (model(x) ** 2).mean()
        f = graphc.function(
            [x], loss, updates=optim.Adam(model.parameters(), lr=0.01).updates(loss), device=device
        )
        return np.array([f(data) for _ in range(8)])

    data = rng.normal(size=(16, 4)).astype("float32")
    assert_matches(losses("opencl"), losses("numpy"))


def test_without_float64_special_functions_and_counts_are_right(no_float64):
    batch, x = Batch(), np.float32([-9, -2, 0.01, 0.5, 3, 8.9, 9.5, 12, 24, 30, 80])
    for ours, theirs, values in [
        (T.erfcx, special.erfcx, x),
        (T.i0, special.i0, x),
        (T.i1, special.i1, x),
        (T.psi, special.psi, x + np.float32(0.25)),
        (T.erfcinv, special.erfcinv, np.float32([1e-37, 1e-20, 1e-6, 0.3, 1.9])),
    ]:
        batch.expect(ours(batch.input(values)), theirs(values.astype("float64")).astype("float32"))
    k = np.float32([[0.5], [9], [11], [300], [1e4]])
    at = np.abs(k + np.sqrt(k) * np.float32([-3, -1, 0, 0.5, 3]))
    for ours, theirs in [(T.gammainc, special.gammainc), (T.gammaincc, special.gammaincc)]:
        batch.expect(
            ours(batch.input(k + 0 * at), batch.input(at)), theirs(k, at.astype("float64")).astype("float32")
        )
    batch.run("opencl")

    def counts(device):
        stream = RandomStreams(3)
        draws = [stream.poisson((200,), 4.0), stream.poisson((200,), 1e5), stream.binomial((200,), 40, 0.7)]
        return np.array(graphc.function([], draws, device=device)())

    # Float32 can put a draw on the other side of a boundary.
    assert (
        np.abs(differences := counts("opencl") - counts("numpy")).max() <= 1
        and (differences != 0).mean() < 0.02
    )


def test_without_float64_a_users_template_cannot_take_it(no_float64):
    class Next(graphc.Op):
        itypes = otypes = (T.dvector,)
        opencl_template = "{{ outputs[0] }}[i] = {{ inputs[0] }}[i] + 1;"

        def perform(self, node, inputs, output_storage):
            output_storage[0][0] = inputs[0] + 1

    x = T.fvector()
    f = graphc.function([x], Next()(x.astype("float64")).astype("float32"), device="opencl")
    with pytest.raises(graphc.DeviceError, match=r"template of Next.* float64"):
        f([1, 2])
