"""Every kernel under oclgrind, which finds races, overruns and diverging barriers, and holds to limits."""

import re
import shutil
import sys

import pytest

from graphc.backends.opencl.generator import OpenClGenerator
from tests import support
from tests.backends.opencl.support import KINDS
from tests.optional import lacking

pytestmark = pytest.mark.opencl

ONLY_CUDA = {"attention", "block_scan", "radix_count", "radix_move", "tiled"}
PARTS = {"entry", "module", "row_fold", "tallies", "vectors"}


def under_oclgrind(kind, *arguments):
    if not shutil.which("oclgrind"):
        lacking("oclgrind is not installed")
    limits = {"threads": 1024, "local_bytes": 2**15} | KINDS[kind]
    options = "--max-wgsize", limits["threads"], "--local-mem-size", limits["local_bytes"]
    return support.run(["oclgrind", "--data-races", *options, sys.executable, *arguments])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kernel_is_right_and_clean(kind):
    done = under_oclgrind(kind, "-m", "tests.backends.opencl.every_kernel", kind)
    assert (done.returncode, done.stderr) == (0, "")
    model, templates = done.stdout.splitlines()
    there = {path.name.split(".")[0] for path in OpenClGenerator.templates.glob("*.cu.j2")}
    assert model.startswith("Oclgrind") and set(templates.split()) == there - ONLY_CUDA - PARTS


PLANTED = """
from graphc.runtime.opencl import launcher
from tests.backends.opencl import every_kernel
built, every_kernel.GROUPS = launcher.built, [every_kernel.products]
launcher.built = lambda context, device, source, *rest: built(context, device, source.replace(%r, %r), *rest)
every_kernel.main("gpu")
"""


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("  __syncthreads();\n  enum", "  enum", "data race"), ("at < rows && ", "", "Invalid read")],
    ids=["barrier", "edge"],
)
def test_it_sees_a_planted_fault(right, wrong, complaint):
    assert re.search(complaint, under_oclgrind("gpu", "-c", PLANTED % (right, wrong)).stderr)
