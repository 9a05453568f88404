"""The `graphc` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import graphc
from graphc import doctor, model_commands
from graphc.compat import launcher
from graphc.graph.errors import DeviceError
from graphc.graph.report import counted
from graphc.toolchain import cache, pycuda_build


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="graphc", description="A symbolic graph compiler.")
    parser.add_argument("--version", action="version", version=f"graphc {graphc.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    run = commands.add_parser(
        "run",
        help="run a program that was written for Theano",
        description="Run a Theano, Lasagne or Keras program as `python` would, with graphc as Theano.",
        usage="graphc run [-h] (script.py | -m module) [argument ...]",
    )
    run.add_argument("-m", dest="module", action="store_true", help="the program is a module's name")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the program, then its own arguments")
    run.set_defaults(action=lambda options: _run(run, options))

    model_commands.add_to(commands)

    check = commands.add_parser(
        "doctor",
        help="check the compilers and the GPU, and run a small model",
        description="Say what is installed, and how to get what is missing. The status is 1 if a part fails.",
    )
    check.set_defaults(action=lambda options: sys.exit(doctor.main()))

    build = commands.add_parser(
        "build-pycuda",
        help="build and install PyCUDA, with no need for a CUDA toolkit",
        description="Have pip build PyCUDA against nvcc's headers, without cuRAND. It replaces any other.",
    )
    build.set_defaults(action=lambda options: _build_pycuda())

    store = commands.add_parser("cache", help="show or empty the cache of compiled code")
    store.add_argument("task", choices=["info", "clear"], help="clear removes only graphc's own files")
    store.set_defaults(action=lambda options: _cache(options.task))

    options = parser.parse_args(argv)
    options.action(options)


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        parser.error("name the program to run")
    launcher.run(words[0], words[1:], is_module=options.module)


def _build_pycuda() -> None:
    try:
        pycuda_build.install()
    except (DeviceError, OSError) as error:
        sys.exit(f"graphc build-pycuda: {error}")


def _cache(task: str) -> None:
    try:
        kinds = cache.contents()
        files = {path: size for sizes in kinds.values() for path, size in sizes.items()}
        total = f"{counted(len(files), 'file')}, {sum(files.values()) / 2**20:.1f} MiB"
        if task == "clear":
            for path in files:
                path.unlink(missing_ok=True)
            print(f"Removed {total}, from {cache.folder()}")
            return
    except OSError as error:
        sys.exit(f"graphc cache {task}: {error}")
    print(f"{cache.folder()}: {total}")
    for kind, sizes in kinds.items():
        if sizes:
            print(f"{len(sizes):>8} {kind:<18}{sum(sizes.values()) / 2**20:>8.1f} MiB")
    if distrust := cache.distrust():
        print(f"It is not trusted: {distrust.cause}; {distrust.remedy}")
