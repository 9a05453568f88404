"""The benchmark's own models. The others are in `graphc.nn.models`."""

import math
from dataclasses import replace

import numpy as np

import graphc.tensor as T
from examples import read_digits as demo
from graphc import nn
from graphc.nn import models


def mlp():
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


class OddSizes(models.Model):
    """Few of its sizes fill a vector or a tile. It shows whether tuning carries beyond the famous shapes."""

    input_shape = (5, 70, 122)

    def __init__(self):
        features = nn.Sequential(
            *(nn.Conv2d(5, 22, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(22, 22, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(22, 45, 3, stride=2), nn.ReLU()),
            *(nn.Conv2d(45, 70, (3, 5), padding=(1, 2)), nn.ReLU(), nn.MaxPool2d(3, 2)),
        )
        super().__init__(features=features, flatten=nn.Flatten(), classifier=nn.Linear(70 * 8 * 14, 13))


def _conv_norm(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return conv, nn.BatchNorm2d(outputs)


class ResNet50(models.Model):
    """He et al. (2015), with the stride in the 3 x 3 layer, as torchvision has it."""

    input_shape = (3, 224, 224)

    def __init__(self):
        layers, inputs = [*_conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, blocks, first in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            for stride in (first, *[1] * (blocks - 1)):
                branch = nn.Sequential(
                    *(*_conv_norm(inputs, width, 1), nn.ReLU()),
                    *(*_conv_norm(width, width, 3, stride), nn.ReLU()),
                    *_conv_norm(width, 4 * width, 1),
                )
                nn.init.constant(branch[-1].weight, 0.25)  # or the untrained sum would grow with each block
                shortcut = _conv_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else ()
                layers += [nn.Add(branch, nn.Sequential(*shortcut)), nn.ReLU()]
                inputs = 4 * width
        super().__init__(features=nn.Sequential(*layers), pool=nn.GlobalAvgPool(), fc=nn.Linear(inputs, 1000))


class MobileNetV2(models.Model):
    """Sandler et al. (2018), without dropout."""

    input_shape = (3, 224, 224)
    # Expansion, channels, blocks, and the first block's stride.
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2)
    stages += ((6, 320, 1, 1),)

    def __init__(self):
        layers, inputs = [*_conv_norm(3, 32, 3, 2), nn.ReLU6()], 32
        for expansion, outputs, blocks, first in self.stages:
            for stride in (first, *[1] * (blocks - 1)):
                wide = inputs * expansion
                branch = nn.Sequential(
                    *((*_conv_norm(inputs, wide, 1), nn.ReLU6()) if expansion > 1 else ()),
                    *(*_conv_norm(wide, wide, 3, stride, wide), nn.ReLU6()),
                    *_conv_norm(wide, outputs, 1),
                )
                if (inputs, stride) == (outputs, 1):
                    nn.init.constant(branch[-1].weight, 0.25)  # or rounding would grow with each block
                    branch = nn.Add(branch, nn.Identity())
                layers.append(branch)
                inputs = outputs
        features = nn.Sequential(*layers, *_conv_norm(inputs, 1280, 1), nn.ReLU6())
        super().__init__(features=features, pool=nn.GlobalAvgPool(), fc=nn.Linear(1280, 1000))


class Attention(nn.Module):
    """From each token's queries, keys and values side by side. It is written out, as a user would."""

    def __init__(self, heads, causal):
        self.heads, self.causal = heads, causal

    def forward(self, x):
        batch, tokens, width = x.shape[0], x.shape[1], x.shape[2] // 3
        parts = x.reshape((batch, tokens, 3, self.heads, width // self.heads)).transpose(2, 0, 3, 1, 4)
        scale = T.sqrt(T.cast(width // self.heads, "float32"))
        scores = T.matmul(parts[0], parts[1].transpose(0, 1, 3, 2)) / scale
        if self.causal:
            place = T.arange(tokens)
            scores = T.switch(place[None, :] <= place[:, None], scores, np.float32(-np.inf))
        mixed = T.matmul(T.nnet.softmax(scores, -1), parts[2])
        return mixed.transpose(0, 2, 1, 3).reshape((batch, tokens, width))


def transformer(layers, width, heads, causal):
    """On (batch, tokens, width), with the norm before each half of a block."""

    def half(*parts):
        return nn.Add(nn.Sequential(nn.LayerNorm(width), *parts), nn.Identity())

    blocks = []
    for _ in range(layers):
        blocks += [half(nn.Linear(width, 3 * width), Attention(heads, causal), nn.Linear(width, width))]
        blocks += [half(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))]
    return nn.Sequential(*blocks, nn.LayerNorm(width))


class MeanToken(nn.Module):
    def forward(self, x):
        return x.mean(1)


class LastOutput(nn.Module):
    """An LSTM's output after its last step."""

    def __init__(self, inputs, units):
        self.lstm = nn.LSTM(inputs, units)

    def forward(self, x):
        return self.lstm(x)[0][-1]


class NormGelu(nn.Module):
    """Layer norm and GELU in elementwise operations, which every contender has to fuse for itself."""

    def __init__(self, width):
        self.weight, self.bias = (nn.init.uniform(nn.Parameter(np.zeros(width, "float32"))) for _ in range(2))

    def forward(self, x):
        return norm_gelu(T, x, self.weight, self.bias, np.float32)


def norm_gelu(library, x, weight, bias, number=float):
    centred = x - x.mean(-1, keepdims=True)
    y = centred / library.sqrt((centred * centred).mean(-1, keepdims=True) + number(1e-5)) * weight + bias
    inner = number(math.sqrt(2 / math.pi)) * (y + number(0.044715) * y * y * y)
    return number(0.5) * y * (number(1) + library.tanh(inner))


class Logits(nn.Module):
    """Only a parameter, so that a loss and its gradient can be timed alone."""

    def __init__(self, *shape):
        self.weight = nn.init.normal(nn.Parameter(np.zeros(shape, "float32")))

    def forward(self):
        return self.weight


class DigitReader(nn.Sequential):
    """graphc runs the demo's own code. The layers hold its parameters, and describe it to the peers."""

    def __init__(self, rng):
        layers, channels = [], 1
        for count, window in demo.LAYERS:
            layers += [nn.Conv2d(channels, count, 3, padding=1), nn.ReLU(), nn.MaxPool2d(window)]
            channels = count
        last = nn.Conv2d(channels, demo.SYMBOLS, demo.FRAME_FILTER, padding=(0, demo.FRAME_FILTER[1] // 2))
        super().__init__(*layers, last, nn.Flatten(2), nn.Permute(2, 0, 1))
        self.load_state_dict(dict(zip(self.state(), demo.initial_weights(rng), strict=True)))
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                layer.geometry = replace(layer.geometry, flip=True)

    def forward(self, x):
        return demo.network(x, self.parameters())
