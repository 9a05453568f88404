"""What `export` refuses, before it writes anything."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.ifelse import ifelse
from tests.support import line_of

double = graphc.as_op([T.dvector], [T.dvector])(lambda x: 2 * x)


def in_python(x, n):
    return double(x)  # here


def sized_by_an_argument(x, n):
    return x[:n]  # here


def sized_by_data(x, n):
    return x[x > 0]  # here


def branch_in_a_loop(x, n):
    def step(item):
        return ifelse(item > 0, item, -item)  # here

    return graphc.map(step, x)[0]


def behind_a_branch(x, n):
    side = double(x)  # here
    return ifelse(n > 0, side, x)


@pytest.mark.parametrize(
    "build", [in_python, sized_by_an_argument, sized_by_data, branch_in_a_loop, behind_a_branch]
)
def test_what_needs_python_is_refused_with_its_line(build, tmp_path):
    x, n = T.dvector("x"), T.lscalar("n")
    f = graphc.function([x, n], build(x, n), on_unused_input="ignore")
    with pytest.raises(graphc.GraphError, match="cannot be exported") as caught:
        graphc.export(f, tmp_path / "out", [(4,), ()])
    assert f"{line_of(build, '# here')}," in str(caught.value).splitlines()[1]
    assert not (tmp_path / "out").exists()


x, y = T.dvectors("x", "y")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"arguments": [(3,), (4,)]}, graphc.ShapeError, "(?s)add: .*3.*4.*Built at"),
        ({"arguments": [(3,)]}, TypeError, r"for each input.*the inputs are \[x, y\]"),
        ({"arguments": np.ones((2, 3))}, TypeError, "must be a list"),
        ({"arguments": [(1,), (1,)], "ranges": {x: {0: (0, 9)}}}, ValueError, "2 or more"),
        ({"name": "2 fast"}, ValueError, "C identifier"),
        ({"name": "graphc"}, ValueError, "runtime's own"),
        ({"target": "riscv"}, ValueError, "target must be"),
        ({"ranges": {x: (0, 9)}}, TypeError, "must have the form"),
        ({"ranges": {x: {1: (0, 9)}}}, TypeError, "no axis 1"),
        ({"ranges": {x: {0: (9, 2)}}}, ValueError, "least, most"),
        ({"ranges": {x: {0: (5, 9)}}}, ValueError, "x_0 is 3 in `arguments`"),
        ({"ranges": {x + 1: {0: (0, 9)}}}, TypeError, "no input"),
    ],
)
def test_bad_options(options, error, text, tmp_path):
    with pytest.raises(error, match=text):
        graphc.export(graphc.function([x, y], x + y), tmp_path, **{"arguments": [(3,), (3,)]} | options)
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_exports_own_files_are_replaced(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    f = graphc.function([x], x + 1)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "Makefile").write_text("mine")
    with pytest.raises(FileExistsError, match="Makefile"):
        graphc.export(f, tmp_path, [(3,)])
    assert list(contents().values()) == [b"mine"] * 2
    (tmp_path / "Makefile").unlink()
    graphc.export(f, tmp_path, [(3,)], name="first")
    graphc.export(f, tmp_path, [(4,)], name="second")
    assert [path.name for path in tmp_path.glob("*.h")] == ["second.h"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "main.c").write_text("edited")
    before = contents()
    with pytest.raises(FileExistsError, match=r"main\.c"):
        graphc.export(f, tmp_path, [(5,)], name="second")
    assert contents() == before
