"""Debug mode's check of the back end: each step against NumPy, on the inputs that its kernels had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.debug.rounding import difference
from graphc.graph.errors import KernelError
from graphc.graph.evaluate import Evaluator, Run, blame
from graphc.graph.shapes import Fetch
from graphc.graph.sizes import Shape
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.ops.scan import Scan
from graphc.plan.groups import Group

_FUSED_HINT = 'Mode(debug=True, without=["fusion"]) checks each node by itself.'


def check(group: Group, value: Fetch, shapes: Mapping[Variable, Shape], precision: str) -> None:
    """`value` gives the leaves, and all that the device stored."""
    written = list(group.writes)
    evaluator = Evaluator(written, given=group.reads)
    taken = _steps_taken(group, value, shapes)

    def defined(results: Sequence[Array]) -> list[Array]:
        return [r[: taken[x]] if x in taken else r for x, r in zip(written, results, strict=True)]

    def reference(run: Run) -> list[Array]:
        return defined(evaluator(value, shapes, run))

    if found := difference(defined(list(map(value, written))), reference, precision):
        nodes = [node for node in group.nodes if not node.op.is_view]
        with blame(written[found.output].owner or group.head, ()):
            raise KernelError(
                f"its kernel gives {found.got} where NumPy gives {found.expected}{found.place}",
                _FUSED_HINT if len(nodes) > 1 else "",
            )


def _steps_taken(group: Group, value: Fetch, shapes: Mapping[Variable, Shape]) -> dict[Variable, int]:
    """For each stack of a loop that can stop early. Its further rows hold anything."""
    if not (isinstance(op := group.head.op, Scan) and op.stop):
        return {}
    _, stacks, steps = op.split_outputs(group.head.outputs)
    assert steps is not None
    return dict.fromkeys(stacks, int(Evaluator([steps], given=group.reads)(value, shapes)[0]))
