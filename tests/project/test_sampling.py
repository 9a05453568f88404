"""What tests/conftest.py makes of a suite: the sample of its cases, and the packages that it lacks."""

import re

import pytest

from tests.support import ROOT, run_python

SUITE = """
import pytest

@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layer", ["dense", "pool", "lstm", "gru"])
def test_named(device, layer, dtype): ...

@pytest.mark.parametrize("case", [*(f"a::{n}" for n in range(13)), "b::0", "b::1"])
def test_files(native, case): ...

@pytest.mark.parametrize("op", [min, max])
@pytest.mark.parametrize("size", [1, 2])
def test_functions(native, op, size): ...

@pytest.mark.parametrize("size", [pytest.param(0, marks=pytest.mark.sweep), *range(1, 8)])
def test_sizes(native, size): ...
"""


def pytest_on(path, *options, **environment):
    settings = ["-c", ROOT / "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider", "-q"]
    return run_python("-m", "pytest", *settings, *options, path, environment=environment, check=False).stdout


def test_the_sample_has_every_family_and_the_sweep_has_the_rest(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    sample, sweep = (
        set(re.findall(r"::test_(.*)", pytest_on(tmp_path, "--collect-only", "-m", marks)))
        for marks in ("not sweep", "sweep")
    )
    assert {case for case in sample if "cuda" in case} == {
        *(f"named[cuda-{layer}-float32]" for layer in ("dense", "pool", "lstm", "gru")),
        *(f"files[cuda-{case}]" for case in ("a::0", "a::12", "b::0")),
        *(f"functions[cuda-1-{op}]" for op in ("min", "max")),
        "sizes[cuda-1]",
    }
    assert {case for case in sample if "cpu" in case} == {
        *(f"named[cpu-{layer}-float32]" for layer in ("dense", "pool", "lstm", "gru")),
        *(f"files[cpu-{case}]" for case in ("a::0", "a::3", "a::6", "a::9", "a::12", "b::0")),
        *(f"functions[cpu-{size}-{op}]" for size in (1, 2) for op in ("min", "max")),
        *(f"sizes[cpu-{size}]" for size in (1, 4, 7)),
    }
    assert len(sample) + len(sweep) == len(sample | sweep) == 4 * 8 + 3 * (15 + 4 + 8)
    assert not any("numpy" in case for case in sweep)


@pytest.mark.parametrize(("ci", "outcome"), [("", "1 failed, 2 skipped"), ("true", "2 failed, 1 error")])
def test_a_lacking_package_skips_its_tests_except_in_ci(tmp_path, ci, outcome):
    hide = "import sys; sys.modules['torch'] = None\n"
    (tmp_path / "test_top.py").write_text(f"{hide}import torch\ndef test_it(): ...")
    (tmp_path / "test_inner.py").write_text("def test_it(): import torch\ndef test_typo(): import troch")
    assert outcome in pytest_on(tmp_path, "--continue-on-collection-errors", CI=ci)
