"""Loops and branches; and the ops that only Python can run, which are refused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphc.graph.variable import Variable
from graphc.onnx.writing.builder import Graph, Value
from graphc.onnx.writing.indexing import END
from graphc.onnx.writing.registry import Site, Unwritable, converts
from graphc.onnx.writing.sizes import new_length
from graphc.ops.branch import Branch, Defer, Force
from graphc.ops.python import Performed
from graphc.ops.scan import Scan

_DEEPEST = 30  # protobuf reads messages to a depth of 100, and a graph inside another takes three


def _check_depth(site: Site[Any]) -> None:
    if len(site.builder.graphs) > _DEEPEST:
        raise Unwritable(f"a file cannot hold more than {_DEEPEST} loops and branches inside one another")


@converts(Scan)
def _scan(site: Site[Scan], *inputs: Value) -> list[Value | None]:
    """As Loop, since ONNX's Scan can neither stop early nor run without a sequence."""
    _check_depth(site)
    op, builder = site.op, site.builder
    steps, sequences, initial, invariants = op.split_inputs(inputs)
    # A loop stacks what its gradient would read, too.
    wanted = [n for n, stack in enumerate(op.split_outputs(site.node.outputs).stacks) if stack in site.used]
    body = site.prepare([*op.next_states, *(op.rows[n] for n in wanted), *op.stop])
    rows: list[Value] = []

    def step(t: Value, count: Value, *states: Value) -> tuple[list[Value], list[Value], Value | None]:
        elements = [replace(x.op("Gather", t), shape=x.dims[1:]) for x in sequences]
        results = site.convert(body, dict(zip(op.parameters, (*elements, *states, *invariants), strict=True)))
        rows.extend(results[len(states) :][: len(wanted)])
        return [count + 1, *results[: len(states)]], rows, results[-1] if op.stop else None

    count, *results = builder.loop(steps.cast("int64"), [builder.constant(0), *initial], step)
    final = [replace(x, shape=start.shape) for x, start in zip(results, initial, strict=False)]
    stacks: list[Value | None] = [None] * len(op.rows)
    for n, row, stack in zip(wanted, rows, results[len(initial) :], strict=True):
        stacks[n] = _stack(stack, row, op.kept[n])
    return [*final, *stacks, *([count] if op.stop else [])]


def _stack(stack: Value, row: Value, kept: int | None) -> Value:
    """After no step, a runtime cannot know a row's shape. It is restored, as far as it is known outside."""
    lengths = [stack.builder.measured(size) for size in row.dims]
    shape = [size if length else new_length() for size, length in zip(row.dims, lengths, strict=True)]
    if not all(isinstance(size, int) for size in shape):
        stack = stack.reshape([length or stack.length(axis) for axis, length in enumerate([None, *lengths])])
    return replace(stack.cut(0, -kept, END) if kept else stack, shape=(new_length(), *shape))


@converts(Branch)
def _branch(site: Site[Branch], condition: Value, *arguments: Value) -> list[Value]:
    _check_depth(site)
    op, builder = site.op, site.builder

    def side(results: Sequence[Variable]) -> Graph:
        with builder.subgraph() as graph:
            for value in site.convert(results, dict(zip(op.parameters, arguments, strict=True))):
                builder.output(value)
        return graph

    dtypes = [x.dtype for x in site.node.outputs]
    return builder.node(
        "If", [condition], dtypes, then_branch=side(op.if_true), else_branch=side(op.if_false)
    )


@dataclass(frozen=True, eq=False)
class _Thunk:
    """ONNX has none, so its nodes are written wherever it is forced."""

    op: Defer
    arguments: Sequence[Any]


@converts(Defer)
def _defer(site: Site[Defer], *arguments: Any) -> _Thunk:
    return _Thunk(site.op, arguments)


@converts(Force)
def _force(site: Site[Force], thunk: _Thunk) -> Value:
    if not (results := site.builder.recall(thunk)):
        results = site.convert(thunk.op.results, dict(zip(thunk.op.parameters, thunk.arguments, strict=True)))
        site.builder.remember(thunk, results)
    value: Value = results[site.op.number]
    return value


@converts(Performed)
def _performed(site: Site[Performed], *inputs: Value) -> None:
    raise Unwritable("it is defined by Python or by a kernel of its own; build it from graphc's ops")
