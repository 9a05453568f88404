"""Running sums and products in plain order, with lines side by side."""

from __future__ import annotations

from graphc.plan.expr import Buffer, Expr, Fold, Load, Named, Span, Store, call, neutral
from graphc.plan.index import Axis, Index, Position, row_major
from graphc.plan.kernels import Kernel, Map, Running
from graphc.plan.loops import Probe, cut
from graphc.plan.problems import RunningProblem


def line_loops(problem: RunningProblem) -> tuple[Span, Axis, Position]:
    """The loop over the lines, the loop along each, and the position that they are at."""
    probe = Probe(problem.shape, lambda at: problem.epilogue.stores(at, problem.term(at)))
    lines, line_at = probe.span("i", [axis for axis in problem.order if axis != problem.axis])
    along = Axis("along", problem.length)
    return lines, along, probe.position(line_at | {problem.axis: along.index})


def by_lines(problem: RunningProblem, workers: int) -> list[Kernel]:
    """Few long lines are cut into parts, to occupy `workers`. The parts' totals come first."""
    (lines, along, at), combine, device = line_loops(problem), problem.combine, problem.parallelism
    split_k = cut(along.extent, lines.size, workers, device.elements // device.columns)
    term, parts = problem.term(at), split_k.axis
    total = Named(wide := term.dtype)
    initial: Expr = neutral(combine, wide)
    kernels: list[Kernel] = []
    if parts.extent != 1:
        totals, earlier = Buffer(wide, lines.size * parts.extent), Axis("earlier", parts.extent)
        own = Fold(wide, combine, term, Span((), along), *split_k.bounds(along.extent), None)
        span = Span((parts, *lines.outer), lines.inner)
        kernels.append(Map(span, [Store(totals, row_major(span.axes), own)]))
        before = Load(wide, totals, row_major((earlier, *lines.axes)))
        initial = Fold(wide, combine, before, Span((), earlier), Index(), parts.index, None)
    update, stores = call(combine, total, term), problem.epilogue.stores(at, total)
    return [*kernels, Running(lines, along, split_k, initial, update, total, stores)]
