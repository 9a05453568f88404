"""report.md, and one archive with the logs and the results. Each is whole and current at every moment."""

import dataclasses
import io
import json
import tarfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tests.hardware.schedule import Part, Result

ARCHIVE = "logs.tar.gz"
_RESULTS = "results.json"
_LOG_BYTES = 2**19  # kept of each end of a part's output
_LISTED = 25  # lines of one part in report.md
_LOOK_SECONDS, _REFRESH_SECONDS = 0.5, 5


class Report:
    """`names` are its lines. Those of `parts` are filled in as they run."""

    def __init__(self, folder: Path, scratch: Path, rehearse: bool, first: bool, began: float) -> None:
        self._folder, self._scratch, self._began = folder, scratch, began
        self._title = (
            "REHEARSAL on the simulator: no GPU was used" if rehearse else "CUDA tests on a real GPU"
        )
        self._first = first
        self.machine: dict[str, str] = {}
        self.names: list[str] = []
        self.parts: list[Part] = []
        self.results: dict[str, Result] = {}
        self._logs: dict[str, bytes] = {}
        self._looked = self._written = 0.0
        self._progress: object = None
        self._announced: set[str] = set()

    def take_in_earlier_calls(self) -> None:
        """Their parts stay in the report, if the machine and the revision are the same."""
        try:
            with tarfile.open(self._folder / ARCHIVE) as archive:
                files = {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}
            saved = json.loads(files.pop(_RESULTS))
        except (OSError, EOFError, tarfile.TarError, KeyError, ValueError):
            return
        if saved["machine"] == self.machine:
            self.results |= {name: Result(**result) for name, result in saved["results"].items()}
            self._logs |= files

    def update(self) -> None:
        """Write it if a test or a part has ended, or else every few seconds."""
        if (now := time.monotonic()) - self._looked >= _LOOK_SECONDS:
            self._looked = now
            self.gather()
            progress = [(name, result.verdict, result.counts) for name, result in self.results.items()]
            if progress != self._progress or now - self._written >= _REFRESH_SECONDS:
                self._progress = progress
                self.write("This was written while the run was under way.")

    def gather(self) -> None:
        for part in self.parts:
            result = part.result() if part.started or not part.wants_process() else None
            if result and result.verdict != "unfinished" and part.name not in self._announced:
                self._announced.add(part.name)
                print(f"{part.name}: {result.verdict} ({result.seconds} s)", flush=True)
            self.results |= {part.name: result} if result else {}

    def write(self, standing: str) -> str:
        self._written = time.monotonic()
        text = "\n".join(self._lines(standing)) + "\n"
        self._replace(ARCHIVE, self._archive())
        self._replace("report.md", text.encode())
        return text

    def _replace(self, name: str, content: bytes) -> None:
        """The draft lies elsewhere, unless it cannot be moved in from there."""
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            (draft := self._scratch / name).write_bytes(content)
            draft.replace(self._folder / name)
        except OSError:
            (draft := self._folder / f"{name}.draft").write_bytes(content)
            draft.replace(self._folder / name)

    def _archive(self) -> bytes:
        for part in self.parts:
            if output := b"".join(log.read_bytes() for log in part.logs()):
                if len(output) > 2 * _LOG_BYTES:
                    output = output[:_LOG_BYTES] + b"\n[...]\n" + output[-_LOG_BYTES:]
                self._logs[f"{part.name}.log"] = output
        results = {name: dataclasses.asdict(result) for name, result in self.results.items()}
        files = {_RESULTS: json.dumps({"machine": self.machine, "results": results}).encode(), **self._logs}
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(content), time.time()
                archive.addfile(member, io.BytesIO(content))
        return packed.getvalue()

    def _lines(self, standing: str) -> list[str]:
        results = {name: self.results[name] for name in self.names if name in self.results}
        seconds = time.monotonic() - self._began
        lines = [f"# {self._title}", "", f"After {seconds:.0f} s. {standing}", ""]
        lines += [*(f"- {key}: {value}" for key, value in self.machine.items()), ""]
        lines += ["| Part | Result | Passed | Failed | Skipped | Seconds |", "|---|---|---|---|---|---|"]
        for name in self.names:
            if result := results.get(name):
                counts = " | ".join(str(result.counts.get(key, 0)) for key in ("passed", "failed", "skipped"))
                lines.append(f"| {name} | {result.verdict} | {counts} | {result.seconds} |")
            else:
                lines.append(f"| {name} | {'not reached' if self._first else 'not run yet'} | | | | |")
        for name, result in results.items():
            lines += _section(name, result.details)
        missed = []
        for name in self.names:
            if not (result := results.get(name)):
                missed += [f"{name}: all of it"] * self._first
            elif result.missed:
                shown = ", ".join(result.missed[:5]) + ", ..." * (len(result.missed) > 5)
                missed.append(f"{name}: {len(result.missed)} of its tests: {shown}")
            elif result.verdict == "unfinished":
                missed.append(f"{name}: its end")
        lines += ["", "## Not reached", "", *(f"- {line}" for line in missed)] if missed else []
        return lines + _benchmark_section([result.figures for result in results.values() if result.figures])


def _section(title: str, details: Sequence[str]) -> list[str]:
    rest = [f"- The rest are in {ARCHIVE}."] if len(details) > _LISTED else []
    return ["", f"## {title}", "", *(f"- {detail}" for detail in details[:_LISTED]), *rest] if details else []


def _benchmark_section(parts: Sequence[dict]) -> list[str]:
    """The parts' rows, gathered into a table for each precision."""
    if not parts:
        return []
    from benchmarks.report import gpu_markdown  # not before the set-up, since it needs graphc's packages

    tables = defaultdict(dict)
    for figures in parts:
        for precision, rows in figures["precisions"].items():
            tables[precision] |= rows
    return ["", "## Benchmark", "", gpu_markdown({"card": parts[0]["card"], "precisions": tables})]
