"""The report for a plan that does not fit on its device: what takes the room."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from graphc.backends.program import ARENA, NoRoom
from graphc.graph.errors import OutOfMemoryError
from graphc.graph.evaluate import blame
from graphc.graph.report import built_at
from graphc.graph.shapes import Shapes
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import concrete
from graphc.graph.types import itemsize
from graphc.graph.variable import Variable
from graphc.plan.fusion import Group

_LISTED = 8
_INDEXABLE = 2**62  # bytes


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"


def _built_at(variable: Variable) -> str:
    line = built_at(variable.owner.origin) if variable.owner else ""
    return f"  [{line}]" if line else ""


def check_tensors(shapes: Shapes, stored: Container[Variable], device: str, capacity: int) -> None:
    """Before anything is compiled: an error for the first tensor that could never fit, or be indexed."""
    for x, shape in shapes.of.items():
        nbytes = math.prod(max(1, size) for size in concrete(shape)) * itemsize(x.dtype)
        if x.owner and nbytes > (capacity if x in stored and 0 not in shape else _INDEXABLE):
            with blame(x.owner, ()):
                raise OutOfMemoryError(
                    f"its result, {x.dtype}{concrete(shape)}, takes {_size(nbytes)}, "
                    f"and {device} has {_size(capacity)} in all"
                )


def out_of_memory(failure: NoRoom, groups: Sequence[Group]) -> OutOfMemoryError:
    program = failure.program
    steps = {x: number for number, group in enumerate(groups, 1) for x in group.writes}
    described = {}
    for variable, (buffer, shape) in program.tensors.items():
        if variable in steps:
            what = f"{variable.name or groups[steps[variable] - 1].head.op.name}, from step {steps[variable]}"
        else:
            what = (
                f"{'the shared variable' if isinstance(variable, SharedVariable) else 'the input'} {variable}"
            )
        described[buffer] = f"{variable.dtype}{shape}  {what}{_built_at(variable)}"
    for number, (group, launches) in enumerate(zip(groups, program.steps, strict=True), 1):
        for buffer in (b for launch in launches for b in launch.buffers):
            described.setdefault(
                buffer, f"scratch of {group.head.op.name}, step {number}{_built_at(group.head.out)}"
            )
    largest = sorted(described, key=lambda buffer: -buffer.nbytes)[:_LISTED]
    outside = sum(
        b.nbytes for b, _ in program.tensors.values() if program.addresses.get(b, (ARENA,))[0] != ARENA
    )
    lines = [
        f"{failure.device} is out of memory: the plan needs {_size(program.arena_bytes)} for intermediates "
        f"and {_size(outside)} for inputs, state and results; "
        f"{_size(failure.free)} of {_size(failure.total)} are free.",
        "  Its largest buffers:",
        *(f"  {_size(buffer.nbytes):>12}  {described[buffer]}" for buffer in largest),
        "  Hint: use a smaller batch. No shared variable has changed.",
    ]
    return OutOfMemoryError("\n".join(lines))
