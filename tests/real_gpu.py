"""Run the CUDA tests and the benchmark on a real GPU, and write a report. See docs/real-gpu.md."""

import argparse
import math
import os
import platform
import signal
import sys
import time
from pathlib import Path

BEGAN = time.monotonic()
ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path[0] = str(ROOT)

from tests.gpusim import BuildError, pycuda_build
from tests.hardware import runs, set_up
from tests.hardware.process import scratch_folder

FIRST_SECONDS = 570
MARGIN_SECONDS = 3  # of --within, to stop the children and write the report


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    def seconds(text: str) -> float:
        if not float(text) > 0:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return float(text)

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="names, or patterns such as 'test_*' (default: all)")
    add("--first", action="store_true", help="only what is worth most on a new card, in order of worth")
    add(
        "--within",
        type=seconds,
        metavar="SECONDS",
        help=f"for all, set-up included (--first: {FIRST_SECONDS})",
    )
    add("--list", action="store_true", help="print the parts' names and stop; needs no GPU")
    add("--wheels", type=folder, metavar="FOLDER", help="take packages from this folder, not the network")
    add("--fill", metavar="PYTHON", help="fill the --wheels folder for this Python version (3.12) and stop")
    add(
        "--machine",
        default=platform.machine(),
        help="the processor that --fill is for (default: %(default)s)",
    )
    add("--also", action="append", default=[], metavar="PACKAGE", help="one more package that the tests need")
    add("--rehearse", action="store_true", help="run on the simulator, and say so in the report")
    limits = f"per part (default: {runs.PART_SECONDS}); with --first, per test ({runs.TEST_SECONDS})"
    add("--limit", type=seconds, metavar="SECONDS", help=limits)
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="test processes")
    add("--tests", type=folder, default=ROOT / "tests", metavar="FOLDER", help="default: tests/")
    add("--report", type=folder, default=ROOT / "gpu-report", metavar="FOLDER", help="default: gpu-report/")
    options = parser.parse_intermixed_args(arguments)
    if options.fill and not options.wheels:
        parser.error("--fill needs --wheels FOLDER")
    if options.wheels and not options.fill and not (options.wheels / pycuda_build.ARCHIVE).exists():
        parser.error(f"{options.wheels} has no {pycuda_build.ARCHIVE}; fill it with --fill")
    options.within = options.within or (FIRST_SECONDS if options.first else math.inf)
    return options


def carry_out(run: runs.FirstRun | runs.FullRun) -> int:
    try:
        run.go()
        interruption = ""
    except KeyboardInterrupt:
        interruption = "it was interrupted"
    if not run.report.parts:  # so an earlier report is left as it is
        sys.exit(f"Nothing ran: {interruption}.")
    run.report.gather()
    objection = "; ".join(filter(None, [interruption, run.objection()]))
    print(
        "\n"
        + run.report.write(
            f"**NOT PASSED:** {objection}." if objection else "**Passed**, as far as it reached."
        ),
        end="",
    )
    return int(bool(objection))


def main(arguments: list[str]) -> int:
    options = parse_arguments(arguments)
    if options.fill:
        set_up.fill(options.wheels, options.fill, options.machine, options.also, optional=not options.first)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline = BEGAN + options.within - min(MARGIN_SECONDS, options.within / 2)
    scratch = scratch_folder()
    # What a killed child leaves goes with this folder. No kernel is compiled twice.
    os.environ.update(TMPDIR=str(scratch), GRAPHC_TESTS_CACHE=str(scratch / "cache"))
    run = (runs.FirstRun if options.first else runs.FullRun)(options, scratch, BEGAN, deadline)
    if options.list:
        print("\n".join(run.names()))
        return 0
    return carry_out(run)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except BuildError as error:
        sys.exit(str(error))
