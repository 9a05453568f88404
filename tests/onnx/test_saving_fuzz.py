"""The fuzzer's random graphs, saved and run in ONNX Runtime."""

import warnings

import numpy as np
import pytest

import graphc
import graphc.onnx
from graphc.graph.evaluate import run_node
from graphc.graph.traversal import substitute, toposort
from graphc.ops.conv import ConvOp
from graphc.ops.indexing import Gather, outside
from graphc.ops.pool import PoolOp
from tests.fuzz.case import Case
from tests.fuzz.oracle import as_written, disagreement
from tests.onnx.saving_support import Saved

REFUSED = {"CTC", "A random draw"}


class LeftToTheRuntime(Exception):
    """docs/ says that the file's results may differ here."""


def run_within_limits(node, inputs):
    results = run_node(node, inputs)
    if any(x.dtype.kind == "f" and not (abs(x) < 1e15).all() for x in (*inputs, *results)):
        raise LeftToTheRuntime
    if isinstance(node.op, ConvOp | PoolOp) and any(0 in x.shape for x in (*inputs, *results)):
        raise LeftToTheRuntime
    if isinstance(node.op, ConvOp) and node.out.dtype == "float64":
        raise LeftToTheRuntime
    if isinstance(node.op, Gather) and not results[0].size:  # graphc then looks at no index
        axes = zip(inputs[1:], inputs[0].shape, strict=False)
        if any(next(outside(index, -length, length), None) for index, length in axes):
            raise LeftToTheRuntime
    return results


def ordinary(x):
    if x.dtype.kind != "f":
        return x
    return np.where((abs(x) < 1e4) & (abs(x) > 1e-4), x, x == x).astype(x.dtype)


def is_close(got, expected, tolerance):
    is_alike = got.dtype == expected.dtype and got.shape == expected.shape and got.dtype.kind == "f"
    return is_alike and np.allclose(
        got, expected, 0, tolerance * abs(expected[np.isfinite(expected)]).max(initial=1)
    )


def round_trip(seed, folder):
    """How many results were compared."""
    case, compared = Case(seed), 0
    if case.large:
        return 0
    inputs = [x.type(x.name) for x in case.leaves]  # so that shared variables vary too
    results = substitute(case.results, dict(zip(case.leaves, inputs, strict=True)))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* will be computed in float32")
            saved = Saved.of(graphc.function(inputs, results, on_unused_input="ignore"), folder)
    except graphc.onnx.UnsupportedError as error:
        entries = [line for line in str(error).splitlines()[1:] if not line.startswith(" ")]
        assert {entry.partition(":")[0] for entry in entries} <= REFUSED
        return 0
    dtypes = {x.dtype for node in toposort(results) for x in (*node.inputs, *node.outputs)}
    tolerance = 2e-5 if dtypes & {"float32", "float16", "bfloat16"} else 1e-12
    for call in (case.first(), case.redrawn(resized=True)):
        values = [ordinary(x) for x in call.values]
        try:
            wanted = as_written(inputs, results, values, run_within_limits)
        except (LeftToTheRuntime, graphc.GraphError):
            continue
        for x, expected, got in zip(results, wanted, saved(*values), strict=True):
            compared += 1
            assert is_close(got, expected, tolerance) or not disagreement(inputs, x, values, expected, got), (
                seed
            )
    return compared


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.sweep) for first in range(40, 1000, 40))]
)
def test_random_graphs_give_the_same_results(first, tmp_path):
    assert sum(round_trip(seed, tmp_path) for seed in range(first, first + 40)) > 40
