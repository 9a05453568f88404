"""Running the stages and passes in order, less those that a user has turned off."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from graphc.graph.engine import Rule, Stage, drop_unused_outputs, rewrite
from graphc.graph.log import Rewrite
from graphc.graph.traversal import rebuild, toposort
from graphc.graph.variable import Apply, Variable
from graphc.ops.scan import Scan
from graphc.rewrite.attention import fuse_attention
from graphc.rewrite.batching import batch_products
from graphc.rewrite.branches import close_branches
from graphc.rewrite.loops import accumulate_in_place, trim_loops
from graphc.rewrite.stages import FOLD, MERGE, SIMPLIFY, STABILISE, STAGES
from graphc.rewrite.transposes import cancel_transposes

_PASSES = (
    "trim_loops",
    "batch_products",
    "accumulate_in_place",
    "fuse_attention",
    "cancel_transposes",
    "drop_unused_outputs",
)
GUESSES = ("batch_products", "assume_no_stretch")  # they suit most sizes, and a call with others does without
_Pass = Callable[[Sequence[Variable]], Sequence[Variable]]


def optional_names() -> list[str]:
    """What can be turned off. Later passes count on the merge stage."""
    stages = [stage for stage in STAGES if stage is not MERGE]
    rules = dict.fromkeys(rule.name for stage in stages for rule in stage.rules)
    return [*(stage.name for stage in stages), *_PASSES, *rules]


@dataclass
class Pipeline:
    without: Collection[str] = ()
    own_rules: Sequence[Rule] = ()  # a user's. They come first, so they see the graph as it was written.
    log: list[Rewrite] = field(default_factory=list)

    @property
    def has_guessed(self) -> bool:
        entries = list(self.log)
        for entry in entries:
            entries += entry.inner
        return any(entry.name in GUESSES for entry in entries)

    def before_cutting(self, outputs: Sequence[Variable]) -> Sequence[Variable]:
        """For a graph with ops on the host."""
        outputs = close_branches(rewrite(outputs, MERGE, self.log))
        return self._pass("loops", "trim_loops", partial(trim_loops, on_host=True), outputs)

    def optimise(self, outputs: Sequence[Variable]) -> list[Variable]:
        """The graph, which has no op on the host, after all stages.

        Each stage's results are folded and simplified as they appear.
        """
        outputs = rewrite(outputs, MERGE, self.log)  # first, while equal loops look alike
        if self.own_rules:
            outputs = self._stage("user", self.own_rules, outputs)
        if any(isinstance(node.op, Scan) for node in toposort(outputs)):
            outputs = self._loops(outputs)
        tidying: list[Rule] = []
        for stage in STAGES[1:]:
            own = [] if stage.name in self.without else stage.rules
            outputs = self._stage(stage.name, [*tidying, *own], outputs)
            if stage in (FOLD, SIMPLIFY):
                tidying += own
            if stage is STABILISE:  # no earlier, so that no new transpose hides one of its patterns
                outputs = self._pass(stage.name, "fuse_attention", fuse_attention, outputs)
                outputs = self._pass(stage.name, "cancel_transposes", cancel_transposes, outputs)
        return list(self._pass(STAGES[-1].name, "drop_unused_outputs", drop_unused_outputs, outputs))

    def _stage(self, name: str, rules: Sequence[Rule], outputs: Sequence[Variable]) -> list[Variable]:
        return rewrite(outputs, Stage(name, [r for r in rules if r.name not in self.without]), self.log)

    def _pass(
        self, stage: str, name: str, change: _Pass, before: Sequence[Variable], node: Apply | None = None
    ) -> Sequence[Variable]:
        after = before if name in self.without else change(before)
        if any(new is not old for new, old in zip(after, before, strict=True)):
            self.log.append(Rewrite(stage, name, before, after, node))
        return after

    def _loops(self, outputs: Sequence[Variable]) -> list[Variable]:
        def batched(node: Apply) -> Sequence[Variable]:
            if not isinstance(node.op, Scan):
                return node.outputs
            return self._pass("loops", "batch_products", lambda _: batch_products(node), node.outputs, node)

        trimmed = partial(self._pass, "loops", "trim_loops", partial(trim_loops, on_host=False))
        return rebuild(trimmed(rebuild(trimmed(outputs), batched)), self._body)

    def _body(self, node: Apply) -> Sequence[Variable]:
        if not isinstance(op := node.op, Scan):
            return node.outputs
        inner = replace(self, log=[])
        body = inner._pass("loops", "accumulate_in_place", lambda _: accumulate_in_place(node), op.results)
        next_states, rows, _ = op.split_outputs(results := inner.optimise(body))
        stop = tuple(results[len(next_states) + len(rows) :])
        better = replace(op, next_states=tuple(next_states), rows=tuple(rows), stop=stop)
        after = Apply(better, node.inputs, [x.type for x in node.outputs], node.origin).outputs
        if inner.log:
            self.log.append(Rewrite("loops", "body", node.outputs, after, node, inner=inner.log))
        return after
