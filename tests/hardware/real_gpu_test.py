"""The real-GPU command, as far as the simulator can show it."""

import json
import math
import os
import signal
import subprocess
import sys
import tarfile
import textwrap
import time
from pathlib import Path

import pytest

from tests import gpusim, real_gpu
from tests.hardware import schedule
from tests.hardware.benchmark import Benchmark
from tests.hardware.report import ARCHIVE, Report
from tests.hardware.sanitizer import Sanitized

pytestmark = pytest.mark.needs_nvcc

SUITE = {
    "group/test_good.py": """
        @pytest.mark.sanitize
        def test_device():
            import pycuda.autoprimaryctx as ready
            assert ready.device.name().startswith("Simulated")
    """,
    "test_bad.py": """
        def test_wrong():
            os.environ["SPOILT"] = "as a kernel's fault spoils a process"
            raise ValueError("planted failure")
        def test_dies(): os.abort()
        def test_after_them(): assert "SPOILT" not in os.environ
    """,
    "test_broken.py": "import a_package_that_is_missing",
    "test_smoke.py": "def test_it(): assert True",
    "test_demo.py": "def test_training(): assert True",
    "test_tile_core.py": "def test_quick(): assert True",
    "group/test_library_routines.py": """
        def test_cudnn(): pytest.skip("cuDNN is not installed")
        def test_cublas(): assert True
    """,
}
# It ignores every signal that it can, and so does a child in a process group of its own.
HANGS = """
    def test_quick(): assert True
    def test_hangs():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "100"], process_group=0)
        pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")
        time.sleep(100)
"""
TESTS_ONLY = ["smoke", "demo", "tile-core", "cu*"]


def write(suite, name, text):
    start = "import os, pathlib, pytest, signal, subprocess, time, warnings\npytestmark = pytest.mark.cuda\n"
    (suite / name).parent.mkdir(exist_ok=True)
    (suite / name).write_text(start + textwrap.dedent(text))


@pytest.fixture
def suite(tmp_path):
    gpusim.environment()  # built now, and not against a deadline
    (folder := tmp_path / "suite").mkdir()
    for name, text in SUITE.items():
        write(folder, name, text)
    (folder / "test_cpu.py").write_text("def test_cpu(): assert False")
    return folder


def words(suite, *arguments):
    places = ["--tests", suite, "--report", suite.parent / "report"]
    return [sys.executable, real_gpu.__file__, *places, "--jobs=1", *arguments]


def command(suite, *arguments, **variables):
    return subprocess.run(
        words(suite, *arguments), env=os.environ | variables, capture_output=True, text=True
    )


def report_of(suite):
    """Its text, and the logs."""
    folder = suite.parent / "report"
    assert sorted(os.listdir(folder)) == [ARCHIVE, "report.md"]
    with tarfile.open(folder / ARCHIVE) as archive:
        logs = {file.name: archive.extractfile(file).read().decode() for file in archive}
    return (folder / "report.md").read_text(), logs


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def is_gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


# The first run


def test_a_first_run_passes_without_a_library_and_fails_if_a_routine_is_dropped(suite):
    assert command(suite, "--first", "--rehearse", *TESTS_ONLY).returncode == 0
    report, logs = report_of(suite)
    lines = [line.split(" | ")[:2] for line in report.splitlines() if line.startswith("| ")][1:]
    assert [(name[2:], verdict) for name, verdict in lines] == [
        *((name, "passed") for name in ("set-up", "smoke", "demo", "tile-core")),
        *(("cuDNN", "skipped"), ("cuBLAS", "passed")),
    ]
    assert "cuDNN is not installed" in report and "test_quick PASSED" in logs["tile-core.log"]

    write(suite, "test_demo.py", """def test_training(): warnings.warn("graphc's tuner drops cuDNN GEMM")""")
    assert command(suite, "--first", "--rehearse", "smoke", "demo").returncode == 1
    report, _ = report_of(suite)
    assert "**NOT PASSED:** demo failed" in report and "drops cuDNN GEMM" in report


def test_it_keeps_its_deadline_though_a_test_hangs_and_says_what_it_did_not_reach(suite):
    write(suite, "test_demo.py", HANGS.replace("def test_", "def test_training_"))
    began = time.monotonic()
    done = command(suite, "--first", "--rehearse", "--within=20")
    assert time.monotonic() - began < 20 and done.returncode == 0
    report, _ = report_of(suite)
    assert "| demo | unfinished | 1 | 0 | 0 |" in report and "| tile-core | not reached |" in report
    assert "- demo: 1 of its tests: `test_training_hangs` (had run for" in report
    assert "- benchmark.lenet-train.float32: all of it" in report
    assert eventually(lambda: all(map(is_gone, (suite / "pids").read_text().split())), 5)


def test_a_test_that_hangs_past_its_limit_fails_and_the_run_goes_on(suite):
    write(suite, "test_tile_core.py", HANGS)
    assert command(suite, "--first", "--rehearse", "--limit=2", "tile-core", "cuBLAS").returncode == 1
    report, logs = report_of(suite)
    assert "`test_hangs`: it hung, and was stopped after 2 s" in report and "| cuBLAS | passed |" in report
    assert "in test_hangs" in logs["tile-core.log"]


def test_a_set_up_that_hangs_counts_against_the_deadline(suite):
    (nvcc := suite / "nvcc").write_text("#!/bin/sh\nexec sleep 100\n")
    nvcc.chmod(0o700)
    began = time.monotonic()
    done = command(suite, "--first", "--rehearse", "--within=6", PATH=f"{suite}:{os.environ['PATH']}")
    assert time.monotonic() - began < 6 and done.returncode == 1
    report, _ = report_of(suite)
    assert "smoke has not passed" in report and "| set-up | unfinished |" in report


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def test_a_kill_leaves_a_current_report(suite, number):
    write(suite, "test_tile_core.py", HANGS)
    path, variables = suite.parent / "report/report.md", os.environ | {"TMPDIR": str(suite)}
    arguments = words(suite, "--first", "--rehearse", "smoke", "tile-core", "cuBLAS")
    with subprocess.Popen(arguments, env=variables, stdout=subprocess.DEVNULL) as run:
        reached = eventually(lambda: (suite / "pids").exists() and "| unfinished | 1 |" in path.read_text())
        run.send_signal(number)
    worker, child = (suite / "pids").read_text().split()
    assert reached and run.returncode and eventually(lambda: is_gone(worker), 5)
    if number == signal.SIGKILL:  # which leaves no time to look for it
        os.kill(int(child), signal.SIGKILL)
    report, logs = report_of(suite)
    assert "| smoke | passed |" in report and "- cuBLAS: all of it" in report and "smoke.log" in logs
    assert eventually(lambda: not any(suite.glob("graphc-gpu-*")))
    assert ("under way" if number == signal.SIGKILL else "it was interrupted") in report


# The full run


def test_it_refuses_without_a_gpu(suite):
    done = command(suite, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "no real GPU" in done.stderr
    assert not (suite.parent / "report").exists()
    assert command(suite, "--first", CUDA_VISIBLE_DEVICES="").returncode == 1
    assert "no real GPU" in report_of(suite)[0]


def test_parts_run_alone_and_add_up_to_one_report(suite):
    assert command(suite, "--rehearse", "--jobs=4", "test_g*", "memcheck").returncode == 0
    write(suite, "test_tile_core.py", HANGS)
    assert command(suite, "--rehearse", "--limit=12", "--jobs=2", "test_t*", "test_b*").returncode == 1
    report, logs = report_of(suite)
    assert report.startswith("# REHEARSAL")
    assert "| test_good | passed | 1 | 0 | 0 |" in report
    assert "| test_bad | FAILED with status 1 | 1 | 2 | 0 |" in report
    assert "| test_tile_core | OVERRAN the limit of 12 s | 1 | 0 | 0 |" in report
    assert "| test_smoke | not run yet |" in report
    assert "| test_broken | FAILED" in report
    assert "| memcheck | passed | 1 | 0 | 0 |" in report
    assert "planted failure" in report and "`test_dies`: its process died" in report
    assert "without compute-sanitizer" in report
    assert "test_cpu" not in report and "benchmark" not in report
    assert report.index("| test_tile_core |") < report.index("| test_bad |")
    assert logs["test_good.log"].count("session starts") == 1  # one test is not worth four processes


# The parts that need hardware, with mocks


def test_the_benchmark_s_parts_add_up_to_a_table_for_each_precision(tmp_path):
    class MadeUp(Benchmark):
        """torch.compile runs out of time on the LSTM, and the tuner drops a routine of LeNet's."""

        def words(self, path, seconds_left):
            _, row, precision = self.name.split(".")
            times = {"graphc": 0.002, "torch": 0.005, "torch-last": 0.004, "compile": 0.003}
            rest = {"bytes": 2**20, "compile_seconds": 7, "evidence": {}}
            by = {who: {"seconds": seconds, **rest} for who, seconds in times.items()}
            by |= {"compile": {"failure": "over 9 s"}} if row == "lstm" else {}
            by["graphc"]["steps"] = [["1", "Conv2d + relu", "cuDNN GEMM (tuned)", 0.0015]]
            by["graphc"]["warnings"] = ["graphc's tuner drops one"] * (row == "lenet-train")
            by |= {"graphc": {"failure": "over 9 s"}} if row == "ctc-small" else {}
            figures = {"card": "A card", "precisions": {precision: {row: {"batch": 8, "by": by}}}}
            Path(path).write_text(json.dumps(figures))
            return ["true"]

    report = Report(tmp_path / "report", tmp_path, rehearse=False, first=True, began=0)
    pairs = [(row, "tf32") for row in ("vgg-train", "lstm", "lenet-train", "ctc-small")]
    report.parts = [MadeUp(*pair, tmp_path, 60, False) for pair in [*pairs, ("vgg-train", "bfloat16")]]
    report.names = [part.name for part in report.parts]
    schedule.run(report.parts, 1, math.inf, lambda: None)
    report.gather()
    summary, tf32, bfloat16 = report.write("").split("A card. ")
    assert "| benchmark.vgg-train.tf32 | passed |" in summary
    assert "| benchmark.lstm.tf32 | INCOMPLETE: no figure for compile |" in summary
    assert "| benchmark.lenet-train.tf32 | FAILED |" in summary and "tuner drops one" in tf32
    assert "| benchmark.ctc-small.tf32 | unfinished |" in summary
    vgg = "| VGG-A, SGD step | 8 | 2.00 | 5.00 | 4.00 |  | 3.00 | 2.00 | 1.50 | 1 | 1 | 7.0 | yes |"
    assert vgg in tf32 and "| over 9 s | 2.00 |  |" in tf32
    assert vgg in bfloat16 and "LSTM, 50" not in bfloat16
    assert "| 1 | 1.50 | Conv2d + relu | cuDNN GEMM (tuned) |" in tf32


@pytest.mark.parametrize(
    ("last_words", "verdict"),
    [
        (None, "NOT RUN: compute-sanitizer is not installed"),
        ("Error: Device not supported", "NOT RUN: compute-sanitizer does not support this device"),
        ("ERROR SUMMARY: 0 errors", "passed"),
        (
            "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)",
            "FAILED: compute-sanitizer has findings",
        ),
        ("Invalid __global__ write of size 4 bytes", "FAILED: compute-sanitizer has findings"),
        ("Error: could not attach", "FAILED: compute-sanitizer gave no summary"),
    ],
)
def test_the_sanitizer_s_word_decides(suite, last_words, verdict):
    (tool := suite / "sanitizer").write_text(f'#!/bin/sh\nshift 5; "$@"; echo "========= {last_words}"\n')
    tool.chmod(0o700)
    part = Sanitized(
        "memcheck", suite, [suite / "test_smoke.py"], program=last_words and tool, tool="memcheck"
    )
    schedule.run([part], 1, math.inf, lambda: None)
    assert part.result().verdict == verdict
