"""ONNX's own node tests, run through `graphc.onnx.backend`. As a script, it writes docs/onnx-ops.md."""

import functools
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import graphc
from graphc.onnx import UnsupportedError, backend
from graphc.onnx.reading.context import CONVERTERS
from graphc.onnx.reading.graphs import has_body
from graphc.onnx.reading.protos import DTYPES, nodes_in
from tests.support import ROOT

PAGE = ROOT / "docs/onnx-ops.md"
HEAD = """# ONNX's ops

`graphc.onnx.backend` passes {passed:,} of the {total:,} node tests of onnx {version} that are in the default
domain and have only [graphc's dtypes](onnx.md#limits). It refuses the others with an `UnsupportedError`.
The inverse DFT's two tests expect the rounding errors of a float32 FFT, so they are judged against a
float64 one. `python -m tests.onnx.node_cases` writes this page.

An op is read by a converter, or through the function body that ONNX defines it with. The last column counts
its own tests, without those of its expanded body.

| Op | Read by | Passed |
|---|---|--:|
"""


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # of the overflows that the cases are about
        found = collect_testcases(None)
    return [
        case
        for case in found
        if not any(node.domain for node in nodes_in(case.model.graph))
        and all(
            x.type.tensor_type.elem_type in DTYPES
            for x in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def op_of(case):
    """None for the expansion of an op's body."""
    return None if "_expanded" in case.name else case.model.graph.node[-1].op_type


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _inverse_dft(x):
    y = np.fft.ifft(x[..., 0].astype("float64") + 1j * x[..., 1], axis=1)
    return np.stack([y.real, y.imag], -1).astype(x.dtype)


def passes(case, device="CPU"):
    """False if it is refused. A wrong value is an AssertionError."""
    try:
        prepared = backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            inputs, outputs = list(map(_array, inputs)), list(map(_array, outputs))
            if case.name in ("test_dft_inverse", "test_dft_inverse_opset19"):
                outputs = [_inverse_dft(inputs[0])]
            for got, expected in zip(prepared.run(inputs), outputs, strict=True):
                _compare(got, expected, case)
    except UnsupportedError:
        return False
    return True


def _compare(got, expected, case):
    """As ONNX's runner does."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case.name
    rtol = case.rtol
    if got.dtype.name == "bfloat16":
        got, expected, rtol = got.astype("float32"), expected.astype("float32"), max(rtol, 2**-6)
    np.testing.assert_allclose(got, expected, rtol, case.atol, err_msg=case.name)


def page():
    with_op = defaultdict(list)
    for case in cases():
        with_op[op_of(case)].append(passes(case))
    every = [passed for results in with_op.values() for passed in results]
    version = onnx.__version__.rpartition(".")[0]
    rows = [HEAD.format(passed=sum(every), total=len(every), version=version)]
    for schema in sorted(
        (own for own in onnx.defs.get_all_schemas() if not own.domain), key=lambda own: own.name
    ):
        how = (
            "converter"
            if schema.name in CONVERTERS
            else "function body"
            if has_body(schema)
            else "**not read**"
        )
        results = with_op[schema.name]
        rows.append(f"| {schema.name} | {how} | {f'{sum(results)} of {len(results)}' if results else ''} |\n")
    return "".join(rows)


if __name__ == "__main__":
    graphc.config.device = "numpy"
    PAGE.write_text(page(), "utf-8")
