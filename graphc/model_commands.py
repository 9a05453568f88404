"""`graphc inspect` and `graphc bench`: looking at the model in an ONNX file or a Darknet cfg."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import graphc
from graphc.graph.errors import GraphError, ShapeError
from graphc.graph.types import FLOATS, Array, TensorType
from graphc.graph.variable import Variable

_Declared = Sequence[int | str]  # an axis that varies has a name


def add_to(commands: Any) -> None:
    inspect = commands.add_parser("inspect", help="print a model file's plan, or write its page")
    inspect.add_argument("--html", metavar="PATH", help="write the page there")
    inspect.add_argument("--target", help="cpu, numpy, or a GPU architecture such as sm_90")
    inspect.set_defaults(action=_inspect)
    bench = commands.add_parser("bench", help="time a model file, and print its profile")
    bench.add_argument("--calls", type=_count, default=10, help="how many are timed (default: 10)")
    bench.set_defaults(action=_bench)
    for command in (inspect, bench):
        command.add_argument("file", type=Path, help="an ONNX file, or a Darknet .cfg")
        command.add_argument(
            "--shape",
            type=_named_shape,
            action="append",
            default=[],
            metavar="[INPUT=]N,N,...",
            help="an input's shape; axes that vary are otherwise guessed",
        )
        command.add_argument("--device", help="cpu, cuda, opencl or numpy")
        command.add_argument("--precision", help="such as tf32 or mixed_bfloat16")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1,3,224,224 or image=1,3,224,224")
    return name, tuple(map(int, sizes.split(",")))


@contextmanager
def _reported(command: str) -> Iterator[None]:
    try:
        yield
    except (GraphError, OSError, ValueError, ModuleNotFoundError) as error:
        notes = getattr(error, "__notes__", [])
        notes += ["Give the inputs' shapes with --shape."] * isinstance(error, ShapeError)
        sys.exit("\n".join([f"graphc {command}: {error}", *notes]))


def _inspect(options: argparse.Namespace) -> None:
    with _reported("inspect"):
        f, arguments = _opened(options)
        if options.html:
            graphc.inspect.html(f, options.html, arguments, options.target)
            print(f"Wrote {options.html}")
        else:
            print(f.plan(*arguments, target=options.target))


def _bench(options: argparse.Namespace) -> None:
    """The profiler's clocks take time too, so the calls are first timed without them."""
    with _reported("bench"):
        f, arguments = _opened(options)
        first, *later = (_seconds(f, arguments) for _ in range(options.calls + 1))
        profiled = f.copy(profile=True)
        for _ in range(options.calls + 1):
            profiled(*arguments)
    print(profiled.profile)
    shapes = ", ".join(str(x.shape) for x in arguments)
    print(f"\nOn {f.device}, for {shapes}: {1000 * statistics.median(later):.2f} ms a call", end="")
    print(f", the median of {len(later)}. The first took {first:.1f} s.")


def _seconds(f: graphc.Function, arguments: Sequence[Array]) -> float:
    started = time.perf_counter()
    f(*arguments)
    return time.perf_counter() - started


def _opened(options: argparse.Namespace) -> tuple[graphc.Function, list[Array]]:
    given, settings = dict(options.shape), {"device": options.device, "precision": options.precision}
    if options.file.suffix.lower() == ".cfg":
        network = graphc.darknet.load(options.file)
        (shape,) = _shapes({"x": network._declared_shape()}, given, ["float32"])
        inputs: list[Variable] = [TensorType("float32", [False] * len(shape))("x")]
        outputs = network.eval()(inputs[0], size=shape[-2:] if len(shape) >= 4 else None)
        return graphc.function(inputs, outputs, **settings), [_example(shape, "float32")]
    model = graphc.onnx.load(options.file)
    dtypes = [x.dtype for x in model.inputs()]
    shapes = _shapes(model.input_shapes(), given, dtypes)
    return model.function(**settings), list(map(_example, shapes, dtypes))


def _shapes(
    declared: Mapping[str, _Declared], given: Mapping[str, tuple[int, ...]], dtypes: Sequence[str]
) -> list[tuple[int, ...]]:
    """Axes of one name get one length. A shape that names no input is the first one's."""
    given = {name or next(iter(declared), ""): shape for name, shape in given.items()}
    if unknown := given.keys() - declared.keys():
        raise ValueError(f"the model has no input {min(unknown)}; it has {', '.join(declared)}")
    lengths = {a: n for name, shape in given.items() for a, n in zip(declared[name], shape, strict=False)}

    def length(size: int | str, guess: int) -> int:
        return size if isinstance(size, int) else guess if size == "?" else lengths.setdefault(size, guess)

    return [
        given.get(name) or tuple(map(length, sizes, _guess(len(sizes), dtype)))
        for (name, sizes), dtype in zip(declared.items(), dtypes, strict=True)
    ]


def _guess(rank: int, dtype: str) -> list[int]:
    """One image, one second of sound, or one row of tokens."""
    if dtype in FLOATS and rank in (2, 4):
        return [1, 3, 224, 224] if rank == 4 else [1, 16000]
    return [1, *[128] * rank]


def _example(shape: tuple[int, ...], dtype: str) -> Array:
    """A 1 serves as a token and in a mask."""
    return np.asarray(np.random.default_rng(0).random(shape) if dtype in FLOATS else np.ones(shape), dtype)
