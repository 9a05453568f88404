"""A pytest plugin, with which several processes share out one part's tests.

Each takes the next test that no other has claimed, and logs its events at once, so that a kill loses nothing.
It leaves after a failure, since a kernel's fault would fail all its later tests too.
"""

import hashlib
import json
import os
from pathlib import Path

import pytest

VARIABLE = "GRAPHC_TESTS_EVENTS"  # the file for this process's events; the claims lie beside it


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Worker(Path(os.environ.pop(VARIABLE))))


class Worker:
    def __init__(self, events: Path) -> None:
        self._events = events
        self._reports: list[pytest.TestReport] = []

    def _claim(self, test: str) -> None:
        with self._events.with_name(f"{hashlib.sha256(test.encode()).hexdigest()}.claim").open("x") as file:
            file.write(test)

    def _tell(self, kind: str, **fields: object) -> None:
        with self._events.open("a") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")

    def _tell_outcome(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            lines = report.longreprtext.strip().splitlines()
            message = next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])
        else:
            message = (
                report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else ""
            )
        routines = [value for name, value in getattr(report, "user_properties", ()) if name == "routine"]
        self._tell("outcome", test=report.nodeid, outcome=report.outcome, message=message, routines=routines)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._tell_outcome(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # The usual sample first, so that a part which is cut short has been broad.
        items = sorted(session.items, key=lambda item: bool(item.get_closest_marker("sweep")))
        self._tell("listed", tests=[item.nodeid for item in items])
        for item in [] if session.config.option.collectonly else items:
            try:
                self._claim(item.nodeid)
            except FileExistsError:
                continue
            self._tell("started", test=item.nodeid)
            self._reports.clear()
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            worst = min(reversed(self._reports), key=lambda report: (not report.failed, report.passed))
            self._tell_outcome(worst)
            if worst.failed:
                return True
        self._tell("exhausted")
        return True
