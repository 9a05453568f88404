"""Nodes that only tell `function` something. They are gone before anything is compiled."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from itertools import count
from operator import itemgetter

from graphc.graph.op import Gradients, Op
from graphc.graph.traversal import rebuild, substitute
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable

_serials = count()


class Note(Op):
    """(x, *others) -> x."""

    takes_half = True

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x

    def reference(self, x: Array, *others: Array) -> Array:
        return x

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g]


class Mentions(Note):
    """The others count as used, though they are not needed: a cost's inputs, for its gradient."""


class Argument(Note):
    """Of a function that is recomputed: it tells that use of a variable from any other."""


class Previous(Note):
    """A shared variable as one update finds it: after those that were built earlier."""

    serial: int


class Updating(Note):
    """(x, a `Previous`, its next value): a function that computes x also makes that update."""

    serial: int


def previous(state: Variable) -> Variable:
    """What to compute a noted update from. Whatever else reads `state` sees it as the call found it."""
    return Previous(next(_serials))(state)


def updating(x: Variable, before: Variable, value: Variable) -> Variable:
    """`before` is from `previous`. Several variables may carry one update."""
    assert before.owner and isinstance(before.owner.op, Previous)
    return Updating(before.owner.op.serial)(x, before, value)


def noted_updates(nodes: Iterable[Apply]) -> dict[Variable, Variable]:
    """Several updates of one variable are made one after another, in the order that they were built."""
    updates: dict[Variable, Variable] = {}
    notes = {node.inputs[1:]: node.op.serial for node in nodes if isinstance(node.op, Updating)}
    for (before, value), _ in sorted(notes.items(), key=itemgetter(1)):
        # In a pickle of the first release, it is the shared variable itself.
        state = before.owner.inputs[0] if before.owner and isinstance(before.owner.op, Previous) else before
        updates[state] = substitute([value], {before: updates[state]})[0] if state in updates else value
    return updates


def without_notes(outputs: Sequence[Variable], stop: Container[Variable] = ()) -> list[Variable]:
    return rebuild(
        outputs, lambda node: node.op.reads(node) if isinstance(node.op, Note) else node.outputs, stop
    )
