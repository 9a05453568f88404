"""Which parameters an optimiser's step was built to train."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field

from graphc.graph.shared import SharedVariable
from graphc.graph.variable import Apply, Variable
from graphc.ops.notes import Note

Trainable = tuple[tuple[SharedVariable, bool], ...]  # parameters, each with its `requires_grad`


def requires_grad(parameter: Variable) -> bool:
    """A plain shared variable trains too, unless it is given the attribute."""
    return bool(getattr(parameter, "requires_grad", True))


class Assuming(Note):
    """A function that computes this is out of date once one of the flags changes.

    The parameters are not inputs, so that the note stays outside a loop that updates them.
    """

    flags: Trainable = field(repr=False)


def assumed_flags(nodes: Iterable[Apply]) -> Trainable:
    return tuple(flag for node in nodes if isinstance(node.op, Assuming) for flag in node.op.flags)
