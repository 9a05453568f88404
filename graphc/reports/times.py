"""The times of a plan's steps, added up by module, by kind of op and by line, and set out as tables."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from graphc.execute.timing import Sample
from graphc.graph.origin import Frame
from graphc.graph.report import place, source_line
from graphc.graph.shared import SharedVariable
from graphc.plan.cost import costliest
from graphc.reports.description import Description
from graphc.reports.modules import PHASES, Name
from graphc.reports.plan import Step

_Frames = tuple[Frame, ...]


@dataclass(frozen=True)
class StepTime:
    """One step in a typical call. A loop's or a branch's figures include the steps inside it."""

    number: str
    title: str
    built_at: str
    weights: str  # the largest shared variable that it reads
    seconds: float
    share: float  # of the time in all steps
    flops: float
    bytes: float
    module: str = ""
    dtype: str = ""  # of its costliest op's result
    promotes: bool = False  # it makes float64 from a narrower float


class Times:
    def __init__(self, described: Description, own: Mapping[str, Sample]) -> None:
        """`own` has each step's figures by its number, without those of the steps inside it."""
        self._described, self.own = described, own
        self._whole = sum(sample.seconds for sample in own.values()) or 1
        self._parts = [(described.parts[number], sample.seconds) for number, sample in own.items()]

    def steps(self) -> list[StepTime]:
        return list(map(self._step, self._described.plan.walk()))

    def _step(self, step: Step) -> StepTime:
        seconds, flops, nbytes = map(
            sum, zip(*(self.own[inner.number] for inner in step.walk()), strict=True)
        )
        part = self._described.parts[step.number]
        shared = [
            x for x in (part.group.reads if part.group else ()) if isinstance(x, SharedVariable) and x.name
        ]
        largest = min(shared, key=lambda x: (-math.prod(x.storage.shape), len(str(x))), default="")
        return StepTime(
            *(step.number, step.title, step.built_at, str(largest)),
            *(seconds, seconds / self._whole, flops, nbytes),
            step.module,
            costliest(part.group).out.dtype if part.group else "",
            part.promotes,
        )

    def modules(self) -> dict[Name, Counter[str]]:
        """The seconds of each phase, with the modules inside. Each module is followed by those."""
        totals: dict[Name, Counter[str]] = defaultdict(Counter)
        for part, seconds in self._parts:
            for depth in range(len(part.place.module) + 1):
                totals[part.place.module[:depth]][part.place.phase] += seconds  # type: ignore[assignment]
        return {name: totals[name] for name in sorted(totals, key=self._described.modules.order)}

    def ops(self) -> dict[str, list[float]]:
        """The seconds of each step, by its costliest op."""
        found: dict[str, list[float]] = defaultdict(list)
        for part, seconds in self._parts:
            if part.group:
                found[costliest(part.group).op_name].append(seconds)
        return dict(sorted(found.items(), key=lambda pair: -sum(pair[1])))

    def lines(self) -> list[tuple[str, str, float]]:
        """The place, text and seconds of each."""
        totals: dict[_Frames, float] = defaultdict(float)
        for part, seconds in self._parts:
            if part.origin:
                totals[tuple(frame._replace(function="") for frame in part.origin.frames)] += seconds
        return [
            (
                _telling(frames, totals),
                source_line(frames[0]) if frames else "copies of inputs to outputs",
                seconds,
            )
            for frames, seconds in sorted(totals.items(), key=lambda pair: -pair[1])
        ]

    def tables(self) -> Iterator[str]:
        start = f"{'share':>7}{'ms':>10}"
        if len(modules := self.modules()) > 1:
            yield from ("", f"{start}{''.join(f'{phase:>10}' for phase in PHASES)}  module")
            for name, phases in modules.items():
                figures = self._figures(phases.total()) + "".join(f"{1e3 * phases[p]:10.3f}" for p in PHASES)
                kind = self._described.modules.kinds.get(name)
                yield f"{figures}  {'  ' * len(name)}{'.'.join(name) or 'all'}" + f" ({kind})" * bool(
                    kind and not name[-1].startswith(kind)
                )
        yield from ("", f"{start}{'steps':>7}  op, with what is fused into it")
        yield from (f"{self._figures(sum(each))}{len(each):7}  {op}" for op, each in self.ops().items())
        yield from ("", f"{start}  line, with its gradient")
        yield from (f"{self._figures(seconds)}  {text}:  {source}" for text, source, seconds in self.lines())
        yield from ("", f"{start}{'GFLOP/s':>9}{'MB':>9}{'GB/s':>8}  {'dtype':<9} step")
        yield from map(self._row, sorted(self.steps(), key=lambda step: -step.seconds))

    def _figures(self, seconds: float) -> str:
        return f"{seconds / self._whole:7.1%}{1e3 * seconds:10.3f}"

    def _row(self, step: StepTime) -> str:
        flops, speed = (
            amount / step.seconds / 1e9 if step.seconds else 0 for amount in (step.flops, step.bytes)
        )
        figures = f"{self._figures(step.seconds)}{flops:9.1f}{step.bytes / 1e6:9.2f}{speed:8.1f}"
        where = ", ".join(filter(None, [step.module, step.built_at, step.weights]))
        row = f"{figures}  {step.dtype:<9} {step.number:>4}  {step.title}" + f"    [{where}]" * bool(where)
        return row + "    <- PROMOTES TO float64" * step.promotes


def _telling(frames: _Frames, others: Collection[_Frames]) -> str:
    """The line, with as many of its callers as tell it from the others."""
    depth = next(
        n for n in range(1, len(frames) + 2) if not any(o != frames and o[:n] == frames[:n] for o in others)
    )
    return ", from ".join(map(place, frames[:depth])) or "no line"
