"""A part that runs tests, in as many processes as it has a use for. worker.py is their side of it."""

import json
import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.hardware.process import Process
from tests.hardware.schedule import Part, Result

_TESTS_PER_PROCESS = 3  # fewer are not worth the start of another
_NO_TESTS = 5  # pytest's status when it selected nothing
# graphc goes on after these, so a test would pass. Python hands the filters on to the tests' children.
_FATAL_WARNINGS = "error:graphc's tuner drops,error:graphc cannot record"


@dataclass
class Worker:
    process: Process
    events: Path
    events_read: int = 0
    test: str = ""  # the one that it is running
    since: float = 0
    passed: int = 0


class Tests(Part):
    """`arguments` select the tests. One that takes over `patience` seconds is taken to hang, and fails."""

    __test__ = False

    def __init__(
        self,
        name: str,
        scratch: Path,
        arguments: Sequence[str | Path],
        allowed: float = math.inf,
        strict: bool = False,
        patience: float = math.inf,
        note: str = "",
    ) -> None:
        super().__init__(name, scratch, allowed, strict)
        self._arguments, self._patience, self._note = arguments, patience, note
        self.listed: list[str] | None = None
        self.outcomes: dict[str, dict] = {}  # by test, or by file if that could not be imported
        self._workers: list[Worker] = []
        self._interrupted: dict[str, float] = {}  # tests, with the seconds that they had run
        self._status = 0  # the first that was not 0
        self._closed = False  # whether another process would find nothing to do, or could not start

    def command(self) -> list[str | Path]:
        options = ["-p", "no:cacheprovider", "-p", "tests.hardware.worker", "--color=no", "-v"]
        if self._patience < math.inf:  # so that the log shows where it hung
            options += ["-o", f"faulthandler_timeout={0.9 * self._patience}"]
        return [sys.executable, "-m", "pytest", *options, *self._arguments]

    def _waiting(self) -> list[str]:
        return [test for test in self.listed or () if test not in self.outcomes]

    def wants_process(self) -> bool:
        if self._closed or self.listed is None:
            return not (self._closed or self._workers)
        return len(self._waiting()) > _TESTS_PER_PROCESS * len(self._workers)

    def start_process(self, seconds_left: float) -> None:
        stem = self.folder / f"{len(self.logs()):03}"
        (events := stem.with_suffix(".events")).touch()
        variables = {"GRAPHC_TESTS_EVENTS": str(events), "PYTHONWARNINGS": _FATAL_WARNINGS}
        variables["CI"] = ""  # which would make a failure of each optional package that is missing
        self._workers.append(Worker(Process(self.command(), stem.with_suffix(".log"), variables), events))

    def poll(self) -> int:
        for worker in list(self._workers):
            status = worker.process.status()
            self._read(worker)
            if status is not None:
                self._retire(worker)
                self.ended(worker, status)
            elif worker.test and time.monotonic() - worker.since > self._patience:
                self._retire(worker)
                self._fail(worker.test, f"it hung, and was stopped after {self._patience:g} s")
        return len(self._workers)

    def _read(self, worker: Worker) -> None:
        for line in worker.events.read_text().split("\n")[worker.events_read : -1]:
            worker.events_read += 1
            match event := json.loads(line):
                case {"kind": "listed"}:
                    self.listed = event["tests"]
                case {"kind": "started"}:
                    worker.test, worker.since = event["test"], time.monotonic()
                case {"kind": "outcome"}:
                    self.outcomes[event["test"]], worker.test = event, ""
                    worker.passed += event["outcome"] == "passed"
                case {"kind": "exhausted"}:
                    self._closed = True

    def _retire(self, worker: Worker) -> None:
        worker.process.kill()
        self._workers.remove(worker)

    def _fail(self, test: str, message: str) -> None:
        self.outcomes[test] = {"outcome": "failed", "message": message, "routines": []}

    def ended(self, worker: Worker, status: int) -> None:
        if status != _NO_TESTS:
            self._status = self._status or status
        if worker.test:
            self._fail(worker.test, f"its process died with status {status}")
        elif not worker.since:  # it ran no test, and nor would the next
            self._closed = True

    def stop(self) -> None:
        """The tests that were under way can be claimed again."""
        if not self.poll():
            return
        for worker in list(self._workers):
            self._retire(worker)
            if worker.test:
                self._interrupted[worker.test] = time.monotonic() - worker.since
        for claim in self.folder.glob("*.claim"):
            if claim.read_text() not in self.outcomes:
                claim.unlink()
        self._closed = False

    def result(self) -> Result:
        outcomes, waiting = self.outcomes.values(), self._waiting()
        counts = Counter(outcome["outcome"] for outcome in outcomes)
        skips = Counter(outcome["message"] for outcome in outcomes if outcome["outcome"] == "skipped")
        routines = Counter(name for outcome in outcomes for name in outcome["routines"])
        failures = {test: x["message"] for test, x in self.outcomes.items() if x["outcome"] == "failed"}
        details = [f"`{_short(test)}`: {message[:400]}" for test, message in failures.items()]
        details += [f"{count} skipped: {reason}" for reason, count in skips.items()]
        details += [f"Problems checked: {count}, with {name}" for name, count in sorted(routines.items())]
        details += [self._note] if self._note else []
        under_way = self._interrupted | {w.test: time.monotonic() - w.since for w in self._workers}
        missed = [
            f"`{_short(test)}`" + (f" (had run for {under_way[test]:.0f} s)" if test in under_way else "")
            for test in waiting
        ]
        if self._status or failures:
            verdict = f"FAILED with status {self._status}" if self._status else "FAILED"
        elif waiting or (self.listed is None and not self._closed):
            verdict = self.overran or "unfinished"
        elif counts["passed"]:
            verdict = "passed"
        else:
            verdict = "skipped" if skips else "FAILED: no test ran"
        return Result(verdict, round(self.seconds), dict(counts), details, missed)


def _short(test: str) -> str:
    return test.partition("::")[2] or test
