"""`save`: a function's inputs, weights and outputs, and the report of what cannot be written."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from graphc.compile.definition import Definition
from graphc.compile.function import Function
from graphc.graph import trial
from graphc.graph.errors import GraphTypeError
from graphc.graph.report import counted, listing, origin_rows, table
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves
from graphc.graph.variable import Apply, Variable
from graphc.onnx.errors import UnsupportedError
from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.converting import Conversion
from graphc.onnx.writing.pruning import all_nodes, prune
from graphc.onnx.writing.serialising import write
from graphc.onnx.writing.sizes import unknown_shape
from graphc.ops.random import threefry

_Refusal = tuple[str, Apply | None]


@trial.suspended()
def save(f: Function, path: str | os.PathLike[str]) -> None:
    """Write `f` as an ONNX file, with the present values of its shared variables. It needs no call.

    Inputs keep their names, and every axis that the graph allows is symbolic. If anything cannot be
    written, an `UnsupportedError` lists it all, and `path` is left as it was.
    """
    if not isinstance(f, Function):
        wraps = isinstance(getattr(f, "function", None), Function)
        hint = "; pass its attribute `function`" if wraps else ""
        raise GraphTypeError(f"onnx.save needs a compiled function, got a {type(f).__name__}{hint}")
    path, definition = os.fspath(path), f.maker.definition
    if not definition.output_count:
        raise UnsupportedError("onnx.save needs a function that has outputs")
    conversion = Conversion(f.maker.setup.mode)
    builder, (graph,) = conversion.builder, conversion.builder.graphs

    given: dict[Variable, Value] = {}
    for position, (spec, default) in enumerate(zip(definition.inputs, f._signature.defaults, strict=True)):
        x = spec.variable
        given[x] = builder.input(spec.name or x.name or f"input{position}", x.dtype, unknown_shape(x))
        if default is not None:
            builder.initializers[given[x].name] = default
    names = [builder.unique(name) for name in _output_names(f)]
    outputs = conversion.prepare(definition.results[: definition.output_count])
    read = leaves(outputs)
    for x in read:
        if isinstance(x, SharedVariable):
            given[x] = builder.weight(x.name or "shared", x.get_value())
    for value, name in zip(conversion.convert(outputs, given), names, strict=True):
        builder.output(value, name)

    needed = prune(graph) | {x.name for x in graph.inputs}
    refusals = [(node.refusal, node.source) for node in all_nodes(graph) if node.refusal]
    if any(node and node.op == threefry for _, node in refusals):
        read = [x for x in read if x.dtype != "uint64"]  # a draw's state is no further reason
    if refusals := [*refusals, *_refused_updates(definition, read)]:
        raise UnsupportedError(_report(refusals))
    if narrowed := sorted({node.op.name for node in builder.narrowed if node}):
        message = f"{listing(narrowed)} will be computed in float32, since runtimes have no float64 kernel"
        warnings.warn(message, stacklevel=3)
    weights = {name: array for name, array in builder.initializers.items() if name in needed}
    write(
        path,
        f.name or "graphc",
        graph,
        weights,
        builder.constant_names,
        _axis_labels(graph.inputs, graph.outputs, conversion.pinned),
    )


def _output_names(f: Function) -> list[str]:
    if isinstance(f._form, list):
        return [str(key) or "output" for key in f._form]
    definition = f.maker.definition
    return [x.name or f"output{n}" for n, x in enumerate(definition.results[: definition.output_count])]


def _axis_labels(inputs: Sequence[Value], outputs: Sequence[Value], pinned: dict[Any, int]) -> dict[Any, Any]:
    """For each symbol, its one value, or else a name from the first axis that has it."""
    labels: dict[Any, Any] = dict(pinned)
    for x in (*inputs, *outputs):
        for axis, size in enumerate(x.dims):
            labels.setdefault(size, size if isinstance(size, int) else f"{x.name}_dim{axis}")
    return labels


def _refused_updates(definition: Definition, read: Sequence[Variable]) -> Iterator[_Refusal]:
    """An update can be dropped if no output depends on it, as with a running mean or a count of calls."""
    states = [*(spec.variable for spec in definition.inputs if spec.update is not None), *definition.updated]
    pairs = zip(states, definition.results[definition.output_count :], strict=True)
    reading = set(read)
    if changed := [(x, new) for x, new in pairs if x in reading and new is not x]:
        names = [f"`{x}`" for x, _ in changed[:3]] + [f"{len(changed) - 3} more"] * (len(changed) > 3)
        reason = (
            f"each call changes {listing(names)}, which the outputs depend on, but a model has no state; "
            "compile a function without updates, or make the state an input and an output"
        )
        yield f"Updates: {reason}", changed[0][1].owner


def _report(refusals: Sequence[_Refusal]) -> str:
    """One entry for each reason and line."""
    entries = dict.fromkeys(
        table(f"{reason}.", origin_rows(node.origin) if node else []) for reason, node in refusals
    )
    headline = f"the function cannot be written as ONNX, for {counted(len(entries), 'reason')}."
    return "\n".join([headline, *entries])
