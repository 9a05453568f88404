"""The functions whose source `compare_source` compares. As a script, it prints that source as JSON.

It also runs against old commits, so it uses only graphc's public names, and nothing else in `tests`.
"""

import json
import sys

import numpy as np

import graphc
import graphc.tensor as T
from graphc import nn, optim
from graphc.tensor.random import RandomStreams
from graphc.tensor.signal.pool import pool_2d

TARGETS = ("cpu", "sm_90")


def case(build, *shapes, dtypes="", before=(), **options):
    """`build` gets an input for each shape, float32 unless `dtypes` has a letter for it.

    It gives the outputs, or a tuple of outputs and updates. A call with the shapes `before` makes sizes vary.
    """
    names = {"f": "float32", "d": "float64", "i": "int32"}
    types = [names[letter] for letter in dtypes.ljust(len(shapes), "f")]

    def make():
        inputs = [T.TensorType(t, (False,) * len(shape))() for t, shape in zip(types, shapes, strict=True)]
        outputs, updates = made if isinstance(made := build(*inputs), tuple) else (made, None)
        f = graphc.function(inputs, outputs, updates=updates, device="cpu", **options)
        if before:
            f(*map(np.ones, before, types))
        return f, shapes

    return make


def with_gradients(build):
    def both(*inputs):
        y = build(*inputs)
        return [y, *T.grad(T.sqr(y).sum(), [x for x in inputs if x.dtype.startswith("float")])]

    return both


def passes(images, filters, dtypes="", precision=None, **settings):
    convolve = {3: T.nnet.conv1d, 4: T.nnet.conv2d, 5: T.nnet.conv3d}[len(images)]
    build = with_gradients(lambda x, w: convolve(x, w, **settings))
    return case(build, images, filters, dtypes=dtypes, precision=precision)


class Differences(graphc.Op):
    itypes, otypes = (T.fvector,), (T.fvector,)
    c_template = cuda_template = "{{ outputs[0] }}[i] = {{ inputs[0] }}[i + 1] - {{ inputs[0] }}[i];"

    def infer_shape(self, node, shapes):
        return [(shapes[0][0] - 1,)]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.diff(inputs[0])


def draws(x):
    streams = RandomStreams(0)
    return [x + streams.normal(x.shape, dtype="float32"), streams.binomial(x.shape, 5, 0.3)]


def recurrent(x):
    lstm = nn.LSTM(24, 32)
    loss = T.sqr(lstm(x)[0]).mean()
    return [loss, *T.grad(loss, [x, *lstm.parameters()])]


def halved(x):
    return graphc.scan(lambda y: (y / 2, graphc.until(y.max() < 1)), outputs_info=x, n_steps=20)[0][-1]


def convnet(images, labels):
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(288, 10)),
    )
    loss = nn.CrossEntropyLoss()(model(images), labels)
    return loss, optim.Adam(model.parameters()).updates(loss)


CORPUS = {
    "map": case(lambda x, b: T.log(1 + T.exp(x + b)), (4, 32), (32,)),
    "long map": case(lambda x: T.erf(x) * T.tanh(x) + T.gammaln(x) ** T.sin(x), (301, 67), dtypes="d"),
    "integers": case(lambda a, b: [a // b, a % b ^ a, T.switch(a < b, a, 7)], (999,), (999,), dtypes="ii"),
    "views": case(
        lambda x: [x.T, T.concatenate([x[::-1], x[:, ::-1]]), x.reshape((-1, 8))[1::2]], (256, 192)
    ),
    "random": case(draws, (33, 65)),
    "rows": case(lambda x: [x.sum(1), x.argmax(1), x.var(1)], (64, 1000)),
    "softmax": case(with_gradients(T.nnet.softmax), (64, 100)),
    "cross-entropy": case(
        with_gradients(lambda x, y: T.nnet.categorical_crossentropy(T.nnet.softmax(x), y)),
        *((64, 10), (64,)),
        dtypes="fi",
    ),
    "columns": case(lambda x: [x.sum(0), x.max(0)], (5000, 96)),
    "whole sum": case(lambda x: T.sqr(x).sum(), (1_000_003,)),
    "running": case(lambda x, v: [x.cumsum(0), x.cumprod(1), v.cumsum()], (70, 90), (100_000,)),
    "product": case(with_gradients(lambda a, b, c: T.tanh(a @ b + c)), (256, 300), (300, 130), (130,)),
    "thin product": case(lambda a, v: [a @ v, a.T @ a[:, :3]], (4000, 200), (200,)),
    "float64 product": case(T.dot, (65, 70), (70, 33), dtypes="dd"),
    "batched product": case(T.batched_dot, (8, 64, 48), (8, 48, 40)),
    "tf32 product": case(T.dot, (512, 256), (256, 384), precision="tf32"),
    "convolution": passes((8, 16, 14, 14), (24, 16, 3, 3), border_mode="half"),
    "strided convolution": passes((4, 3, 33, 33), (16, 3, 5, 5), subsample=(2, 2), filter_flip=False),
    "grouped convolution": passes((4, 32, 12, 12), (32, 16, 3, 3), num_groups=2, filter_dilation=(2, 2)),
    "3-d convolution": passes((2, 4, 6, 7, 8), (8, 4, 2, 3, 3), dtypes="dd"),
    "bfloat16 convolution": passes((8, 32, 16, 16), (64, 32, 1, 1), precision="bfloat16"),
    "Winograd": passes((24, 128, 7, 8), (256, 128, 3, 3), border_mode=1),
    "Winograd in lots": passes((8, 90, 16, 23), (130, 90, 5, 5), border_mode=2),
    "depthwise": passes((4, 32, 14, 14), (32, 1, 3, 3), num_groups=32, border_mode=1),
    "max pooling": case(with_gradients(lambda x: pool_2d(x, (3, 3), True, (2, 2))), (4, 16, 15, 15)),
    "average pooling": case(with_gradients(lambda x: nn.AvgPool2d(3, 2, 1)(x)), (4, 16, 15, 15)),
    "gather and scatter": case(with_gradients(lambda w, i: w[i]), (500, 48), (200,), dtypes="fi"),
    "writes": case(
        lambda x, i: [T.set_subtensor(x[i], 0), T.inc_subtensor(x[2:], 1)], (50, 9), (7,), dtypes="fi"
    ),
    "sort": case(lambda x, v: [x.sort(1), T.searchsorted(v.sort(), x)], (12, 100), (1000,)),
    "CTC": case(with_gradients(T.nnet.ctc_loss), (40, 8, 12), (8, 6), (8,), dtypes="fii"),
    "float64 CTC": case(T.nnet.ctc_loss, (40, 8, 12), (8, 6), dtypes="di"),
    "own kernel": case(lambda v: Differences()(v), (100,)),
    "until": case(halved, (30,)),
    "LSTM": case(recurrent, (12, 16, 24)),
    "guard and profile": case(lambda x: T.log(x).sum(1), (10, 20), mode="nan_guard", profile=True),
    "training": case(convnet, (16, 3, 16, 16), (16,), dtypes="fi"),
}
# Only a call shows a function that a size varies, so each of these compiles a small plan for the CPU.
VARYING = {
    "varying map": case(lambda x, b: T.exp(x + b)[1:], (40, 33), (33,), before=[(3, 5), (5,)]),
    "varying sums": case(lambda x: [x.sum(0), x.max(1), x.cumsum(1), x.sort(1)], (500, 70), before=[(3, 5)]),
    "varying product": case(with_gradients(T.dot), (200, 96), (96, 130), before=[(3, 96), (96, 5)]),
    "varying images": case(
        with_gradients(lambda x, w: pool_2d(T.nnet.conv2d(x, w), (2, 2), True)),
        *((8, 16, 14, 18), (24, 16, 3, 3)),
        before=[(2, 16, 6, 7), (24, 16, 3, 3)],
    ),
    "varying CTC": case(
        with_gradients(T.nnet.ctc_loss), (40, 8, 12), (8, 6), dtypes="fi", before=[(9, 3, 12), (3, 2)]
    ),
    "varying LSTM": case(recurrent, (12, 16, 24), before=[(3, 2, 24)]),
    "varying training": case(convnet, (16, 3, 16, 16), (16,), dtypes="fi", before=[(2, 3, 16, 16), (2,)]),
}


def sources(name):
    """Each step's kernels, and what else its plan's modules hold, such as the helpers that they call."""
    nn.manual_seed(0)
    f, shapes = (CORPUS | VARYING)[name]()
    for target in TARGETS:
        plan = f.plan(*shapes, target=target)
        steps = [step for step in plan.walk() if step.source]
        assert steps, f"{name} has no kernel for {target}"
        yield from ((f"{name}, {target}, step {step.number}", step.source) for step in steps)
        shown = {part.strip() for step in steps for part in step.source.split("\n\n")}
        rest = [part for part in plan.source.split("\n\n") if part.strip() not in shown]
        yield f"{name}, {target}, the rest", "\n\n".join(rest)


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--varying"] or [*CORPUS]
    names += VARYING if "--varying" in sys.argv else ()
    found = {label: text for name in names for label, text in sources(name)}
    json.dump({"package": graphc.__file__, "sources": found}, sys.stdout)
