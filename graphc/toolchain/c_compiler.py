"""Running the C compiler, through the cache."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graphc.toolchain import cache
from graphc.toolchain.failures import NotCached, failure
from graphc.toolchain.host import host, thread_count
from graphc.toolchain.loader import load

# Nothing here changes a value: no -ffast-math, and multiply-adds only where the source asks for them.
FLAGS = (
    "-std=gnu11 -O2 -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing "
    "-fPIC -pthread -pipe -Werror=implicit-function-declaration"
)
GCC_FLAGS = "-ftree-vectorize -funswitch-loops -fversion-loops-for-strides"
GCC_FLAGS += " -fno-tree-loop-distribute-patterns"  # most copies are too short to pay for calling memcpy
# These passes turn a chain of selects into branches, which then defeat gcc's own vectoriser.
GCC_FLAGS += " -fno-thread-jumps -fno-tree-pre -fno-tree-sink"
# gcc's induction variable pass may write an address as 0 + 2 * p - (p + i), with null as its base. Its later
# pure-const and modref passes take that for a null dereference, ignore the stores that follow, and so drop
# the call of the kernel. With this flag no pass concludes anything from a null base.
GCC_FLAGS += " -fno-delete-null-pointer-checks"
_FUNCTIONS_PER_UNIT = 8

NO_COMPILER = "no C compiler was found ($CC, cc, gcc or clang)"


def _named_command() -> list[str]:
    return shlex.split(os.environ.get("CC", ""))


def find_compiler() -> list[str] | None:
    """The command in $CC, or else the first of cc, gcc and clang."""
    for command in [named] if (named := _named_command()) else (["cc"], ["gcc"], ["clang"]):
        if program := shutil.which(command[0]):
            return [program, *command[1:]]
    return None


def command_line(compiler: Sequence[str]) -> list[str]:
    """The compiler with all of its flags."""
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    is_clang = platform.system() == "Darwin" or "clang" in " ".join(
        [os.path.realpath(compiler[0]), *compiler]
    )
    command = [*compiler, native, "-shared", *FLAGS.split(), *([] if is_clang else GCC_FLAGS.split())]
    if host().vector_bytes == 64:  # left alone, both compilers use half of each vector
        command.append("-mprefer-vector-width=512")
    return command


def load_library(compiler: list[str] | None, source: str, functions: Sequence[str] = ()) -> ctypes.CDLL:
    """`source` ends with `functions`. If they are many, each processor compiles a share.

    With no compiler, what any compiler made with the same options will do.
    """
    options = [word for word in compiler or _named_command() if word.startswith("-")]
    ingredients = [source, *options, FLAGS, GCC_FLAGS, host().identity]
    if not compiler:
        if not (entry := cache.find_from_any_tool(".so", ingredients)):
            raise NotCached(NO_COMPILER)
        return load(entry.code)
    command = command_line(compiler)

    def run(arguments: Sequence[str], text: str = "") -> None:
        done = subprocess.run(
            [*command, *arguments], input=text, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise failure(compiler[0], done.stderr, text or source, ".c")

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="graphc-") as scratch:
            library = str(Path(scratch, "module.so"))
            if (count := min(thread_count(), len(functions) // _FUNCTIONS_PER_UNIT)) < 2:
                run(["-x", "c", "-", "-o", library, "-lm"], source)
            else:
                head, by_size = source[: source.index(functions[0])], sorted(functions, key=len)
                units = {f"{library}.{n}.o": head + "\n".join(by_size[n::count]) for n in range(count)}
                with ThreadPoolExecutor(count) as pool:
                    list(pool.map(lambda name: run(["-c", "-x", "c", "-", "-o", name], units[name]), units))
                run([*units, "-o", library, "-lm"])
            return Path(library).read_bytes()

    return load(cache.cached(".so", ingredients, build, [*command, cache.tool_identity(compiler[0])]).code)
