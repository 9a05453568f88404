"""Each op by itself, in float32 and float64, against the faster of NumPy and PyTorch.

Each library has a process of its own. The status is 1 if a result disagrees with a peer's.
"""

import argparse
import re
import statistics
import sys
import time
from functools import partial

import numpy as np

from benchmarks import fresh, summary
from benchmarks.agreement import disagreements, evidence
from benchmarks.op_cases import CASES

_HEADINGS = {"graphc": "graphc", "numpy": "NumPy", "torch": "PyTorch"}


def _call(library, case, values):
    """What to time."""
    if library == "numpy":
        return case.numpy and partial(case.numpy, np, *values)
    if library == "torch":
        import torch

        return partial(case.torch, torch, *map(torch.from_numpy, values))
    import graphc
    import graphc.tensor as T

    inputs = [T.TensorType(x.dtype, (False,) * x.ndim)() for x in values]
    f = graphc.function(inputs, case.graphc(T, *inputs), on_unused_input="ignore", device="cpu")
    return partial(f, *values)


def measure(library, rows, seconds):
    """For each (name, dtype): the median seconds and the evidence, or None if the library lacks the op."""

    def timed(call):
        result, times, end = np.asarray(call()), [], time.perf_counter() + seconds
        while (started := time.perf_counter()) < end or len(times) < 3:
            call()
            times.append(time.perf_counter() - started)
        return statistics.median(times), evidence([result], {}, {})

    calls = (_call(library, CASES[name], CASES[name].values(dtype)) for name, dtype in rows)
    return [call and timed(call) for call in calls]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.ops", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="only the ops that this regular expression finds"
    )
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each (default: 0.1)")
    args = parser.parse_args()
    rows = [
        (name, dtype) for name in CASES if re.search(args.pattern, name) for dtype in ("float32", "float64")
    ]
    if not rows:
        parser.error(f"no op matches {args.pattern!r}")
    results = [fresh.call("benchmarks.ops.measure", library, rows, args.seconds) for library in _HEADINGS]
    table, ratios, faults = [], {}, []
    for row, ours, *peers in zip(rows, *results, strict=True):
        ratios[row] = min(peer[0] for peer in peers if peer) / ours[0]
        table += [
            [
                *row,
                *(f"{1000 * each[0]:.3g}" if each else "" for each in (ours, *peers)),
                f"{ratios[row]:.2f}",
            ]
        ]
        faults += [f"{row}: {text}" for text in disagreements(ours[1], peers[-1][1])]
    summary.print_table(
        "Median ms a call.", ["Op", "Type", *_HEADINGS.values(), "Faster peer / graphc"], table
    )
    slow = [f"{name} in {dtype} ({ratio:.2f})" for (name, dtype), ratio in ratios.items() if ratio < 0.5]
    print(f"The geometric mean of {len(rows)} ratios is {statistics.geometric_mean(ratios.values()):.2f}.")
    print(f"Under 0.5: {'; '.join(slow) or 'none'}.")
    return summary.verdict(faults)


if __name__ == "__main__":
    sys.exit(main())
