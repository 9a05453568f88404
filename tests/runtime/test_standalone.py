"""The runtime is a C library that needs no Python."""

import subprocess
from pathlib import Path

import numpy as np

import graphc
import graphc.tensor as T
from graphc.runtime.library import FOLDER, SCRATCH_BYTES
from graphc.toolchain.c_compiler import command_line, find_compiler


def test_a_c_program_binds_and_runs_a_program_at_other_sizes(tmp_path):
    x = T.dmatrix("x")
    f = graphc.function([x], x.sum(1), device="cpu", dynamic_axes={x: (0, 1)})
    f(np.ones((3, 4)))
    program = f.maker.region.segments[0].programs.existing((3, 4)).program
    header = [f"void {name}(const long long*, long long, long long, void*);" for name in program.kernels]
    header += [
        f"static void* const kernels[] = {{{', '.join(program.kernels)}}};",
        f"static const long long code[] = {{{str(list(program.code))[1:-1]}}};",
        f"static const long long script[] = {{{str(list(program.script))[1:-1]}}};",
        f"enum {{ ARENA_BYTES = {program.arena_bytes}, SCRATCH_BYTES = {SCRATCH_BYTES} }};",
    ]
    (tmp_path / "program.h").write_text("\n".join(header))
    (tmp_path / "kernels.c").write_text(program.source)
    sources = [Path(__file__).with_name("standalone.c"), "kernels.c"]
    sources += [path for path in FOLDER.glob("*.c") if path.name != "python.c"]
    command = [word for word in command_line(find_compiler()) if word != "-shared"]
    subprocess.run([*command, "-I.", f"-I{FOLDER}", *sources, "-lm"], cwd=tmp_path, check=True)

    def printed(rows, columns):
        return subprocess.check_output([tmp_path / "a.out", str(rows), str(columns)], text=True)

    for rows, columns in [(5, 7), (2, 100_000)]:
        expected = np.arange(rows * columns).reshape(rows, columns).sum(1)
        assert list(map(int, printed(rows, columns).split())) == list(expected)
    assert printed(5, 1) == "another family\n"
