"""Graphs, plans and the rewrite log as text."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from graphc.compile.function import Function
from graphc.graph.log import MERGED, Rewrite
from graphc.graph.op import Op
from graphc.graph.report import Names, built_at, counted
from graphc.graph.traversal import leaves, toposort
from graphc.graph.variable import Constant, Variable
from graphc.inspect.subjects import Results, described, kind_of, results_of, symbolic_shapes, typed
from graphc.ops.branch import Branch, Defer
from graphc.ops.notes import without_notes
from graphc.ops.scan import Scan


def debugprint(
    obj: Any,
    depth: int = -1,
    print_type: bool = False,
    file: Any = None,
    ids: str = "CHAR",
    stop_on_name: bool = False,
    **theano_options: Any,
) -> str | None:
    """Print a variable, a list of variables or a function; with `file="str"`, return the text instead.

    For a function that is its latest plan, or before any call its graph after the rewrite stages. A graph is
    shown to `depth` nodes from its outputs, or with `stop_on_name` up to the variables that have names.
    Theano's other options have no effect: types are always shown.
    """
    if isinstance(obj, Function) and obj.maker.was_called:
        return _shown(str(obj.maker.latest().plan), file)
    if isinstance(obj, Function):
        results: Results = list(zip(obj.maker.roles, obj.maker.region.rewritten(), strict=True))
    else:
        results = results_of(obj, "debugprint")
    return _shown(_listing(results, _hidden([x for _, x in results], depth, stop_on_name)), file)


def explain(
    f: Function, arguments: Sequence[Any] | None = None, target: str | None = None, file: Any = None
) -> str | None:
    """Print the plan, with why each step is not fused with those before it, or why it runs on the host.

    `arguments` and `target` are those of `f.plan`; by default they are the latest call's.
    """
    return _shown(described(f, arguments, target, "explain").plan.text(reasons=True), file)


def rewrites(f: Function, file: Any = None) -> str | None:
    """Print each rule that fired on a function's graph: in which stage, on what, and at which line."""
    lines = [line for region in described(f, None, "numpy", "rewrites").regions for line in _log(region.log)]
    return _shown("\n".join(lines) or "Nothing was rewritten.", file)


def _shown(text: str, file: Any) -> str | None:
    if file == "str":
        return text + "\n"
    print(text, file=file)
    return None


def _log(log: Sequence[Rewrite]) -> list[str]:
    lines = []
    for stage, group in groupby(log, lambda entry: entry.stage):
        entries = list(group)
        merged = sum(entry.name == MERGED for entry in entries)
        lines.append(stage + f" ({counted(merged, 'node')} merged with an equal one)" * bool(merged))
        for entry in (entry for entry in entries if entry.name != MERGED):
            line = built_at(entry.node.origin) if entry.node else ""
            text = f"in the body of {entry.node.op}" if entry.node and entry.inner else repr(entry)
            lines.append(f"  {text}" + f"    [{line}]" * bool(line))
            lines += [f"    {inner}" for inner in _log(entry.inner)]
    return lines


def _hidden(outputs: Sequence[Variable], depth: int, stop_on_name: bool) -> set[Variable]:
    """The variables whose making is not shown."""
    distance, hidden = dict.fromkeys(outputs, 0), set[Variable]()
    for node in reversed(toposort(outputs)):
        own = min((distance[x] for x in node.outputs if x in distance), default=None)
        if own is None or own == depth or (stop_on_name and own and any(x.name for x in node.outputs)):
            hidden.update(node.outputs)
        else:
            distance.update((x, min(own + 1, distance.get(x, own + 1))) for x in node.inputs)
    return hidden


def _bodies(op: Op) -> list[Results]:
    if isinstance(op, Branch):
        sides = {"then": op.if_true, "else": op.if_false}
        return [[(f"{side}{i}", x) for i, x in enumerate(results)] for side, results in sides.items()]
    if isinstance(op, Defer):
        return [[(f"deferred{i}", x) for i, x in enumerate(op.results)]]
    if isinstance(op, Scan):
        roles = [*(f"next {state}" for state in op.states), *(f"row{i}" for i in range(len(op.rows))), "stop"]
        return [list(zip(roles, without_notes(op.results), strict=False))]
    return []


def _listing(results: Results, hidden: Collection[Variable] = ()) -> str:
    outputs = [variable for _, variable in results]
    name = Names({variable: role for role, variable in results[::-1] if variable.owner})
    shapes = symbolic_shapes(outputs, name)

    def argument(x: Variable) -> str:
        return str(shapes.sizes[x]) if x in shapes.sizes else name(x)

    lines = [
        f"{'...' if x.owner else kind_of(x)} {name(x)}: {typed(x, shapes)}"
        for x in leaves(outputs, hidden)
        if not isinstance(x, Constant) and x not in shapes.sizes
    ]
    for node in toposort(outputs, stop={*shapes.sizes, *hidden}):
        call = f"{node.op}({', '.join(map(argument, node.inputs))})"
        types = ", ".join(typed(x, shapes) for x in node.outputs)
        lines.append(f"{', '.join(map(name, node.outputs))} = {call}: {types}")
        lines += [f"    {line}" for body in _bodies(node.op) for line in _listing(body).splitlines()]
    lines += [f"{role} = {argument(x)}" for role, x in results if argument(x) != role]
    return "\n".join(lines)
