"""Starting up on the CPU: the demo as a whole process, the cost of new shapes, and ResNet-18 by stages.

The status is 1 if ResNet-18's first result disagrees with PyTorch's.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

if not __package__:  # it is run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks import fresh, summary
from benchmarks.agreement import disagreements
from benchmarks.first_result import STAGES
from examples import read_digits as demo

_RESNETS = {"inference": (False, 1), "SGD step": (True, 8)}  # whether it trains, and the batch


def train_on(widths):
    """Prints the seconds that each width's first step took."""
    rng = np.random.default_rng(0)
    train, _ = demo.compile_model(demo.initial_weights(rng), "cpu")
    for width in widths:
        images, labels = (
            rng.random((32, 1, demo.SIDE, width), "float32"),
            rng.integers(1, 11, (32, 5), "int32"),
        )
        started = time.perf_counter()
        assert np.isfinite(train(images, labels, np.float32(1e-3)))
        print(time.perf_counter() - started)


def process(cache, widths):
    """Its seconds from start to exit, and its seconds per width."""
    with fresh.python(cache) as run:
        started = time.perf_counter()
        printed = run("-m", "benchmarks.start_up", "--widths", *map(str, widths))
        return time.perf_counter() - started, [float(line) for line in printed.split()]


def report_demo(rounds, widths):
    cold, warm = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(process(cache, [demo.WIDTH])[0])
            warm.append(process(cache, [demo.WIDTH])[0])
    for name, times in (("an empty", cold), ("a warm", warm)):
        print(
            f"First result with {name} cache: {statistics.median(times):.2f} s (slowest {max(times):.2f} s)"
        )
    with tempfile.TemporaryDirectory() as cache:
        _, times = process(cache, range(80, 80 + widths))
        runs = len(list(Path(cache).glob("*.so")))
    print(f"{widths} widths: {runs} compiler runs, one of them for the thread pool")
    print(f"A step at a new width, planning included: {1000 * statistics.median(times):.0f} ms\n")


def _cells(results):
    runs = [result["seconds"] for result in results]
    table = [[*(run[s] for s in STAGES), sum(run[s] for s in STAGES), run["Second call"]] for run in runs]
    return [f"{seconds:.3f}" for seconds in np.median(table, axis=0)]


def report_resnet(rounds, side):
    """Returns the exit status."""
    rows, faults = [], []
    for name, (training, batch) in _RESNETS.items():
        ours, theirs, task = [], [], (training, batch, side)
        with tempfile.TemporaryDirectory() as cache:
            fresh.call("benchmarks.first_result.in_graphc", *task, cache=cache)  # fills the cache
            for _ in range(rounds):  # in turns, so that a slow minute falls on both alike
                ours.append(fresh.call("benchmarks.first_result.in_graphc", *task, cache=cache))
                theirs.append(fresh.call("benchmarks.first_result.in_torch", *task))
        rows += [
            [f"{who}, {name}, batch {batch}", *_cells(own)]
            for who, own in (("graphc", ours), ("PyTorch", theirs))
        ]
        faults += [f"{name}: {text}" for text in disagreements(ours[0]["evidence"], theirs[0]["evidence"])]
    summary.print_table(
        f"ResNet-18 on {side} x {side} images, in a new process with a warm cache: median s of {rounds}.",
        ["Work", *STAGES, "To the first result", "Second call"],
        rows,
    )
    return summary.verdict(faults)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.start_up", description=__doc__)
    parser.add_argument("--rounds", type=demo.positive, default=5)
    parser.add_argument("--short", action="store_true", help="one round, 5 widths, and small images")
    parser.add_argument("--widths", type=int, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.widths:
        return train_on(args.widths)
    rounds, widths, side = (1, 5, 64) if args.short else (args.rounds, 60, 224)
    report_demo(rounds, widths)
    return report_resnet(rounds, side)


if __name__ == "__main__":
    sys.exit(main())
