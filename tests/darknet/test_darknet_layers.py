"""The layers that the recorded outputs lack, against formulas; and training, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit, softmax

import graphc
import graphc.tensor as T
from graphc import darknet, nn, optim
from tests.darknet.darknet_support import randomised, written
from tests.support import Batch


def response_norm(x, size):
    sums = [(x[:, max(0, c - (size - 1) // 2) : c + size // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x * (2 + 0.5 * np.stack(sums, 1)) ** -0.6


def depth_to_space(x):
    y = np.zeros((2, 2, 12, 8))
    for k, j, i in np.ndindex(x.shape[1:]):
        y[:, k % 2, j * 2 + k // 2 // 2, i * 2 + k // 2 % 2] = x[:, k, j, i]
    return y


def region(x):
    y = x.copy()
    y[:, [0, 1, 5, 6, 7]] = expit(x[:, [0, 1, 5, 6, 7]])
    return y


def detection(x):
    flat = x.reshape(2, -1)
    return np.hstack([softmax(flat[:, :32].reshape(2, 16, 2), 2).reshape(2, -1), flat[:, 32:]])[
        ..., None, None
    ]


FORMULAS = {
    "[lrn] size=3 alpha=.5 beta=.6 kappa=2": lambda x: response_norm(x, 3),
    "[normalization] size=4 alpha=.5 beta=.6 kappa=2": lambda x: response_norm(x, 4),
    "[l2norm]": lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
    "[logistic] [cost] [activation] activation=loggy": lambda x: 2 * expit(expit(x)) - 1,
    "[upsample] stride=3 scale=.5": lambda x: x.repeat(3, 2).repeat(3, 3) / 2,
    "[upsample] stride=-2 scale=3": lambda x: 3 * x.reshape(2, 8, 3, 2, 2, 2).sum((3, 5)),
    "[reorg] stride=2 reverse=1": depth_to_space,
    "[reorg] flatten=1": lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape),
    "[reorg] flatten=1 reverse=1": lambda x: x.reshape(2, 6, 4, 8).transpose(0, 3, 1, 2),
    "[reorg] extra=2": lambda x: np.pad(x.reshape(2, -1, 1, 1), [(0, 0), (0, 2), (0, 0), (0, 0)]),
    "[region] coords=5 classes=2": region,
    "[detection] side=4 classes=2 num=2 coords=4 softmax=1": detection,
    "[max] size=3 stride=2 padding=4": lambda x: F.max_pool2d(
        F.pad(torch.tensor(x), [2] * 4, value=-np.inf), 3, 2
    ).numpy(),
}


def test_layers_match_their_formulas(device, tmp_path, rng):
    batch, data = Batch(), rng.normal(size=(2, 8, 6, 4)).astype("float32")
    x = batch.input(data)
    for layers, formula in FORMULAS.items():
        net, expected = darknet.load(written(tmp_path, layers, (8, 6, 4))), formula(data.astype("float64"))
        assert net.shapes()[-1] == expected.shape[1:]
        batch.expect(net(x)[0], expected, layers)
    batch.run(device)


class Twin:
    """A network's values in PyTorch, and Darknet's formulas on them."""

    def __init__(self, net, rule="cpu"):
        self.p = {k: torch.tensor(v).double().requires_grad_() for k, v in net.state_dict().items()}
        self.rule, self.training, self.moved = rule, net.training, {}

    def norm(self, layer, x):
        def of(name):
            return self.p.get(f"{layer}.norm.{name}", torch.zeros(1)).reshape(-1, *[1] * (x.ndim - 2))

        mean, var, axes = of("running_mean"), of("running_var"), [0, *range(2, x.ndim)]
        if self.training:
            mean, var = x.mean(axes, keepdim=True), x.var(axes, keepdim=True)
            for name, value in ((f"{layer}.norm.running_mean", mean), (f"{layer}.norm.running_var", var)):
                self.moved[name] = 0.99 * self.moved.get(name, self.p[name]) + 0.01 * value.flatten()
        deviation = var.sqrt() + 1e-6 if self.rule == "cpu" else (var + 1e-5).sqrt()
        return of("weight") * (x - mean) / deviation + of("bias")

    def dense(self, layer, x):
        y = F.linear(x, self.p[f"{layer}.linear.weight"], self.p.get(f"{layer}.linear.bias"))
        return self.norm(layer, y) if f"{layer}.norm.weight" in self.p else y

    def binary(self, layer):
        w = self.p[f"{layer}.linear.weight"]
        return w + (torch.where(w > 0, 1, -1) * w.abs().mean((1, 2, 3), keepdim=True) - w).detach()

    def check(self, net, device, data, forward, rng):
        """The output, every gradient, and the statistics after one call. A float64 input keeps it exact."""
        batch, theirs = Batch(), torch.tensor(data, requires_grad=True)
        x, expected = batch.input(data), forward(theirs)
        (y,), g = net(x), rng.normal(size=expected.shape)
        expected.backward(torch.tensor(g))
        batch.expect(y, expected.detach(), "output", 1e-6)
        ours, tensors = {"x": x, **net.named_parameters()}, {"x": theirs, **self.p}
        for name, grad in zip(ours, graphc.grad((y * g).sum(), list(ours.values())), strict=True):
            batch.expect(grad, tensors[name].grad, name, 2e-5)
        batch.run(device)
        for name, value in self.moved.items():
            np.testing.assert_allclose(
                net.state()[name].get_value(), value.detach(), 1e-5, 1e-6, err_msg=name
            )


@pytest.mark.parametrize(("rule", "training"), [("cpu", True), ("gpu", True), ("gpu", False)])
def test_batch_norm_follows_the_chosen_build(tmp_path, rng, rule, training):
    net = randomised(darknet.load(written(tmp_path, "[batchnorm]"), batch_norm=rule), rng).train(training)
    net[0].norm.running_var.set_value(np.full(4, 1e-8))
    twin = Twin(net, rule)
    twin.check(net, "numpy", rng.normal(0, 1e-4, (3, 4, 6, 6)), lambda x: twin.norm(0, x), rng)


def test_training_gradients_match_pytorch(device, tmp_path, rng):
    layers = """[conv] filters=4 size=3 pad=1 groups=2 batch_normalize=1 activation=leaky
        [conv] filters=6 size=3 stride=2 pad=1 binary=1 activation=tanh [shortcut] from=0 alpha=.5 beta=2
        [conv] filters=3 size=2 padding=1 xnor=1 activation=linear [upsample] stride=-2
        [connected] output=5 batch_normalize=1 [softmax] temperature=2"""
    net = randomised(darknet.load(written(tmp_path, layers)), rng).train()
    twin = Twin(net)

    def forward(x):
        first = F.leaky_relu(twin.norm(0, F.conv2d(x, twin.p["0.linear.weight"], None, 1, 1, 1, 2)), 0.1)
        y = F.conv2d(first, twin.binary(1), twin.p["1.linear.bias"], 2, 1).tanh()
        y = torch.cat([0.5 * y[:, :4] + 2 * first[:, :, ::2, ::2], y[:, 4:]], 1)
        signs = F.hardtanh(y) + (torch.where(y > 0, 1, -1) - F.hardtanh(y)).detach()
        y = 4 * F.avg_pool2d(F.conv2d(signs, twin.binary(3), twin.p["3.linear.bias"], 1, 1), 2)
        return (twin.dense(5, y.flatten(1)).sigmoid() / 2).softmax(1)[..., None, None]

    twin.check(net, device, rng.normal(size=(4, 4, 6, 6)), forward, rng)


@pytest.mark.parametrize("training", [False, True])
def test_recurrent_layers_match_pytorch(device, tmp_path, rng, training):
    layers = (
        "[rnn] output=4 shortcut=1 activation=tanh batch_normalize=1 [gru] output=3 tanh=1 [lstm] output=2"
    )
    net = randomised(darknet.load(written(tmp_path, layers, 5), batch_norm="gpu"), rng).train(training)
    twin = Twin(net, "gpu")  # the first state has no variance, where PyTorch's slope of a bare root is NaN

    def gate(layer, letter, x, state):
        return twin.dense(f"{layer}.parts.u{letter}", x) + twin.dense(f"{layer}.parts.w{letter}", state)

    def forward(sequence):
        (a, b, h, c), outputs = (torch.zeros(6, n).double() for n in (4, 3, 2, 2)), []
        for x in sequence:
            a = a + twin.dense("0.parts.u", x).tanh() + twin.dense("0.parts.w", a).tanh()
            x = twin.dense("0.parts.out", a).tanh()
            z, r = gate(1, "z", x, b).sigmoid(), gate(1, "r", x, b).sigmoid()
            b = z * b + (1 - z) * gate(1, "h", x, r * b).tanh()
            i, f, o, g = (gate(2, letter, b, h) for letter in "ifog")
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs)[..., None, None]

    twin.check(net, device, rng.normal(size=(3, 6, 5)), forward, rng)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_channel_with_no_variance_keeps_the_gradients_finite(tmp_path, batch):
    net, x = darknet.load(written(tmp_path, "[connected] output=2 batch_normalize=1")).train(), T.ftensor4()
    f = graphc.function([x], graphc.grad(net(x)[0].sum(), [x, *net.parameters()]))
    assert all(np.isfinite(g).all() for g in f(np.zeros((batch, 4, 6, 6), "float32")))


def test_stopbackward_stops_the_gradient_for_all_layers_up_to_it(tmp_path, rng):
    net = darknet.load(written(tmp_path, "[conv] [conv] stopbackward=1 [route] layers=0,1 [conv]"))
    x = T.ftensor4()
    gradients = graphc.function(
        [x], graphc.grad(net(x)[0].sum(), net.parameters(), disconnected_inputs="ignore")
    )
    assert [g.any() for g in gradients(rng.random((2, 4, 6, 6), "float32"))] == [False] * 4 + [True] * 2


def test_in_training_a_crop_moves_and_flips_and_dropout_drops(tmp_path):
    nn.manual_seed(0)
    layers = "[crop] crop_height=2 crop_width=3 flip=1 noadjust=1 angle=7 [dropout] probability=.25"
    net, x = darknet.load(written(tmp_path, layers, (1, 3, 4))).train(), T.ftensor4()
    with pytest.warns(UserWarning, match="`angle` is not applied in training"):
        f = graphc.function([x], net(x, layers=[0, 1]))
    image = np.arange(1, 13, dtype="float32").reshape(1, 1, 3, 4)
    crops, dropped = np.stack([f(image) for _ in range(200)], 1)
    places = [
        image[..., i : i + 2, j : j + 3][..., ::step] for i in (0, 1) for j in (0, 1) for step in (1, -1)
    ]
    assert {crop.tobytes() for crop in crops} == {place.tobytes() for place in places}
    assert 0.2 < (dropped == 0).mean() < 0.3
    np.testing.assert_allclose(dropped[dropped != 0], crops[dropped != 0] / 0.75, rtol=1e-6)


def test_an_xnor_network_learns_and_its_saved_weights_agree(tmp_path, rng):
    nn.manual_seed(0)
    layers = """[conv] filters=8 size=3 batch_normalize=1 activation=linear
        [conv] filters=8 size=3 xnor=1 batch_normalize=1 activation=leaky [dropout] probability=.1
        [connected] output=2 activation=linear [softmax]"""
    net, x, labels = darknet.load(written(tmp_path, layers)).train(), T.ftensor4(), rng.integers(0, 2, 32)
    data = rng.normal(size=(32, 4, 6, 6)).astype("float32")
    loss = nn.CrossEntropyLoss()(net(x, layers=[-2])[0].flatten(2), labels)
    step = graphc.function([x], loss, updates=optim.Adam(net[1].parameters(), 0.02).updates(loss))
    losses = [step(data) for _ in range(60)]
    assert losses[-1] < losses[0] / 2
    net.save_weights(tmp_path / "w")
    again = darknet.load(tmp_path / "net.cfg", tmp_path / "w")
    np.testing.assert_array_equal(again.predict(data)[0], net.predict(data)[0])
