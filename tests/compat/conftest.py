import importlib

import pytest

import graphc.compat


@pytest.fixture
def theano():
    graphc.compat.install()
    return importlib.import_module("theano")


@pytest.fixture
def T(theano):
    return theano.tensor
