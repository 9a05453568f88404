"""Compare random graphs on a device with NumPy. Graph n is the same on every run."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import wait

import graphc
from tests.fuzz import sanitisers, targets
from tests.fuzz.batch import Batch
from tests.fuzz.families import Walk


def options():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0, help="the first graph's number")
    parser.add_argument("--graphs", type=int, default=5000)
    parser.add_argument("--batch", type=int, default=20, help="graphs in one function")
    parser.add_argument("--resize", type=int, default=3, help="sizes vary in one of this many batches")
    parser.add_argument("--guards", action="store_true", help="each graph by itself, at two dozen sizes")
    parser.add_argument("--jobs", type=int, default=1, help="batches at a time, each in its own process")
    parser.add_argument("--cc", help="the C compiler, in place of $CC")
    parser.add_argument("--vectors", choices=targets.VECTORS, help="in place of the processor's widest")
    parser.add_argument("--sanitise", action="store_true", help="with AddressSanitizer and UBSan")
    parser.add_argument("--show", action="store_true", help="print each fault in full, with its graph")
    return parser.parse_args()


def work(seeds, given, answer):
    try:
        batch = Walk(seeds[0], given.device) if given.guards else Batch(seeds, given.device)
        faults = batch.check(resized=seeds[0] // given.batch % given.resize == 0)
        for case in (case for case in batch.cases if given.show and case.seed in dict(faults)):
            graphc.debugprint(case.results)
        answer.send((faults, batch.counts))
    except Exception:
        answer.send(failed(seeds, traceback.format_exc()))


def failed(seeds, how):
    return [(f"{seeds[0]} to {seeds[-1]}", how)], Counter()


def in_children(batches, given):
    """Each batch's faults and counts. It has a process of its own, so that a crash is one more finding."""
    waiting, running = batches[::-1], {}
    while waiting or running:
        while waiting and len(running) < max(1, given.jobs):
            seeds, (ours, theirs) = waiting.pop(), multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(target=work, args=(seeds, given, theirs))
            child.start()
            theirs.close()
            running[ours] = child, seeds
        for ours in wait(list(running)):
            child, seeds = running.pop(ours)
            try:
                yield ours.recv()
            except EOFError:
                yield failed(seeds, "the process died")
            child.join()


def main():
    given, totals, start = options(), Counter(), time.monotonic()
    if given.sanitise and "ASAN_OPTIONS" not in os.environ:
        targets.use_compiler(given.cc)
        os.execve(sys.executable, sys.orig_argv, sanitisers.environment())
    if given.sanitise:
        sanitisers.fence_intermediates()
    else:
        targets.use_compiler(given.cc)
    if given.device == "cpu":
        targets.use_vectors(given.vectors)
        print(targets.described(), flush=True)
    warnings.filterwarnings("ignore", "the float32 weights")  # the graphs mix dtypes on purpose
    given.batch = 1 if given.guards else given.batch
    seeds = range(given.first, given.first + given.graphs)
    batches = [seeds[start : start + given.batch] for start in range(0, len(seeds), given.batch)]
    with tempfile.TemporaryDirectory() as graphc.config.cache_dir:
        for faults, counts in in_children(batches, given):
            totals += counts + Counter(faults=len(faults))
            for seed, fault in faults:
                print(f"graph {seed}: {fault if given.show else fault[:2000]}", flush=True)
    names = "graphs", "results", "errors", "stabilised", *["served"] * given.guards, "faults"
    print(", ".join(f"{totals[name]} {name}" for name in names), f"in {time.monotonic() - start:.0f} s")
    return bool(totals["faults"])


sys.exit(main())
