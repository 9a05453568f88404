"""`nn.functional` against PyTorch's, and the layers whose work depends on symbolic sizes."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.nn import functional
from tests.nn.test_layers import LINE, MAPS, ROWS, VOLUME, chances, expect_as_torch, labels, ties
from tests.support import Batch, assert_matches
from tests.torch_oracle import F, paired, torch

PLAIN = "relu relu6 leaky_relu hardtanh elu selu gelu silu sigmoid tanh softplus"
PLAIN += " logsigmoid mish hardswish glu normalize"


def fixed(x):
    return x.detach() if isinstance(x, torch.Tensor) else graphc.gradient.zero_grad(x)


# By family: (a function of either library's `functional` and the inputs, then each input's shape or maker).
CALLS = {
    "activations": [
        *((lambda F, x, name=name: getattr(F, name)(x * 3), ROWS) for name in PLAIN.split()),
        (lambda F, x, w: F.prelu(x, w), MAPS, (4,)),
        (lambda F, x: F.softmax(x, dim=-1) + F.log_softmax(x, 0), LINE),
        (lambda F, x: F.normalize(x, 1, -1, eps=4), ROWS),
        (lambda F, x, y: F.cosine_similarity(x, y, -1), ROWS, (4,)),
    ],
    "products": [
        (lambda F, *x: F.linear(*x), LINE, (3, 9), (3,)),
        (lambda F, i, w: F.embedding(i, w, -2), lambda rng: rng.integers(0, 5, 20), ROWS),
        (lambda F, *x: F.conv2d(*x, 2, (1, 0), 1, 2), MAPS, (6, 2, 3, 2), (6,)),
        (lambda F, *x: F.conv1d(*x, padding="same", dilation=3), LINE, (3, 4, 2)),
        (lambda F, *x: F.conv3d(*x), VOLUME, (1, 2, 2, 2, 2)),
        (lambda F, *x: F.conv_transpose2d(*x, 2, 1, (1, 0), 2), MAPS, (4, 3, 3, 2), (6,)),
        (lambda F, *x: F.conv_transpose1d(*x, dilation=2), LINE, (4, 1, 2)),
    ],
    "pooling and norms": [
        (lambda F, x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), ties(*MAPS)),
        (lambda F, x: F.avg_pool1d(x, 3, 2, 1, True, False), LINE),
        (lambda F, x, y: F.adaptive_avg_pool2d(x, y.shape[:2]) + y.sum(), MAPS, ROWS),
        (lambda F, x, w, b: F.batch_norm(x, None, None, w, b, True), MAPS, (4,), (4,)),
        (lambda F, x, w: F.group_norm(x, 2, w), LINE, (4,)),
        (lambda F, x, b: F.layer_norm(x, x.shape[1:], bias=b), LINE, (4, 9)),
        (lambda F, x: F.instance_norm(x) + F.rms_norm(x, [9]) + F.local_response_norm(x, 2), LINE),
        (lambda F, x, y: F.pad(x, [x.shape[2] - y.shape[0], y.shape[1] - x.shape[3]]) + y.sum(), MAPS, ROWS),
    ],
    "resizing": [
        (lambda F, x, y: F.interpolate(x, y.shape, mode="bilinear") + y.sum(), MAPS, (11, 4)),
        (lambda F, x: F.interpolate(x, scale_factor=(1.1, 2.5), mode="bicubic"), MAPS),
        (lambda F, x: F.interpolate(x, (3, 8), mode="bicubic", align_corners=True), MAPS),
        (lambda F, x: F.interpolate(x, None, 1.7, "linear", recompute_scale_factor=True), LINE),
        (lambda F, x: F.interpolate(x, (3, 1, 6), mode="trilinear", align_corners=True), VOLUME),
        (lambda F, x: F.interpolate(x, scale_factor=0.6, mode="area"), MAPS),
        (lambda F, x: F.interpolate(x, scale_factor=(1.5, 0.7)), MAPS),
        (lambda F, x: F.interpolate(x, 13, mode="nearest-exact"), LINE),
    ],
    "losses": [
        (lambda F, x, y: F.mse_loss(x, y) + F.l1_loss(x, y, reduction="sum"), ROWS, ROWS),
        (lambda F, x, y: F.huber_loss(x, y, delta=0.7) + F.smooth_l1_loss(x, y, beta=2), ROWS, ROWS),
        (lambda F, x, y: F.binary_cross_entropy(x, y, fixed(y[0])), chances, chances),
        (
            lambda F, x, y: F.binary_cross_entropy_with_logits(x, y, fixed(y), pos_weight=fixed(y[0])),
            ROWS,
            chances,
        ),
        (lambda F, x, y: F.cross_entropy(x, y, fixed(abs(x[0])), label_smoothing=0.1), ROWS, labels(5)),
        (lambda F, x, y: F.nll_loss(x, y, ignore_index=-100, reduction="none"), ROWS, labels(5)),
        (lambda F, x, y: F.kl_div(x, y, reduction="sum", log_target=True), ROWS, ROWS),
    ],
}


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize("family", CALLS)
def test_functions_match_pytorch(family, device, rng):
    batch = Batch()
    for number, (call, *inputs) in enumerate(CALLS[family]):
        values = [rng.normal(size=x) if isinstance(x, tuple) else x(rng) for x in inputs]
        sides = (lambda *x, call=call, library=library: call(library, *x) for library in (functional, F))
        expect_as_torch(batch, *sides, values, rng, (family, number))
    batch.run(device)


def test_one_function_serves_maps_of_any_size(device, rng):
    def resized(F, x):
        pooled = [F.adaptive_avg_pool2d(x, (3, 5)), *F.adaptive_max_pool2d(x, (4, 3), return_indices=True)]
        return [*pooled, F.interpolate(x, (7, 9)), F.interpolate(x, scale_factor=1.3, mode="nearest-exact")]

    f = graphc.function([x := T.ftensor4()], resized(functional, x), device=device)
    for sizes in [(12, 15), (13, 7), (2, 1), (21, 29), (9, 33)]:
        value = rng.integers(0, 5, (2, 2, *sizes)).astype("float32")
        value[0, 0, 1, 0], value[1, 1, -1, -1] = np.nan, -np.inf
        for got, expected in zip(f(value), resized(F, torch.tensor(value)), strict=True):
            assert_matches(got, expected, sizes)


def test_instance_norm_moves_its_running_statistics_as_pytorchs_does(rng):
    ours, theirs = paired("InstanceNorm2d", (4, 1e-5, 0.3, True, True), {}, rng)
    value = rng.normal(size=MAPS)
    assert_matches(ours(value).eval(), theirs(torch.tensor(value)).detach())
    for name, got in ours.state_dict().items():
        assert_matches(got, theirs.state_dict()[name], name)


def test_each_norm_is_one_kernel():
    for norm in (nn.GroupNorm(2, 6), nn.InstanceNorm2d(6, affine=True), nn.RMSNorm(40)):
        plan = graphc.function([x := T.ftensor4()], norm(x)).plan((3, 6, 5, 40), target="cpu")
        assert [step.kernels for step in plan.steps] == [1], norm


def test_halves_are_computed_in_float32_and_rounded_once(rng):
    value = rng.normal(0, 300, MAPS).astype("float16")  # their squares overflow
    for call in [
        lambda F, x: F.group_norm(x, 2),
        lambda F, x: F.instance_norm(x),
        lambda F, x: F.rms_norm(x, [6]),
        lambda F, x: F.normalize(x),
        lambda F, x: F.adaptive_avg_pool2d(x, 3),
        lambda F, x: F.interpolate(x, 4, mode="bicubic"),
        lambda F, x: F.scaled_dot_product_attention(x, x, x),
    ]:
        got, exact = call(functional, T.constant(value)).eval(), call(F, torch.tensor(value).float())
        assert got.dtype == "float16"
        assert_matches(got, exact, tolerance=2**-10)


def test_one_hot_and_hardsigmoid():
    classes, x = np.array([[0, 3], [1, 1]]), np.linspace(-4, 4, 17)
    for count in (-1, 6):
        assert_matches(functional.one_hot(classes, count).eval(), F.one_hot(torch.tensor(classes), count))
    assert_matches(functional.hardsigmoid(x).eval(), F.hardsigmoid(torch.tensor(x)))


def test_functional_dropout_is_part_of_the_calling_modules_random_state(tmp_path):
    class Noisy(nn.Module):
        def forward(self, x):
            return functional.dropout(x, 0.25, self.training)

    model, ones = Noisy(), T.ones((100, 100), "float32")
    f = graphc.function([], model(ones))
    graphc.save(model.random_state(), tmp_path / "masks")
    first, second = f(), f()
    graphc.load(model.random_state(), tmp_path / "masks")
    assert np.array_equal(f(), first) and not np.array_equal(first, second)
    assert abs((first == 0).mean() - 0.25) < 0.03 and model.eval()(ones) is ones


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda x: nn.GroupNorm(2, 3), "do not divide"),
        (lambda x: functional.group_norm(x, 2), "do not make the shape"),
        (lambda x: functional.layer_norm(x, 5), "length 4.*but 5"),
        (lambda x: functional.batch_norm(x, None, None), "needs running_mean"),
        (lambda x: nn.InstanceNorm3d(3)(x), "needs 4 or 5 dimensions"),
        (lambda x: nn.Conv1d(1, 1, 1, padding_mode="edge"), "padding_mode must be one of"),
        (lambda x: functional.pad(x, [1]), "two amounts"),
        (lambda x: functional.pad(x, [-3, -2]), "longer than the axis"),
        (lambda x: nn.AdaptiveAvgPool2d((1, 2, 3)), "one for each of 2 axes"),
        (lambda x: nn.AdaptiveMaxPool1d(0), "at least 1"),
        (lambda x: functional.interpolate(x, 3, mode="bilinear"), "a batch, channels and 2 axes"),
        (lambda x: functional.interpolate(x), "either size or scale_factor"),
        (lambda x: functional.one_hot([0, 3], 3), "out of range"),
    ],
)
def test_misuse_is_an_error(use, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        graphc.function([], use(T.ones((2, 3, 4))))()
