"""The rewrite engine: one pass that merges equal nodes and applies a stage's rules until none fires."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphc.graph import origin
from graphc.graph.errors import RewriteError
from graphc.graph.log import MERGED, Rewrite
from graphc.graph.patterns import Inspect, Node, unrounded
from graphc.graph.report import origin_rows, place, table
from graphc.graph.traversal import toposort
from graphc.graph.variable import Apply, Constant, Variable

Replacement = Variable | Sequence[Variable] | None
_MAX_CHAIN = 100  # rules that fire this often in a row, each on the last one's result, are in a loop
_MAX_MERGED_BYTES = 4096  # larger constants are not worth hashing


@dataclass(frozen=True)
class Rule:
    """`replace` gets the matched node and the pattern's bindings. It returns None to decline."""

    name: str
    pattern: Node
    replace: Callable[..., Replacement]
    example: Callable[..., Variable]
    defined_at: origin.Frame
    stabilises: bool = False  # it may change what overflowed or underflowed


def defined_at(function: Callable[..., Any]) -> origin.Frame:
    code = function.__code__
    return origin.Frame(code.co_filename, code.co_firstlineno, code.co_name)


@dataclass
class Stage:
    name: str
    rules: list[Rule] = field(default_factory=list)
    stabilises: bool = False
    _by_op: dict[type, list[Rule]] = field(default_factory=dict, init=False)

    def rule(
        self, pattern: Node, *, example: Callable[..., Variable]
    ) -> Callable[[Callable[..., Replacement]], Callable[..., Replacement]]:
        """Register a rule. `example` builds a graph that it fires on, from one float matrix."""

        def register(replace: Callable[..., Replacement]) -> Callable[..., Replacement]:
            self.rules.append(
                Rule(replace.__name__, pattern, replace, example, defined_at(replace), self.stabilises)
            )
            self._by_op.clear()
            return replace

        return register

    def fire(self, node: Apply, inspect: Inspect) -> tuple[Rule, Sequence[Variable]] | None:
        """The first rule that applies to `node`, and its replacement for each output."""
        kind = type(node.op)
        if kind not in self._by_op:
            self._by_op[kind] = [rule for rule in self.rules if issubclass(kind, rule.pattern.op_class)]
        for rule in self._by_op[kind]:
            for bound in rule.pattern.matches(node, unrounded(inspect) if rule.stabilises else inspect, {}):
                try:
                    with origin.inherit(node.origin):
                        result = rule.replace(node, **bound)
                except Exception as error:
                    raise _failure(rule, node, f"raised {error!r}") from error
                if result is not None:
                    results = result if isinstance(result, Sequence) else [result]
                    if not (results and all(isinstance(v, Variable) for v in results)):
                        raise _failure(rule, node, f"returned {result!r}, which is not a symbolic variable")
                    if [v.type for v in results] != [v.type for v in node.outputs]:
                        raise _failure(rule, node, f"changed the type {node.out.type} to {results[0].type}")
                    return rule, results
        return None


def _failure(rule: Rule, node: Apply, what: str) -> RewriteError:
    rows = [("Apply node", repr(node)), *origin_rows(node.origin), ("Rule", place(rule.defined_at))]
    return RewriteError(table(f"the rewrite rule {rule.name} {what}.", rows))


def rewrite(outputs: Sequence[Variable], stage: Stage, log: list[Rewrite] | None = None) -> list[Variable]:
    """The graph after `stage`. Each rule that fires, and each merge, is appended to `log`."""
    log = [] if log is None else log
    final: dict[Variable, Variable] = {}
    by_structure: dict[Hashable, Sequence[Variable]] = {}

    def settled(variable: Variable) -> Variable:
        if variable not in final and isinstance(variable, Constant):
            data = variable.data
            if data.nbytes <= _MAX_MERGED_BYTES:
                key = (variable.type, data.shape, data.tobytes())
                final[variable] = by_structure.setdefault(key, [variable])[0]
        return final.get(variable, variable)

    # An entry with a replacement waits under that replacement's own nodes, and is finished after them.
    work: list[tuple[Apply, int, Sequence[Variable] | None]] = [(n, 0, None) for n in toposort(outputs)[::-1]]
    while work:
        node, chain, results = work.pop()
        inputs = tuple(map(settled, node.inputs))
        key = (node.op, inputs)
        if results is None and (results := by_structure.get(key)):
            if not results[0].owner or results[0].owner.origin is not node.origin:
                log.append(Rewrite(stage.name, MERGED, node.outputs, results, node))
        elif results is None:
            rebuilt = node.with_inputs(inputs)
            if fired := stage.fire(rebuilt, lambda variable: variable.owner):
                rule, results = fired
                if chain == _MAX_CHAIN:
                    raise _failure(rule, node, "never settles")
                facts = rebuilt, rule.defined_at, rule.stabilises
                log.append(Rewrite(stage.name, rule.name, rebuilt.outputs, results, *facts))
                work.append((node, chain, results))
                work += [(new, chain + 1, None) for new in toposort(results, final)[::-1]]
                continue
            results = rebuilt.outputs
            final.update((variable, variable) for variable in results)
        by_structure[key] = results = [settled(variable) for variable in results]
        final.update(zip(node.outputs, results, strict=True))
    return [settled(variable) for variable in outputs]


def equivalents(
    outputs: Sequence[Variable], stage: Stage, opaque: Collection[Variable]
) -> dict[Variable, Variable]:
    """What `stage` would replace each variable by, while the graph itself is left as it is.

    The replacements are built on the graph's own variables. No pattern looks behind one in `opaque`.
    """
    better: dict[Variable, Variable] = {}
    seen: set[Variable] = set()

    def inspect(variable: Variable) -> Apply | None:
        while variable not in opaque and variable in better:
            variable = better[variable]
        return None if variable in opaque or variable.index else variable.owner

    work = [(node, 0) for node in toposort(outputs)[::-1]]
    while work:
        node, chain = work.pop()
        seen.update(node.outputs)
        if fired := stage.fire(node, inspect):
            rule, results = fired
            if chain == _MAX_CHAIN:
                raise _failure(rule, node, "never settles")
            better.update(zip(node.outputs, results, strict=True))
            work += [(new, chain + 1) for new in toposort(results, seen)[::-1]]
    return better


def drop_unused_outputs(outputs: Sequence[Variable]) -> list[Variable]:
    """Swap in the cheaper form of each op of which only the first output is used."""
    nodes = toposort(outputs)
    used = {*outputs, *(variable for node in nodes for variable in node.inputs)}
    new: dict[Variable, Variable] = {}
    for node in nodes:
        inputs = [new.get(variable, variable) for variable in node.inputs]
        if used.isdisjoint(node.outputs[1:]) and (cheaper := node.op.first_output_only()):
            new[node.out] = Apply(cheaper, inputs, [node.out.type], node.origin).out
        else:
            new.update(zip(node.outputs, node.with_inputs(inputs).outputs, strict=True))
    return [new.get(variable, variable) for variable in outputs]
