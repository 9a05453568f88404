"""The files of an exported library."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from graphc.activity import activity
from graphc.compile.function import Function
from graphc.exporting.covering import Covering, Served, cover
from graphc.exporting.gaps import Varies
from graphc.exporting.interface import Interface, Ranges
from graphc.exporting.routes import routes_of
from graphc.exporting.targets import Machine, machine_for
from graphc.exporting.weights import weights_file
from graphc.graph.errors import DeviceError
from graphc.graph.types import itemsize
from graphc.graph.variable import Constant, Variable
from graphc.runtime import library as runtime
from graphc.toolchain.c_compiler import FLAGS, GCC_FLAGS
from graphc.toolchain.cuda_compiler import compile_image, find_nvcc
from graphc.toolchain.failures import NotCached

_TEMPLATES = Path(__file__).with_name("templates")
_KERNELS_PER_UNIT = 24  # so that `make -j` has something to share out
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


def files(
    f: Function, arguments: Sequence[Any], name: str | None, target: str, ranges: Ranges
) -> dict[str, bytes]:
    if name is None:
        name = f.name if f.name and _IDENTIFIER.fullmatch(f.name) else "model"
    if not (isinstance(name, str) and _IDENTIFIER.fullmatch(name)):
        raise ValueError(f"name must be a C identifier that begins with a letter, got {name!r}")
    if name == "graphc":
        raise ValueError("the name graphc is the runtime's own; choose another")
    machine = machine_for(target, f.maker.flags)
    routes = routes_of(f.maker.definition, f.maker.setup, machine.generator.target.dialect)
    interface = Interface(f, routes, arguments, ranges)
    # One generator serves all, so a kernel that several Programs have is compiled once.
    modules: dict[int, Served] = {}
    coverings: list[Covering] = []
    for route in routes:
        coverings.append(covering := cover(route, interface, machine.generator))
        modules |= {served.index_bits: served for served in covering.served}
    errors = [own.error for own, route in zip(coverings, routes, strict=True) if not route.following]
    if all(errors) and (error := errors[0]):
        raise error
    programs = [served for covering in coverings for served in covering.served]
    read = dict.fromkeys(served.values[n] for served in programs for n in served.program.inputs)
    stored = interface.stored | {x: x.data for x in read if isinstance(x, Constant)}
    weights = weights_file(name, stored, f.maker.definition.results)
    slots: dict[Variable, int] = {x: n for n, x in enumerate([*interface.variables, *stored])}
    launched = {bits: _launched(own for own in programs if own.index_bits == bits) for bits in modules}

    device = "cuda" if machine.is_gpu else "cpu"
    parts = [
        "runtime.h",
        "script.h",
        "bind.c",
        *(["cuda.c"] if machine.is_gpu else ["pool.h", "pool.c", "cpu.c"]),
    ]
    own = {f"src/runtime/{part}": (runtime.FOLDER / part).read_bytes() for part in parts}
    symbols = sorted({*re.findall(r"\bgraphc_\w+", b"".join(own.values()).decode())})
    own |= {f"src/{part}": (_TEMPLATES / part).read_bytes() for part in ("tables.h", f"on_{device}.c")}
    kernels = _images(machine, modules) if machine.is_gpu else _units(name, modules)
    context = {
        **{"name": name, "NAME": name.upper(), "target": target, "machine": machine, "device": device},
        **{"interface": interface, "routes": list(zip(routes, coverings, strict=True)), "slots": slots},
        **{
            "stored": stored,
            "weights": weights,
            "modules": modules,
            "launched": launched,
            "symbols": symbols,
        },
        **{"parts": parts, "kernels": list(kernels), "flags": FLAGS, "gcc_flags": GCC_FLAGS},
        "scratch_bytes": runtime.SCRATCH_BYTES,
    }
    rendered = {
        path: _environment().get_template(f"{template}.j2").render(context).encode()
        for path, template in {
            f"{name}.h": "header.h",
            "main.c": "main.c",
            "Makefile": "Makefile",
            "src/library.c": "library.c",
            "src/tables.c": "tables.c",
        }.items()
    }
    return rendered | own | kernels | {f"{name}.safetensors": weights.header + weights.data}


def _launched(programs: Iterable[Served]) -> dict[str, int]:
    """The kernels that are not only parts of others, each with the shared memory that it needs."""
    found: dict[str, int] = {}
    for name, kernel in (item for served in programs for item in served.program.kernels.items()):
        if kernel.grids:
            found[name] = max(found.get(name, 0), kernel.shared_bytes)
    return found


def _units(prefix: str, modules: dict[int, Served]) -> dict[str, bytes]:
    if not modules or not (kernels := (program := modules[64].program).kernels):
        return {}
    texts = [kernel.source for kernel in kernels.values()]
    head = program.source[: program.source.index(texts[0])]
    units = {"src/kernels.h": head + "".join(f"#define {name} {prefix}_kernel_{name}\n" for name in kernels)}
    count = -(-len(texts) // _KERNELS_PER_UNIT)
    for n in range(count):
        units[f"src/kernels_{n}.c"] = "\n".join(['#include "kernels.h"\n', *texts[n::count]])
    return {path: text.encode() for path, text in units.items()}


def _images(machine: Machine, modules: dict[int, Served]) -> dict[str, bytes]:
    found, architecture = dict[str, bytes](), machine.generator.target.architecture
    for bits, served in modules.items():
        try:
            with activity("compile", f"compiling for {architecture}"):
                image = compile_image(find_nvcc(), served.program.source, architecture)
        except (NotCached, ImportError) as error:
            cause = error.cause if isinstance(error, NotCached) else f"PyCUDA cannot be imported ({error})"
            raise DeviceError(f"exporting for {architecture} needs nvcc and PyCUDA: {cause}") from None
        found |= {
            f"src/kernels_{bits}.cu": served.program.source.encode(),
            f"src/kernels_{bits}.fatbin": image,
        }
    return found


def _words(numbers: Iterable[int | Varies]) -> str:
    """A C array. It ends with a spare word, since C has no empty ones."""
    spelt = (
        f"VARIES({n.number})" if isinstance(n, Varies) else "INT64_MIN" if n == -(2**63) else str(int(n))
        for n in [*numbers, 0]
    )
    return "(const i64[]){" + "\n      ".join(textwrap.wrap(", ".join(spelt), 110)) + "}"


def _string(text: str | Sequence[int]) -> str:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    spelt = (chr(c) if 32 <= c < 127 and chr(c) not in "\\?" else f"\\{c:03o}" for c in data)
    return '"' + "".join(spelt).replace('"', '\\"') + '"'


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        words=_words, c_string=_string, itemsize=itemsize, is_in=lambda x, among: x in among
    )
    return environment
