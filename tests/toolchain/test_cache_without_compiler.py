"""A machine with no compiler runs what is in its cache, and does without the rest."""

import shutil

import pytest

from graphc.toolchain.c_compiler import find_compiler, load_library
from graphc.toolchain.failures import NotCached
from tests.support import run_python

# Calls with the lengths in its arguments, and prints where each ran. The branch is a region of its own.
SCRIPT = """
import sys, numpy as np, graphc, graphc.tensor as T
from graphc.ifelse import ifelse
x, flag, calls = T.dvector(), T.bscalar(), graphc.shared(0)
f = graphc.function([x, flag], ifelse(flag, T.tanh(x), x), updates={calls: calls + 1})
for n in map(int, sys.argv[1:]):
    np.testing.assert_allclose(f(np.arange(n), 1), np.tanh(np.arange(n)))
    print(f.device)
assert calls.get_value() == len(sys.argv) - 1
"""
WARNING = "no C compiler was found"


@pytest.mark.parametrize("missing", [{"PATH": "/nonexistent", "CC": ""}, {"CC": "no-such-compiler"}])
def test_cached_code_runs_and_the_rest_falls_back_on_numpy(tmp_path, missing):
    def run(*lengths, environment=missing):
        done = run_python(
            "-c", SCRIPT, *lengths, flags=f"device=cpu,cache_dir={tmp_path}", environment=environment
        )
        return done.stdout.split(), done.stderr.count(WARNING)

    assert run(3, environment={"CC": ""}) == (["cpu"], 0)
    assert run(3) == (["cpu"], 0)
    assert run(3, 4, 3, 5) == (["cpu", "numpy", "cpu", "numpy"], 1)
    assert run(3, 4, environment={"CC": ""}) == (["cpu", "cpu"], 0)
    assert run(7, 8, 9) == (["numpy", "cpu", "cpu"], 1)  # from the second on, the length is an argument


@pytest.fixture
def compilers(tmp_path, monkeypatch):
    """Two, which make different code of one source."""
    paths, real = [tmp_path / "one", tmp_path / "two"], find_compiler()[0]
    for number, path in enumerate(paths, 1):
        path.write_text(f'#!/bin/sh\nexec {real} -DNUMBER={number} "$@"\n')
        path.chmod(0o755)
    monkeypatch.delenv("CC", raising=False)
    return [[str(path)] for path in paths]


def number(compiler):
    return load_library(compiler, "int f(void) { return NUMBER; }").f()


def test_an_installed_compiler_takes_only_its_own_code_and_none_takes_the_latest(cache_dir, compilers):
    assert [number(compiler) for compiler in compilers] == [1, 2]
    older, newer = sorted(cache_dir.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert number(None) == 2
    newer.write_bytes(newer.read_bytes()[:-1])
    assert number(None) == 1
    older.chmod(0o666)
    with pytest.warns(UserWarning, match="does not trust"), pytest.raises(NotCached):
        number(None)
    shutil.rmtree(cache_dir)
    with pytest.raises(NotCached):
        number(None)


def test_code_that_was_built_with_other_options_is_not_taken(cache_dir, compilers, monkeypatch):
    assert number([*compilers[0], "-fno-signed-zeros"]) == 1
    with pytest.raises(NotCached):
        number(None)
    monkeypatch.setenv("CC", "gone -fno-signed-zeros")
    assert number(None) == 1


ON_A_GPU = """
import sys, numpy as np, graphc, graphc.tensor as T
from graphc.runtime.cuda import gpu
if sys.argv[1] == "without":
    gpu.find_nvcc = lambda: None
x = T.dvector()
f = graphc.function([x], x * 2)
print(f(np.ones(int(sys.argv[2]))).sum(), f.device)
"""


@pytest.mark.cuda
def test_cached_cuda_runs_without_nvcc(tmp_path):
    def run(nvcc, length, device="cuda"):
        flags = f"device={device},cache_dir={tmp_path}"
        done = run_python("-c", ON_A_GPU, nvcc, length, flags=flags, check=False)
        return done.stdout.strip() or done.stderr

    assert "DeviceError: CUDA is not available: nvcc is not on PATH" in run("without", 3)
    assert run("with", 3) == run("without", 3) == "6.0 cuda:0"
    assert "NVIDIA's wheels, and the cache does not have this code" in run("without", 4)
    assert run("without", 4, "auto") == "8.0 cpu"
