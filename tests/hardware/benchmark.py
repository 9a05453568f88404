"""A part that runs one row of the benchmark at one precision."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tests.hardware.command import Command
from tests.hardware.schedule import Result

_MARGIN_SECONDS = 5  # for the command to start, and to write its results


class Benchmark(Command):
    def __init__(
        self,
        row: str,
        precision: str,
        scratch: Path,
        allowed: float,
        strict: bool,
        options: Sequence[str] = (),
    ) -> None:
        super().__init__(self.name_of(row, precision), scratch, allowed, strict)
        self._arguments = [row, f"--precision={precision}", *options]

    @staticmethod
    def name_of(row: str, precision: str) -> str:
        return f"benchmark.{row}.{precision}"

    def words(self, path: str, seconds_left: float) -> list[str]:
        within = f"--within={seconds_left - _MARGIN_SECONDS:.0f}"
        return [
            sys.executable,
            "-m",
            "benchmarks",
            "--device=cuda",
            within,
            *self._arguments,
            f"--json={path}",
        ]

    def result(self) -> Result:
        from benchmarks.report import faults  # not before the set-up, since it needs graphc's packages

        figures = self.findings()
        rows = [row for table in figures.get("precisions", {}).values() for row in table.values()]
        gaps = {who: by["failure"] for row in rows for who, by in row["by"].items() if "failure" in by}
        found = [fault for row in rows for fault in faults(row)]
        late = gaps.get("graphc", "").startswith("over") and len(found) == 1
        if late and not self.strict:
            verdict = "unfinished"
        elif found or self.status:
            verdict = f"FAILED with status {self.status}" if self.status else "FAILED"
        elif self.status is None:
            verdict = self.overran or "unfinished"
        else:
            verdict = f"INCOMPLETE: no figure for {', '.join(gaps)}" if gaps else "passed"
        return Result(verdict, round(self.seconds), figures=figures)
