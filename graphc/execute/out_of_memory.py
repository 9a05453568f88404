"""The report for a plan that does not fit on its device: what takes the memory."""

from __future__ import annotations

from collections.abc import Container, Sequence

from graphc.backends.linking import Assembly
from graphc.graph.errors import OutOfMemoryError
from graphc.graph.evaluate import blame
from graphc.graph.report import built_at
from graphc.graph.shapes import Shapes
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import concrete, hint, product
from graphc.graph.types import itemsize
from graphc.graph.variable import Variable
from graphc.plan.groups import Group
from graphc.runtime.executable import DoesNotFit

_LISTED = 8
_INDEXABLE = 2**62  # bytes


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"


def _built_at(variable: Variable) -> str:
    line = built_at(variable.owner.origin) if variable.owner else ""
    return f"  [{line}]" if line else ""


def check_tensors(
    shapes: Shapes, stored: Container[Variable], device: str, capacity: int, largest: int | None = None
) -> None:
    """Before anything is compiled: an error for the first tensor that could never fit, or be indexed."""
    fitting, capacity = set(), largest or capacity
    allowance = "allows {} in one buffer" if largest else "has {} in all"
    for x, shape in shapes.of.items():
        limit = capacity if x in stored and 0 not in shape else _INDEXABLE
        if not x.owner or (key := (shape, x.dtype, limit)) in fitting:
            continue
        fitting.add(key)
        if (nbytes := product(size or 1 for size in shape) * itemsize(x.dtype)) > limit:
            with blame(x.owner, ()):
                raise OutOfMemoryError(
                    f"its result, {x.dtype}{concrete(shape)}, takes {_size(hint(nbytes))}, "
                    f"and {device} {allowance.format(_size(capacity))}"
                )


def out_of_memory(failure: DoesNotFit, assembly: Assembly, groups: Sequence[Group]) -> OutOfMemoryError:
    steps = {x: number for number, group in enumerate(groups, 1) for x in group.writes}
    described = {}
    for variable, buffer in assembly.buffers.items():
        if variable in steps:
            what = f"{variable.name or groups[steps[variable] - 1].head.op_name}, from step {steps[variable]}"
        else:
            what = (
                f"{'the shared variable' if isinstance(variable, SharedVariable) else 'the input'} {variable}"
            )
        described[buffer] = (
            f"{variable.dtype}{concrete(assembly.shapes.of[variable])}  {what}{_built_at(variable)}"
        )
    for number, (group, launches) in enumerate(zip(groups, assembly.steps(idle=False), strict=True), 1):
        for buffer in (b for launch in launches for b in launch.buffers):
            described.setdefault(
                buffer, f"scratch of {group.head.op_name}, step {number}{_built_at(group.head.out)}"
            )
    largest = sorted(described, key=lambda buffer: -hint(buffer.nbytes))[:_LISTED]
    outside = sum(
        hint(b.nbytes)
        for b in assembly.buffers.values()
        if b in assembly.linked.addresses and not assembly.in_arena(b)
    )
    arena = hint(assembly.linked.arena_bytes)
    lines = [
        f"{failure.device} is out of memory: the plan needs {_size(arena)} for intermediates "
        f"and {_size(outside)} for inputs, state and results; "
        f"{_size(failure.free)} of {_size(failure.total)} are free.",
        "  Its largest buffers:",
        *(f"  {_size(hint(buffer.nbytes)):>12}  {described[buffer]}" for buffer in largest),
        "  Hint: use a smaller batch. No shared variable has changed.",
    ]
    return OutOfMemoryError("\n".join(lines))
