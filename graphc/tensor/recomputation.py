"""Trading time for memory: intermediates that the gradient computes again, and so does not keep."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from graphc.graph.errors import GraphTypeError
from graphc.graph.traversal import substitute, toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.notes import Argument, without_notes
from graphc.ops.recomputation import Again, Recomputed
from graphc.tensor.gradient_masks import Backpropagate, Term

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def recompute(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`fn`, whose intermediates are computed again in the gradient and not kept.

    `fn` may be a module. It takes and returns variables, alone or in lists, tuples and dicts. What it
    computes from its arguments is computed again, with the same random draws. Running statistics move once.
    """
    if not callable(fn):
        raise GraphTypeError(f"recompute needs a function or a module, got {fn!r}")

    @wraps(fn, updated=())
    def recomputed(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        entries: dict[Variable, Variable] = {}
        given, named = _mapped(
            (args, kwargs), lambda x: x if isinstance(x, Constant) else entries.setdefault(x, Argument()(x))
        )
        if not entries:
            warnings.warn("recompute saves nothing here, since no argument is a variable", stacklevel=2)
        results: dict[Variable, None] = {}
        _mapped(returned := fn(*given, **named), results.setdefault)
        if not results:
            return returned
        outputs = Recomputed(len(results)).apply(*results, *entries.values()).outputs
        return _mapped(returned, dict(zip(results, outputs, strict=True)).__getitem__)  # type: ignore[no-any-return]

    return recomputed


def _mapped(tree: Any, change: Callable[[Variable], Any]) -> Any:
    if isinstance(tree, Variable):
        return change(tree)
    if isinstance(tree, dict):
        return {key: _mapped(item, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_mapped(item, change) for item in tree])
    return tree


class Region(NamedTuple):
    """What a `Recomputed` node's results are computed from its arguments by."""

    inside: set[Variable]
    border: list[Variable]  # the arguments, and whatever else is read inside


def region_of(node: Apply) -> Region:
    results, arguments = node.op.reads(node), set(node.inputs[len(node.outputs) :])
    inside: set[Variable] = set()
    read: list[Variable] = []
    for inner in toposort(results, arguments):
        if any(x in inside or x in arguments for x in inner.inputs):
            inside.update(inner.outputs)
            read += inner.inputs
    return Region(
        inside,
        [x for x in dict.fromkeys([*read, *results]) if x not in inside and not isinstance(x, Constant)],
    )


def recomputed_gradients(
    node: Apply,
    border: Sequence[Variable],
    grads: Sequence[Term | None],
    wanted: Collection[object],
    backpropagate: Backpropagate,
) -> dict[Variable, Term]:
    """For the border. They go through a copy of the region, which starts once a gradient has arrived."""
    given = {y: g for y, g in zip(node.op.reads(node), grads, strict=True) if g}
    stand_ins = {x: x.type() for x in border}
    arriving = {x: x.type() for g in given.values() for x in g.variables}
    copies = without_notes(substitute(list(given), stand_ins))
    seeds = [(y, g.replaced(arriving)) for y, g in zip(copies, given.values(), strict=True)]
    targets = {stand_ins[x]: x for x in border if x in wanted}
    found = {targets[x]: g for x, g in backpropagate(seeds, targets).items() if g}
    arguments, first = node.inputs[len(node.outputs) :], next(iter(given.values())).value
    actual = {own: Again()(x, first) if x in arguments and x.ndim else x for x, own in stand_ins.items()}
    made = [x for g in found.values() for x in g.variables]
    results = substitute(made, actual | {own: x for x, own in arriving.items()})
    new = dict(zip(made, results, strict=True))
    return {x: g.replaced(new) for x, g in found.items()}
