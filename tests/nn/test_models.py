"""The stock models, against the same networks written out for PyTorch."""

import math

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from tests.support import assert_matches
from tests.torch_oracle import resnet_in_torch, torch

F = torch.nn.functional

# C: convolution (size/stride/padding) and ReLU. M: max pooling. I: inception. A: average pooling. F: dense.
FEATURES = {
    "LeNet": "C5 M2/2 C5 M2/2",
    "OverFeat": "C11/4 M2/2 C5 M2/2 C3/1/1 C3/1/1 C3/1/1 M2/2",
    "AlexNet": "C11/4/2 M3/2 C5/1/2 M3/2 C3/1/1 C3/1/1 C3/1/1 M3/2",
    "VGGA": "C3/1/1 M2/2 " * 2 + "C3/1/1 C3/1/1 M2/2 " * 3,
    "GoogLeNet": "C7/2/3 M3/2/1 C1 C3/1/1 M3/2/1 I I M3/2/1 I I I I I M3/2/1 I I",
}
HEADS = {"LeNet": "F R F", "GoogLeNet": "A7 F"}
INCEPTION = ["C1", "C1 C3/1/1", "C1 C5/1/2", "M3/1/1 C1"]
# As torchvision and Caffe count them. OverFeat's is the sum over the table of layers in its paper.
PARAMETERS = {
    "LeNet": 431_080,
    "OverFeat": (96 * 364 + 256 * 2401 + 512 * 2305 + 1024 * 4609 + 1024 * 9217)
    + (3072 * 36865 + 4096 * 3073 + 1000 * 4097),
    "AlexNet": 61_100_840,
    "VGGA": 132_863_336,
    "GoogLeNet": 6_998_552,
    "ResNet18": 11_689_512,
}


def in_torch(layers, x, values):
    """`values` yields the weights and biases in order."""
    for kind, *rest in layers.split():
        numbers = [int(n) for n in "".join(rest).split("/") if n]
        if kind == "C":
            weight = next(values)
            assert weight.shape[2:] == (numbers[0],) * 2
            x = F.conv2d(x, weight, next(values), *numbers[1:]).relu()
        elif kind == "I":
            x = torch.cat([in_torch(branch, x, values) for branch in INCEPTION], 1)
        elif kind == "F":
            x = F.linear(x.flatten(1), next(values), next(values))
        else:
            x = {"M": F.max_pool2d, "A": F.avg_pool2d, "R": F.relu}[kind](x, *numbers)
    return x


@pytest.fixture(scope="module", params=PARAMETERS)
def model(request):
    """With its vectors stirred, since biases of zero would hide a mistake."""
    nn.manual_seed(0)
    built, rng = getattr(nn.models, request.param)(), np.random.default_rng(0)
    vectors = {name: x.get_value() for name, x in built.state().items() if x.ndim == 1}
    built.load_state_dict({name: x + rng.uniform(-0.02, 0.02, x.shape) for name, x in vectors.items()}, False)
    return built


@pytest.fixture(params=["numpy", pytest.param("cpu", marks=pytest.mark.sweep)])
def host(request):
    return request.param


def test_it_has_the_published_number_of_parameters(model):
    summary = nn.summary(model, (2, *model.input_shape))
    assert summary.parameters == PARAMETERS[type(model).__name__]
    assert summary.layers[-1].shape == (2, 10 if isinstance(model, nn.models.LeNet) else 1000)


def test_scores_are_pytorchs_and_of_a_size_that_can_train(model, host, rng):
    name, images = type(model).__name__, rng.standard_normal((1, *model.input_shape), "float32")
    state = {key: torch.from_numpy(x.get_value(borrow=True)) for key, x in model.state().items()}
    if name == "ResNet18":
        expected = resnet_in_torch(torch.tensor(images), state, training=False)
    else:
        layers = f"{FEATURES[name]} {HEADS.get(name, 'F R F R F')}"
        expected = in_torch(layers, torch.tensor(images), iter(state.values()))
    x = T.ftensor4("x")
    scores = graphc.function([x], model.eval()(x), device=host)(images)
    scale = float(expected.abs().max())
    assert_matches(scores / scale, expected.numpy() / scale)
    assert name == "ResNet18" or 0.03 < scores.std() < 3  # ResNet's scale comes from a batch's statistics


@pytest.mark.parametrize(
    "model",
    [pytest.param(name, marks=[pytest.mark.sweep] * (n > 20e6)) for name, n in PARAMETERS.items()],
    indirect=True,
)
def test_gradients_are_pytorchs(model, host, rng):
    """On small images, so without the dense layers that fix the size. In float32, a ReLU might flip."""
    name = type(model).__name__
    part = model if name in ("LeNet", "ResNet18") else model["features"]
    side = {"LeNet": 28, "OverFeat": 71, "AlexNet": 67}.get(name, 33)
    images = rng.normal(size=(2, model.input_shape[0], side, side))
    state = {key: torch.tensor(value).double() for key, value in part.state_dict().items()}
    leaves = [torch.tensor(images), *(state[key] for key in part.named_parameters())]
    for leaf in leaves:
        leaf.requires_grad_()
    if name == "ResNet18":
        y = resnet_in_torch(leaves[0], state, training=True)
    else:
        y = in_torch(f"{FEATURES[name]} {HEADS[name] if part is model else ''}", leaves[0], iter(leaves[1:]))
    expected = [y.detach(), *torch.autograd.grad(y.sin().sum(), leaves)]

    x = T.dtensor4("x")
    output = part.train()(x)
    f = graphc.function([x], [output, *T.grad(T.sin(output).sum(), [x, *part.parameters()])], device=host)
    for label, got, wanted in zip(["y", "x", *part.named_parameters()], f(images), expected, strict=True):
        assert_matches(got, wanted.numpy(), label, 1e-8 if got.dtype == "float64" else None)


@pytest.mark.parametrize("training", [False, True])
def test_plans_are_native_with_no_step_for_a_bias_or_a_relu(model, training):
    x, labels, shape = T.ftensor4("x"), T.ivector("labels"), (2, *model.input_shape)
    scores = model.train(training)(x)
    if training:
        loss = nn.CrossEntropyLoss()(scores, labels)
        updates = optim.SGD(model.parameters(), 0.01, weight_decay=5e-4).updates(loss)
        f, shapes = graphc.function([x, labels], loss, updates=updates), [shape, (2,)]
    else:
        f, shapes = graphc.function([x], scores), [shape]
    products = {"Conv2d", "MatMul"}
    forward = products | {"Join", "SumPool", "MaxPool"} | ({"BatchNorm"} if training else set())
    backward = {"Conv2dGradInput", "MatMul", "Unpool", "SumPoolGrad", "SoftmaxCrossEntropy"}
    for target in ("cpu", "sm_90"):
        plan = f.plan(*shapes, target=target)
        assert "NumPy" not in str(plan) and all(step.kernels for step in plan.steps)
        assert {"rectify", *(["rectify_grad"] if training else [])} <= {
            op for s in plan.steps for op in s.ops
        }
        for step in plan.steps:
            ops = set(step.ops)
            if any(name.endswith(".bias") for name in step.reads):
                assert ops & (products | ({"BatchNorm", "Sum"} if training else set())), step.title
            if not training and any(".running_" in name for name in step.reads):
                # The scale is worked out once, by a step that has no maps.
                assert "Conv2d" in ops or not any("(2, " in x for x in step.writes), step.title
            if "rectify" in ops:
                assert ops & forward, step.title
            if "rectify_grad" in ops and any("float32(2, " in written for written in step.writes):
                # ResNet's global mean has a broadcast for its gradient, and the last ReLU's joins that.
                spreads_mean = isinstance(model, nn.models.ResNet18) and "(2, 512, 7, 7)" in step.writes[0]
                assert ops & backward or (spreads_mean and "DimShuffle" in ops), step.title


def test_lenet_learns_from_its_first_weights(device, rng):
    nn.manual_seed(0)
    model, x, labels = nn.models.LeNet(num_classes=3), T.ftensor4("x"), T.ivector("labels")
    loss = nn.CrossEntropyLoss()(model(x), labels)
    step = graphc.function(
        [x, labels], loss, updates=optim.SGD(model.parameters(), 0.02).updates(loss), device=device
    )
    batch = rng.standard_normal((2, *model.input_shape), "float32"), np.int32([2, 0])
    first, _, last = (step(*batch) for _ in range(3))
    assert abs(first - math.log(3)) < 0.3 and last < 0.8 * first


def test_googlenet_ends_with_the_benchmarks_relu_only_on_request():
    for options, last in [({}, nn.Linear), ({"rectify_scores": True}, nn.ReLU)]:
        assert isinstance(nn.models.GoogLeNet(**options)["classifier"][-1], last)


def test_resnet_takes_a_whole_pytorch_state_dict():
    model = nn.models.ResNet18(num_classes=2)
    saved = {f"layer2.0.downsample.1.{k}": v for k, v in torch.nn.BatchNorm2d(128).state_dict().items()}
    saved["layer2.0.downsample.1.running_mean"] += 3
    model.load_state_dict(model.state_dict() | saved)
    assert (model["layer2"][0].downsample[1].running_mean.get_value() == 3).all()
