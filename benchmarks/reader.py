"""An epoch of a text-line reader (convolution, pooling, BiLSTM and CTC) in which no shape repeats.

Each batch is run twice in a row. The epoch is the first calls, and the repeats show what a new shape adds.
The status is 1 if the losses, or the first step's change of the weights, disagree with PyTorch's.
"""

import argparse
import sys
import time

import numpy as np

import graphc
import graphc.tensor as T
from benchmarks import fresh, summary
from benchmarks.agreement import disagreements, evidence, sketch
from graphc import nn

HEIGHT, NARROWEST, BATCH, WARM_UP, RATE = 32, 64, 16, 5, 1e-3
# Each layer's channels and pooling window; then the features of a frame, the LSTM's units, and the symbols.
SIZES = ([(16, (2, 2)), (32, (2, 2)), (32, (2, 1))], 32 * 4, 64, 80)
CONTENDERS = {
    "graphc": "graphc",
    "dynamic": "graphc, dynamic_axes",
    "torch": "PyTorch",
    "torch-last": "PyTorch, channels last",
}
_DRIFT = 1e-2  # of any one loss, relative. Rounding builds up over an epoch.


class Reader(nn.Module):
    def __init__(self, layers, features, units, symbols):
        parts, channels = [], 1
        for count, window in layers:
            parts += [nn.Conv2d(channels, count, 3, padding=1), nn.ReLU(), nn.MaxPool2d(window)]
            channels = count
        self.features = nn.Sequential(*parts)
        self.lstm, self.output = nn.LSTM(features, units, bidirectional=True), nn.Linear(2 * units, symbols)

    def forward(self, images):
        frames = self.features(images).dimshuffle(3, 0, 1, 2).flatten(3)
        return self.output(self.lstm(frames)[0])


def batches(count, batch, symbols):
    """Of distinct widths, shuffled. A line has a symbol for every 12 to 24 columns, and is padded with -1."""
    rng = np.random.default_rng(1)
    for width in NARROWEST + rng.permutation(count):
        lengths = rng.integers(width // 24, width // 12 + 1, (batch, 1))
        labels = rng.integers(1, symbols, (batch, lengths.max()), "int32")
        labels[np.arange(lengths.max()) >= lengths] = -1
        yield rng.standard_normal((batch, 1, HEIGHT, width), "float32"), labels


def _in_graphc(model, dynamic):
    x, labels = T.ftensor4("images"), T.imatrix("labels")
    loss = nn.CTCLoss()(model(x), labels)
    updates = graphc.optim.Adam(model.parameters(), RATE).updates(loss)
    options = {"dynamic_axes": {x: (0, 3), labels: (0, 1)}} if dynamic else {}
    return graphc.function([x, labels], loss, updates=updates, device="cpu", **options), model.state_dict


def _in_torch(model, sizes, channels_last):
    from benchmarks import torch_models  # graphc's process is to have none of PyTorch's threads

    twin = torch_models.load(torch_models.Reader(*sizes), model.state_dict())
    return torch_models.reader_step(twin, RATE, channels_last), lambda: torch_models.state_of(twin)


def measure(contender, widths, batch=BATCH, sizes=SIZES):
    """The seconds of each warm-up call, first call and repeat; every loss; and the first step's evidence."""
    nn.manual_seed(0)
    model, data, losses = Reader(*sizes), list(batches(WARM_UP + widths, batch, sizes[-1])), []
    if contender.startswith("torch"):
        step, state = _in_torch(model, sizes, contender == "torch-last")
    else:
        step, state = _in_graphc(model, contender == "dynamic")

    def seconds(arguments):
        started = time.perf_counter()
        losses.append(float(step(*arguments)))
        return time.perf_counter() - started

    def sketches():
        return {name: sketch(value) for name, value in state().items()}

    before, warm_up = sketches(), [seconds(data[0])]
    found = evidence(losses, before, sketches())
    warm_up += map(seconds, data[1:WARM_UP])
    first, repeat = np.transpose([(seconds(arguments), seconds(arguments)) for arguments in data[WARM_UP:]])
    return {"warm-up": warm_up, "first": first, "repeat": repeat, "losses": losses, "evidence": found}


def faults(ours, theirs):
    drift = np.abs(np.divide(ours["losses"], theirs["losses"]) - 1).max()
    late = [] if drift <= _DRIFT else [f"a loss is off by {drift:.1e} of itself"]
    return disagreements(ours["evidence"], theirs["evidence"]) + late


def _cells(result, peer):
    first, repeat = result["first"], result["repeat"]
    return [
        f"{first.sum():.2f}",
        f"{peer['first'].sum() / first.sum():.2f}",
        f"{1000 * np.median(repeat):.1f}",
        f"{1000 * np.median(first - repeat):.2f}",
        f"{np.median(first / repeat - 1):.1%}",
        f"{1000 * np.max(first - repeat):.2f}",
        f"{sum(result['warm-up']):.2f} ({', '.join(f'{seconds:.2f}' for seconds in result['warm-up'])})",
    ]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.reader", description=__doc__)
    parser.add_argument("--short", action="store_true", help="5 widths in place of 155")
    widths, names = 5 if parser.parse_args().short else 155, list(CONTENDERS)
    results = {name: fresh.call("benchmarks.reader.measure", name, widths) for name in names}
    peer = results["torch"]
    summary.print_table(
        f"The reader's Adam step at a batch of {BATCH}: {widths} new widths, after {WARM_UP} to warm up.",
        [
            *("Library", "Epoch s", "PyTorch / this", "Repeated step ms", "A new shape adds: median ms"),
            *("Median share", "Worst ms", "Warm-up from an empty cache s"),
        ],
        [[CONTENDERS[name], *_cells(result, peer)] for name, result in results.items()],
    )
    return summary.verdict(
        [f"{CONTENDERS[name]}: {text}" for name in names for text in faults(results[name], peer)]
    )


if __name__ == "__main__":
    sys.exit(main())
