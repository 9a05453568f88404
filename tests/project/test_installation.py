"""graphc, installed as a user would, and run from outside the checkout."""

import ast
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile

import pytest

from tests.optional import require
from tests.support import ROOT, run_python

SCRIPT = """
import graphc, graphc.cuda_templates, graphc.ops, graphc.tensor as T
x = T.dmatrix()
f = graphc.function([x], x.dot(x).sum(), device="cpu")
print(f([[1, 2], [3, 4]]), f.device, "__global__" in f.plan((2, 2), target="sm_90").source)
assert "class Pane" in graphc.inspect.html(f).text
print(graphc.__file__, graphc.ops.__file__, graphc.cuda_templates.__file__, sep="\\n")
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "tests", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder, True, ignored)


def tracked_files():
    """The package's, without the links that put ops/ and cuda_templates/ inside graphc/."""
    names = call("git", "ls-files", "graphc", "ops", "cuda_templates", cwd=ROOT).splitlines()
    return [name for name in names if (ROOT / name).is_file()]


def assert_archives_are_whole(dist):
    (wheel,), (archive,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(archive) as tar:
        in_wheel = set(zipped.namelist())
        in_archive = {member.name.partition("/")[2] for member in tar if member.isfile()}
    tracked = tracked_files()
    assert {"graphc/py.typed", "cuda_templates/map.cu.j2"} <= set(tracked)
    assert [name for name in tracked if name not in in_archive] == []
    assert [name for name in tracked if "graphc/" + name.removeprefix("graphc/") not in in_wheel] == []


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_it_runs_from_outside_the_checkout(route, tmp_path):
    source, site = copy_of_the_checkout(tmp_path / "source"), tmp_path / "site"
    if route == "wheel":
        require("build")
        call(
            sys.executable, "-m", "build", "--no-isolation", source
        )  # the wheel is made from the source archive
        (requirement,) = source.glob("dist/*.whl")
        assert_archives_are_whole(source / "dist")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
            call("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(source)

    result, *files = call(
        sys.executable, "-c", SCRIPT, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}
    ).splitlines()
    assert result == "54.0 cpu True" and all(file.startswith(str(site)) for file in files)
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["bin", "graphc", "graphc"]
    assert (site / "graphc" / "py.typed").exists()


def imports(node, lazy=False):
    """The top-level package of each import, and whether it waits for a function to be called."""
    match node:
        case ast.Import(names):
            yield from ((alias.name.split(".")[0], lazy) for alias in names)
        case ast.ImportFrom(name, level=0) | ast.Call(ast.Name("import_module"), [ast.Constant(name)]):
            yield name.split(".")[0], lazy
    for child in ast.iter_child_nodes(node):
        yield from imports(child, lazy or isinstance(node, ast.FunctionDef))


def test_every_import_is_a_base_dependency_or_a_lazy_one_of_an_extra():
    def names(requirements):
        return {re.match(r"[\w-]+", requirement)[0].lower() for requirement in requirements}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    base, extras = names(project["dependencies"]), project["optional-dependencies"]
    for_users = extras.keys() - {"test", "lint", "benchmarks", "examples"}
    optional = names(requirement for extra in for_users for requirement in extras[extra])
    found = {
        (package, lazy, name)
        for name in tracked_files()
        if name.endswith(".py")
        for package, lazy in imports(ast.parse((ROOT / name).read_bytes()))
        if package not in {"graphc", *sys.stdlib_module_names}
    }

    def allowed(name, lazy):
        """The ONNX and OpenCL packages are themselves imported lazily. onnx brings protobuf."""
        if name.startswith("graphc/onnx/"):
            return base | {"onnx", "google"}
        return base | (optional if lazy else {"pyopencl"} if "opencl" in name else set())

    assert [(package, name) for package, lazy, name in found if package not in allowed(name, lazy)] == []
    plan = "x = graphc.tensor.fvector(); graphc.function([x], -x).plan((2,), target='opencl')"
    run_python(
        "-c", f"import sys, graphc, graphc.cli; {plan}; assert not {{'onnx', 'pyopencl'}} & {{*sys.modules}}"
    )
    assert base <= {package for package, _, _ in found}


@pytest.mark.sweep
@pytest.mark.simulated
def test_the_readmes_commands_start_cuda_with_only_a_driver(tmp_path):
    readme = (ROOT / "README.md").read_text("utf-8")
    commands = re.search(r"## With only NVIDIA's driver.*?```sh\n(.*?)```", readme, re.DOTALL)[1]
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    call(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    wheels = sysconfig.get_path("purelib", "venv", {"base": venv}) + "/nvidia/cu13"
    # The wheels' nvcc comes before any toolkit. Without PYTHONPATH, the simulator's own PyCUDA is gone.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = os.pathsep.join([f"{venv}/bin", f"{wheels}/bin", os.environ["PATH"]])
    environment["GRAPHC_FLAGS"] = f"cache_dir={tmp_path / 'cache'},tune=off,device=cuda"

    said = call("sh", "-ec", commands, cwd=copy_of_the_checkout(tmp_path / "source"), env=environment)
    assert f"{wheels}/bin/nvcc: release 13.0" in said and re.search("^ok +run on cuda", said, re.MULTILINE)
    script = example + "import pycuda\nprint(step.device, pycuda.__file__)"
    loss, *_, last = call(venv / "bin/python", "-c", script, cwd=tmp_path, env=environment).splitlines()
    assert float(loss) == pytest.approx(math.log(3)) and last.startswith(f"cuda:0 {venv}")
