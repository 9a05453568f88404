"""A group and its shapes become a step: kernels whose prologues and epilogues hold all that was fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from graphc.graph.shapes import Shapes
from graphc.graph.sizes import Size, equal, product
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.indexing import SetSlice
from graphc.plan.clock import Clock
from graphc.plan.expr import Buffer, Expr, Literal, Load, Store, cast, integer
from graphc.plan.fusion import Group, Place
from graphc.plan.guard import guard_kernel
from graphc.plan.index import Position, flatten
from graphc.plan.kernels import Kernel, is_empty
from graphc.plan.layout import Layout
from graphc.plan.loops import map_kernel, piecewise
from graphc.plan.lowering import PointwiseLowering, Site, TemplateLowering, lowering_of
from graphc.plan.operands import Operand
from graphc.plan.problems import Backend, Copies
from graphc.plan.schedule import Schedule


@dataclass
class LoweredStep:
    group: Group
    kernels: list[Kernel]
    failed: Buffer | None  # set by a kernel that meets an index or a label out of range, or a NaN under guard


@dataclass
class StepBuilder:
    shapes: Shapes
    schedule: Schedule
    backend: Backend
    buffers: dict[Variable, Buffer] = field(default_factory=dict)
    around: Site | None = None  # the loop whose body this builds
    bodies: list[StepBuilder] = field(default_factory=list)
    clock: Clock | None = None
    copies: Copies = field(default_factory=dict)
    _tested: set[Variable] = field(default_factory=set)

    @property
    def layout(self) -> Layout:
        return self.schedule.layout

    def buffer(self, variable: Variable) -> Buffer:
        if isinstance(variable, Constant) and self.around:
            return self.around.builder.buffer(variable)
        if variable not in self.buffers:
            shape = variable.data.shape if isinstance(variable, Constant) else self.shapes.of[variable]
            self.buffers[variable] = Buffer(variable.dtype, product(shape))
        return self.buffers[variable]

    def counts(self) -> list[Size]:
        """The elements in each tensor, whether it is stored or not."""
        counts = map(product, dict.fromkeys(self.shapes.of.values()))
        return [*counts, *(count for body in self.bodies for count in body.counts())]

    def build(self, group: Group) -> LoweredStep:
        head, lowering = group.head, lowering_of(group.head.op)
        faults, failed = self.schedule.watch.faults, None
        watched = [x for x in (*group.reads, *group.writes) if x in faults and x not in self._tested]
        if watched or (isinstance(lowering, TemplateLowering) and lowering.checks_data):
            failed = self.around.failed if self.around else Buffer("int32", 1)
        kernels: Sequence[Kernel]
        if isinstance(lowering, PointwiseLowering):
            shape, order = self.shapes.of[head.out], self.layout.preferred(head.out)
            stores = partial(self._stores, group, head.out, value=None)
            most = self.backend.parallelism.pieces
            sliced = most > 1 and any(isinstance(node.op, SetSlice) for node in group.nodes)
            kernels = piecewise(shape, order, stores, most) if sliced else [map_kernel(shape, order, stores)]
        else:
            site = Site(
                node=head,
                builder=self,
                inputs=_Reader(self, group).operands(head, None),
                shape=self.shapes.of[head.out],
                order=self.layout.preferred(head.out),
                dtype=head.out.dtype,
                device=self.backend.parallelism,
                store=lambda at, value, output=0: self._stores(group, head.outputs[output], at, value),
                failed=failed,
            )
            kernels = lowering.kernels(head.op, site)
        if failed:
            self._tested.update(watched)
            kernels = [*kernels, *(guard_kernel(self.buffer(x), faults[x], failed) for x in watched)]
        if self.clock:
            kernels = [*kernels, self.clock.tick((self.around and self.around.node, group))]
        return LoweredStep(group, [kernel for kernel in kernels if not is_empty(kernel)], failed)

    def _stores(self, group: Group, root: Variable, at: Position, value: Expr | None) -> list[Store]:
        """The epilogue: from `root`'s element at a position, all of the group's elements there."""
        reader = _Reader(self, group)
        positions = {root: at}
        if value:
            reader.computed[root] = cast(value, root.dtype)
        for node, place in group.members.items():
            if place.root is root:
                positions[node.out] = position = self._follow(place, at)
                reader.computed[node.out] = reader.pointwise(node, position, None)
        return [
            Store(
                self.buffer(v),
                flatten(position, self.shapes.of[v], self.layout.stored(v)),
                reader.computed[v],
            )
            for v, position in positions.items()
            if v in group.writes
        ]

    def _follow(self, place: Place, position: Position) -> Position:
        for view in place.views:
            lowering = lowering_of(view.op)
            assert isinstance(lowering, PointwiseLowering) and lowering.forward
            position = lowering.forward(
                view.op, position, self.shapes.of[view.inputs[0]], self.shapes.of[view.out]
            )
        return position


class _Reader:
    """The prologue: an element of any variable, from memory or from the pointwise ops inlined in a group."""

    def __init__(self, builder: StepBuilder, group: Group) -> None:
        self.builder, self.group = builder, group
        # Fusion made sure that these are read at the loop's position.
        self.computed: dict[Variable, Expr] = {}
        self._seen: dict[tuple[Variable, Position, Expr | None], Expr] = {}

    def read(self, variable: Variable, position: Position, guard: Expr | None) -> Expr:
        if variable in self.computed:
            return self.computed[variable]
        key = (variable, position, guard)
        if key not in self._seen:
            self._seen[key] = self._read(variable, position, guard)
        return self._seen[key]

    def _read(self, variable: Variable, position: Position, guard: Expr | None) -> Expr:
        shapes, dtype = self.builder.shapes, variable.dtype
        shape = shapes.of[variable]
        if isinstance(variable, Constant) and variable.data.size == 1:
            return Literal(dtype, variable.data.item())
        if variable in shapes.sizes:
            return cast(integer(shapes.sizes[variable]), dtype)
        if equal(product(shape), 0):
            return Literal(dtype, 0)
        if variable.owner and variable not in self.group.reads:
            return self.pointwise(variable.owner, position, guard)
        address = flatten(position, shape, self.builder.layout.stored(variable))
        return Load(dtype, self.builder.buffer(variable), address, guard if position else None)

    def pointwise(self, node: Apply, position: Position, guard: Expr | None) -> Expr:
        lowering = lowering_of(node.op)
        assert not isinstance(lowering, TemplateLowering)
        shape = self.builder.shapes.of[node.out]
        return cast(lowering.element(node.op, position, shape, *self.operands(node, guard)), node.out.dtype)

    def operands(self, node: Apply, guard: Expr | None) -> list[Operand]:
        shapes, layout = self.builder.shapes, self.builder.layout
        return [
            Operand(x, shapes.of[x], layout.preferred(x), shapes.sizes.get(x), self.read, guard)
            for x in node.inputs
        ]
