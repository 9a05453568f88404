"""The reader, the GPT and ResNet-18 as a user of PyTorch would write them. Their state has graphc's names."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


def load(model, state):
    model.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return model


def state_of(model):
    """Without batch norm's counters, which graphc does not keep."""
    return {name: x.numpy().copy() for name, x in model.state_dict().items() if x.is_floating_point()}


class Reader(nn.Module):
    def __init__(self, layers, features, units, symbols):
        super().__init__()
        self.features, channels = nn.Sequential(), 1
        for count, window in layers:
            self.features.extend(
                [nn.Conv2d(channels, count, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(window)]
            )
            channels = count
        self.lstm, self.output = nn.LSTM(features, units, bidirectional=True), nn.Linear(2 * units, symbols)

    def forward(self, images):
        frames = self.features(images).permute(3, 0, 1, 2).flatten(2)
        return self.output(self.lstm(frames)[0])


def reader_step(model, rate, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model.features.to(memory_format=layout)
    adam = torch.optim.Adam(model.parameters(), rate, fused=True)

    def step(images, labels):
        y, labels = model(torch.from_numpy(images).to(memory_format=layout)), torch.from_numpy(labels)
        loss = F.ctc_loss(y.log_softmax(2), labels, [len(y)] * len(labels), (labels >= 0).sum(1).tolist())
        loss.backward()
        adam.step()
        adam.zero_grad()
        return loss.item()

    return step


class _Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, keys, values):
        q, k, v = self.qkv(self.norm1(x)).view(3, 1, self.heads, 1, -1)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        x = x + self.projection(F.scaled_dot_product_attention(q, keys, values).view(1, -1))
        return x + self.mlp(self.norm2(x)), keys, values


class Gpt(nn.Module):
    def __init__(self, layers, width, heads, vocabulary, context):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, token, position, *cache):
        x, grown = self.tokens(token) + self.positions(position), []
        for block, keys, values in zip(self.blocks, cache[::2], cache[1::2], strict=True):
            x, keys, values = block(x, keys, values)
            grown += [keys, values]
        return [self.output(self.norm(x)), *grown]


def gpt_step(model):
    @torch.inference_mode()
    def step(*arguments):  # only the first cache is NumPy's
        return model(*map(torch.as_tensor, arguments))

    return step


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
            )

    def forward(self, x):
        h = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(h)).add_(self.downsample(x)).relu_()


def resnet18():
    def stage(inputs, outputs, stride):
        return nn.Sequential(_Residual(inputs, outputs, stride), _Residual(outputs, outputs, 1))

    parts = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=stage(64, 64, 1),
        layer2=stage(64, 128, 2),
        layer3=stage(128, 256, 2),
        layer4=stage(256, 512, 2),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, 1000),
    )
    return nn.Sequential(parts)
