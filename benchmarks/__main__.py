"""Time graphc beside PyTorch, torch.compile and, on the CPU, JAX; and check that their results agree.

The table goes to standard output. The status is 1 if graphc fails, drops a method or disagrees with a peer.
torch.compile keeps its own cache, so a first run takes several minutes longer than the next.
On a GPU, graphc's autotuner gets a third of a process's limit. On a simulated one, nothing is timed.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

from benchmarks import machine, report
from benchmarks.agreement import TOLERANCES
from benchmarks.measure import CONTENDERS, LEAST_STEPS, measure, takes_part
from benchmarks.rows import CPU_BATCHES, GPU_BATCHES
from examples.read_digits import positive

_BATCHES = {"cpu": CPU_BATCHES, "cuda": GPU_BATCHES}
_PRECISIONS = {"cpu": ["float32"], "cuda": list(TOLERANCES)}
_LIMITS = {"cpu": 240, "cuda": 900}


def _arguments():
    def names(text):
        return text.split(",")

    def by_device(choices):
        return "; ".join(f"{device}: {', '.join(known)}" for device, known in choices.items())

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="row", help=f"default: all. For {by_device(_BATCHES)}")
    add("--device", choices=list(CONTENDERS), default="cpu", help="default: cpu")
    add("--precision", type=names, help=f"with commas between; default: all. For {by_device(_PRECISIONS)}")
    add("--only", type=names, help=f"some contenders, with commas between. For {by_device(CONTENDERS)}")
    add("--batch", type=positive, help="in place of each row's own")
    add("--seconds", type=float, default=2, help=f"to time each, or {LEAST_STEPS} steps (default: 2)")
    add(
        "--limit",
        type=float,
        help="seconds for each process (default: {cpu}; cuda: {cuda})".format(**_LIMITS),
    )
    add("--within", type=float, default=math.inf, metavar="SECONDS", help="for all the processes together")
    add("--steps", action="store_true", help="also list graphc's steps, with each one's time and method")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--peers", type=Path, metavar="FILE", help="run only graphc, beside the peers' saved results")
    args = parser.parse_args()
    for kind, given, known in (
        ("row", args.rows, _BATCHES[args.device]),
        ("precision", args.precision or [], _PRECISIONS[args.device]),
        ("contender", args.only or [], CONTENDERS[args.device]),
    ):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"there is no {kind} {unknown[0]!r} for {args.device}; there are {', '.join(known)}")
    args.saved = {}
    try:
        if args.peers:
            saved = json.loads(args.peers.read_text())
            args.saved = saved["precisions"] if args.device == "cuda" else {"float32": saved["rows"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.peers} holds no results for {args.device}: {error}")
    args.limit = _LIMITS[args.device] if args.limit is None else args.limit
    args.deadline = time.monotonic() + args.within
    return args


def _run(name, precision, args):
    """The row's results, after each contender."""
    batch, found = args.batch or _BATCHES[args.device][name], {}
    if (saved := args.saved.get(precision, {}).get(name)) and saved["batch"] == batch:
        found = {who: {**result, "reused": True} for who, result in saved["by"].items() if who != "graphc"}
    label = f"{precision:<16}{name:<20}" if args.device == "cuda" else f"{name:<20}"
    for who in args.only or (["graphc"] if args.peers else CONTENDERS[args.device]):
        if takes_part(who, name):
            limit = min(args.limit, max(round(args.deadline - time.monotonic(), 0), 0))
            found[who] = measure(name, who, batch, args.seconds, limit, args.device, precision, args.steps)
            print(f"{label}{who:<12}{report.milliseconds(found[who]):>10}", file=sys.stderr)
        yield {"batch": batch, "by": found}


def _card():
    """Its name, and whether it gives times."""
    try:
        from benchmarks import card
    except ImportError as error:
        sys.exit(f"--device cuda needs NVIDIA's driver, and PyCUDA from graphc's `cuda` extra: {error}")
    try:
        with card.opened():
            return card.name(), card.has_clock()
    except card.cuda.Error as error:
        sys.exit(f"--device cuda found no usable GPU: {error}")


def main():
    args, tables = _arguments(), {}
    if args.device == "cuda":
        card, has_clock = _card()
        results, markdown = {"card": card, "precisions": tables}, report.gpu_markdown
        if not has_clock:  # PyTorch's kernels are machine code, which the simulator cannot run
            args.only = ["graphc"]
    else:
        results, markdown = {"processor": machine.processor()}, report.markdown
        results |= {"peak_flops": machine.peak_flops(), "rows": tables.setdefault("float32", {})}
    for precision in args.precision or _PRECISIONS[args.device]:
        for name in args.rows or _BATCHES[args.device]:
            for row in _run(name, precision, args):
                tables.setdefault(precision, {})[name] = row
                if args.json:  # so that an interrupted run is not lost
                    args.json.write_text(json.dumps(results))
    print(markdown(results))
    return int(any(report.faults(row) for rows in tables.values() for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
