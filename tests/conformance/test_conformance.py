"""Theano programs, against results recorded from Theano itself. See conformance/README.md."""

import functools
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc
import graphc.compat

FOLDER = Path(__file__).parent
RECORDED = {
    f"{path.stem}::{name}": result
    for path in sorted(FOLDER.glob("cases/*.json"))
    for name, result in json.loads(path.read_text()).items()
}
TOLERANCES = {"float32": (1e-4, 1e-5), "float64": (1e-8, 1e-8), "float": (1e-8, 1e-8)}


@functools.cache
def load(stem):
    graphc.compat.install()
    spec = importlib.util.spec_from_file_location(stem, FOLDER / "cases" / f"{stem}.py")
    module = sys.modules[stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(case):
    stem, name = case.split("::")
    return getattr(load(stem), name)()


def assert_as_recorded(got, recorded, where="result"):
    if isinstance(recorded, list):
        assert isinstance(got, list | tuple) and len(got) == len(recorded), where
        for index, pair in enumerate(zip(got, recorded, strict=True)):
            assert_as_recorded(*pair, f"{where}[{index}]")
    elif isinstance(recorded, dict):
        dtype = got.dtype.name if isinstance(got, np.ndarray | np.generic) else type(got).__name__
        assert (dtype, list(np.shape(got))) == (recorded["dtype"], recorded["shape"]), where
        expected = np.array(recorded["values"], float if dtype in TOLERANCES else dtype)
        if dtype in TOLERANCES:
            np.testing.assert_allclose(np.ravel(got), expected, *TOLERANCES[dtype], err_msg=where)
        else:
            np.testing.assert_array_equal(np.ravel(got), expected, err_msg=where)
    else:
        assert (type(got), got) == (type(recorded), recorded), where


@pytest.mark.parametrize("case", RECORDED)
def test_program_gives_theanos_result(case, device, monkeypatch):
    monkeypatch.setattr(graphc.config, "device", device)
    assert_as_recorded(run(case), RECORDED[case])


def test_theanos_modules_are_the_same_by_attribute_and_by_import():
    graphc.compat.install()
    import theano.tensor.signal.pool
    from theano.tensor.signal import pool

    assert theano.tensor.signal.pool is pool and pool.pool_2d is graphc.tensor.signal.pool.pool_2d
    with pytest.raises(AttributeError, match=r"theano\.typed_list is not supported by graphc"):
        _ = theano.typed_list
