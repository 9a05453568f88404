"""Transposes that undo each other leave the graph, and no others move."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.graph.traversal import toposort
from graphc.nn import ccn2
from graphc.ops.shape import DimShuffle
from graphc.rewrite import Pipeline
from graphc.rewrite.transposes import cancel_transposes
from graphc.tensor.signal.pool import pool_2d
from tests.fuzz.oracle import as_written
from tests.nn.test_layers import expect_as_torch
from tests.support import Batch, assert_matches
from tests.torch_oracle import torch


def stack(conv, pool, activation, sizes):
    """The network in cuda-convnet2.torch's README."""
    a, b, c, d = (conv(*sizes[i : i + 2], kernel) for i, kernel in enumerate([9, 5, 4, 3]))
    return [a, activation(), pool(), b, activation(), pool(), c, activation(), d, activation(), pool()]


def wrapped(*layers):
    return nn.Sequential(nn.Transpose((0, 3), (0, 2), (0, 1)), *layers, nn.Transpose((3, 0), (3, 1), (3, 2)))


def steps(model, target, training):
    """What each step computes, and the shapes and layouts of the feature maps that it stores."""
    x = T.ftensor4("x")
    y = model(x)
    slopes = T.grad(T.sqr(y).sum(), [x, *model.parameters()]) if training else []
    plan = graphc.function([x], [y, *slopes]).plan((7, 3, 64, 64), target=target)
    return [
        (step.title, [text.split(" ", 1)[1] for text in step.writes if "(7, " in text]) for step in plan.steps
    ]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("activation", "target"), [(nn.ReLU, "cpu"), (nn.ReLU, "sm_90"), (nn.GELU, "cpu"), (nn.LeakyReLU, "cpu")]
)
def test_a_stack_between_transposes_has_the_plan_of_ordinary_layers(activation, target, training):
    sizes = [3, 96, 128, 128, 384]
    theirs = wrapped(*stack(ccn2.SpatialConvolution, lambda: ccn2.SpatialMaxPooling(2, 2), activation, sizes))
    # `pool_2d` has ccn2's rule for ties, and so the same backward kernel.
    ours = nn.Sequential(*stack(nn.Conv2d, lambda: lambda x: pool_2d(x, (2, 2), False), activation, sizes))
    assert steps(theirs, target, training) == steps(ours, target, training)


def test_normalisation_and_averaging_have_the_plan_of_ordinary_layers():
    theirs = (
        ccn2.SpatialConvolution(3, 8, 3),
        ccn2.SpatialCrossResponseNormalization(3),
        ccn2.SpatialAvgPooling(3, 2),
    )
    ours = nn.Conv2d(3, 8, 3), nn.LocalResponseNorm(3), nn.AvgPool2d(3, 2, ceil_mode=True)
    theirs, ours = ([m for layer in layers for m in (layer, nn.Tanh())] for layers in (theirs, ours))
    assert steps(wrapped(*theirs), "cpu", True) == steps(nn.Sequential(*ours), "cpu", True)


def test_a_stack_between_transposes_matches_pytorch(device, rng):
    def conv(*sizes):
        return ccn2.SpatialConvolution(*sizes, dtype="float64")

    layers = stack(conv, lambda: ccn2.SpatialMaxPooling(2, 2), nn.ReLU, [3, 5, 6, 6, 7])
    ours, functional = wrapped(*layers), torch.nn.functional

    def theirs(x):
        for layer in layers:
            if isinstance(layer, ccn2.SpatialConvolution):
                weight, bias = map(torch.tensor, layer.state_dict().values())
                x = functional.conv2d(x, weight.T.unflatten(1, (-1, *layer.kernel_size)), bias)
            else:
                x = x.relu() if isinstance(layer, nn.ReLU) else functional.max_pool2d(x, 2, ceil_mode=True)
        return x

    expect_as_torch(batch := Batch(), ours, theirs, [rng.normal(size=(2, 3, 43, 45))], rng, "stack")
    batch.run(device)


def transposes(outputs):
    nodes = toposort(outputs, follow=lambda node: node.op.reads(node))
    return sum(isinstance(n.op, DimShuffle) and n.out.broadcastable.count(False) > 1 for n in nodes)


def test_transposes_cancel_across_biases_casts_and_shared_values():
    x, bias = T.dtensor3("x"), T.dvector("bias")
    h = T.tanh(x.transpose(1, 2, 0) + bias)
    outputs = [(h * (h > 0)).transpose(2, 0, 1), h.astype("float32").transpose(0, 2, 1).transpose(1, 0, 2)]
    assert transposes(Pipeline().optimise(outputs)) == 0


def test_transposes_that_cannot_cancel_stay_where_they_are():
    x, y = T.dmatrices("x", "y")
    h = T.exp(x)
    for output in [T.exp(x.T), x + y.T, T.exp(x).T.dot(y), T.exp((h + h.T).T)]:
        assert cancel_transposes([output])[0] is output


@pytest.mark.parametrize("seed", range(40))
def test_random_webs_keep_their_values_and_gain_no_transpose(seed):
    rng, inputs = (
        np.random.default_rng(seed),
        [T.dtensor3(), T.dtensor3(), T.TensorType("float64", (False, True, False))()],
    )
    links = [lambda a, b: a.transpose(*map(int, rng.permutation(3)))] * 3
    links += [
        lambda a, b: T.sin(a),
        T.mul,
        lambda a, b: a - b.sum((0, 1), keepdims=True),
        lambda a, b: a[::-1],
    ]
    pool = list(inputs)
    for _ in range(12):
        a, b = (pool[-min(len(pool), rng.geometric(chance))] for chance in (0.8, 0.15))
        pool.append(links[rng.integers(len(links))](a, b))
    outputs = [pool[-1], pool[rng.integers(len(pool))]]
    values = [rng.normal(size=[1 if flag else 3 for flag in x.broadcastable]) for x in inputs]
    better = Pipeline().optimise(outputs)
    assert [x.type for x in better] == [x.type for x in outputs]
    assert transposes(better) <= transposes(outputs)
    for got, expected in zip(
        *(as_written(inputs, graph, values) for graph in (better, outputs)), strict=True
    ):
        assert_matches(got, expected)
