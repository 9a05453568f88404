"""New processes that run these benchmarks on the graphc of PYTHONPATH, or else on this checkout's."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# pickle comes late, so that a function which times its own imports finds nothing loaded.
_CALL = """
from {module} import {name}
result = {name}(*{arguments!r})
import pathlib, pickle
pathlib.Path({path!r}).write_bytes(pickle.dumps(result))
"""


@contextmanager
def python(cache=None, variables=()):
    """A function that runs Python and returns what it printed. Without `cache`, graphc's starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "benchmarks").symlink_to(_HERE)  # ahead of the other checkout's own benchmarks
        own = os.environ | dict(variables)
        own["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, own.get("PYTHONPATH"), str(_HERE.parent)]))
        own["GRAPHC_FLAGS"] = f"{own.get('GRAPHC_FLAGS', '')},cache_dir={cache or Path(folder, 'cache')}"
        own.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed graphc has its bytecode
        # -P, or the working folder's graphc would come first.
        yield lambda *arguments: subprocess.check_output(
            [sys.executable, "-P", *arguments], env=own, text=True
        )


def call(function, *arguments, cache=None, variables=()):
    """The result of the function with this dotted name. The arguments must be literals."""
    module, _, name = function.rpartition(".")
    with python(cache, variables) as run, tempfile.NamedTemporaryFile() as result:
        run("-c", _CALL.format(module=module, name=name, arguments=arguments, path=result.name))
        return pickle.load(result)


def graphc_folder():
    """The one that is measured."""
    with python() as run:
        return run(
            "-c", "import importlib.util as u; print(*u.find_spec('graphc').submodule_search_locations)"
        ).strip()
