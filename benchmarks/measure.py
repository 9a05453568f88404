"""One contender on one row, in a process of its own, so that no other's threads or memory disturb it."""

import contextlib
import importlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import machine
from benchmarks.agreement import evidence, sketch
from benchmarks.rows import ROWS

# By device and name: the heading, the module, and the options of its `Contender`.
_COMPILED = {"channels_last": True, "compile": True}
_EVERYWHERE = {
    "graphc": ("graphc", "with_graphc", {}),
    "torch": ("PyTorch", "with_torch", {}),
    "torch-last": ("PyTorch, channels last", "with_torch", {"channels_last": True}),
}
CONTENDERS = {
    "cpu": {
        **_EVERYWHERE,
        "compile": ("torch.compile", "with_torch", _COMPILED),
        "jax": ("JAX", "with_jax", {}),
        "ort": ("ONNX Runtime", "with_onnx", {"runtime": "onnxruntime"}),
        "openvino": ("OpenVINO", "with_onnx", {"runtime": "openvino"}),
    },
    "cuda": {
        **_EVERYWHERE,
        "torch-ctc": ("PyTorch, cuDNN's CTC", "with_torch", {"cudnn_ctc": True}),
        "compile": ("torch.compile", "with_torch", _COMPILED | {"cuda_graphs": True}),
    },
}
LEAST_STEPS = 5
_WARNING = re.compile(r"Warning: (graphc's tuner drops .*|graphc cannot record .*)")
_GPU_WARM_UP = 4  # steps after the first, in which graphc and torch.compile record their CUDA graphs


def takes_part(contender, row):
    group = ROWS[row].group
    if contender in ("ort", "openvino"):
        return group == "inference"
    return {"torch-last": ROWS[row].has_images, "torch-ctc": group == "CTC"}.get(contender, True)


def measure(row, contender, batch, seconds, limit, device="cpu", precision="float32", steps=False):
    """The measurements; or under "failure", why there are none. A simulated GPU's have no "seconds".

    Under "warnings" are the methods that graphc had to do without. `steps` asks for graphc's profile.
    """
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "result.json"), Path(folder, "log")
        task = json.dumps([row, contender, batch, seconds, device, precision, steps])
        command = [sys.executable, "-m", __name__, task, result]
        flags = f"{os.environ.get('GRAPHC_FLAGS', '')},cache_dir={Path(folder, 'cache')}"
        if device == "cuda":  # the rest of the limit is for the last product that is tuned, and for compiling
            flags = f"tune_seconds={limit / 3:.0f},{flags}"
        variables = {**os.environ, "GRAPHC_FLAGS": flags}
        if precision == "float32":
            variables["NVIDIA_TF32_OVERRIDE"] = "0"  # cuBLAS and cuDNN then refuse TF32, whoever asks for it
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=Path(__file__).parent.parent,
                env=variables,
                stdout=output,
                stderr=output,
                process_group=0,  # so that its compilers can be stopped with it
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(limit)
        finally:
            status = process.returncode
            if status is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        said = log.read_text(errors="replace")
        if status:
            print(f"{said}{contender} ended with status {status}", file=sys.stderr)
            return {"failure": "failed"}
        found = json.loads(result.read_text()) if result.exists() else {"failure": f"over {limit:g} s"}
        return found | ({"warnings": warnings} if (warnings := _WARNING.findall(said)) else {})


def _wall_seconds(step):
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def _median_time(clock, step, seconds, warm_up):
    def times(seconds, least):
        found, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end or len(found) < least:
            found.append(clock(step))
        return found

    times(seconds / 10, warm_up)
    return statistics.median(times(seconds, LEAST_STEPS))


def first_step(make, work, precision):
    """The contender, the seconds to its first result, and the evidence of what it computed."""
    state = work.model.state() if work.step in ("sgd", "adam") else {}
    before = {key: sketch(x.get_value(borrow=True)) for key, x in state.items()}
    started = time.perf_counter()
    contender = make(work)
    outputs = contender.step()
    first = time.perf_counter() - started
    after = {key: sketch(contender.value(x)) for key, x in state.items()}
    return contender, first, evidence(map(contender.fetch, outputs), before, after, precision)


def _on_cpu(begin, seconds, ours, steps):
    machine.reset_peak_memory()
    imports = machine.peak_memory()
    contender, first, found = begin()
    machine.reset_peak_memory()  # the harness's own copies are gone, and the contender's weights remain
    median = _median_time(_wall_seconds, contender.step, seconds, 1)
    result = {"seconds": median, "bytes": imports and machine.peak_memory() - imports, "evidence": found}
    yield result | ({"compile_seconds": first - median, "flops": contender.flops()} if ours else {})
    if steps:
        yield {"steps": contender.steps(timed=True)}


def _on_gpu(begin, seconds, ours, steps):
    from benchmarks import card  # only a GPU needs PyCUDA

    def step():  # as a training loop that logs its loss; so no contender's host runs ahead of the GPU
        contender.fetch(contender.step()[0])

    with card.opened():
        empty = card.used_memory()
        contender, first, found = begin()
        if card.has_clock():
            median = _median_time(card.seconds, step, seconds, _GPU_WARM_UP)
            result = {"seconds": median, "bytes": card.used_memory() - empty, "evidence": found}
            yield result | ({"compile_seconds": first - median} if ours else {})
        else:
            for _ in range(_GPU_WARM_UP):
                step()
            yield {"evidence": found}
        if steps:
            yield {"steps": contender.steps(timed=card.has_clock())}


def _measure_here(row, name, batch, seconds, device, precision, steps):
    """The measurements in instalments, so that a late profile does not cost the timing."""
    _, module, options = CONTENDERS[device][name]
    kind = importlib.import_module(f"benchmarks.{module}").Contender
    if device == "cuda":
        options = options | {"device": device, "precision": precision}

    def begin():
        return first_step(partial(kind, **options), ROWS[row].work(batch), precision)

    ours = name == "graphc"
    return (_on_gpu if device == "cuda" else _on_cpu)(begin, seconds, ours, steps and ours)


if __name__ == "__main__":
    (task, path), measured = sys.argv[1:], {}
    for instalment in _measure_here(*json.loads(task)):
        measured |= instalment
        Path(f"{path}.draft").write_text(json.dumps(measured))
        os.replace(f"{path}.draft", path)
