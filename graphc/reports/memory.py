"""What is in memory at each moment of a call. A moment is a launch, or a step that has none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from graphc.backends.linking import Assembly
from graphc.graph.sizes import hint
from graphc.graph.variable import Variable
from graphc.plan.expr import Buffer
from graphc.plan.groups import Group
from graphc.reports.description import Description
from graphc.reports.modules import FORWARD
from graphc.reports.plan import Step


class Block(NamedTuple):
    name: str
    kind: str  # forward, gradient, scratch, or held: outside the arena, between segments or as a result
    nbytes: int
    step: str  # that makes it
    first: int
    last: int


class Timeline:
    def __init__(self, described: Description) -> None:
        self._described = described
        counts = {
            number: len(launches)
            for assembly, groups in described.assemblies
            for number, launches in zip(groups, assembly.steps(idle=False), strict=True)
        }
        self._moments: dict[str, range] = {}
        end = 0
        for step in _in_order(described.plan.steps, counts):
            self._moments[step.number] = range(end, end := end + max(1, counts.get(step.number, 1)))
        self.blocks = [block for each in described.assemblies for block in self._in_arena(*each)]
        self.blocks += self._held(end - 1) if described.assemblies else []  # NumPy keeps its own books
        changes = [0] * (end + 1)
        for block in self.blocks:
            changes[block.first] += block.nbytes
            changes[block.last + 1] -= block.nbytes
        self.in_use = list(accumulate(changes))
        # By the number of each step, in the order of running.
        self.fullest = {n: max(own, key=self.in_use.__getitem__) for n, own in self._moments.items()}

    def _in_arena(self, assembly: Assembly, groups: Mapping[str, Group]) -> Iterator[Block]:
        tensors = {buffer: x for x, buffer in assembly.buffers.items()}
        uses: dict[Buffer, list[tuple[int, str]]] = defaultdict(list)
        for (number, group), launches in zip(groups.items(), assembly.steps(idle=False), strict=True):
            moments = self._moments[number]
            for moment, launch in zip(moments, launches, strict=False):
                for buffer in launch.buffers:
                    uses[buffer].append((moment, number))
            launched = {buffer for launch in launches for buffer in launch.buffers}
            for own in map(assembly.buffers.get, (*group.reads, *group.writes)):
                if own and own not in launched:  # a loop reaches it through a cursor
                    uses[own] += [(moments[0], number), (moments[-1], number)]
        for buffer, ((first, number), *_) in uses.items():
            if assembly.in_arena(buffer) and (nbytes := hint(assembly.linked.lengths[buffer])):
                name, kind = f"scratch of step {number}", "scratch"
                if buffer in tensors:
                    name = self._described.typed(tensors[buffer])
                    kind = "forward" if self._described.parts[number].place.phase == FORWARD else "gradient"
                yield Block(name, kind, nbytes, number, first, uses[buffer][-1][0])

    def _held(self, end: int) -> Iterator[Block]:
        described = self._described
        writer: dict[Variable, str] = {}
        last_read: dict[Variable, int] = {}
        for number, moments in self._moments.items():
            if group := described.parts[number].group:
                writer.update(dict.fromkeys(group.writes, number))
                last_read.update(dict.fromkeys(map(described.resolved, group.reads), moments[-1]))
        for x in (*described.passed, *described.outputs):
            if (made_by := writer.get(x)) and (nbytes := described.nbytes(x)):
                own = self._moments[made_by]
                # What no step reads is a body's result, which the step around it takes over.
                last = end if x in described.outputs else max(last_read.get(x, 0), own[-1])
                yield Block(described.typed(x), "held", nbytes, made_by, own[0], last)


def _in_order(steps: Sequence[Step], native: Mapping[str, int]) -> Iterator[Step]:
    """Each after those inside it. A native loop is one step here, and a branch's side is none."""
    for step in steps:
        if step.number not in native:
            yield from _in_order(step.body, native)
        if step.ops:
            yield step
