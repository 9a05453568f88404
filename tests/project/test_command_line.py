"""`graphc doctor`, `graphc build-pycuda`, `graphc cache`, finding nvcc, and the progress line."""

import os
import pty
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

import graphc
import graphc.tensor as T
from graphc import cli
from graphc.backends.cuda.libraries.cudnn_api import CUDNN
from graphc.toolchain import cuda_compiler, pycuda_build
from tests.support import ROOT, run_python


def doctor(**options):
    done = run_python("-m", "graphc", "doctor", check=False, **options)
    found = re.findall(r"^(\S+) +(.{16})(.*(?:\n .*)*)", done.stdout.replace("\r", ""), re.MULTILINE)
    return done.returncode, {subject.strip(): (status, text) for status, subject, text in found}


@pytest.mark.cuda
def test_the_doctor_finds_everything_and_runs_on_both_devices():
    status, found = doctor()
    subjects = [
        "C compiler",
        "vectors",
        "nvcc",
        "PyCUDA",
        "driver",
        "GPU",
        *["cuDNN"] * bool(CUDNN.library),  # which is optional
        "run on cpu",
        "run on cuda",
    ]
    assert status == 0 and [found[subject][0] for subject in subjects] == ["ok"] * len(subjects)


def test_the_doctor_says_how_to_get_what_is_missing(tmp_path):
    (tmp_path / "pycuda.py").write_text("raise ImportError")
    status, found = doctor(environment={"PATH": "", "CC": "", "PYTHONPATH": str(tmp_path)})
    assert status == 0 and not any(subject.startswith("run") for subject in found)
    assert "fix: sudo apt-get install" in found["C compiler"][1]
    assert "-m graphc build-pycuda" in found["PyCUDA"][1]
    assert all("fix: " in text for state, text in found.values() if state == "missing")


@pytest.mark.simulated
def test_the_doctors_way_to_nvcc_is_the_readmes_for_that_driver(monkeypatch):
    def advice(driver_version):
        monkeypatch.setenv("GPUSIM_DRIVER_VERSION", driver_version)
        return cli.doctor._nvcc().fix.split(", ")[0]

    monkeypatch.setattr(cli.doctor, "find_nvcc", lambda: None)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (wheels,) = project["optional-dependencies"]["nvcc"]
    assert shlex.split(advice("13000"))[1:] == ["-m", "pip", "install", wheels.split(";")[0]]
    assert advice("12080") in (ROOT / "README.md").read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    ("nvcc", "complaint"),
    [
        (None, r"nvcc is not on PATH.*pip install 'cuda-toolkit"),
        ("echo unsupported GNU version >&2; exit 1", "nvcc fails: unsupported GNU version"),
        ("""echo "INCLUDES=\\"-I${0%/*}\\"" >&2""", "pip install .*CUDA_INC_DIR.* ended with status 1"),
    ],
)
def test_a_build_of_pycuda_that_fails_says_why(nvcc, complaint, tmp_path, monkeypatch):
    for name, script in {
        "nvcc": nvcc,
        "g++": "",
        "pip": "exit 1",
        "cuda.h": "",
        "cudaProfiler.h": "",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(pycuda_build, "_PIP", ("pip", "install"))
    monkeypatch.setattr(pycuda_build, "find_nvcc", lambda: nvcc and str(tmp_path / "nvcc"))
    with pytest.raises(SystemExit, match=f"^graphc build-pycuda: .*{complaint}"):
        cli.main(["build-pycuda"])


def test_the_doctor_fails_if_the_compiler_does(tmp_path):
    (broken := tmp_path / "cc").write_text(
        '#!/bin/sh\n[ "$1" = --version ] || { echo no linker >&2; exit 1; }\n'
    )
    broken.chmod(0o755)
    status, found = doctor(environment={"CC": str(broken)})
    assert status == 1 and found["run on cpu"][0] == "FAILED" and "no linker" in found["run on cpu"][1]


def test_the_cache_is_counted_and_cleared_and_other_files_stay(cache_dir, capsys):
    def said(task):
        cli.main(["cache", task])
        return capsys.readouterr().out

    assert said("info") == f"{cache_dir}: 0 files, 0.0 MiB\n" and "Removed 0 files" in said("clear")
    x = T.dvector()
    f = graphc.function([x], x * 3, device="cpu")
    f([1])
    own = len(list(cache_dir.iterdir()))
    (cache_dir / "thesis.so").write_text("mine")
    assert re.search(
        rf"(?s)\b{own - 1} CPU modules.*\b1 programs", said("info")
    ) and f"Removed {own} file" in said("clear")
    assert [path.name for path in cache_dir.iterdir()] == ["thesis.so"] and list(f([1, 2])) == [3, 6]


def test_nvcc_is_found_on_the_path_then_under_cuda_home_then_in_a_wheel(tmp_path, monkeypatch):
    places = [tmp_path / folder / "nvcc" for folder in ("path", "home/bin", "site/nvidia/cu13/bin")]
    for place in places:
        place.parent.mkdir(parents=True)
        place.touch(0o755)
    (record := tmp_path / "site/nvidia_cuda_nvcc-13.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: nvidia-cuda-nvcc\nVersion: 13.0\n")
    (record / "RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setattr(cuda_compiler, "USUAL_HOME", str(tmp_path))
    for place in places:
        assert cuda_compiler.find_nvcc() == str(place)
        place.unlink()
    assert cuda_compiler.find_nvcc() is None


def test_a_slow_compile_shows_progress_on_a_terminal_only(tmp_path):
    (slow := tmp_path / "cc").write_text('#!/bin/sh\nsleep 0.5\nexec cc "$@"\n')
    slow.chmod(0o755)
    script = "import graphc.activity, graphc.tensor as T\ngraphc.activity.PATIENCE = 0.01\n"
    script += "x = T.dscalar()\n(-x).eval({x: 1})"
    piped = run_python(
        "-c", script, flags=f"device=cpu,cache_dir={tmp_path / 'a'}", environment={"CC": str(slow)}
    )
    assert piped.stderr == ""
    ours, theirs = pty.openpty()
    settings = {"CC": str(slow), "TERM": "xterm", "GRAPHC_FLAGS": f"device=cpu,cache_dir={tmp_path / 'b'}"}
    subprocess.run(
        [sys.executable, "-c", script], stderr=theirs, env=os.environ | settings, cwd=ROOT, check=True
    )
    os.write(theirs, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"\rgraphc: compiling 1 kernel for cpu, " in shown and shown.endswith(b"\r\x1b[Kend")
