"""An overrun between a plan's buffers is a fault once each has its own allocation, and not before."""

import pytest

from tests.backends.cuda.driver_support import script

PLANTED = """
import pytest
from tests.backends.cuda.driver_support import Probe
from tests.separate_buffers import separate_buffers
{setting}
x = T.fvector("x")
copy, stray = Probe(4), Probe(4, "if (i < 4) {{{{ outputs[0] }}}}[i + {past}] = {{{{ inputs[0] }}}}[i];")
f = graphc.function([x], {graph}, device="cuda")
try:
    for _ in range(4):
        f(ONES)
    print("ran")
except graphc.DeviceError as error:
    print("illegal memory access" in str(error))
"""
SEPARATE = "separate_buffers(pytest.MonkeyPatch())"


@pytest.mark.simulated
@pytest.mark.parametrize("graph", ["copy(stray(x))", "stray(x)"], ids=["an intermediate", "a result"])
def test_a_write_one_element_past_a_buffer_shows(graph):
    def outcome(setting, past):
        return script(PLANTED.format(setting=setting, past=past, graph=graph))

    assert outcome("", 1).stdout == outcome(SEPARATE, 0).stdout == "ran\n"
    caught = outcome(SEPARATE, 1)
    assert caught.stdout == "True\n" and "an allocation of 16 bytes" in caught.stderr


@pytest.mark.cuda
@pytest.mark.sanitize
def test_the_sanitizers_sample_has_separate_buffers():
    from graphc.backends.cuda import device
    from tests.separate_buffers import SeparateLauncher

    assert device.Launcher is SeparateLauncher
