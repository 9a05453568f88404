"""ONNX's node tests give no wrong value: all on NumPy, and compiled in parts."""

import numpy as np
import pytest
from onnx import helper

import graphc
from graphc.onnx import backend
from tests.onnx import node_cases

PARTS = 8


def test_no_value_is_wrong_and_the_table_of_ops_is_current():
    assert node_cases.page() == node_cases.PAGE.read_text("utf-8"), "run `python -m tests.onnx.node_cases`"


def passed_when_compiled(cases, native, monkeypatch):
    on_numpy = [node_cases.passes(case) for case in cases]
    monkeypatch.setattr(graphc.config, "device", native)
    assert [node_cases.passes(case, native.upper()) for case in cases] == on_numpy
    return sum(on_numpy)


@pytest.mark.parametrize("part", range(PARTS))
def test_a_case_of_each_op_compiled(native, part, monkeypatch):
    one_each = list({node_cases.op_of(case): case for case in node_cases.cases()}.values())
    assert passed_when_compiled(one_each[part::PARTS], native, monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_on_the_cpu(part, monkeypatch):
    cases = [case for case in node_cases.cases() if node_cases.op_of(case)][part::PARTS]
    assert passed_when_compiled(cases, "cpu", monkeypatch) > 0.8 * len(cases)


def test_one_node_runs_with_each_value_of_its_axes(rng):
    x, node = rng.normal(size=(2, 3)), helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    for axis in range(2):
        np.testing.assert_allclose(backend.run_node(node, [x, np.array([axis])])["y"], x.sum(axis))
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
