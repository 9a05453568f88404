"""The host's cost of a repeated CUDA call of ResNet-18's training step, on a driver that does no work.

It needs what the simulator needs, and no GPU. No kernel runs, so there is no result to check; and PyTorch
cannot run on such a driver.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import graphc
import graphc.tensor as T
from benchmarks import fresh, summary
from graphc import nn

DRIVER = "libcuda.so.1"
BATCH, SIDE = 2, 32  # 24 KiB of images, whose copy into pinned memory takes about a microsecond
_WARM_UP = 20  # calls, in which graphc records its CUDA graphs
_COUNTERS = {
    "kernels": "Kernel launches",
    "graphs": "Graph launches",
    "copies": "Copies and fills",
    "waits": "Waits",
}


def stub_environment(folder):
    """Builds the stub in `folder`, and returns the variables that put a new process on it."""
    from tests import gpusim

    variables, simulator = gpusim.environment(), Path(folder, "libgpusim.so")
    # The simulator's soname is the stub's own. So link to an empty library, and then put it in that place.
    build = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC"]
    subprocess.run([*build, f"-Wl,-soname,{simulator.name}", "-xc", os.devnull, "-o", simulator], check=True)
    link = [f"-Wl,-soname,{DRIVER},--no-as-needed", simulator, "-o", Path(folder, DRIVER)]
    subprocess.run([*build, Path(__file__).with_name("stub_driver.c"), *link], check=True)
    simulator.unlink()
    simulator.symlink_to(gpusim.library())
    return variables | {"LD_LIBRARY_PATH": f"{folder}{os.pathsep}{variables['LD_LIBRARY_PATH']}"}


def counts():
    return np.array([ctypes.c_long.in_dll(ctypes.CDLL(DRIVER), f"stub_{name}").value for name in _COUNTERS])


def measure(calls, model=None):
    """Each call's seconds, and what the mean call asks of the driver."""
    counts()  # fails at once on any other driver
    model, x, labels = model or nn.models.ResNet18(), T.ftensor4(), T.lvector()
    loss = nn.CrossEntropyLoss()(model(x), labels)
    updates = graphc.optim.SGD(model.parameters(), 0.01).updates(loss)
    step = graphc.function([x, labels], loss, updates=updates, device="cuda")
    arguments = np.zeros((BATCH, 3, SIDE, SIDE), "float32"), np.zeros(BATCH, "int64")
    for _ in range(_WARM_UP):
        step(*arguments)
    before, seconds = counts(), []
    for _ in range(calls):
        started = time.perf_counter()
        step(*arguments)
        seconds.append(time.perf_counter() - started)
    return seconds, (counts() - before) / calls


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.cuda_call", description=__doc__)
    parser.add_argument("--short", action="store_true", help="100 calls in place of 5,000")
    calls = 100 if parser.parse_args().short else 5000
    from tests.gpusim import BuildError

    with tempfile.TemporaryDirectory() as folder:
        try:
            variables = stub_environment(folder)
        except BuildError as error:
            sys.exit(f"The stub driver cannot be built: {error}")
        seconds, asked = fresh.call("benchmarks.cuda_call.measure", calls, variables=variables)
    low, median, high = 1e6 * np.percentile(seconds, [25, 50, 75])
    summary.print_table(
        f"ResNet-18's SGD step on a stub driver, with {BATCH} images of {SIDE} x {SIDE}: {calls} calls.",
        ["Library", "Median microseconds a call", "Quartiles", *_COUNTERS.values()],
        [["graphc", f"{median:.1f}", f"{low:.1f} to {high:.1f}", *(f"{count:g}" for count in asked)]],
    )


if __name__ == "__main__":
    main()
