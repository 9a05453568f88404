"""The on-disk cache, seen from whole processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import graphc
from graphc.toolchain.c_compiler import find_compiler, load_library
from graphc.toolchain.cuda_compiler import compile_image, find_nvcc
from tests.support import run_python

# Prints a result, how many programs it started, and which slow imports it made.
SCRIPT = """
import sys
started = []
sys.addaudithook(lambda event, args: started.append(args[1]) if event == "subprocess.Popen" else None)
import graphc, graphc.tensor as T
x = T.dmatrix()
total = graphc.function([x], x.dot(x).sum())([[1, 2], [3, 4]])
print(total, len(started), [name for name in ("sympy", "networkx") if name in sys.modules])
"""


def run(device, folder):
    total, started, imports = run_python(
        "-c", SCRIPT, flags=f"device={device},cache_dir={folder}"
    ).stdout.split()
    assert (total, imports) == ("54.0", "[]")
    return int(started)


def test_a_warm_start_runs_no_compiler_and_a_damaged_entry_is_rebuilt(native, tmp_path):
    folder = tmp_path / "a folder with spaces"
    assert run(native, folder) > 0
    assert run(native, folder) == 0
    assert folder.stat().st_mode & 0o077 == 0
    for damage in (lambda data: data[: len(data) // 2], lambda data: data[:900] + b"?" * 99 + data[999:]):
        for path in folder.iterdir():
            path.write_bytes(damage(path.read_bytes()))
        assert run(native, folder) > 0
    assert run(native, folder) == 0


@pytest.mark.parametrize("count", [4, pytest.param(8, marks=pytest.mark.sweep)])
def test_several_processes_fill_one_empty_cache(tmp_path, count):
    with ThreadPoolExecutor(count) as pool:
        assert any(list(pool.map(run, ["cpu"] * count, [tmp_path] * count)))
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [
        ".program",
        ".so",
        ".so",
    ]  # one is the runtime


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    done = run_python("-c", SCRIPT, flags=f"device=cpu,cache_dir={tmp_path / 'file' / 'cache'}")
    assert done.stdout.startswith("54.0") and "cannot write to its cache" in done.stderr


def test_another_compiler_gets_its_own_entry(cache_dir, tmp_path):
    wrapper = tmp_path / "cc"
    for version in ("", "# upgraded"):
        wrapper.write_text(f'#!/bin/sh\n{version}\nexec {find_compiler()[0]} "$@"\n')
        wrapper.chmod(0o755)
        assert load_library([str(wrapper)], "int answer(void) { return 42; }").answer() == 42
    assert len(list(cache_dir.iterdir())) == 2


def test_a_failed_compilation_keeps_the_source_and_the_message(native, cache_dir):
    with pytest.raises(graphc.CompileError, match="nonsense") as caught:
        if native == "cpu":
            load_library(find_compiler(), "nonsense x;")
        elif native == "cuda":
            compile_image(find_nvcc(), "nonsense x;", "sm_90")
        else:
            from graphc.runtime.opencl import launcher, queue

            launcher.compiled(queue.own_queue(0), "nonsense x;")
    (kept,) = cache_dir.iterdir()
    assert kept.read_text() == "nonsense x;" and str(kept) in str(caught.value)
