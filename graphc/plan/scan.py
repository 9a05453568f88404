"""Lowering a `Scan`: its body is planned like a function, on cursors into the loop's buffers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from graphc.graph.sizes import is_multiple, maximum, product, settled
from graphc.graph.types import itemsize
from graphc.graph.variable import Variable
from graphc.ops.scan import Scan
from graphc.plan.expr import Buffer, Literal, Load, Store, as_index, call, integer
from graphc.plan.index import Axis, Index, Position, flatten
from graphc.plan.inplace import in_place
from graphc.plan.kernels import Cursor, Kernel, LoopKernel
from graphc.plan.loops import map_kernel, once
from graphc.plan.lowering import Access, Site
from graphc.plan.lowering.dense import Stored, already_dense, dense_copy
from graphc.plan.lowering.registry import template_op
from graphc.plan.operands import Operand
from graphc.plan.steps import StepBuilder


@template_op(Scan, Access.ONCE, has_epilogue=False, checks_data=True)
def scan(op: Scan, site: Site) -> list[Kernel]:
    return _Lowering(op, site).kernels()


class _Lowering:
    def __init__(self, op: Scan, site: Site) -> None:
        outer = site.builder
        self.op, self.site, self.body = op, site, outer.schedule.body(site.node)
        shapes = self.body.shapes(site.node, outer.shapes)
        self.inner = StepBuilder(shapes, self.body, outer.backend, around=site, clock=outer.clock)
        outer.bodies.append(self.inner)
        self.before: list[Kernel] = []
        self.cursors: list[Cursor] = []

    def kernels(self) -> list[Kernel]:
        op, site, inner = self.op, self.site, self.inner
        length, sequences, initial, invariants = op.split_inputs(site.inputs)
        next_states, rows, stop = op.split_outputs(self.body.outputs)
        assert length.size is not None
        steps = settled(length.size)
        for parameter, x in zip((*op.elements, *op.invariants), (*sequences, *invariants), strict=True):
            if parameter in op.read_parameters and parameter not in op.sizes:
                self._point(parameter, x)
        replaced = dict(zip(next_states, op.states, strict=True))
        self._edited = in_place(self.body.groups, self.body.homes, replaced, False, only_edits=True).replaced
        pairs = list(map(self._alternate, op.states, next_states, initial))
        for row, stack, kept in zip(rows, op.split_outputs(site.node.outputs).stacks, op.kept, strict=True):
            # Rows that are not kept all go to the first place, until the first kept one does.
            view, skipped = inner.buffer(row), 0 if kept is None else maximum(0, steps - kept)
            self.cursors.append(Cursor(view, site.builder.buffer(stack), 0, view.count, -skipped))

        for cursor in self.cursors:
            steps_in = (size * itemsize(cursor.view.dtype) for size in (cursor.start, cursor.stride))
            cursor.view.aligned &= cursor.buffer.aligned and all(is_multiple(n, 16) for n in steps_in)

        groups = self.body.groups if inner.shapes.runs else ()
        body = [kernel for group in groups for kernel in inner.build(group).kernels]
        taken = integer(steps)
        if op.stop:
            counter = site.builder.buffer(site.node.outputs[-1])
            taken = Load("int64", counter, Index())
            self.before.append(once(Store(counter, Index(), integer(0))))
            body.append(once(Store(counter, Index(), taken + integer(1))))
        if stop is not None:
            self.before.append(once(Store(inner.buffer(stop), Index(), Literal("bool", False))))
        loop = LoopKernel(
            Axis("step", steps), self.cursors, body, None if stop is None else inner.buffer(stop)
        )
        last = as_index(call("and", taken, integer(1)), 2)
        after = [
            map_kernel(
                x.shape,
                range(len(x.shape)),
                partial(self._final, number, pair, x, Index() if new in self._edited else last),
            )
            for number, (pair, x, new) in enumerate(zip(pairs, initial, next_states, strict=True))
        ]
        return [*self.before, loop, *(kernel for kernel in after if kernel.stores)]

    def _point(self, parameter: Variable, x: Operand) -> None:
        """Point `parameter` at `x`, or at its rows: in place if they are dense, else in a copy."""
        view, by_rows = self.inner.buffer(parameter), len(x.shape) > parameter.ndim
        stored = already_dense(x, by_rows) or Stored(self._copy(x), 0, view.count if by_rows else 0)
        self.cursors.append(Cursor(view, *stored))

    def _alternate(self, state: Variable, next_state: Variable, initial: Operand) -> Buffer:
        """Two places for a state, which swap their roles at each step; or one, if a step only edits it."""
        if next_state in self._edited:
            self.inner.buffers[next_state] = view = self.inner.buffer(state)
            self.cursors.append(Cursor(view, only := self._copy(initial), 0, view.count, 0, 1))
            return only
        pair = self._copy(initial, places=2)
        for shift, variable in enumerate((state, next_state)):
            self.cursors.append(
                Cursor(self.inner.buffer(variable), pair, 0, product(initial.shape), shift, 2)
            )
        return pair

    def _copy(self, x: Operand, places: int = 1) -> Buffer:
        """A buffer with room for `places` tensors like `x`, which is the first of them."""
        buffer = Buffer(x.variable.dtype, places * product(x.shape))
        self.before.append(dense_copy(x, buffer, x.order))
        return buffer

    def _final(self, number: int, pair: Buffer, x: Operand, last: Index, at: Position) -> Sequence[Store]:
        value = Load(pair.dtype, pair, last * product(x.shape) + flatten(at, x.shape))
        return self.site.store(at, value, number)
