"""Each layer and loss against PyTorch, forward and backward, in float64."""

import numpy as np
import pytest

import graphc.tensor as T
from graphc import nn
from tests.support import Batch
from tests.torch_oracle import paired, torch

MAPS, LINE, VOLUME, ROWS = (2, 4, 7, 6), (2, 4, 9), (2, 2, 4, 5, 4), (5, 4)
ACTIVATIONS = "ReLU LeakyReLU ReLU6 Hardtanh ELU SELU GELU SiLU Sigmoid Tanh Softplus PReLU"
WEIGHT = np.array([0.5, 1, 2, 3])


def labels(*shape):
    return lambda rng: rng.choice([0, 1, 2, 3, -100], shape)


def chances(rng):
    return rng.uniform(0.05, 0.95, ROWS)


def ties(*shape):
    return lambda rng: rng.integers(-1, 2, shape).astype("float64")


# By family: (the class, its arguments, its options, then each input's shape or maker).
LAYERS = {
    "dense": [
        ("Linear", (4, 3), {}, ROWS),
        ("Linear", (6, 3), {"bias": False}, MAPS),
        ("Embedding", (5, 3), {}, lambda rng: rng.integers(0, 5, (4, 3))),
        ("Embedding", (5, 3, -1), {}, lambda rng: rng.integers(0, 5, 9)),
        ("Flatten", (), {}, MAPS),
        ("LayerNorm", ((7, 6),), {}, MAPS),
    ],
    "convolution": [
        ("Conv2d", (4, 3, 3), {"padding": 1}, MAPS),
        ("Conv2d", (4, 6, (3, 2), (2, 1), (0, 2), (1, 2), 2, False), {}, MAPS),
        ("Conv1d", (4, 4, 4), {"padding": "same", "groups": 4}, LINE),
        ("Conv3d", (2, 3, 2), {}, VOLUME),
    ],
    "transposed": [
        ("ConvTranspose2d", (4, 6, 3, 2, 1, (1, 0), 2), {}, MAPS),
        ("ConvTranspose1d", (4, 2, 2, 3), {"dilation": 2}, LINE),
    ],
    "max pooling": [
        ("MaxPool2d", (2,), {}, ties(*MAPS)),
        ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, ties(*MAPS)),
        ("MaxPool2d", ((2, 5), (3, 1), (1, 2)), {"ceil_mode": True}, ties(*MAPS)),
        ("MaxPool2d", (6, 1, 3), {}, ties(*MAPS)),
        ("MaxPool1d", (2,), {"ceil_mode": True}, ties(*LINE)),
        ("MaxPool3d", (2, 1), {}, ties(*VOLUME)),
    ],
    "averaging": [
        ("AvgPool2d", (3, 2, 1, True), {}, MAPS),
        ("AvgPool2d", (3, 2, 1, True, False), {}, MAPS),
        ("AvgPool2d", (2, 2, 1, True), {}, MAPS),
        ("AvgPool1d", (4, 3), {}, LINE),
        ("Upsample", (), {"scale_factor": (2, 3)}, MAPS),
        ("LocalResponseNorm", (3, 0.5), {}, MAPS),
        ("LocalResponseNorm", (4, 0.5, 0.6, 2), {}, LINE),
    ],
    "batch norm": [
        ("BatchNorm2d", (4,), {}, MAPS),
        ("BatchNorm1d", (4, 1e-3), {"affine": False}, ROWS),
        ("BatchNorm3d", (2,), {"training": False}, VOLUME),
    ],
    "other norms": [
        ("GroupNorm", (2, 4), {}, MAPS),
        ("GroupNorm", (1, 4, 1e-3, False), {}, ROWS),
        ("InstanceNorm2d", (4,), {"affine": True}, MAPS),
        ("InstanceNorm1d", (5,), {}, ROWS),
        ("InstanceNorm3d", (2,), {"track_running_stats": True, "training": False}, VOLUME),
        ("RMSNorm", ((7, 6),), {}, MAPS),
        ("RMSNorm", (4, 0.1, False), {}, ROWS),
        ("LayerNorm", (4,), {"bias": False}, ROWS),
        ("LayerNorm", (4, 1e-3, False), {}, ROWS),
    ],
    "adaptive pooling": [
        ("AdaptiveAvgPool2d", ((3, 4),), {}, MAPS),
        ("AdaptiveAvgPool2d", (1,), {}, MAPS),
        ("AdaptiveAvgPool1d", (7,), {}, ROWS),
        ("AdaptiveAvgPool3d", ((1, None, 2),), {}, VOLUME),
        ("AdaptiveMaxPool2d", ((4, 3),), {}, ties(*MAPS)),
        ("AdaptiveMaxPool1d", (1,), {}, ties(*LINE)),
        ("AdaptiveMaxPool3d", ((3, None, 1),), {}, ties(*VOLUME)),
    ],
    "padding": [
        ("Conv2d", (4, 3, 3, 2, (2, 1)), {"padding_mode": "reflect"}, MAPS),
        ("Conv1d", (4, 2, 4), {"padding": "same", "padding_mode": "circular"}, LINE),
        ("Conv3d", (2, 2, 2, 1, 1, 1, 1, True, "replicate"), {}, VOLUME),
        ("ZeroPad2d", ((1, -2, 0, 3),), {}, MAPS),
        ("ConstantPad1d", (2, 0.1), {}, LINE),
        ("ReflectionPad2d", ((-2, 5, 1, 0),), {}, MAPS),
        ("ReplicationPad3d", ((1, 2, 0, 1, 3, -1),), {}, VOLUME),
        ("CircularPad1d", ((3, -1),), {}, LINE),
    ],
    "activations": [
        *(
            (name, (), {}, lambda rng: np.array([[-7.0, -1, -0.3, 0], [0.4, 1, 6, 9]]))
            for name in ACTIVATIONS.split()
        ),
        ("GELU", ("tanh",), {}, ROWS),
        ("Softplus", (2,), {}, ROWS),
        ("PReLU", (4,), {}, MAPS),
        ("Softmax", (1,), {}, MAPS),
        ("LogSoftmax", (-1,), {}, MAPS),
    ],
    "lstm": [
        ("LSTM", (4, 3), {}, (3, 2, 4)),
        ("LSTM", (4, 2, 2, False, True), {"bidirectional": True}, (2, 3, 4)),
    ],
    "gru": [("GRU", (4, 3, 2), {}, (3, 2, 4), (2, 2, 3))],
    "losses": [
        *((name, (), {}, ROWS, ROWS) for name in ("MSELoss", "L1Loss", "SmoothL1Loss")),
        ("BCELoss", (), {"reduction": "sum"}, chances, chances),
        ("BCEWithLogitsLoss", (), {"reduction": "none"}, lambda rng: rng.normal(0, 400, ROWS), chances),
        ("KLDivLoss", (), {"reduction": "batchmean"}, ROWS, chances),
        ("NLLLoss", (WEIGHT,), {}, ROWS, labels(5)),
        ("CrossEntropyLoss", (), {}, ROWS, labels(5)),
        ("CrossEntropyLoss", (WEIGHT,), {"label_smoothing": 0.1}, MAPS, labels(2, 7, 6)),
        ("CrossEntropyLoss", (), {"reduction": "none"}, LINE, labels(2, 9)),
        ("CrossEntropyLoss", (WEIGHT,), {"label_smoothing": 0.2}, ROWS, chances),
    ],
}  # fmt: skip


def flat(result):
    return [y for part in result for y in flat(part)] if isinstance(result, tuple) else [result]


def expect_as_torch(batch, ours, theirs, values, rng, label):
    """The outputs, and the gradients for every float input and parameter."""
    inputs = [batch.input(value) for value in values]
    tensors = [torch.tensor(value, requires_grad=value.dtype.kind == "f") for value in values]
    cost = expected_cost = 0
    for y, expected in zip(flat(ours(*inputs)), flat(theirs(*tensors)), strict=True):
        batch.expect(y, expected.detach(), label, 1e-9)
        mix = rng.normal(size=tuple(expected.shape))
        cost, expected_cost = (
            cost + (y * batch.input(mix)).sum(),
            expected_cost + (expected * torch.tensor(mix)).sum(),
        )
    expected_cost.backward()
    named = dict(theirs.named_parameters()) if isinstance(theirs, torch.nn.Module) else {}
    pairs = [*zip(inputs, tensors, strict=True), *((ours.state()[name], p) for name, p in named.items())]
    pairs = [(x, tensor) for x, tensor in pairs if tensor.requires_grad]
    for slope, (_, tensor) in zip(T.grad(cost, [x for x, _ in pairs]), pairs, strict=True):
        batch.expect(slope, tensor.grad, f"gradient of {label}", 1e-9)


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize("family", LAYERS)
def test_layers_match_pytorch(family, device, rng):
    batch = Batch()
    for name, arguments, options, *inputs in LAYERS[family]:
        values = [rng.normal(size=x) if isinstance(x, tuple) else x(rng) for x in inputs]
        expect_as_torch(
            batch, *paired(name, arguments, options, rng), values, rng, (name, arguments, options)
        )
    batch.run(device)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_each_example_of_a_recurrent_layer_stops_at_its_length(name, device, rng):
    first = name == "GRU"
    options = {"bidirectional": True, "num_layers": 1 + first, "batch_first": first}
    ours, theirs = paired(name, (3, 2), options, rng)
    batch, rnn = Batch(), torch.nn.utils.rnn

    def packed(x, lengths):
        y, state = theirs(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, first)[0], state

    steps = rng.normal(size=(4, 3, 3))
    steps[2:, 0], steps[1:, 2] = np.nan, [np.inf, -np.inf, 1e308]
    values = [steps.swapaxes(0, 1) if first else steps, np.array([2, 4, 1])]
    expect_as_torch(batch, lambda x, lengths: ours(x, lengths=lengths), packed, values, rng, "lengths")
    batch.run(device)


def test_what_a_loss_ignores_may_hold_anything(device, rng):
    batch, labels = Batch(), np.array([[1, -100, 2], [-100, 0, -100]])
    scores = rng.normal(size=(2, 3, 3))
    scores[0, :, 1], scores[1, :, 0], scores[1, 0, 2] = np.nan, -np.inf, np.inf
    weight = np.array([0.5, 1, 2])
    for name, arguments, options in [
        ("CrossEntropyLoss", (), {}),
        ("CrossEntropyLoss", (weight,), {"label_smoothing": 0.2, "reduction": "none"}),
        ("NLLLoss", (weight,), {}),
    ]:
        ours, theirs = paired(name, arguments, options, rng)

        def on_clean_rows(x, y, theirs=theirs):
            return theirs(x.where(y[:, None] >= 0, 0), y)

        expect_as_torch(batch, ours, on_clean_rows, [scores, labels], rng, (name, options))

    def on_clean_frames(x, *others):
        return torch.nn.CTCLoss()(x.where(x.isfinite(), 0).log_softmax(2), *others)

    frames = rng.normal(size=(5, 3, 4))
    frames[3:, 0], frames[2:, 2] = np.nan, [np.inf, -np.inf, np.inf, np.inf]
    values = [frames, np.array([[1, 2], [3, 3], [2, 1]]), np.array([3, 5, 2]), np.array([2, 2, 1])]
    expect_as_torch(batch, nn.CTCLoss(), on_clean_frames, values, rng, "CTC")
    batch.run(device)


def test_ctc_loss_matches_pytorch_and_can_ignore_the_impossible(device, rng):
    def theirs(x, *others):
        return torch.nn.CTCLoss(2, zero_infinity=True)(x.log_softmax(2), *others)

    values = [rng.normal(size=(5, 4, 4)), np.array([[0, 1, 3], [3, 3, 3], [1, 0, 0], [1, 1, 1]])]
    values += [np.array([5, 4, 3, 2]), np.array([3, 3, 2, 0])]
    expect_as_torch(batch := Batch(), nn.CTCLoss(2, zero_infinity=True), theirs, values, rng, "ctc")
    batch.run(device)


def test_a_locally_connected_layer_has_filters_for_each_position(device, rng):
    layer = nn.LocallyConnected2d(4, 3, (7, 6), (3, 2), 2, 1, dtype="float64")

    class Oracle(torch.nn.Module):
        def forward(self, x):
            patches = torch.nn.functional.unfold(x, (3, 2), padding=1, stride=2).reshape(2, -1, 4, 4)
            return torch.einsum("nkyx,oyxk->noyx", patches, self.weight.flatten(3)) + self.bias

    oracle = Oracle()
    for name, value in layer.state_dict().items():
        setattr(oracle, name, torch.nn.Parameter(torch.tensor(value)))
    expect_as_torch(batch := Batch(), layer, oracle, [rng.normal(size=MAPS)], rng, "local")
    batch.run(device)


def test_pooling_takes_uneven_padding(device, rng):
    batch, functional = Batch(), torch.nn.functional
    for ours, pool, fill in [
        (nn.MaxPool2d, functional.max_pool2d, -np.inf),
        (nn.AvgPool2d, functional.avg_pool2d, 0),
    ]:

        def theirs(x, pool=pool, fill=fill):
            return pool(functional.pad(x, (2, 0, 0, 1), value=fill), 3, 2)

        expect_as_torch(batch, ours(3, 2, [(0, 1), (2, 0)]), theirs, [ties(*MAPS)(rng)], rng, ours)
    batch.run(device)
