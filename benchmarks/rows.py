"""What is timed. Every process builds a row from the same seed, so all have the same weights and inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from benchmarks import networks
from examples import read_digits as demo
from graphc import nn
from graphc.nn import models

RATES = {"sgd": 0.01, "adam": 0.003}
_FED_BATCHES = 4  # a large batch has left the host's caches before its next turn


@dataclass(frozen=True)
class Work:
    """A step returns the model's output, or else the mean loss; with "gradient", the gradients too."""

    model: nn.Module
    step: Literal["forward", "gradient", "sgd", "adam"]
    inputs: tuple[np.ndarray, ...]
    labels: np.ndarray | None = None  # a vector is for cross-entropy, and a matrix, padded with -1, for CTC
    feed: tuple[tuple[np.ndarray, ...], ...] = ()  # batches that the steps take from the host, in turn

    @property
    def arguments(self):
        return *self.inputs, *([] if self.labels is None else [self.labels])


@dataclass(frozen=True)
class Row:
    title: str
    group: str
    batch: int
    build: Callable[[int, np.random.Generator], Work]
    has_images: bool = True
    is_fed: bool = False  # from the host; its inputs are images, and its labels classes

    def work(self, batch=None):
        nn.manual_seed(0)
        work = self.build(batch or self.batch, rng := np.random.default_rng(1))
        if not self.is_fed:
            return work
        images, labels = work.arguments
        others = [
            (rng.standard_normal(images.shape, "float32"), rng.permutation(labels))
            for _ in range(_FED_BATCHES - 1)
        ]
        return replace(work, feed=(work.arguments, *others))


def _forward(model, shape, rng):
    return Work(model.eval(), "forward", (rng.standard_normal(shape, "float32"),))


def _training(model, shape, batch, rng):
    classes = model.parameters()[-1].storage.shape[0]
    return Work(model, "sgd", (rng.standard_normal(shape, "float32"),), rng.integers(classes, size=batch))


def _convnet_forward(kind, batch, rng):
    return _forward(kind(), (batch, *kind.input_shape), rng)


def _convnet_training(kind, batch, rng):
    return _training(kind(), (batch, *kind.input_shape), batch, rng)


def _ctc(symbols, length, batch, rng):
    labels = rng.integers(1, symbols, (batch, length), "int32")
    return Work(networks.Logits(150, batch, symbols), "gradient", (), labels)


def _mlp(batch, rng):
    return _training(networks.mlp(), (batch, 784), batch, rng)


def _lstm(batch, rng):
    model = nn.Sequential(networks.LastOutput(128, 128), nn.Linear(128, 10))
    return _training(model, (50, batch, 128), batch, rng)


def _norm_gelu(batch, rng):
    return _forward(networks.NormGelu(1024), (batch, 1024), rng)


def _logistic(batch, rng):
    return _training(nn.Linear(20, 3), (batch, 20), batch, rng)


def _demo(batch, rng):
    # Noise has no blank margins, where the libraries differ by design: at relu's kink, and at tied maxima.
    images = rng.random((batch, 1, demo.SIDE, demo.WIDTH), "float32")
    labels = rng.integers(1, demo.SYMBOLS, (batch, demo.MOST_DIGITS), "int32")
    labels[np.arange(demo.MOST_DIGITS) >= rng.integers(3, demo.MOST_DIGITS + 1, (batch, 1))] = -1
    return Work(networks.DigitReader(rng), "adam", (images,), labels)


def _transformer_forward(settings, tokens, batch, rng):
    return _forward(networks.transformer(*settings), (batch, tokens, settings[1]), rng)


def _transformer_training(settings, tokens, batch, rng):
    model = nn.Sequential(networks.transformer(*settings), networks.MeanToken(), nn.Linear(settings[1], 10))
    return _training(model, (batch, tokens, settings[1]), batch, rng)


# Layers, width, heads and whether it is causal; and then the tokens.
_ENCODER, _CAUSAL = ((6, 384, 6, False), 128), ((4, 256, 4, True), 1024)


def _infer(name, kind, batch, group="convnets"):
    return Row(f"{name}, forward", group, batch, partial(_convnet_forward, kind))


def _train(name, kind, batch, group="convnets"):
    return Row(f"{name}, SGD step", group, batch, partial(_convnet_training, kind))


def fed(row):
    return replace(row, title=f"{row.title}, fed from the host", group="fed", is_fed=True)


ROWS = {
    "lenet-train": _train("LeNet", models.LeNet, 64),
    "overfeat-train": _train("OverFeat-fast", models.OverFeat, 8),
    "vgg-forward": _infer("VGG-A", models.VGGA, 1),
    "alexnet-forward": _infer("AlexNet", models.AlexNet, 8),
    "alexnet-train": _train("AlexNet", models.AlexNet, 8),
    "googlenet-forward": _infer("GoogLeNet", models.GoogLeNet, 8),
    "googlenet-train": _train("GoogLeNet", models.GoogLeNet, 8),
    "resnet-forward": _infer("ResNet-18", models.ResNet18, 8),
    "resnet-train": _train("ResNet-18", models.ResNet18, 8),
    "ctc-small": Row("CTC and gradient, 28 symbols", "CTC", 32, partial(_ctc, 28, 40), False),
    "ctc-large": Row("CTC and gradient, 5,000 symbols", "CTC", 16, partial(_ctc, 5000, 20), False),
    "mlp": Row("MLP 784-512-512-10, SGD step", "others", 128, _mlp, False),
    "lstm": Row("LSTM, 50 steps of 128 units, SGD step", "others", 32, _lstm, False),
    "norm-gelu": Row("Layer norm and GELU, 1,024 wide", "others", 4096, _norm_gelu, False),
    "logistic": Row("Logistic regression 20-3, SGD step", "others", 16, _logistic, False),
    "vgg-train": _train("VGG-A", models.VGGA, 8, "further convnets"),
    "odd-train": _train("Convnet of odd sizes", networks.OddSizes, 12, "further convnets"),
    "resnet50-train": _train("ResNet-50", networks.ResNet50, 4, "further convnets"),
    "mobilenet-train": _train("MobileNetV2", networks.MobileNetV2, 8, "further convnets"),
    "demo": Row("The demo, Adam step", "further convnets", 32, _demo),
    "encoder-train": Row(
        "Encoder, SGD step", "transformers", 8, partial(_transformer_training, *_ENCODER), False
    ),
    "causal-train": Row(
        "Causal transformer, SGD step", "transformers", 2, partial(_transformer_training, *_CAUSAL), False
    ),
    "resnet-one": _infer("ResNet-18", models.ResNet18, 1, "inference"),
    "resnet50-one": _infer("ResNet-50", networks.ResNet50, 1, "inference"),
    "mobilenet-one": _infer("MobileNetV2", networks.MobileNetV2, 1, "inference"),
    "encoder-one": Row("Encoder, forward", "inference", 1, partial(_transformer_forward, *_ENCODER), False),
    "causal-one": Row(
        "Causal transformer, forward", "inference", 1, partial(_transformer_forward, *_CAUSAL), False
    ),
}
CPU_BATCHES = {name: row.batch for name, row in ROWS.items()}
ROWS |= {"alexnet-fed": fed(ROWS["alexnet-train"]), "resnet-fed": fed(ROWS["resnet-train"])}

# The rows that run on a GPU, and their batches there. The first four are those of convnet-benchmarks.
GPU_BATCHES = {"overfeat-train": 128, "alexnet-train": 128, "googlenet-train": 128, "vgg-train": 64}
GPU_BATCHES |= {"resnet-train": 128, "alexnet-fed": 128, "resnet-fed": 128}
GPU_BATCHES |= {name: ROWS[name].batch for name in ("lenet-train", "lstm", "ctc-small", "ctc-large")}
