"""Pickles that commit 47e2257 wrote still load, and give what they gave there.

A pickle names each class by its module and holds its attributes, so moving or changing one can break it.
Mend the code, and leave the files as they are.
"""

import pytest

import graphc
from tests.formats import pickle_uses as uses
from tests.support import assert_matches, run_python

ON_EVERY_DEVICE = ["training", "random", "control", "user_ops"]


def check(name):
    got, expected = uses.results(name, uses.recorded("inputs")), uses.recorded(name)
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        assert got[key].dtype == value.dtype, key
        assert_matches(got[key], value, key, 1e-9 if value.dtype == "float64" else None)


@pytest.mark.parametrize("name", ON_EVERY_DEVICE)
def test_a_released_pickle_runs_on_every_device(name, device, monkeypatch):
    monkeypatch.setattr(graphc.config, "device", device)  # a pickle holds none
    check(name)


@pytest.mark.parametrize("name", [name for name in uses.USES if name not in [*ON_EVERY_DEVICE, "ranks"]])
@pytest.mark.parametrize("where", ["numpy", pytest.param("cpu", marks=pytest.mark.sweep)])
def test_a_released_pickle_gives_its_results(name, where, monkeypatch):
    monkeypatch.setattr(graphc.config, "device", where)
    check(name)


def test_a_released_exchange_between_ranks_runs():
    """In a process of its own, since it starts MPI."""
    run_python("-c", f"import mpi4py, {__name__} as test; test.check('ranks')", flags="device=numpy")
