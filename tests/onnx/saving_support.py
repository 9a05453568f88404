"""Saving a function, and running the file in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import graphc
import graphc.onnx


class Saved:
    """A file that has passed ONNX's checker. It is called as its function is, and gives a list."""

    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        self.model = onnx.load(path, load_external_data=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    @classmethod
    def of(cls, f, folder):
        graphc.onnx.save(f, folder / "model.onnx")
        return cls(folder / "model.onnx")

    def __call__(self, *arrays):
        names = [x.name for x in self.model.graph.input]
        results = self.session.run(None, {n: np.asarray(x) for n, x in zip(names, arrays, strict=True)})
        for output, result in zip(self.model.graph.output, results, strict=True):
            assert all(n == m for n, m in zip(axes(output), result.shape, strict=True) if isinstance(n, int))
        return results

    @property
    def ops(self):
        return [node.op_type for node in self.model.graph.node]


def axes(value):
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


def assert_same(results, expected, label=""):
    """To rounding, which goes by the largest element."""
    expected = expected if isinstance(expected, list) else [expected]
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        where = f"{label} output {number}"
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
        if got.dtype.kind == "f":
            tolerance = {2: 1e-3, 4: 2e-5, 8: 1e-12}[got.itemsize]
            scale = abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale, err_msg=where)
        else:
            np.testing.assert_array_equal(got, wanted, where)


def check(folder, inputs, outputs, *calls):
    """One file gives graphc's results for each list of arguments."""
    f = graphc.function(inputs, outputs, on_unused_input="ignore")
    saved = Saved.of(f, folder)
    for arguments in calls:
        assert_same(saved(*arguments), f(*arguments), [np.shape(x) for x in arguments])
    return saved
