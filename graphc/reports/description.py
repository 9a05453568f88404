"""Describing what a region would run: the plan that users see, and the nodes and buffers behind its steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from graphc.backends.codegen import Generator
from graphc.backends.linking import Assembly
from graphc.backends.script import launches_of_a_call
from graphc.execute.planner import Planned
from graphc.execute.region import BranchStep, DeferStep, HostStep, LoopStep, Region, TemplateStep
from graphc.execute.segment import Segment
from graphc.graph.log import MERGED, Rewrite
from graphc.graph.origin import Origin
from graphc.graph.report import Names, built_at
from graphc.graph.shapes import Shapes
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import Varying, hint, product
from graphc.graph.types import itemsize
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.branch import Branch, Defer, Force
from graphc.ops.checks import Fetch, Show
from graphc.ops.python import Performed
from graphc.ops.scan import Scan
from graphc.plan.cost import costliest
from graphc.plan.groups import Group
from graphc.plan.inplace import sources
from graphc.plan.layout import Layout
from graphc.plan.schedule import Schedule
from graphc.reports.modules import UPDATE, Modules, Place, common
from graphc.reports.plan import Plan, Step

# The segment that runs in a stage's place, and its free sizes; None if only running tells.
SizesOf: TypeAlias = Callable[[Segment], tuple[Segment, tuple[int, ...] | None]]


@dataclass(frozen=True)
class Audience:
    """The device, present or not, that a description is for."""

    name: str
    language: str | None  # None for NumPy, which has no `make`
    make: Callable[[Callable[[Generator], Planned]], Planned] | None  # supplies the generator
    note: str = ""
    model: str = ""


class Written(NamedTuple):
    """What is known of a function from its graph as written."""

    roles: Sequence[str]  # a name for each result: "out0", or "new w"
    outputs: int  # how many of those are no updates
    modules: Modules
    promotions: Collection[Origin]


class Part(NamedTuple):
    """What is behind a step."""

    key: Hashable = None  # under which a profile files it
    group: Group | None = None
    layout: Layout | None = None
    origin: Origin | None = None
    place: Place = Place()
    promotes: bool = False


class Description:
    def __init__(self, region: Region, sizes: SizesOf, written: Written, target: Audience) -> None:
        self.modules, self.promotions, self.shapes = written.modules, written.promotions, Shapes()
        self._stored_as: dict[Variable, str] = {}  # where that is not its dtype
        self.parts: dict[str, Part] = {}  # by the number of the step
        self.assemblies: list[tuple[Assembly, dict[str, Group]]] = []  # each with its steps, by number
        self.passed: list[Variable] = []  # from one stage to another, outside any arena
        self.regions: list[Region] = []
        self.aliases: dict[Variable, Variable] = {}  # from a leaf of a stage to what it stands for
        self.arguments: dict[Variable, list[Variable]] = {}  # from a body's parameter to what it is made of
        self.device = target.name + (f" ({target.model})" if target.model else "")
        self._sizes, self._target = sizes, target
        results = sizes(region.segments[-1])[0].planner.outputs
        self.outputs, self._names = (
            results[: written.outputs],
            Names(dict(zip(results, written.roles, strict=True))),
        )
        self._writer: dict[Variable, str] = {}
        self._counts: Counter[str] = Counter()
        self._unplanned = False
        self._shared: dict[Origin, Place] = {}
        steps = self._region(region, "")
        later = "steps with sizes of ? are planned when a call reaches them" * self._unplanned
        programs = [assembly.linked for assembly, _ in self.assemblies]
        # What a branch gives is what its side made.
        passed = (x for x in self.passed if not (x.owner and isinstance(x.owner.op, Branch)))
        launches = [pair for program in programs for pair in launches_of_a_call(program.script)]
        self.plan = Plan(
            target.name,
            tuple(self.typed(leaf) for leaf in region.leaves if not isinstance(leaf, SharedVariable)),
            steps,
            "\n".join(program.source for program in programs),
            sum(hint(program.arena_bytes) for program in programs) + sum(map(self.nbytes, passed)),
            "; ".join(filter(None, [target.note, later])),
            sum(times for _, times in launches),
            sum(times * hint(buffer.nbytes) for launch, times in launches for buffer in set(launch.buffers)),
            next((launch.advice for launch, _ in launches if launch.advice), ""),
        )

    def resolved(self, x: Variable) -> Variable:
        while x in self.aliases:
            x = self.aliases[x]
        return x

    def name(self, x: Variable) -> str:
        return self._names(self.resolved(x))

    def typed(self, x: Variable, layout: Layout | None = None) -> str:
        if x not in self.shapes.of:
            return f"{self.name(x)} {x.type}"
        sizes = ", ".join(f"{n}*" if isinstance(n, Varying) else str(n) for n in self.shapes.of[x])
        moved = layout and layout.stored(x) != tuple(range(x.ndim))
        return f"{self.name(x)} {self._stored_as.get(x, x.dtype)}({sizes})" + (
            " channels-last" if moved else ""
        )

    def nbytes(self, x: Variable) -> int:
        """0 if its shape is not known."""
        return hint(product(self.shapes.of.get(x, (0,)))) * itemsize(x.dtype)

    def _next(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix]}"

    def _learn(self, shapes: Shapes) -> None:
        self.shapes.of.update(shapes.of)
        self.shapes.sizes.update(shapes.sizes)

    def _note_merges(self, log: Sequence[Rewrite]) -> None:
        """What the updates of several layers have in common, like Adam's corrections, is none of theirs."""
        for entry in log:
            if entry.name == MERGED and entry.node and (twin := entry.after[0].owner):
                places = (
                    self._shared.get(twin.origin) or self.modules.of(twin.origin),
                    self.modules.of(entry.node.origin),
                )
                if all(place.phase == UPDATE for place in places):
                    self._shared[twin.origin] = Place(common(place.module for place in places), UPDATE)

    def _region(self, region: Region, prefix: str) -> tuple[Step, ...]:
        self.regions.append(region)
        self._note_merges(region.log)
        steps: list[Step] = []
        for stage in region.stages:
            steps += (
                self._segment(stage, prefix) if isinstance(stage, Segment) else [self._on_host(stage, prefix)]
            )
        for stage in region.stages if prefix else region.stages[:-1]:
            if isinstance(stage, Segment):
                self.passed += self._sizes(stage)[0].planner.outputs
                continue
            self.passed += stage.node.outputs
            for x, leaf in zip(stage.node.outputs, stage.products, strict=True):
                self.shapes.of.update({x: self.shapes.of[leaf]} if leaf in self.shapes.of else {})
        return tuple(steps)

    def _segment(self, stage: Segment, prefix: str) -> list[Step]:
        segment, sizes = self._sizes(stage)
        planner = segment.planner
        self.aliases.update(zip(segment.products, planner.outputs, strict=True))
        pattern = () if sizes is None else segment.programs.pattern(sizes)
        shapes = None if sizes is None else planner.shapes(pattern, sizes)
        self._unplanned |= not shapes
        self._learn(shapes or Shapes())
        if not self._target.make:
            why = self._target.note or "the function's device is numpy"
            return [
                self._node(f"{node.op_label} on NumPy", node, prefix, why) for node in planner.evaluator.nodes
            ]
        steps = self._groups(planner.schedule, None, prefix)
        if sizes is None:
            return steps
        assembly = self._target.make(partial(planner.planned, pattern, sizes)).assembly
        program = assembly.linked
        self.assemblies.append(
            (assembly, dict(zip((step.number for step in steps), planner.groups, strict=True)))
        )
        return [
            replace(
                step,
                kernels=len(launches),
                source="\n".join(
                    dict.fromkeys(program.functions[x.function] for x in launches if x.function)
                ),
                method=", ".join(dict.fromkeys(launch.method for launch in launches if launch.method)),
            )
            for step, launches in zip(steps, assembly.steps(idle=False), strict=True)
        ]

    def _groups(self, schedule: Schedule, loop: Apply | None, prefix: str) -> list[Step]:
        steps = []
        self._stored_as |= {x: schedule.stored_dtype(x) for x in schedule.halves}
        for group in schedule.groups:
            step = self._step(group, (loop, group), schedule.layout, prefix)
            if isinstance(group.head.op, Scan):
                for parameter, x in zip(group.head.op.parameters, group.head.inputs[1:], strict=True):
                    self.arguments[parameter] = [*filter(sources(group, [x]).__contains__, group.reads)]
                body = schedule.body(group.head)
                if group.head.out in self.shapes.of:
                    self._learn(body.shapes(group.head, self.shapes))
                step = replace(step, body=tuple(self._groups(body, group.head, f"{step.number}.")))
            steps.append(step)
        return steps

    def _on_host(self, stage: HostStep, prefix: str) -> Step:
        node = stage.node
        self.aliases.update(zip(stage.products, node.outputs, strict=True))
        step = self._node(f"{node.op} on NumPy", node, prefix, _why_on_host(node))
        inside = f"{step.number}."
        self.arguments |= {p: [x] for p, x in zip(stage.parameters[::-1], node.inputs[::-1], strict=False)}
        if isinstance(stage, BranchStep):
            sides = (self._side(title, stage.side(title == "then"), inside) for title in ("then", "else"))
            return replace(step, title="IfElse, decided on the host", body=tuple(sides))
        if isinstance(stage, DeferStep):
            return replace(
                step, title="Defer, until a branch needs it", body=self._region(stage.body, inside)
            )
        if isinstance(node.op, Force):
            return replace(step, title="Force what was deferred")
        if isinstance(stage, LoopStep):
            return replace(
                step, title=f"{node.op}, driven from the host", body=self._region(stage.body, inside)
            )
        if isinstance(stage, TemplateStep) and stage.op.serves(self._target.language):
            why = ("it has a template for one device only, so the host chooses between that and perform",)
            body = self._region(stage.body, inside)
            return replace(step, title=f"{node.op}, started from the host", body=body, reasons=why)
        return replace(step, title=f"{node.op} to the host") if node.op == Fetch() else step

    def _side(self, title: str, region: Region, prefix: str) -> Step:
        self.parts[number := self._next(prefix)] = Part()
        return Step(number, (), title, (), (), "", body=self._region(region, f"{number}."))

    def _node(self, title: str, node: Apply, prefix: str, why: str) -> Step:
        group = Group(node, 0, {}, [node], dict.fromkeys(node.op.reads(node)), dict.fromkeys(node.outputs))
        return replace(self._step(group, node, None, prefix), title=title, reasons=(why,))

    def _step(self, group: Group, key: Hashable, layout: Layout | None, prefix: str) -> Step:
        number, origin = self._next(prefix), costliest(group).origin
        place = self._shared.get(origin) or self.modules.of(origin)
        self.parts[number] = Part(
            key, group, layout, origin, place, any(node.origin in self.promotions for node in group.nodes)
        )
        self._writer.update(dict.fromkeys(group.writes, number))
        return Step(
            number,
            tuple(node.op.name for node in group.nodes),
            title(group),
            tuple(map(self.name, tensors_read(group))),
            tuple(self.typed(x, layout) for x in group.writes),
            built_at(origin),
            reasons=tuple(
                f"not fused with step {self._writer[x]}, which makes {self.name(x)}: {why.value}"
                for x, why in group.apart.items()
            ),
            module=place.path,
        )


def tensors_read(group: Group) -> list[Variable]:
    """Without the numbers that are compiled in."""
    return [x for x in group.reads if not (isinstance(x, Constant) and x.data.size == 1)]


def title(group: Group) -> str:
    """The ops in order, without views. Repeats are counted, so that an optimiser's update fits a line."""
    head = group.head
    shown = [node for node in group.nodes if not node.op.is_view] or [head]
    counts = Counter(
        node.op_label if node is head or "Pool" in node.op_name else node.op_name for node in shown
    )
    first = sorted(counts, key=lambda text: text != head.op_label or head.op_label.islower())
    return " + ".join(text if counts[text] == 1 else f"{text} x{counts[text]}" for text in first)


def _why_on_host(node: Apply) -> str:
    match node.op:
        case Performed():
            return "it is a Python op, with no template for this device"
        case Show():
            return "Python does the printing"
        case Fetch():
            return "a later shape depends on this value"
        case Branch():
            return "the condition decides which kernels are launched"
        case Defer() | Force():
            return "it runs once, for the first of several branches that needs it"
        case Scan(analysis=body):
            inner = next((n for n in body.nodes if n.op.on_host), None) or next(iter(body.data_sized))
            what = "runs on the host" if inner.op.on_host else "has a shape that depends on the step"
            return f"in its body, {inner.op.name} [{built_at(inner.origin)}] {what}"
    return "graphc has no kernel for it"
