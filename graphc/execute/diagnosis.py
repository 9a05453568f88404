"""Gathering the facts for the apply-node report, after a call has failed.

Kernels only say which step failed. Everything else is worked out here, on the host, so a call that
succeeds pays nothing for the report.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from graphc.execute.planner import Planner
from graphc.execute.values import Values, on_host
from graphc.graph.errors import GraphError, IndexRangeError, NanError
from graphc.graph.evaluate import Evaluator, blame
from graphc.graph.op import Known, no_data
from graphc.graph.origin import Origin
from graphc.graph.report import SMALL, InputFacts, listing, node_report
from graphc.graph.sizes import concrete, product
from graphc.graph.traversal import toposort
from graphc.graph.types import Array, itemsize
from graphc.graph.variable import Apply, Variable
from graphc.ops.scan import Scan
from graphc.plan.index import strides
from graphc.runtime.executable import Value


class Diagnosis:
    def __init__(self, planner: Planner, values: Values, input_sizes: tuple[int, ...], native: bool) -> None:
        self._planner, self._values, self._native = planner, values, native
        self._shapes = planner.analysis.until_error(input_sizes, on_host(values))

    def of_step(self, step: int) -> GraphError:
        """The error that NumPy gives for the node that heads a failed step."""
        node = self._planner.groups[step].head
        known = self._shapes.known(node, self.value)
        try:
            if self._planner.setup.mode.nan_guard:
                self._planner.guarded(on_host(self._values), self._shapes.of)
                with blame(node, known):
                    raise NanError(
                        "its step made a NaN or an infinity, where NumPy makes none",
                        'mode="debug" tells whether that is only rounding.',
                    )
            if isinstance(node.op, Scan):
                self.value(node.out)
            with blame(node, known):
                node.op.check(*known)
                raise IndexRangeError("an index, as the device computed it, is out of range")
        except GraphError as error:
            return self.reported(error)

    def reported(self, error: GraphError) -> GraphError:
        """`error`, with the full report as its message."""
        if error.node and error.loop:
            position = f"in the body of {error.loop.op}, {self._position(error.loop)}"
            error.args = (node_report(error, error.node, position, list(map(_facts_of, error.inputs))),)
        elif node := error.node:
            error.args = (
                node_report(error, node, self._position(node), list(map(self._facts, node.inputs))),
            )
        return error.with_traceback(None)

    def value(self, variable: Variable) -> Array:
        return Evaluator([variable])(on_host(self._values), self._shapes.of)[0]

    def _facts(self, variable: Variable) -> InputFacts:
        shape, given = concrete(self._shapes.of[variable]), self._values.get(variable)
        if isinstance(given, np.ndarray):
            steps = given.strides
        else:
            order = self._planner.schedule.layout.stored(variable) if self._native else None
            steps = tuple(itemsize(variable.dtype) * int(step) for step in strides(shape, order))
        values = None
        if int(product(shape)) <= SMALL:
            with suppress(GraphError):  # an earlier node's data may be wrong too
                values = self.value(variable)
        return InputFacts(shape, steps, values)

    def _position(self, node: Apply) -> str:
        planner = self._planner
        steps = [g.nodes for g in planner.groups] if self._native else [[n] for n in planner.evaluator.nodes]
        heirs: dict[Origin, list[tuple[int, Apply]]] = defaultdict(list)
        for number, step in enumerate(steps):
            for heir in step:
                heirs[heir.origin].append((number, heir))
        written = toposort(planner.written)
        for candidate in _with_readers(node, written):
            if found := heirs.get(candidate.origin):
                number, heir = min(found, key=lambda pair: (pair[1] is not node, pair[1].op != node.op))
                others = [n.op_name for n in steps[number] if n is not heir and not n.op.is_view]
                text = f"step {number + 1} of {len(steps)}"
                text += "" if heir.op_name == node.op_name else f", as part of {heir.op_name}"
                return text + (f", fused with {listing(list(dict.fromkeys(others)))}" if others else "")
        number = next((i for i, n in enumerate(written) if n.origin is node.origin), 0)
        return f"node {number + 1} of {len(written)} as written, needed only for its shape"


def _facts_of(x: Known) -> InputFacts:
    shape = concrete(x.shape)
    steps = tuple(itemsize(x.variable.dtype) * int(step) for step in strides(shape))
    return InputFacts(
        shape, steps, x.value if x.fetch is not no_data and int(product(shape)) <= SMALL else None
    )


def reported_on_host(error: Exception, node: Apply, inputs: Sequence[Value]) -> None:
    """Add the report to an error of a node that Python runs, unless a region inside it already has."""
    if isinstance(error, GraphError) and (error.args != (error.cause,) or "\n" in error.cause):
        return
    values = dict(zip(node.inputs, inputs, strict=True))
    facts = [_facts_of(Known(x, values[x].shape, on_host(values))) for x in node.inputs]
    if isinstance(error, GraphError):
        error.args = (node_report(error, node, "on the host", facts),)
    else:  # foreign code's error keeps its class, message and traceback
        error.add_note(node_report(GraphError(f"raised {type(error).__name__}"), node, "on the host", facts))


def _with_readers(node: Apply, nodes: Sequence[Apply]) -> Iterator[Apply]:
    """`node`, then all that use its data, nearest first: a rewrite may have absorbed it into one of them."""
    yield node
    reached = set(node.outputs)
    for reader in nodes:
        if not reached.isdisjoint(reader.op.reads(reader)):
            reached.update(reader.outputs)
            yield reader
