"""A group and its shapes become a step: kernels whose prologues and epilogues hold all that was fused."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from graphc.graph.shapes import Shapes
from graphc.graph.sizes import Size, equal, product
from graphc.graph.variable import Constant, Variable
from graphc.ops.elemwise import Pointwise
from graphc.ops.indexing import Scatter, SetSlice
from graphc.ops.shape import Join
from graphc.plan import joint_steps
from graphc.plan.clock import Clock
from graphc.plan.edits import edit_kernels, only_if
from graphc.plan.expr import Buffer, Call, Expr, Load, Store, as_index, integer
from graphc.plan.groups import Group, Joint
from graphc.plan.guard import guard_kernel
from graphc.plan.index import Index, Position, flatten
from graphc.plan.inplace import edit_of, sources
from graphc.plan.kernels import Kernel, Prepared, is_empty
from graphc.plan.layout import Layout
from graphc.plan.loops import map_kernel, piecewise
from graphc.plan.lowering import PointwiseLowering, Site, TemplateLowering, lowering_of
from graphc.plan.lowering.indexing import index_check
from graphc.plan.methods.sequels import completed
from graphc.plan.operands import Sequel, Sums
from graphc.plan.problems import Backend, Copies, Copy, choose
from graphc.plan.reading import Reader
from graphc.plan.schedule import Schedule


@dataclass
class LoweredStep:
    group: Group
    kernels: list[Kernel]
    failed: Buffer | None  # set by a kernel that meets an index or a label out of range, or a NaN under guard
    checks: Sequence[Kernel] = ()  # the first of its kernels, if they alone can fail, and could run sooner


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
    unchanging: set[Variable] = field(default_factory=set)  # mostly the same from call to call
    overwritten: Collection[
        Buffer
    ] = ()  # leaves' buffers, which a device may write to only if `allowed` is set
    allowed: Buffer | None = None
    strides: dict[Variable, Buffer] = field(default_factory=dict)  # of arguments that are read as they lie
    replaced: Mapping[Variable, Variable] = field(default_factory=dict)  # from new values to the old ones
    # For new weights: the copies that products made of the old ones. They are kept, and written with them.
    carried: dict[Variable, list[Copy]] = field(default_factory=dict)
    _tested: set[Variable] = field(default_factory=set)

    @property
    def layout(self) -> Layout:
        return self.schedule.layout

    def buffer(self, variable: Variable) -> Buffer:
        """The one that holds it; and perhaps more, if it has a home."""
        while home := self.schedule.homes.get(variable):
            variable = home.out
        if isinstance(variable, Constant) and self.around:
            return self.around.builder.buffer(variable)
        if variable not in self.buffers:
            shape = variable.data.shape if isinstance(variable, Constant) else self.shapes.of[variable]
            self.buffers[variable] = Buffer(self.schedule.stored_dtype(variable), product(shape))
        return self.buffers[variable]

    def place(self, variable: Variable, at: Position) -> tuple[Buffer, Index]:
        while home := self.schedule.homes.get(variable):
            if isinstance(home.op, Join):
                axis, before = home.op.axis, home.inputs[: home.inputs.index(variable)]
                at = (*at[:axis], at[axis] + sum(self.shapes.of[x][axis] for x in before), *at[axis + 1 :])
            variable = home.out
        if strides := self.strides.get(variable):
            steps = (Load("int64", strides, Index(offset=axis)) for axis in range(variable.ndim))
            offsets = (
                Call("int64", "strided", [integer(i), step]) for i, step in zip(at, steps, strict=True)
            )
            return self.buffer(variable), sum(map(as_index, offsets), Index())
        return self.buffer(variable), flatten(at, self.shapes.of[variable], self.layout.stored(variable))

    def counts(self) -> list[Size]:
        """The elements in each tensor, whether it is stored or not."""
        counts = map(product, dict.fromkeys(self.shapes.of.values()))
        return [*counts, *(count for body in self.bodies for count in body.counts())]

    def build(self, group: Group) -> LoweredStep:
        lowering, faults, failed = lowering_of(group.head.op), self.schedule.watch.faults, None
        watched = [x for x in (*group.reads, *group.writes) if x in faults and x not in self._tested]
        if watched or (isinstance(lowering, TemplateLowering) and lowering.checks_data):
            failed = self.around.failed if self.around else Buffer("int32", 1)
        self._carry_copies(group)
        checks = index_check(self._site(group, failed)) if isinstance(group.head.op, Scatter) else []
        kernels = [*checks, *self.kernels(group, failed)]
        if self._is_unchanging(group):
            self.unchanging.update(group.writes)
            kernels = [*map(Prepared, kernels)]
        if failed:
            self._tested.update(watched)
            kernels += [guard_kernel(self.buffer(x), faults[x], failed) for x in watched]
        if self.clock:
            kernels.append(self.clock.tick((self.around and self.around.node, group)))
        return LoweredStep(group, [kernel for kernel in kernels if not is_empty(kernel)], failed, checks)

    def _carry_copies(self, group: Group) -> None:
        """From here on those hold the next call's weights, so a later product has to make its own."""
        for new in group.writes.keys() & self.replaced.keys():
            if new.owner and isinstance(new.owner.op, Pointwise) and new not in self.schedule.homes:
                keys = [key for key, copy in self.copies.items() if copy.source is self.replaced[new]]
                self.carried[new] = list(map(self.copies.pop, keys))

    def kernels(
        self, group: Group, failed: Buffer | None = None, sequel: Sequel | None = None
    ) -> list[Kernel]:
        match group.joint, group.parts:
            case Joint.ROWS, _:
                return joint_steps.RowJoint(self, group).kernels()
            case Joint.TOTALS, _:
                return choose(self.backend.methods(joint_steps.totals_problem(self, group)))
            case Joint.SUMS, [producer, totals] if not equal(product(self.shapes.of[producer.head.out]), 0):
                return self.kernels(producer, failed, joint_steps.sums_sequel(self, producer, totals))
            case Joint.POOLING, [conv, pool] if pooling := joint_steps.pooling_sequel(self, conv, pool):
                return self.kernels(conv, failed, pooling)
            case Joint(), parts:
                return [kernel for part in parts for kernel in self.kernels(part, failed)]
        site, lowering = self._site(group, failed, sequel), lowering_of(group.head.op)
        if (edit := edit_of(group)) and not sequel and self._is_in_place(edit.base, group.head.out):
            kernels = edit_kernels(edit, site, Reader(self, group))
            if self.allowed and (edited := self.buffer(edit.base)) in self.overwritten:
                return [only_if(Load("int32", self.allowed, Index()), edited, kernel) for kernel in kernels]
            return kernels
        if isinstance(lowering, TemplateLowering):
            return completed(lowering.kernels(group.head.op, site), sequel, site.device)
        if site.device.pieces > 1 and any(isinstance(node.op, SetSlice) for node in group.nodes):
            store = self._site(group, failed).store  # sums would keep the pieces from being vector loops
            pieces = piecewise(site.shape, site.order, lambda at: store(at, None), site.device.pieces)
            return [*pieces, *(sequel.apart() if sequel else ())]
        whole = map_kernel(site.shape, site.order, lambda at: site.store(at, None))
        return completed([whole], sequel, site.device)

    def _is_in_place(self, base: Variable, result: Variable) -> bool:
        home = self.schedule.homes.get(base)
        return home is result.owner if home else self.buffer(base) is self.buffer(result)

    def _site(self, group: Group, failed: Buffer | None, sequel: Sequel | None = None) -> Site:
        head = group.head

        def store(at: Position, value: Expr | None, output: int = 0) -> list[Store]:
            stores = (reader := Reader(self, group)).stores(group, head.outputs[output], at, value)
            return [*stores, *sequel.tallies(reader.computed, at)] if isinstance(sequel, Sums) else stores

        return Site(
            node=head,
            builder=self,
            inputs=Reader(self, group).operands(head),
            shape=self.shapes.of[head.out],
            order=self.layout.preferred(head.out),
            dtype=head.out.dtype,
            device=self.backend.parallelism,
            store=store,
            failed=failed,
            sequel=sequel,
            unchanging=[self._follows_from(x, group) for x in head.inputs[:2]] if self.unchanging else [],
        )

    def _follows_from(self, x: Variable, group: Group) -> bool:
        return bool(read := sources(group, [x])) and read <= self.unchanging

    def _is_unchanging(self, group: Group) -> bool:
        """Whether it works on weights alone, like batch norm's scale, and is worth keeping."""
        if group.joint or not isinstance(lowering_of(group.head.op), PointwiseLowering):
            return False
        homes, outputs = self.schedule.homes, self.schedule.outputs
        if (
            not group.reads.keys() <= self.unchanging
            or any(isinstance(node.op, SetSlice) for node in group.nodes)
            or any(x in homes or x in outputs for x in group.writes)
        ):
            return False
        count = product(self.shapes.of[group.head.out])
        return any(count == product(self.shapes.of[x]) for x in group.reads if not all(x.broadcastable))
