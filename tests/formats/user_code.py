"""A user's classes and functions. The pickles name them, so they must stay here under these names."""

import numpy as np

import graphc
import graphc.tensor as T
from graphc import nn


class Scaled(graphc.Op):
    __props__ = ("factor",)

    def __init__(self, factor):
        self.factor = factor

    def make_node(self, x):
        return graphc.Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] * self.factor

    def grad(self, inputs, output_grads):
        return [self(output_grads[0])]

    def R_op(self, inputs, tangents):
        return [self(tangents[0])]


class Differences(graphc.Op):
    itypes, otypes = (T.dvector,), (T.dvector,)
    c_template = cuda_template = "{{ outputs[0] }}[i] = {{ inputs[0] }}[i + 1] - {{ inputs[0] }}[i];"

    def infer_shape(self, node, shapes):
        return [(shapes[0][0] - 1,)]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.diff(inputs[0])


class DifferencesInC(Differences):
    cuda_template = None


@graphc.as_op([T.dvector], [T.dvector])
def backwards(x):
    return x[::-1]


def tripled_gradient(inputs, output_grads):
    return [3 * output_grads[0]]


def print_nothing(op, value):
    pass


class Reader(nn.Module):
    """Reads an image's columns from left to right."""

    def __init__(self):
        block = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3))
        self.features = nn.Sequential(
            nn.Conv2d(4, 3, 3, padding=1), nn.ReLU(), nn.Add(block, nn.Identity()), nn.MaxPool2d(2)
        )
        self.lstm = nn.LSTM(9, 4)
        self.head = nn.Sequential(nn.Dropout(0.25), nn.Linear(4, 3))

    def forward(self, images):
        columns = self.features(images).dimshuffle(3, 0, 1, 2).flatten(3)
        return self.head(self.lstm(columns)[0][-1])
