"""A forward row in ONNX Runtime or OpenVINO. Both read the ONNX file that PyTorch writes of it."""

import io
import warnings
from importlib.util import find_spec

import torch

from benchmarks import with_torch
from graphc.toolchain.host import thread_count


def _exported(work):
    file, inputs = io.BytesIO(), tuple(map(torch.from_numpy, work.inputs))
    with warnings.catch_warnings(action="ignore"):  # the tracing exporter is deprecated, but needs no more
        torch.onnx.export(with_torch.Contender(work).model, inputs, file, dynamo=False, opset_version=20)
    return file.getvalue()


def _onnxruntime(model, inputs):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def _openvino(model, inputs):
    if find_spec("openvino_telemetry"):
        raise RuntimeError("OpenVINO would report its use to Intel: run `pip uninstall openvino-telemetry`")
    import openvino

    # It would otherwise take bfloat16 where the processor has it, and one thread for two logical cores.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_NUM_THREADS": thread_count(), "ENABLE_HYPER_THREADING": True}
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True).to_tuple()


class Contender:
    def __init__(self, work, runtime):
        start = {"onnxruntime": _onnxruntime, "openvino": _openvino}[runtime]
        self.step = start(_exported(work), work.inputs)

    def fetch(self, output):
        return output
