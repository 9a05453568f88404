"""Products and the three passes of a convolution on OpenCL, against tinygrad on the same device.

Each library has a process of its own, with its arrays on the device. The status is 1 if results disagree.
"""

import argparse
import math
import os
import re
import statistics
import sys
import time

import numpy as np

from benchmarks import fresh, summary
from benchmarks.agreement import disagreements, evidence

PRODUCTS = [(256, 256, 256), (1024, 1024, 1024), (64, 1024, 1000), (4096, 64, 256)]  # rows, depth, columns
# The batch, channels, side, filters, window and stride.
LAYERS = [(8, 64, 28, 64, 3, 1), (8, 256, 14, 64, 1, 1), (8, 64, 28, 128, 3, 2), (4, 3, 112, 64, 7, 2)]
PASSES = ("forward", "input gradient", "weight gradient")
ROWS = [("product", sizes) for sizes in PRODUCTS] + [(name, layer) for layer in LAYERS for name in PASSES]


def _shapes(kind, sizes):
    """Of the operands; for a convolution, the images, the filters and the result's gradient."""
    if kind == "product":
        return [sizes[:2], sizes[1:]]
    batch, channels, side, filters, window, stride = sizes
    out = -(-side // stride)
    return [(batch, channels, side, side), (filters, channels, window, window), (batch, filters, out, out)]


def _described(kind, sizes):
    """With its operations."""
    if kind == "product":
        return "Product {} x {} x {}".format(*sizes), 2 * math.prod(sizes)
    _, w, g = _shapes(kind, sizes)
    text = "{4}x{4}/{5}, {1} to {3} channels, {0} of {2}x{2}".format(*sizes)
    return f"{text}, {kind}", 2 * math.prod(g) * math.prod(w[1:])


def _with_graphc(kind, sizes, values):
    """A call that waits for the device, and how to fetch its result."""
    import pyopencl.array

    import graphc
    import graphc.tensor as T
    from graphc.backends.devices import choose

    queue = choose("opencl").device.queue.given
    arrays = [pyopencl.array.to_device(queue, x) for x in values]
    inputs = [T.TensorType("float32", (False,) * x.ndim)() for x in values]
    if kind == "product":
        result = T.dot(*inputs)
    else:
        x, w, g = inputs
        y = T.nnet.conv2d(x, w, border_mode=sizes[4] // 2, subsample=(sizes[5],) * 2, filter_flip=False)
        result = [y, *graphc.grad(None, [x, w], known_grads={y: g})][PASSES.index(kind)]
    f = graphc.function(inputs, result, device="opencl", keep_on_device=True, on_unused_input="ignore")
    return lambda: f(*arrays), np.asarray


def _with_tinygrad(kind, sizes, values):
    os.environ["DEV"] = "CL"
    from tinygrad import Device, Tensor, TinyJit

    @TinyJit
    def compute(x, w, g=None):
        if kind == "product":
            return (x @ w).realize()
        y = x.conv2d(w, stride=sizes[5], padding=sizes[4] // 2)
        return (
            y if kind == "forward" else y.gradient([x, w][PASSES.index(kind) - 1], gradient=g)[0]
        ).realize()

    def call():
        result = compute(*tensors)
        Device["CL"].synchronize()
        return result

    tensors = [Tensor(x).realize() for x in values]
    return call, Tensor.numpy


def measure(library, rows, seconds):
    """For each row: the median seconds, and the evidence."""

    def timed(kind, sizes):
        rng = np.random.default_rng(0)
        values = [rng.standard_normal(shape, "float32") for shape in _shapes(kind, sizes)]
        call, fetch = {"graphc": _with_graphc, "tinygrad": _with_tinygrad}[library](kind, sizes, values)
        result = fetch([call() for _ in range(3)][-1])  # tinygrad records its second call
        times, end = [], time.perf_counter() + seconds
        while (started := time.perf_counter()) < end or len(times) < 5:
            call()
            times.append(time.perf_counter() - started)
        return statistics.median(times), evidence([result], {}, {})

    return [timed(*row) for row in rows]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.opencl", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="only the rows that this regular expression finds"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="to time each (default: 0.5)")
    args = parser.parse_args()
    if not (rows := [row for row in ROWS if re.search(args.pattern, _described(*row)[0])]):
        parser.error(f"no row matches {args.pattern!r}")
    os.environ.setdefault("POCL_AFFINITY", "1")  # or Linux may run both its threads on one core
    results = [
        fresh.call("benchmarks.opencl.measure", name, rows, args.seconds) for name in ("graphc", "tinygrad")
    ]
    table, ratios, faults = [], [], []
    for row, ours, theirs in zip(rows, *results, strict=True):
        name, operations = _described(*row)
        ratios.append(theirs[0] / ours[0])
        times = (f"{1000 * each[0]:.3g}" for each in (ours, theirs))
        table.append([name, *times, f"{ratios[-1]:.2f}", f"{operations / ours[0] / 1e9:.0f}"])
        faults += [f"{name}: {text}" for text in disagreements(ours[1], theirs[1])]
    headings = ["Row", "graphc", "tinygrad", "tinygrad / graphc", "graphc's GFLOP/s"]
    summary.print_table("Median ms a call.", headings, table)
    print(f"The geometric mean of the ratios is {statistics.geometric_mean(ratios):.2f}.")
    return summary.verdict(faults, "tinygrad")


if __name__ == "__main__":
    sys.exit(main())
