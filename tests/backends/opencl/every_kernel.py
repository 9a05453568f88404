"""Small functions that hold every kernel of the OpenCL back end, checked against NumPy.

    oclgrind --data-races python -m tests.backends.opencl.every_kernel gpu

Each buffer has an allocation of its own, of its exact size, so that a checker sees any overrun.
"""

import sys
from array import array
from unittest.mock import patch

import numpy as np
import pyopencl as cl

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.backends.devices import choose
from graphc.runtime.opencl import launcher
from graphc.runtime.opencl.queue import Queue
from graphc.tensor.nnet.ctc import ctc
from graphc.tensor.signal.pool import pool_2d
from tests.backends.opencl.support import KINDS, limited
from tests.support import Batch


class Doubled(graphc.Op):
    itypes = otypes = (T.fvector,)
    c_template = cuda_template = "{{ outputs[0] }}[i] = 2 * fabsf({{ inputs[0] }}[i]);"

    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = 2 * abs(inputs[0])


def elementwise(new, given):
    x, y, v = new(33, 40), new(33, 40), new(7)
    halves = T.cast(T.cast(x, "bfloat16"), "float32")
    return [T.tanh(x) * y, halves, T.exp(v), v[::-1] + 1, Doubled()(v), T.j0(20 * v), T.j1(20 * v), T.sort(v)]


def folds(new, given):
    x, wide, tall = new(9, 70), new(2, 1100), new(300, 36)
    rows = [T.nnet.softmax(x), x.argmax(1), T.nnet.logsoftmax(wide), new(40, 3).max(1)]
    return [*rows, tall.sum(0), tall[:, :33].min(0), (tall + 1000).var(0), T.cumsum(tall, 0), T.cumprod(x, 1)]


def products(new, given):
    whole = given(np.arange(-20, 30, dtype="int32").reshape(5, 10))
    a, b = new(37, 21), new(21, 18)
    return [T.nnet.relu(a.dot(b) + new(18)), a.T.dot(a), whole.dot(whole.T), new(3, 1100).dot(new(1100, 5))]


def convolutions(new, given):
    x, w = new(2, 3, 9, 9), new(5, 3, 3, 3)
    strided = T.nnet.conv2d(x, w, border_mode=1, subsample=(2, 2))
    pooled = pool_2d(T.nnet.relu(T.nnet.conv2d(x, new(4, 3, 2, 2))), (2, 2), ignore_border=True)
    normed = nn.BatchNorm2d(4)(T.nnet.conv2d(x, new(4, 3, 1, 2)))
    return [strided, *graphc.grad((strided**2).mean(), [x, w]), pooled, normed]


def indexing(new, given):
    table, rows = new(11, 35), given(np.arange(70) ** 2 % 11)
    return [table[rows], T.inc_subtensor(table[rows], new(70, 35)), T.set_subtensor(table[rows[:3]], 0)]


def recurrences(new, given):
    def run(width):
        w, first = new(width, width), new(2, width)
        states = graphc.scan(lambda x, h: T.tanh(x + (h / 8).dot(w)), new(3, 2, width), first)[0]
        return [states, graphc.grad(states.sum(), first)]

    stopped = graphc.scan(lambda h: (h + 1, graphc.until(h > 2)), outputs_info=abs(new()), n_steps=9)[0]
    turned = graphc.scan(lambda w, h: T.tanh(h.dot(w.T)), new(2, 35, 35), new(2, 35))[0]
    return [*run(6), *run(40), stopped, turned]


def lattices(new, given):
    labels, lengths = given(np.array([[1, 1, 2], [3, -1, -1]], "int32")), given(np.array([9, 5], "int32"))
    few, many = new(9, 2, 4), new(9, 2, 40)
    costs = [ctc(x, labels, lengths) for x in (few, many)]
    return [*costs, *graphc.grad(sum(costs).sum(), [few, many])]


def bundles(new, given):
    terms = [new(3) for _ in range(70)]
    return [sum(terms), *(T.exp(terms[0]) * np.float32(n) for n in range(2, 70))]


GROUPS = [elementwise, folds, products, convolutions, indexing, recurrences, lattices, bundles]


def checked(group):
    """The plan that ran."""
    batch, rng = Batch(), np.random.default_rng(0)
    outputs = group(lambda *shape: batch.input(rng.normal(size=shape).astype("float32")), batch.input)
    oracle = graphc.function(batch.inputs, outputs, device="numpy", on_unused_input="ignore")
    for output, expected in zip(outputs, oracle(*batch.values), strict=True):
        batch.expect(output, expected)
    return batch.run("opencl").latest_plan()


def _apart(arena, program, registers, largest):
    arena.sizes = [registers[nbytes] for _, nbytes in program.intermediates]
    arena.addresses = array("q", [n << launcher._OFFSET_BITS for n in range(len(arena.sizes))])


def _exact(queue, nbytes):
    return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(1, nbytes))


def main(kind):
    """Prints the device, and the templates that ran."""
    graphc.config.tune, graphc.config.floatX = "off", "float32"
    load, templates = launcher.Launcher.__init__, set()

    def noting(self, module, program):
        templates.update(name.rpartition("_")[0] for name, kernel in program.kernels.items() if kernel.grids)
        load(self, module, program)

    with (
        limited(**KINDS[kind]),
        patch.object(launcher.Launcher, "__init__", noting),
        patch.object(launcher.Arena, "__init__", _apart),
        patch.object(Queue, "allocate", _exact),
    ):
        for group in GROUPS:
            checked(group)
        print(choose("opencl").device.model)
    print(*sorted(templates))


if __name__ == "__main__":
    main(sys.argv[1])
