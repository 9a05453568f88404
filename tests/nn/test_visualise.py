"""The deconvnet, guided backpropagation and the gradient, against PyTorch with hooks."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.nn.visualise import METHODS, layer_outputs, project
from graphc.tensor.signal.pool import pool_2d
from tests.support import Batch, assert_matches
from tests.torch_oracle import share_state, torch


def hooked(network, images, feature_map, method):
    """The projection from the end of a PyTorch network."""
    rules = {
        "deconvnet": lambda module, slopes, signals: (signals[0].relu(),),
        "guided": lambda module, slopes, signals: (slopes[0].relu(),),
        "gradient": lambda module, slopes, signals: None,
    }
    rectifiers = [m for m in network.modules() if isinstance(m, torch.nn.ReLU | torch.nn.LeakyReLU)]
    hooks = [m.register_full_backward_hook(rules[method]) for m in rectifiers]
    x = torch.tensor(images, requires_grad=True)
    y = network(x)
    signal = torch.ones_like(y) if method == "gradient" else y.detach().clone()
    if feature_map is not None:
        keep = np.zeros(y.shape, bool)
        for i, chosen in enumerate(np.broadcast_to(feature_map, len(y))):
            keep[i, chosen : chosen + 1].flat[int(y[i, chosen].argmax())] = True
        signal *= torch.tensor(keep)
    y.backward(signal)
    for hook in hooks:
        hook.remove()
    assert x.grad.any()
    return x.grad.numpy()


def twins():
    """No padding, odd sizes to pool, windows that overlap, and a dense end; for images of 25 x 21."""

    def layers(library, **dtype):
        return library.Sequential(
            *(library.Conv2d(1, 5, 3, **dtype), library.ReLU(), library.MaxPool2d(2)),
            *(library.Conv2d(5, 4, 3, **dtype), library.BatchNorm2d(4, **dtype), library.LeakyReLU(0.25)),
            *(library.MaxPool2d(3, 2), library.Flatten(), library.Linear(48, 3, **dtype)),
        )

    nn.manual_seed(0)
    ours, theirs = layers(nn, dtype="float64"), layers(torch.nn).double()
    share_state(ours, theirs)
    return ours.eval(), theirs.eval()


def test_each_method_from_any_layer(device, rng):
    (ours, theirs), batch, images = twins(), Batch(), rng.normal(size=(2, 1, 25, 21))
    images[:, :, :, :9] = 1  # so that cells tie
    x, index = batch.input(images), batch.input(np.int32(3))
    layers = layer_outputs(ours, x)
    cases = [(1, None, None), (5, index, 3), (6, -2, 2), (8, [2, 0], [2, 0])]
    for number, (layer, chosen, value) in enumerate(cases):
        for method in METHODS if device == "numpy" else METHODS[number % 3 :][:1]:
            expected = hooked(theirs[: layer + 1], images, value, method)
            batch.expect(project(layers[str(layer)], x, chosen, method), expected, (layer, method))
    batch.run(device)


def test_an_empty_batch_gives_an_empty_picture(device):
    x = T.dtensor4("x")
    layer = twins()[0][:7](x)
    f = graphc.function([x], [project(layer, x, 1, method) for method in METHODS], device=device)
    assert [picture.shape for picture in f(np.zeros((0, 1, 25, 21)))] == [(0, 1, 25, 21)] * 3


@pytest.mark.parametrize(
    ("rectifier", "leak"),
    [
        (T.nnet.relu, 0),
        (lambda z: T.maximum(z, 0), 0),
        (lambda z: T.maximum(0.0, z), 0),
        (lambda z: 0.5 * (z + abs(z)), 0),
        (lambda z: (abs(z) + z) / 2, 0),
        (lambda z: z * (z > 0), 0),
        (lambda z: T.switch(z >= 0, z, 0), 0),
        (lambda z: T.switch(z < 0, 0, z), 0),
        (lambda z: T.nnet.relu(z, 0.25), 0.25),
        (lambda z: T.switch(z > 0, z, z * 0.25), 0.25),
    ],
)
def test_theano_graphs_get_real_switches_however_the_rectifier_is_written(rectifier, leak, rng):
    images = rng.integers(-1, 3, (2, 2, 17, 14)).astype("float64")  # whole numbers give ties and exact zeros
    batch, theirs = Batch(), torch.nn.Sequential()
    h = x = batch.input(images)
    for w in rng.integers(-2, 4, (2, 2, 2, 3, 3)).astype("float64"):
        h = pool_2d(rectifier(T.nnet.conv2d(h, w, filter_flip=False)), (2, 2), ignore_border=True)
        theirs.extend([torch.nn.Conv2d(2, 2, 3, bias=False), torch.nn.LeakyReLU(leak), torch.nn.MaxPool2d(2)])
        theirs[-3].weight.data = torch.tensor(w)
    for method in ("deconvnet", "guided"):
        batch.expect(project(h, x, 1, method), hooked(theirs, images, 1, method), method)
    batch.run("numpy")


def test_the_signal_goes_down_every_branch():
    x, images = T.dmatrix("x"), np.array([[1.0, -2.0]])
    y = nn.Sequential(nn.Add(nn.Sequential(nn.ReLU(), lambda h: 3 * h), lambda h: -h), nn.ReLU())(x)
    deconvnet, guided, gradient = graphc.function([x], [project(y, x, None, m) for m in METHODS])(images)
    assert_matches(deconvnet, [[4, 4]])  # y is [2, 2]
    assert_matches(guided, [[4, -2]])
    assert_matches(gradient, [[2, -1]])


def test_looking_leaves_the_model_as_it_was(rng):
    model, x = twins()[0].train(), T.dtensor4("x")
    before = model.state_dict()
    graphc.function([x], [project(model(x), x, 0, method) for method in METHODS])(rng.random((2, 1, 25, 21)))
    np.testing.assert_equal(model.state_dict(), before)


def test_bad_requests_say_why():
    x = T.dtensor4("x")
    y = T.nnet.relu(x)
    for call, error, complaint in [
        (lambda: project(y, x, 0, "saliency"), ValueError, "one of deconvnet, guided, gradient"),
        (lambda: project(y, T.dtensor4("other")), graphc.DisconnectedInputError, "not computed from `other`"),
        (lambda: project("conv1", x), TypeError, "project needs symbolic floats, got 'conv1'"),
        (lambda: project(y > 0, x), TypeError, "project needs symbolic floats"),
        (lambda: project(y, x, 0.5), TypeError, "feature_map must be integers"),
        (lambda: project(y, x, [[0]]), TypeError, "a scalar or a vector"),
        (lambda: project(y.flatten(), x, 0), TypeError, "no feature maps"),
        (lambda: project(y, x, 3).eval({x: np.ones((1, 3, 2, 2))}), IndexError, "3"),
    ]:
        with pytest.raises(error, match=complaint):
            call()
