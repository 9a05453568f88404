"""What the tests of the CUDA driver's rules share."""

import numpy as np

import graphc
import graphc.tensor as T
from graphc.backends.devices import choose
from graphc.runtime.cuda.launcher import Launcher
from tests.support import run_python

ONES = np.ones(4, "float32")

# The start of each script. All have the one kernel of `counter`, so nvcc runs once.
PRELUDE = """
import atexit, gc, os, sys, threading, time, warnings
import numpy as np, graphc, graphc.tensor as T
warnings.simplefilter("always")
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
ONES = np.ones(4, "float32")

def counter(device="cuda", total=None):
    x, total = T.fvector("x"), total or graphc.shared(0 * ONES)
    return graphc.function([x], updates={total: total + x}, device=device), total

def used():
    f, total = counter()
    for _ in range(4):
        f(ONES)
    return f, total
"""


def counter():
    x, total = T.fvector("x"), graphc.shared(0 * ONES)
    return graphc.function([x], updates={total: total + x}, device="cuda"), total


def script(text, first="", **environment):
    return run_python("-c", first + PRELUDE + text, environment=environment, check=False)


def assert_quiet(done, printed):
    assert (done.returncode, done.stderr, done.stdout) == (0, "", printed)


def the_gpu():
    return choose("cuda").device.gpu


def meddle(monkeypatch, action):
    """Have `action` follow the launches of each recording."""
    launch = Launcher.__call__

    def meddled(self, tables, script, bases, stream):
        launch(self, tables, script, bases, stream)
        if stream:
            action()

    monkeypatch.setattr(Launcher, "__call__", meddled)


class Probe(graphc.Op):
    """Runs `template` for `items` items."""

    itypes, otypes, __props__ = [T.fvector], [T.fvector], ("items", "cuda_template")

    def __init__(self, items, template="if (i < 4) {{ outputs[0] }}[i] = {{ inputs[0] }}[i];"):
        self.items, self.cuda_template = items, template
        self.c_template = template

    def work_items(self, node, shapes):
        return self.items

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0].copy()
