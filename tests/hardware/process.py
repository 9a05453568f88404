"""Child processes that can be stopped at once, with all that they started, and a folder for their files."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def scratch_folder() -> Path:
    """Another process deletes it once this one has ended, in any way. That can take ten seconds."""
    folder = tempfile.mkdtemp(prefix="graphc-gpu-")
    ended, _held_open = os.pipe()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen(
        ["sh", "-c", 'read _; rm -rf "$0"', folder], stdin=ended, start_new_session=True, **quiet
    )
    return Path(folder)


class Process:
    def __init__(self, command: Sequence[str | Path], log: Path, variables: Mapping[str, str] = {}) -> None:
        self.log = log
        with log.open("w") as output:
            self._child = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # should this one be killed
            )

    def status(self) -> int | None:
        """None while it runs."""
        return self._child.poll()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def kill(self) -> None:
        """It does not wait, since a process that is stuck in the GPU's driver may never end."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        for process in Path("/proc").glob("[0-9]*"):  # the benchmark's contenders have groups of their own
            with contextlib.suppress(OSError):
                if os.getsid(int(process.name)) == self._child.pid:
                    os.kill(int(process.name), signal.SIGKILL)
