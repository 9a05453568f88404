"""Programs for every size in a range: each is planned at sizes that none so far serves.

Sizes that a shape rule refuses make families too, whose guards lead to a message in place of a script.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphc.activity import activity
from graphc.backends.codegen import Generator
from graphc.execute.out_of_memory import check_tensors
from graphc.execute.planner import Planner
from graphc.exporting.gaps import Gaps, TooManyBoxes, Varies
from graphc.exporting.interface import Interface
from graphc.exporting.routes import Route, refusal
from graphc.graph.errors import GraphError, ShapeError
from graphc.graph.evaluate import blame
from graphc.graph.report import origin_rows, table
from graphc.graph.shapes import Shapes
from graphc.graph.sizes import Family, Free, Pattern, Varying, differ
from graphc.graph.tape import Tape, decoded, encoded
from graphc.graph.variable import Apply, Variable
from graphc.ops.checks import Check, Lengths
from graphc.ops.ctc import CTC
from graphc.ops.indexing import Gather, Scatter
from graphc.ops.scan import Scan
from graphc.ops.softmax import Pick, SoftmaxCrossEntropy
from graphc.ops.templated import Templated
from graphc.runtime.program import Program

MARK = "\x01"  # in a message, where a call's size goes
_MOST_PROGRAMS, _MOST_REFUSALS = 256, 1024
_SAMPLES = 96
_ADDRESSABLE = 2**62  # bytes


class Served(NamedTuple):
    free: Sequence[int | Varies]
    program: Program
    values: Sequence[Variable]  # that its `inputs` count
    failures: Sequence[str]  # a message for each status word
    index_bits: int


class Refused(NamedTuple):
    free: Sequence[int | Varies]
    code: Sequence[int]
    message: str
    shown: Sequence[int]  # the register for each mark
    error: GraphError  # at the sizes where it was found


@dataclass
class Covering:
    served: list[Served] = field(default_factory=list)
    refused: list[Refused] = field(default_factory=list)
    error: GraphError | None = None  # that the example arguments meet


class _Marking(Family):
    """A message about its sizes has marks for them, so that it suits every call of the family."""

    def __init__(self, pattern: Pattern, values: Sequence[int]) -> None:
        super().__init__(pattern, values)
        self.shown: list[Varying] = []

    def spell(self, size: Varying) -> str:
        self.shown.append(size)
        return f"{MARK}{len(self.shown) - 1}{MARK}"


def cover(route: Route, interface: Interface, generator: Generator) -> Covering:
    found, gaps = Covering(), Gaps([(size.least, size.most) for size in interface.sizes])
    point = example = tuple(size.example for size in interface.sizes)
    while True:
        with activity("plan", "planning"):
            family = _family_at(point, route, interface, generator)
        if isinstance(family, Served):
            found.served.append(family)
        else:
            found.refused.append(family)
            found.error = family.error if point == example else found.error
        code = family.program.code if isinstance(family, Served) else family.code
        try:
            gaps.remove(decoded(code), family.free)  # type: ignore[arg-type]
        except TooManyBoxes:
            raise _too_wide(interface, "it takes too long to show that every size is served") from None
        if not gaps:
            return found
        if point in gaps or len(found.served) >= _MOST_PROGRAMS or len(found.refused) >= _MOST_REFUSALS:
            raise _too_wide(interface, "too many sizes need a plan of their own")
        point = gaps.sample()


def _too_wide(interface: Interface, cause: str) -> GraphError:
    listed = ", ".join(f"{size.name} from {size.least} to {size.most}" for size in interface.sizes)
    return GraphError(f"The function cannot be exported for {listed}: {cause}. Give narrower `ranges`.")


def _at(point: Sequence[int], free: Sequence[int | Varies]) -> list[int]:
    return [point[n.number] if isinstance(n, Varies) else n for n in free]


def _samples(interface: Interface) -> list[list[int]]:
    """Spread evenly over the ranges, on a logarithmic scale. A Program has each method that wins at one."""
    lows, highs = np.log([[max(2, size.least), max(2, size.most)] for size in interface.sizes] or [[2, 2]]).T
    shares = np.random.default_rng(0).permuted(np.tile(np.linspace(0, 1, _SAMPLES), (len(lows), 1)), axis=1)
    spread: list[list[int]] = np.rint(np.exp(lows + shares.T * (highs - lows))).astype(int).tolist()
    return [[max(2, size.example) for size in interface.sizes], *spread]


def _family_at(
    point: Sequence[int], route: Route, interface: Interface, generator: Generator
) -> Served | Refused:
    segment = route.segment
    while True:
        planner, states = segment.planner, [] if route.following else interface.states
        free = interface.free_sizes(planner)
        sizes = _at(point, free)
        pattern = tuple(
            Free(free.index(own)) if isinstance(own, Varies) and size > 1 else size
            for own, size in zip(free, sizes, strict=True)
        )
        family = _Marking(pattern, sizes)
        try:
            _check(planner, planner.analysis.infer(family.sizes()), states, interface)
            break
        except GraphError as error:
            if not segment.has_guessed:
                return _refused(error, family, free, planner)
            segment = segment.cautious
    planned = planner.planned(
        pattern, sizes, generator, samples=[_at(own, free) for own in _samples(interface)]
    )
    _check(planner, planned.assembly.shapes, states, interface)  # for its guards
    if isinstance((program := planner.encoded(planned)).code, list):
        raise _bound_in_python(planner)
    failures = [_failure(planner.groups[step].head, planner) for step in program.checked_steps]
    return Served(free, program, [*planner.leaves, *planner.key.constants], failures, generator.index_bits)


def _check(planner: Planner, shapes: Shapes, states: Sequence[Variable], interface: Interface) -> None:
    check_tensors(shapes, (), "memory", _ADDRESSABLE)
    for old, new, written in zip(states[::-1], planner.outputs[::-1], planner.written[::-1], strict=False):
        if any(map(differ, shapes.of[new], shape := interface.stored[old].shape)):
            assert new.owner
            with blame(written.owner or new.owner, ()):
                raise ShapeError(
                    f"the update of `{old}` has shape {shapes.of[new]}, "
                    f"but exported state keeps its shape, {shape}"
                )


def _refused(error: GraphError, family: _Marking, free: Sequence[int | Varies], planner: Planner) -> Refused:
    tape = Tape(family)
    tape.check_pattern()
    tape.check_guards()
    parts = error.cause.split(MARK)
    texts, shown = parts[::2], [family.shown[int(number)] for number in parts[1::2]]
    registers = [*map(tape.register, shown)]
    if (code := encoded(tape.instructions)) is None:
        raise _bound_in_python(planner)
    cause = texts[0] + "".join(f"{size.value}{text}" for size, text in zip(shown, texts[1:], strict=True))
    node = error.node
    assert node
    plain = type(error)(table(f"{node.op_name}: {cause}.", origin_rows(node.origin)))
    return Refused(free, code, _about(node, MARK.join(texts)), registers, plain)


def _bound_in_python(planner: Planner) -> GraphError:
    nodes = planner.analysis.nodes
    if node := next((node for node in nodes if isinstance(node.op, Templated)), None):
        return refusal(node, f"the shape rule of {node.op_name} needs Python at sizes that vary")
    return GraphError("The function cannot be exported: a product of its sizes does not fit in 64 bits.")


def _about(node: Apply, cause: str) -> str:
    frames = node.origin.frames
    line = f" ({os.path.basename(frames[0].file)}:{frames[0].line})" if frames else ""
    return f"{node.op_name}: {cause}{line}"


def _failure(head: Apply, planner: Planner) -> str:
    """What a step's status word means. A loop has one for its whole body."""
    nodes, causes = [head], list[str]()
    for node in nodes:
        nodes += node.op.analysis.nodes if isinstance(node.op, Scan) else ()
        causes += [_about(node, cause)] if (cause := _cause(node)) else []
    if planner.setup.mode.nan_guard:
        causes.append(_about(head, "the NaN guard found a NaN or an infinity in its step"))
    return "; or ".join(dict.fromkeys(causes))


def _cause(node: Apply) -> str:
    match node.op:
        case Gather() | Scatter():
            return f"an index is out of range for `{node.inputs[0]}`"
        case Pick() | SoftmaxCrossEntropy():
            return f"a label in `{node.inputs[1]}` is out of range"
        case CTC():
            return (
                f"a label in `{node.inputs[1]}` or an input length is out of range, or a label is the blank"
            )
        case Lengths(what=what):
            return f"an example's {what} is out of range"
        case Check(message=message):
            return message.removesuffix(".")
    return ""
