"""What the two kinds of run consist of, in what order, and what makes each a success."""

import fnmatch
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from tests.hardware import schedule
from tests.hardware.benchmark import Benchmark
from tests.hardware.pytest_part import Tests
from tests.hardware.report import Report
from tests.hardware.sanitizer import TOOLS, Sanitized
from tests.hardware.schedule import Part
from tests.hardware.set_up import SetUp

PART_SECONDS = 450
TEST_SECONDS = 150  # in a first run, after which a test is taken to hang
ROW_SECONDS = 150
LEAST_ROW_SECONDS = 20

# By name: the file, in whichever folder it lies; words that select its tests; and its share of the time
# before the next parts' turn.
FIRST_TESTS = {
    "smoke": ("test_smoke.py", "", math.inf),
    "demo": ("test_demo.py", "training", math.inf),
    "tile-core": ("test_tile_core.py", "", 0.3),
    "halves": ("test_half.py", "", 0.1),
    "mixed-precision": ("test_mixed_precision.py", "", 0.1),
    "attention": ("test_attention_tiles.py", "", 0.1),
    "joined-launches": ("test_joined_launches.py", "", 0.1),
    "scans": ("test_scans.py", "", 0.1),
    "prefetch": ("test_prefetch.py", "", 0.1),
    "autotuner": ("test_autotuner.py", "", 0.1),
    "cuDNN": ("test_library_routines.py", "cudnn", 0.2),
    "cuBLAS": ("test_library_routines.py", "cublas", 0.2),
}
SANITIZER_SHARE = 0.2
LEAST_SHARE_SECONDS = 60  # or a short run would start every part, and finish a test of none
FIRST_ROWS = {
    "lenet-train": "float32",
    "alexnet-fed": "tf32",
    "ctc-small": "float32",
    "resnet-train": "mixed_bfloat16",
    "lstm": "float32",
}
ON_HARDWARE = "cuda and not simulated"
SANITIZED = f"{ON_HARDWARE} and sanitize"


def chosen(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    matches = {pattern: fnmatch.filter(names, pattern) for pattern in patterns or ["*"]}
    if unknown := [pattern for pattern, found in matches.items() if not found]:
        sys.exit(f"There is no part {unknown[0]}. The parts are: {' '.join(names)}")
    return list(dict.fromkeys(name for found in matches.values() for name in found))


class Run:
    def __init__(self, options: Namespace, scratch: Path, began: float, deadline: float) -> None:
        self.options, self.scratch, self.deadline = options, scratch, deadline
        self.report = Report(options.report, scratch, options.rehearse, options.first, began)
        self.set_up = SetUp(scratch, options.wheels, options.also, options.rehearse, gpu=not options.list)

    def _run(self, parts: Sequence[Part], on_tick: Callable[[], None] | None = None) -> None:
        schedule.run(parts, max(1, self.options.jobs), self.deadline, on_tick or self.report.update)

    def _selection(self, marks: str, files: Iterable[Path]) -> list[str | Path]:
        return ["--rootdir", self.options.tests, "-m", marks, *files]

    def _sanitized(self, name: str, tool: str, marks: str, **limits: float) -> Tests:
        """Only the files that mark a test for it are imported, which is slow under the tool."""
        files = [
            file for file in self.options.tests.rglob("test_*.py") if "mark.sanitize" in file.read_text()
        ]
        arguments = self._selection(marks, sorted(files) or [self.options.tests])
        if self.options.rehearse:
            note = "The sample ran without compute-sanitizer, which needs a real GPU."
            return Tests(name, self.scratch, arguments, note=note, **limits)
        program = self.set_up.findings()["sanitizer"]
        return Sanitized(name, self.scratch, arguments, program=program, tool=tool, **limits)


class FirstRun(Run):
    """What is worth most on a card that graphc has never met."""

    def names(self) -> list[str]:
        samples = [f"{tool}-sample" for tool in TOOLS]
        return [*FIRST_TESTS, *samples, *(Benchmark.name_of(*pair) for pair in self._rows().items())]

    def _rows(self) -> dict[str, str]:
        return dict(list(FIRST_ROWS.items())[:1]) if self.options.rehearse else FIRST_ROWS

    def go(self) -> None:
        report, names = self.report, chosen(self.names(), self.options.parts)
        report.names, report.parts = [self.set_up.name, *names], [self.set_up]
        self._run([self.set_up])
        if self.set_up.status != 0:
            return
        self.set_up.adopt()
        report.machine = self.set_up.findings()["machine"]
        tests, rows = (
            [part for part in parts if part.name in names] for parts in (self._tests(), self._benchmarks())
        )
        report.parts += [*tests, *rows]
        self._run(tests)
        for row in rows:  # alone, since they are timed
            if self.deadline - time.monotonic() >= LEAST_ROW_SECONDS:
                self._run([row])
        for part in tests:
            part.allowed = math.inf
        self._run(tests)

    def _seconds(self, share: float) -> float:
        return max(share * self.options.within, LEAST_SHARE_SECONDS)

    def _tests(self) -> list[Tests]:
        options, parts = self.options, []
        for name, (file, words, share) in FIRST_TESTS.items():
            files = sorted(options.tests.rglob(file)) or [options.tests / file]  # so pytest reports it
            arguments = [*self._selection(ON_HARDWARE, files), "-k", words]
            stood_in = options.rehearse and name.startswith("cu")
            note = "Routines of our own stood in for the library, which needs a real GPU." if stood_in else ""
            limits = {"allowed": self._seconds(share), "patience": options.limit or TEST_SECONDS}
            parts.append(Tests(name, self.scratch, arguments, note=note, **limits))
        marks, allowed = f"{SANITIZED} and not sweep", self._seconds(SANITIZER_SHARE)
        return parts + [self._sanitized(f"{tool}-sample", tool, marks, allowed=allowed) for tool in TOOLS]

    def _benchmarks(self) -> list[Benchmark]:
        """Beside PyTorch's eager forms. torch.compile would take most of the time."""
        peers = "" if self.report.machine["PyTorch"] == "none" else ",torch,torch-last"
        options = ["--steps", f"--only=graphc{peers}", "--seconds=1", *["--batch=2"] * self.options.rehearse]
        return [Benchmark(*pair, self.scratch, ROW_SECONDS, False, options) for pair in self._rows().items()]

    def objection(self) -> str:
        """Empty after a success."""
        results = self.report.results
        if failed := [name for name, result in results.items() if result.failed]:
            return f"{', '.join(failed)} failed"
        needed = "smoke" if "smoke" in self.report.names else self.set_up.name
        return "" if needed in results and results[needed].verdict == "passed" else f"{needed} has not passed"


class FullRun(Run):
    """Every file of CUDA tests, the sanitizer's tools and the benchmark."""

    def _prepare(self) -> None:
        """No report is begun here, since it has to be added to the last one of the same machine."""
        self._run([self.set_up], lambda: None)
        if self.set_up.status != 0:
            sys.exit(
                self.set_up.process.output().strip() if self.set_up.status else "The set-up ran out of time."
            )
        self.set_up.adopt()

    def _files(self) -> list[Path]:
        """Those with CUDA tests, and those that cannot be imported. The first run's come first."""
        folder = self.options.tests
        arguments = [*self._selection(ON_HARDWARE, [folder]), "--collect-only"]
        self._run([listing := Tests("listing", self.scratch, arguments, PART_SECONDS)], lambda: None)
        if not listing.listed:
            output = "".join(log.read_text(errors="replace") for log in listing.logs())
            sys.exit(f"pytest could not list the CUDA tests in {folder}:\n{output[-3000:]}")
        files = sorted({folder / test.partition("::")[0] for test in (*listing.listed, *listing.outcomes)})
        ahead = [file for name, _, _ in FIRST_TESTS.values() for file in files if file.name == name]
        return list(dict.fromkeys([*ahead, *files]))

    def _name_of(self, file: Path, files: Sequence[Path]) -> str:
        """The file's own. Namesakes, and the tests of released formats, have their folders in front."""
        path = file.relative_to(self.options.tests).with_suffix("")
        alone = sum(other.name == file.name for other in files) == 1
        return path.name if alone and path.parts[0] != "formats" else ".".join(path.parts)

    @cached_property
    def _parts(self) -> dict[str, Part]:
        self._prepare()
        options, parts = self.options, []
        limits = {"allowed": options.limit or PART_SECONDS, "strict": True}
        for file in (files := self._files()):
            name = self._name_of(file, files)
            parts.append(Tests(name, self.scratch, self._selection(ON_HARDWARE, [file]), **limits))
        parts += [self._sanitized(tool, tool, SANITIZED, **limits) for tool in TOOLS]
        if not options.rehearse:  # the simulator gives no times, and is far too slow for these networks
            from benchmarks.agreement import TOLERANCES  # not sooner, since these need graphc's packages
            from benchmarks.rows import GPU_BATCHES

            parts += [Benchmark(row, p, self.scratch, **limits) for p in TOLERANCES for row in GPU_BATCHES]
        return {part.name: part for part in parts}

    def names(self) -> list[str]:
        return list(self._parts)

    def go(self) -> None:
        report, parts = self.report, [self._parts[name] for name in chosen(self.names(), self.options.parts)]
        report.machine = self.set_up.findings()["machine"]
        report.take_in_earlier_calls()
        report.names, report.parts = self.names(), parts
        self._run([part for part in parts if isinstance(part, Tests)])
        for row in (part for part in parts if isinstance(part, Benchmark)):  # alone, since they are timed
            self._run([row])

    def objection(self) -> str:
        """Empty after a success."""
        verdicts = {part.name: part.result().verdict if part.started else "" for part in self.report.parts}
        if others := [name for name, verdict in verdicts.items() if verdict not in ("passed", "skipped")]:
            return f"{', '.join(others)} did not pass"
        return "" if "passed" in verdicts.values() else "every test was skipped"
