"""What shares a kernel, how memory is laid out, and that none of it changes a value."""

import itertools

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.graph import tape
from graphc.graph.sizes import Family, Free
from graphc.plan.expr import Buffer
from graphc.plan.memory import arena_offsets
from graphc.tensor.signal.pool import pool_2d

targets = pytest.mark.parametrize("target", ["cpu", "sm_90"])


def step_with(plan, op):
    (step,) = [step for step in plan.steps if op in step.ops]
    return step


@targets
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("activation", "op"), [(T.nnet.relu, "relu"), (T.tanh, "tanh"), (lambda z: T.maximum(z, 0), "maximum")]
)
def test_convolution_bias_and_activation_are_one_kernel(target, activation, op, training):
    x, w, b = T.ftensor4("x"), T.ftensor4("w"), T.fvector("b")
    cost = pool_2d(activation(T.nnet.conv2d(x, w) + b.dimshuffle("x", 0, "x", "x")), (2, 2), True).sum()
    f = graphc.function([x, w, b], [cost, *(T.grad(cost, [w, b]) if training else [])])
    plan = f.plan((2, 3, 8, 8), (4, 3, 3, 3), (4,), target=target)
    layer = step_with(plan, "Conv2d")
    assert {"add", op} <= set(layer.ops) and layer.kernels == 1
    assert all("channels-last" in written for written in layer.writes)
    if not training or op == "relu":
        assert "MaxPool" in layer.ops and all("(2, 4, 3, 3)" in written for written in layer.writes)


@targets
@pytest.mark.parametrize("gradient_is_an_input", [False, True])
def test_an_optimisers_update_is_one_kernel(target, gradient_is_an_input):
    p, m, v = (graphc.shared(np.ones((5, 6)), name) for name in "pmv")
    x = T.dmatrix("x")
    g = x if gradient_is_an_input else T.grad(T.tanh(x.dot(p)).sum(), p)
    new_m, new_v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
    f = graphc.function([x], updates={m: new_m, v: new_v, p: p - 0.1 * new_m / (T.sqrt(new_v) + 1e-8)})
    update = step_with(f.plan((5, 6) if gradient_is_an_input else (4, 5), target=target), "sqrt")
    assert sorted(text.split()[1] for text in update.writes) == ["m", "p", "v"] and update.kernels == 1
    assert gradient_is_an_input or "MatMul" in update.ops


@targets
def test_producers_fuse_into_a_reduction_and_views_cost_nothing(target):
    x = T.ftensor3("x")
    plan = graphc.function([x], T.sqrt(T.exp(x.T[1:].reshape((4, -1))).sum(1))).plan((2, 3, 5), target=target)
    assert [step.kernels for step in plan.steps] == [1] and plan.arena_bytes == 0


def test_like_layers_share_their_code_and_their_memory():
    h = x = T.fmatrix("x")
    for _ in range(30):
        h = T.tanh(h.dot(graphc.shared(np.ones((64, 64), "float32"))))
    plan = graphc.function([x], h).plan((64, 64), target="cpu")
    assert len(plan.steps) == 30 and len({step.source for step in plan.steps}) == 1
    assert plan.arena_bytes == 2 * 64 * 64 * 4


@pytest.mark.parametrize("length", [100, 2, 5000])
def test_buffers_that_live_at_the_same_time_never_overlap_at_any_size(rng, length):
    n = (family := Family((Free(0),), [100])).size(0)
    buffers = [Buffer("uint8", int(a) * n + int(b)) for a, b in rng.integers(0, (3, 5000), (60, 2))]
    launches = [[buffers[i] for i in set(rng.integers(t // 2, t // 2 + 10, 3))] for t in range(100)]
    planned, total = arena_offsets(launches, {}, 256)
    code, values = tape.Tape(family), [length]
    registers = {b: (code.register(at), code.register(b.nbytes)) for b, at in planned.items()}
    total = code.register(total)
    assert tape.run(code.instructions, values)
    places = {b: (values[at], values[at] + values[nbytes]) for b, (at, nbytes) in registers.items()}
    times = {b: [t for t, used in enumerate(launches) if b in used] for b in places}
    for a, b in itertools.combinations(places, 2):
        if times[a][0] <= times[b][-1] and times[b][0] <= times[a][-1]:
            assert places[a][1] <= places[b][0] or places[b][1] <= places[a][0]
    assert (
        max(end for _, end in places.values()) <= values[total] < sum(b - a for a, b in places.values()) / 2
    )
