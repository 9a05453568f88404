"""A part that is one command, which leaves its findings in a JSON file."""

import json
from abc import abstractmethod
from typing import Any

from tests.hardware.process import Process
from tests.hardware.schedule import Part


class Command(Part):
    process: Process | None = None
    status: int | None = None  # None until it has ended by itself
    _stopped = False

    @abstractmethod
    def words(self, path: str, seconds_left: float) -> list[str]: ...

    def findings(self) -> Any:
        try:
            return json.loads((self.folder / "findings.json").read_text())
        except (FileNotFoundError, ValueError):  # it has none yet, or is writing them
            return {}

    def wants_process(self) -> bool:
        return not self.process

    def start_process(self, seconds_left: float) -> None:
        words = self.words(str(self.folder / "findings.json"), seconds_left)
        self.process = Process(words, self.folder / "output.log")

    def poll(self) -> int:
        if self.process and not self._stopped:
            self.status = self.process.status()
            return int(self.status is None)
        return 0

    def stop(self) -> None:
        if self.process and not self._stopped:
            self.poll()
            self.process.kill()
            self._stopped = True
