"""Faults of C compilers that graphc's flags have to keep away from its kernels."""

import platform
import re
import subprocess

import pytest

import graphc
import graphc.tensor as T
from graphc.toolchain.c_compiler import command_line, find_compiler
from tests.support import Batch


def two_views(q):
    return q[:, 0] - q[::-1].sum(1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_kernel_that_reads_one_array_forwards_and_backwards_is_called(rng, dtype):
    """gcc 12 drops the call at some widths, which depend on the vector set."""
    batch = Batch()
    for shape in [(3, 3), *((64, width) for width in (3, 8, 9, 17, 18, 24, 33))]:
        q = rng.random(shape).astype(dtype)
        batch.expect(two_views(batch.input(q)), two_views(q), shape)
    batch.run("cpu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86 processors")
@pytest.mark.parametrize("processor", ["x86-64", "haswell", "skylake-avx512"])
def test_the_call_is_kept_for_other_processors_too(processor):
    """Compiled but not run. A dropped call leaves an entry point that only returns."""
    inputs = [T.matrix(dtype=dtype) for dtype in ("float32", "float64") for _ in range(2)]
    f = graphc.function(inputs, [*map(two_views, inputs)])
    source = f.plan(*[(64, 3), (64, 18)] * 2, target="cpu").source
    command = [word.replace("=native", f"={processor}") for word in command_line(find_compiler())]
    assembly = subprocess.check_output([*command, "-S", "-x", "c", "-", "-o", "-"], input=source, text=True)
    bodies = re.findall(r"^rows_\d+:(.*?)\.cfi_endproc", assembly, re.DOTALL | re.MULTILINE)
    assert len(bodies) == 4 and all(re.search(r"\t(jmp|call|v?mov[a-z]*s[sd])", body) for body in bodies)
