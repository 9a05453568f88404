"""ResNet-18's way to its first result, for a new process to time. Its imports are late, since they count."""

import time
from contextlib import contextmanager

STAGES = ("Import", "Weights", "Graph", "function", "First call")
_RATE = 0.01


@contextmanager
def _timed(seconds, stage):
    started = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - started


def _calls(seconds, step, state, batch, side):
    """The seconds of every stage, and the evidence of the first call."""
    import numpy as np

    from benchmarks.agreement import evidence, sketch

    def sketches():
        return {name: sketch(value) for name, value in state().items()}

    rng, before = np.random.default_rng(1), sketches()
    arguments = rng.standard_normal((batch, 3, side, side), "float32"), rng.integers(1000, size=batch)
    with _timed(seconds, "First call"):
        result = step(*arguments)
    found = evidence([result], before, sketches())
    with _timed(seconds, "Second call"):
        step(*arguments)
    return {"seconds": seconds, "evidence": found}


def in_graphc(training, batch, side):
    seconds = {}
    with _timed(seconds, "Import"):
        import graphc
        import graphc.tensor as T
        from graphc import nn
    with _timed(seconds, "Weights"):
        nn.manual_seed(0)
        model = nn.models.ResNet18().train(training)
    with _timed(seconds, "Graph"):
        x, labels, updates = T.ftensor4(), T.lvector(), None
        y = model(x)
        if training:
            y = nn.CrossEntropyLoss()(y, labels)
            updates = graphc.optim.SGD(model.parameters(), _RATE).updates(y)
    with _timed(seconds, "function"):
        step = graphc.function([x, labels], y, updates=updates, on_unused_input="ignore", device="cpu")
    return _calls(seconds, step, model.state_dict, batch, side)


def in_torch(training, batch, side):
    """It has no graph. Making the optimiser stands for `function`."""
    seconds = {"Graph": 0.0}
    with _timed(seconds, "Import"):
        import torch

        from benchmarks import torch_models
    with _timed(seconds, "Weights"):
        model = torch_models.resnet18().train(training)
    with _timed(seconds, "function"):
        sgd = torch.optim.SGD(model.parameters(), _RATE) if training else None

    @torch.inference_mode(not training)
    def step(x, labels):
        y = model(torch.from_numpy(x))
        if training:
            y = torch.nn.functional.cross_entropy(y, torch.from_numpy(labels))
            y.backward()
            sgd.step()
            sgd.zero_grad()
        return y.numpy(force=True)

    from graphc import nn  # untimed: its weights, so that the results can be compared

    nn.manual_seed(0)
    torch_models.load(model, nn.models.ResNet18().state_dict())
    return _calls(seconds, step, lambda: torch_models.state_of(model), batch, side)
