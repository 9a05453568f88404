"""Dropping what nothing reads of a loop, and having its steps touch only what they change of a state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphc.graph.evaluate import needs_values
from graphc.graph.origin import inherit
from graphc.graph.patterns import uniform_value
from graphc.graph.traversal import postorder, rebuild, toposort
from graphc.graph.variable import Apply, Variable
from graphc.ops.indexing import Scatter, SetSlice, Slice
from graphc.ops.loop import Loop, taken
from graphc.ops.scalar import add
from graphc.ops.scan import Scan, Taken
from graphc.ops.shape import Alloc, rebroadcast, restore_axes

_Readers = Mapping[Variable, Sequence[Apply | None]]  # None stands for the caller
_EDITS = SetSlice | Scatter


def trim_loops(outputs: Sequence[Variable], on_host: bool) -> list[Variable]:
    """Trim the loops that are driven from the host, or else the native ones.

    Whatever only measures an output of a native loop goes on measuring the loop as it was, which then
    never runs. A loop on the host has to run to be measured, so there that counts as reading.
    """
    nodes = toposort(outputs)
    if not any(isinstance(node.op, Scan) and node.op.on_host == on_host for node in nodes):
        return list(outputs)

    readers: dict[Variable, list[Apply | None]] = defaultdict(list, {x: [None] for x in outputs})
    loops: dict[Apply, Loop] = {}
    for node in reversed(nodes):
        if not any(x in readers for x in node.outputs):
            read = node.op.sized_by(node)
        elif isinstance(node.op, Scan) and node.op.on_host == on_host:
            loops[node], read = _trimmed(node, readers)
            read = node.inputs if on_host else [*read, *node.op.sized_by(node)]
        else:
            read = node.inputs if on_host else needs_values(node)
        for x in read:
            readers[x].append(node)

    new: dict[Variable, Variable] = {}
    whole: dict[Variable, Variable] = {}  # for measuring, where `new` is cut short or missing
    for node in nodes:
        inputs = [
            new.get(x, x) if node in readers.get(x, ()) else whole.get(x, new.get(x, x)) for x in node.inputs
        ]
        rebuilt = node.with_inputs(inputs)
        if node in loops or (isinstance(node.op, Taken) and node.inputs[0] in whole):
            measured = node.with_inputs([whole.get(x, new.get(x, x)) for x in node.inputs])
            whole.update(zip(node.outputs, measured.outputs, strict=True))
        if node in loops:
            new.update(_closed(node, loops[node], dict(zip(node.inputs, inputs, strict=True))))
        else:
            new.update(zip(node.outputs, rebuilt.outputs, strict=True))
    return [new.get(x, x) for x in outputs]


def _last_rows(stack: Variable, readers: _Readers) -> int | None:
    """How many rows from the end are read, or None if it may be any."""
    reach = 0
    for reader in readers.get(stack, ()):
        if not reader or not isinstance(reader.op, Slice) or reader.inputs[0] is not stack:
            return None
        part = reader.op.key[0]
        if isinstance(reader.op, Taken):
            start = -1 if _last_rows(reader.out, readers) == 1 else 0  # the end is not known in advance
        elif isinstance(part, int):
            start = part
        elif isinstance(part.start, int) and part.stop is None and part.step is None:
            start = part.start
        else:
            return None
        if start >= 0:
            return None
        reach = max(reach, -start)
    return reach


def _trimmed(node: Apply, readers: _Readers) -> tuple[Loop, list[Variable]]:
    """The loop with only what is read, and the inputs that it reads in turn."""
    op, loop = node.op, Loop.of(node)
    assert isinstance(op, Scan)
    final, stacks, _ = op.split_outputs(node.outputs)
    loop.rows = {}
    for row, stack, kept in zip(op.rows, stacks, op.kept, strict=True):
        if stack in readers:
            reach, other = _last_rows(stack, readers) or kept, loop.rows.get(row, 1)
            loop.rows[row] = max(reach, other) if reach and other else None

    def sources(x: Variable) -> Sequence[Variable]:
        if x.owner:
            return x.owner.inputs if op.on_host else needs_values(x.owner)
        return [loop.states[x].next] if x in loop.states else []

    wanted = [state for state, x in zip(op.states, final, strict=True) if x in readers]
    live = set(postorder([*wanted, *loop.rows, *op.stop], sources))
    # A state that is at most measured has the shape of its initial value.
    loop.invariants |= {x: state.initial for x, state in loop.states.items() if x not in live}
    loop.states = {x: state for x, state in loop.states.items() if x in live}
    return loop, [x for p, x in zip(op.parameters, node.inputs[1:], strict=True) if p in live]


def _closed(node: Apply, loop: Loop, new: Mapping[Variable, Variable]) -> dict[Variable, Variable]:
    """The trimmed loop on new inputs, and what becomes of the outputs that it still has."""
    used = set(postorder(loop.results, lambda x: x.owner.inputs if x.owner else ()))
    loop.steps = new[loop.steps]
    loop.sequences = {p: new[x] for p, x in loop.sequences.items() if p in used or node.op.on_host}
    loop.states = {p: state._replace(initial=new[state.initial]) for p, state in loop.states.items()}
    loop.invariants = {p: new[x] for p, x in loop.invariants.items()}
    # A copy of an edited state at each step would cost more than the step. Its last row is the final state.
    edited = (
        p for p, state in loop.states.items() if state.next.owner and isinstance(state.next.owner.op, _EDITS)
    )
    last = {
        loop.states[p].next: p
        for p in edited
        if loop.rows.get(loop.states[p].next) == 1 and not (loop.stop or node.op.on_host)
    }
    loop.rows = {row: kept for row, kept in loop.rows.items() if row not in last}
    with inherit(node.origin):
        results = loop.close()
        for row, state in last.items():
            stack = rebroadcast(restore_axes(results.final[state], [0]), (False, *row.broadcastable))
            results.stacks[row] = taken(stack, loop.steps)
        return results.standing_for(node)


def accumulate_in_place(scan: Apply) -> list[Variable]:
    """The body's results, where a sum with a few elements among zeros adds just those elements."""
    op = scan.op
    assert isinstance(op, Scan)
    outside = dict(zip(op.invariants, op.split_inputs(scan.inputs).invariants, strict=True))

    def is_zeros(x: Variable) -> bool:
        node = outside.get(x, x).owner
        return bool(node and isinstance(node.op, Alloc) and uniform_value(node.inputs[0]) == 0)

    def onto(total: Variable, term: Variable) -> Variable | None:
        edits: list[tuple[SetSlice | Scatter, Apply]] = []
        while (node := term.owner) and isinstance(edit := node.op, _EDITS):
            term = node.inputs[0]
            if not (edit.add or (isinstance(edit, SetSlice) and is_zeros(term))):
                return None
            edits.append((edit, node))
        if not (edits and is_zeros(term) and term.type == total.type):
            return None
        for edit, node in reversed(edits):
            with inherit(node.origin):
                total = replace(edit, add=True)(total, *node.inputs[1:])
        return total

    def changed(node: Apply) -> Sequence[Variable]:
        sparse = node.op == add and (onto(*node.inputs) or onto(*node.inputs[::-1]))
        return [sparse] if sparse else node.outputs

    return rebuild(op.results, changed)
