"""A row in graphc."""

from functools import partial
from itertools import cycle

import numpy as np

import graphc
import graphc.tensor as T
from benchmarks.rows import RATES, ROWS
from examples import read_digits as demo
from graphc import nn
from graphc.graph.evaluate import needs_values
from graphc.graph.shapes import ShapeAnalysis
from graphc.graph.traversal import leaves, toposort
from graphc.plan.cost import flops

_PROFILED_CALLS = 9


def compiled(name, batch=None, **options):
    """A row's function and its arguments, to profile or inspect."""
    contender = Contender(ROWS[name].work(batch), **options)
    return contender.function, contender.arguments


class Contender:
    def __init__(self, work, device="cpu", precision="float32"):
        parameters = work.model.parameters()
        self.arguments = work.arguments
        self._inputs = [T.TensorType(x.dtype, (False,) * x.ndim)() for x in self.arguments]
        y, labels, updates = work.model(*self._inputs[: len(work.inputs)]), self._inputs[-1], []
        if work.labels is not None:
            y = nn.CrossEntropyLoss()(y, labels) if labels.ndim == 1 else T.nnet.ctc_loss(y, labels).mean()
        outputs = [y, *graphc.grad(y, parameters)] if work.step == "gradient" else [y]
        if work.step == "sgd":
            updates = list(graphc.optim.SGD(parameters, RATES["sgd"]).updates(y).items())
        elif work.step == "adam":
            updates = demo.adam(y, parameters, T.constant(np.float32(RATES["adam"])))
        self._results = [*outputs, *(new for _, new in updates)]
        options = {"device": device}
        if device == "cuda":
            upload = graphc.function(self._inputs, self._inputs, device=device, keep_on_device=True)
            self.arguments = self.arguments if work.feed else upload(*self.arguments)
            options |= {"precision": precision, "keep_on_device": work.step == "gradient"}
        self._compile = partial(graphc.function, self._inputs, outputs, updates=updates, **options)
        self.function = self._compile()
        self._batches = graphc.prefetch(cycle(work.feed), device) if work.feed else None

    def step(self):
        return self.function(*(next(self._batches) if self._batches else self.arguments))

    def fetch(self, output):
        return np.asarray(output)

    def value(self, variable):
        return variable.get_value()

    def steps(self, timed):
        """Each step's number, title, method and seconds. The seconds are None unless `timed`."""
        graphc.config.tune_seconds = 0  # the methods are to be those that were measured
        f = self._compile(profile=True)
        for _ in range(_PROFILED_CALLS if timed else 1):
            f(*self.arguments)
        return [
            [step.number, step.title, step.method, time.seconds if timed else None]
            for step, time in zip(f.latest_plan().walk(), f.profile.steps, strict=True)
        ]

    def flops(self):
        """Of the graph as written, so that a rewrite which saves arithmetic counts as speed."""
        values = dict(zip(self._inputs, self.arguments, strict=True))
        values |= {x: x.storage.host() for x in leaves(self._results) if isinstance(x, graphc.SharedVariable)}
        analysis = ShapeAnalysis(list(values), self._results)
        sizes = analysis.free_sizes(tuple(n for x in values.values() for n in x.shape), values.__getitem__)
        return flops(toposort(self._results, (), needs_values), analysis.infer(sizes))
