"""Published models as ONNX files, in graphc and in ONNX Runtime.

MiniLM is ONNX as published, and PyTorch exports the others. The status is 1 if a result is off by 1e-3,
or if a plan has attention that is not fused or a step on the host.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import graphc
from benchmarks import fresh, summary
from graphc.toolchain.host import thread_count

ROUNDS = 3


class Published(NamedTuple):
    hub: str
    kind: str | None  # its class in transformers
    shape: tuple[int, ...]
    attentions: int


MODELS = {
    "ResNet-50": Published("microsoft/resnet-50", "ResNetForImageClassification", (1, 3, 224, 224), 0),
    "ViT-B/16": Published("google/vit-base-patch16-224", "ViTForImageClassification", (1, 3, 224, 224), 12),
    "MiniLM": Published("Xenova/all-MiniLM-L6-v2", None, (8, 128), 6),
    "wav2vec2": Published("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", (1, 80000), 12),
}


def only_logits(model):
    """A model of transformers, with only that output."""
    import torch  # the processes that are timed are to have none of its threads

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x).logits

    return Wrapped()


def export(model, example, axes, path, dynamo=True):
    import torch

    if dynamo:
        varying = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)], "verbose": False}
    else:
        varying = {"dynamic_axes": {"x": {axis: f"n{axis}" for axis in axes}}}
    torch.onnx.export(model.eval(), (example,), path, input_names=["x"], dynamo=dynamo, **varying)


def file_of(name, folder):
    hub, kind, shape, _ = MODELS[name]
    if not kind:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(hub, "onnx/model.onnx")
    if not (path := Path(folder, f"{kind}.onnx")).exists():
        import torch
        import transformers

        model = only_logits(getattr(transformers, kind).from_pretrained(hub))
        export(model, torch.randn(2, *shape[1:]), [0, 1] if len(shape) == 2 else [0], path)
    return str(path)


def _inputs(name):
    rng, shape = np.random.default_rng(0), MODELS[name].shape
    if MODELS[name].kind:
        return [rng.normal(size=shape).astype("float32")]
    mask = np.arange(shape[1]) < rng.integers(shape[1] // 2, shape[1], (shape[0], 1))
    return [rng.integers(1000, 30000, shape), mask.astype("int64"), np.zeros(shape, "int64")]


def _session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def measure(runtime, name, path, calls):
    inputs, started = _inputs(name), time.perf_counter()
    f = graphc.onnx.load(path).function(device="cpu") if runtime == "graphc" else _session(path)
    found = {"result": f(*inputs), "first": time.perf_counter() - started, "seconds": []}
    for _ in range(calls):
        started = time.perf_counter()
        f(*inputs)
        found["seconds"].append(time.perf_counter() - started)
    if runtime == "graphc":
        found["steps"] = [(step.ops, step.kernels) for step in f.latest_plan().walk()]
    return found


def faults(name, ours, theirs):
    found = []
    if not (error := abs(ours["result"] - theirs["result"]).max()) <= 1e-3:
        found.append(f"{name} is off by {error:.1e}")
    if (fused := sum("Attention" in ops for ops, _ in ours["steps"])) != MODELS[name].attentions:
        found.append(f"{name} has {fused} fused attentions")
    return found + [f"{name} runs {ops} on the host" for ops, kernels in ours["steps"] if not kernels]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.onnx_models", description=__doc__)
    parser.add_argument("--folder", help="keep the exported files there")
    folder, rows, found = parser.parse_args().folder, [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            path = fresh.call("benchmarks.onnx_models.file_of", name, folder or scratch)
            cache, runs = Path(scratch, "cache"), {"graphc": [], "onnxruntime": []}
            for runtime in [*runs] * ROUNDS:
                runs[runtime].append(
                    fresh.call("benchmarks.onnx_models.measure", runtime, name, path, 10, cache=cache)
                )
            ours, theirs = runs.values()
            ms = [1000 * np.median([run["seconds"] for run in own]) for own in (ours, theirs)]
            error = abs(ours[0]["result"] - theirs[0]["result"]).max()
            starts = (f"{run['first']:.1f}" for run in (ours[0], ours[-1], theirs[-1]))
            rows.append(
                [
                    f"{name} {MODELS[name].shape}",
                    *(f"{x:.1f}" for x in ms),
                    f"{ms[1] / ms[0]:.2f}",
                    f"{error:.0e}",
                    " / ".join(starts),
                ]
            )
            found += faults(name, ours[0], theirs[0])
    headings = [
        "Model",
        "graphc ms",
        "ONNX Runtime ms",
        "Ratio",
        "Largest difference",
        "First result s: cold / warm / ONNX Runtime",
    ]
    summary.print_table(
        f"The median of 10 calls in each of {ROUNDS} processes, on {thread_count()} threads.", headings, rows
    )
    print("\n".join(found) or "The results agree with ONNX Runtime's.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
