"""A part that runs tests under one of compute-sanitizer's tools."""

import re
from pathlib import Path
from typing import Any

from tests.hardware.pytest_part import Tests, Worker
from tests.hardware.schedule import Result

TOOLS = ("memcheck", "racecheck")
_FOUND_ERRORS = 86  # an exit status that pytest never has
_SUMMARY = re.compile(r"^=+ (\w+ SUMMARY: (\d+).*)", re.MULTILINE)
# These are printed as they are found, so a process that was stopped before its summary has them too.
_FINDING = re.compile(r"^=+ (Invalid .*|.*Race reported .*)", re.MULTILINE)
_REFUSAL = re.compile(r"^=+ .*Device not supported", re.MULTILINE)


class Sanitized(Tests):
    """`program` is None if there is no compute-sanitizer."""

    def __init__(self, *arguments: Any, program: str | None, tool: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._program, self._tool = program, tool
        self._obstacle = "" if program else "compute-sanitizer is not installed"
        self._findings: dict[str, None] = {}
        self._mute = False

    def command(self) -> list[str | Path]:
        # A failed driver call is no finding: some tests provoke one, and the rest raise it themselves.
        flags = ["--target-processes=all", "--report-api-errors=no", "--launch-timeout=0"]
        flags += [f"--error-exitcode={_FOUND_ERRORS}"]
        return [self._program, f"--tool={self._tool}", *flags, *super().command()]

    def wants_process(self) -> bool:
        return not self._obstacle and super().wants_process()

    def ended(self, worker: Worker, status: int) -> None:
        output = worker.process.output()
        summaries = _SUMMARY.findall(output)
        if _REFUSAL.search(output):
            self._obstacle = "compute-sanitizer does not support this device"
        self._findings |= dict.fromkeys(line for line, count in summaries if int(count))
        if status == _FOUND_ERRORS:
            self._findings[f"It ended with status {status}."] = None
        self._mute |= bool(worker.passed and not summaries)
        # The tool objects to a process that made no CUDA call, as one whose tests were all taken does.
        idle = worker.events_read and not (worker.test or worker.passed)
        super().ended(worker, 0 if idle else status)

    def result(self) -> Result:
        if self._obstacle:
            return Result(f"NOT RUN: {self._obstacle}", round(self.seconds))
        result = super().result()
        for log in self.logs():
            self._findings |= dict.fromkeys(_FINDING.findall(log.read_text(errors="replace")))
        if self._findings:
            result.verdict = "FAILED: compute-sanitizer has findings"
        elif self._mute:
            result.verdict = "FAILED: compute-sanitizer gave no summary"
        result.details = [*list(self._findings)[:10], *result.details]
        return result
