"""Branches and loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx

import graphc.tensor as T
from graphc.graph.patterns import uniform_value
from graphc.graph.sizes import Shape
from graphc.graph.variable import Variable
from graphc.ifelse import ifelse
from graphc.onnx.errors import FormatError, UnsupportedError
from graphc.onnx.reading.context import Context, NotFixedError, Value, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.ops.constants import constant
from graphc.ops.shape import rebroadcast
from graphc.tensor.arguments import one_axis
from graphc.tensor.scan import run_loop, until

_ENDLESS = 2**31 - 1  # a trip count that is this or more stands for none
_Step = Callable[[Sequence[Variable], Sequence[Variable]], tuple[list[Any], list[Any], Variable | None]]


def _tensors(values: Sequence[Value], what: str) -> list[Variable]:
    if len(tensors := [x for x in values if isinstance(x, Variable)]) < len(values):
        raise UnsupportedError(f"graphc cannot pass a sequence or an optional through {what}")
    return tensors


def _either(c: Context, a: Shape, b: Shape) -> Shape:
    return tuple(own if own == other else c.facts.unknown() for own, other in zip(a, b, strict=True))


@converts("If")
def branch(
    c: Context, condition: Variable, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> Any:
    if (known := c.known(condition)) is not None:
        return tuple(c.subgraph(then_branch if known.item() else else_branch, []))
    first, second = (_tensors(c.subgraph(side, []), "a branch") for side in (then_branch, else_branch))
    if [x.ndim for x in first] != [x.ndim for x in second]:
        raise NotFixedError("a condition between results of different ranks", condition)
    results = zip(ifelse(c.scalar(condition), first, second), first, second, strict=True)
    return tuple(c.facts.declare(y, _either(c, c.facts.shape(a), c.facts.shape(b))) for y, a, b in results)


class _WidenedError(Exception):
    """A state's shape changes from step to step, so the body must be built again without counting on it."""


def _looped(
    c: Context,
    step: _Step,
    sequences: Sequence[Variable],
    initial: Sequence[Variable],
    row_count: int,
    steps: Variable | None = None,
    is_endless: bool = False,
) -> tuple[list[Variable], list[Variable]]:
    """The final states and the stacked rows. `step` gives the next states, the rows, and when to stop."""
    shapes, row_shapes = [c.facts.shape(x) for x in initial], list[Shape]()
    varying: set[tuple[int, int]] = set()

    def body(*arguments: Variable) -> Any:
        elements, states = arguments[: len(sequences)], arguments[len(sequences) :]
        given = [*(c.facts.shape(x)[1:] for x in sequences), *shapes]
        for x, shape in zip(arguments, given, strict=True):
            c.facts.declare(x, shape)
        following, rows, stop = step(*([c.facts.settled(x) for x in part] for part in (elements, states)))
        if [x.ndim for x in _tensors(following, "a loop")] != [x.ndim for x in states]:
            raise UnsupportedError("the rank of a state changes from step to step")
        changed = {
            (n, axis)
            for n, x in enumerate(following)
            for axis, size in enumerate(c.facts.shape(x))
            if size != shapes[n][axis]
        }
        if changed - varying:
            varying.update(changed)
            shapes[:] = [
                _either(c, shape, c.facts.shape(x)) for shape, x in zip(shapes, following, strict=True)
            ]
            raise _WidenedError
        row_shapes[:] = map(c.facts.shape, _tensors(rows, "a loop"))
        return [[*following, *rows], *([] if stop is None else [until(stop)])]

    while True:
        starts = [
            rebroadcast(x, [size == 1 for size in shape]) for x, shape in zip(initial, shapes, strict=True)
        ]
        outputs, is_open = [*starts, *[None] * row_count], is_endless or bool(varying)
        try:
            loop = run_loop(body, sequences, outputs, n_steps=steps, name=c.node.name, open_ended=is_open)
        except _WidenedError:
            continue
        finals = list(map(c.facts.declare, loop.last, shapes))
        length = c.facts.shape(sequences[0])[0] if sequences else c.facts.unknown()
        stacks = zip(loop.stacks[len(initial) :], row_shapes, strict=True)
        return finals, [c.facts.declare(x, (length, *shape)) for x, shape in stacks]


@converts("Loop")
def loop(
    c: Context, count: Variable | None, condition: Variable | None, *initial: Value, body: onnx.GraphProto
) -> Any:
    """Without a condition, the one that the body gives is ignored."""
    if count is None and condition is None:
        raise FormatError("it has neither a trip count nor a condition, so it would never end")
    most = fixed_size(_ENDLESS) if count is None else c.entries(count)[0]
    steps, is_endless = T.maximum(most, 0), (uniform_value(most) or 0) >= _ENDLESS
    steps = c.facts.settled(steps if condition is None else steps * c.scalar(condition))

    def step(_: Sequence[Variable], states: Sequence[Variable]) -> Any:
        *carried, number = states
        goes_on, *results = c.subgraph(body, [number, constant(1, dtype="bool"), *carried])
        stop = None if condition is None or c.known(goes_on) else ~c.scalar(goes_on)
        return [*results[: len(carried)], number + 1], results[len(carried) :], stop

    finals, stacks = _looped(
        c,
        step,
        [],
        [*_tensors(initial, "a loop"), fixed_size(0)],
        len(body.output) - 1 - len(initial),
        steps,
        is_endless,
    )
    return *finals[:-1], *stacks


def _or_zeros(settings: Sequence[int]) -> Iterable[int]:
    return settings or itertools.repeat(0)


@converts("Scan")
def scan(
    c: Context,
    *inputs: Variable,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Any:
    if c.version < 9:
        raise UnsupportedError("graphc has Scan from opset 9 on")
    initial, given = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sequences = []
    for x, axis, backwards in zip(
        given, _or_zeros(scan_input_axes), _or_zeros(scan_input_directions), strict=False
    ):
        first = one_axis(axis, x.ndim)
        moved = x.transpose(first, *(own for own in range(x.ndim) if own != first))
        sequences.append(moved[::-1] if backwards else moved)

    def step(elements: Sequence[Variable], states: Sequence[Variable]) -> Any:
        results = c.subgraph(body, [*states, *elements])
        return results[: len(states)], results[len(states) :], None

    finals, stacks = _looped(c, step, sequences, initial, len(body.output) - len(initial))
    for y, axis, backwards in zip(
        stacks, _or_zeros(scan_output_axes), _or_zeros(scan_output_directions), strict=False
    ):
        place = one_axis(axis, y.ndim)
        finals.append(
            (y[::-1] if backwards else y).transpose(*range(1, place + 1), 0, *range(place + 1, y.ndim))
        )
    return tuple(finals)
