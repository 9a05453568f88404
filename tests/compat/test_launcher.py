"""`graphc run`, with Python itself as the oracle for how a program starts and ends."""

import signal
import textwrap

import pytest

from tests.support import ROOT, run_python

PICKLES = ROOT / "tests" / "reference" / "pickles"
WHO_AM_I = """
import atexit, pickle, sys
class Model: pass
print(sys.argv, sys.path[0], __name__, __file__, __package__, type(__builtins__), type(__loader__))
print(type(pickle.loads(pickle.dumps(Model()))) is Model)
atexit.register(lambda: print("at exit", Model.__module__, sys.argv[1:]))
"""


@pytest.fixture
def run(tmp_path):
    def launch(source, check=True):
        (tmp_path / "old.py").write_text(textwrap.dedent(source))
        return run_python("-m", "graphc", "run", "old.py", check=check, cwd=tmp_path)

    return launch


@pytest.mark.parametrize("program", ["app/old.py", "-m app.old", "-m app", "app"])
def test_a_program_starts_as_under_python(program, tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("old.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(WHO_AM_I)
    words = [*program.split(), "-h", "--", "-m", "two words"]
    assert (
        run_python("-m", "graphc", "run", *words, cwd=tmp_path).stdout
        == run_python(*words, cwd=tmp_path).stdout
    )


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("def f():\n    return 1 / 0\nf()", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("x = = 1", 1),
    ],
)
def test_a_program_ends_as_under_python(source, status, run, tmp_path):
    done = run(source, check=False)
    assert done.returncode == status
    assert done.stderr == run_python("old.py", check=False, cwd=tmp_path).stderr


def test_a_missing_program_is_named(tmp_path):
    done = run_python("-m", "graphc", "run", "gone.py", check=False, cwd=tmp_path)
    assert done.returncode == 2 and "gone.py" in done.stderr and "Traceback" not in done.stderr
    done = run_python("-m", "graphc", "run", check=False)
    assert done.returncode == 2 and "name the program" in done.stderr


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("print 'epoch', 1", "fissix -w"),
        ("try: pass\nexcept IOError, e: pass", "fissix -w"),
        ("if 1:\n        x = 1\n\ty = 2", "`expand "),
    ],
)
def test_python_2_syntax_gets_advice(source, advice, run, tmp_path):
    (tmp_path / "layers.py").write_text(source)
    stderr = run("import layers", check=False).stderr
    assert advice in stderr and str(tmp_path / "layers.py") in stderr.rpartition(advice)[2]


def test_nothing_heavy_is_imported_and_children_get_no_old_spellings(run):
    done = run("""
        import subprocess, sys
        heavy = {"h5py", "yaml", "PIL", "scipy", "sympy", "theano", "pycuda"}
        print(sorted(heavy & set(sys.modules)), flush=True)
        subprocess.run([sys.executable, "-c", "import graphc.compat, time; print(hasattr(time, 'clock'))"])
    """)
    assert done.stdout.split() == ["[]", "False"]


def test_removed_spellings_are_back(run):
    done = run(f"""
        import cPickle, collections, inspect, itertools, time
        import h5py, numpy as np, pkg_resources, yaml

        assert list(itertools.izip(xrange(2), "ab")) == [(0, "a"), (1, "b")]
        assert isinstance([], collections.Iterable) and time.clock() <= time.clock()
        spec = inspect.getargspec(lambda a, b=2, **more: 0)
        assert spec == (["a", "b"], None, "more", (2,)) and spec.keywords == "more"

        assert (np.float, np.int, np.Inf, np.product([2, 3])) == (float, int, np.inf, 6)
        assert np.cast["float32"](0.5).dtype == "float32"
        assert np.linspace(0, 1, np.sqrt(9)).tolist() == [0, 0.5, 1]
        assert np.fromstring(b"\\1\\2", "uint8").tolist() == np.fromstring("1 2", sep=" ").tolist() == [1, 2]

        layer = {{"size": (3, 3), "inputs": np.int64(300), "rate": np.float32(0.5)}}
        assert yaml.load(yaml.dump(layer)) == layer
        ordered = ["0.9", "0.12.dev1", "0.12rc1", "0.12", "0.12.post1", "1.0.1"]
        assert sorted(ordered[::-1], key=pkg_resources.parse_version) == ordered
        assert pkg_resources.get_distribution("numpy").version == np.__version__

        with h5py.File("weights.h5") as f:
            f.attrs.update(one=u"caf\\xe9".encode("utf8"), many=[b"a", b"bc"], text="text", none=[], number=2)
            f["w"] = [1, 2]
        with h5py.File("weights.h5") as f:
            assert f.attrs["one"].decode("utf8") == u"caf\\xe9" and f.attrs["many"].tolist() == [b"a", b"bc"]
            assert (f.attrs["text"], bool(f.attrs["none"]), f.attrs["number"]) == ("text", False, 2)
            assert f["w"].value.tolist() == [1, 2]

        print(cPickle.load(open({str(PICKLES / "python2_protocol2.pkl")!r}))["W"].get_value().tolist())
    """)
    assert done.stdout == "[[-2.0, -1.0, 0.0], [1.0, 2.0, 3.0]]\n"


def test_weights_load_from_a_model_that_holds_graphs(run):
    done = run(f"""
        import pickle, theano
        model = pickle.load(open({str(PICKLES / "model_with_graph.pkl")!r}, "rb"), encoding="latin1")
        print((model["x"] * model["W"]).eval({{model["x"]: [3, 4]}}))
        fresh = theano.sandbox.rng_mrg.MRG_RandomStreams(7)
        print(model["streams"].uniform((2,)).eval() == fresh.uniform((2,)).eval())
        for use in (lambda: theano.function([model["x"]], model["y"]), lambda: model["activation"](1)):
            try:
                use()
            except (AttributeError, TypeError) as error:
                print("that Theano pickled is not supported" in str(error))
    """)
    assert done.stdout.splitlines() == ["[3. 8.]", "[ True  True]", "True", "True"]
