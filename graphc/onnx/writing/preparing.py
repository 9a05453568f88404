"""The rewrites before a graph is written: those for stability, and none that suit only graphc's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.execute.mode import Mode
from graphc.graph.engine import Rule, Stage, drop_unused_outputs, rewrite
from graphc.graph.patterns import Node, uniform_value
from graphc.graph.variable import Apply, Variable
from graphc.ops.branch import IfElse
from graphc.rewrite.branches import close_branches
from graphc.rewrite.stages import FOLD, MERGE, SIMPLIFY, STABILISE

_CHOOSE = Stage("choose")


@_CHOOSE.rule(Node(IfElse, "condition", "a", "b"), example=lambda x: x)
def take_known_branch(node: Apply, condition: Variable, a: Variable, b: Variable) -> Variable | None:
    known = uniform_value(condition)
    return None if known is None else a if known else b


def _off_the_host(rule: Rule) -> Rule:
    """Folding must not run a user's Python."""
    return replace(rule, replace=lambda node: None if node.op.on_host else rule.replace(node))


def prepared(outputs: Sequence[Variable], mode: Mode) -> list[Variable]:
    outputs = rewrite(rewrite(outputs, MERGE), Stage("user", list(mode.rules)))
    rules = list(_CHOOSE.rules)
    for stage in (FOLD, SIMPLIFY, STABILISE):
        own = [rule for rule in stage.rules if mode.without.isdisjoint((stage.name, rule.name))]
        rules += map(_off_the_host, own) if stage is FOLD else own
        outputs = rewrite(outputs, Stage(stage.name, list(rules)))
    return close_branches(drop_unused_outputs(outputs))
