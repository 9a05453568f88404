"""What several test files need. A compilation costs a second or so, so each checks many outputs at once."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import graphc
import graphc.tensor as T
from tests.optional import PACKAGES, lacking, require

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


def assert_matches(got, expected, label="", tolerance=None):
    """Equal shapes and integers; floats within their dtype's tolerance, with NaNs in the same places."""
    expected = np.asarray(expected)
    assert isinstance(got, np.ndarray) and got.shape == expected.shape, (
        f"{label}: {got.shape} {expected.shape}"
    )
    if got.dtype.kind == "f":
        tolerance = tolerance or TOLERANCE[got.dtype.name]
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=str(label))
    else:
        np.testing.assert_array_equal(got, expected, err_msg=str(label))


class Batch:
    """Collects inputs and expectations, then checks them all with one compiled function."""

    def __init__(self):
        self.inputs, self.values, self.checks = [], [], []

    def input(self, value, broadcastable=None):
        value = np.asarray(value)
        self.inputs.append(T.TensorType(value.dtype, broadcastable or (False,) * value.ndim)())
        self.values.append(value)
        return self.inputs[-1]

    def expect(self, output, expected, label="", tolerance=None):
        self.checks.append((output, expected, str(label) or f"output {len(self.checks)}", tolerance))

    def run(self, device):
        outputs = [output for output, *_ in self.checks]
        f = graphc.function(self.inputs, outputs, device=device, on_unused_input="ignore")
        assert outputs
        for got, (output, *expectation) in zip(f(*self.values), self.checks, strict=True):
            assert got.dtype == output.dtype
            assert_matches(got, *expectation)
        return f


def run(command, flags="", environment=(), cwd=ROOT):
    variables = {**os.environ, **dict(environment)}
    variables["GRAPHC_FLAGS"] += f",{flags}"
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), variables.get("PYTHONPATH")]))
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 400}
    return subprocess.run(list(map(str, command)), env=variables, cwd=cwd, **options)


def run_python(*arguments, flags="", environment=(), check=True, cwd=ROOT):
    """Run a fresh interpreter on this checkout, with `flags` added to GRAPHC_FLAGS."""
    done = run([sys.executable, *arguments], flags, environment, cwd)
    if check and done.returncode:
        require(*PACKAGES.intersection(re.findall(r"No module named '(\w+)", done.stderr)))
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def mpiexec(ranks, *arguments, **environment):
    require("mpi4py")
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=folders)
    if not launcher:
        lacking("there is no mpiexec; the wheel `mpich` has one")
    return run([launcher, "-n", ranks, sys.executable, *arguments], environment=environment)


def line_of(function, text):
    """`file.py:line` of the first line in `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(i for i, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getsourcefile(function)).name}:{number}"


def compiled_modules(cache_dir):
    return sum(path.suffix in (".so", ".fatbin", ".clbin") for path in cache_dir.glob("*"))
