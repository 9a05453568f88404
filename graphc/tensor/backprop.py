"""The walk back through a graph that `grad` makes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import TypeAlias

from graphc.graph import origin
from graphc.graph.engine import equivalents
from graphc.graph.errors import UndefinedGradientError
from graphc.graph.report import origin_rows, table
from graphc.graph.traversal import postorder
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.ops.attention import Attention
from graphc.ops.branch import IfElse
from graphc.ops.elemwise import Cast, cast
from graphc.ops.python import Undefined
from graphc.ops.recomputation import Recomputed
from graphc.ops.scan import Scan
from graphc.ops.shape import rebroadcast
from graphc.rewrite import DIFFERENTIATE
from graphc.tensor.gradient_guards import Guard, joined
from graphc.tensor.gradient_masks import Term, terms_through
from graphc.tensor.recomputation import recomputed_gradients, region_of
from graphc.tensor.scan_gradient import scan_gradient

_Guarded: TypeAlias = tuple[Guard, Term]


def backpropagate(
    seeds: Sequence[tuple[Variable, Variable]],
    targets: Collection[Variable],
    constants: Collection[Variable] = (),
    settled: Collection[Variable] = (),
    plain: bool = False,
) -> dict[Variable, Variable | None]:
    """The gradient of each target that the seeds depend on; None where it is zero.

    A `settled` variable gets its seed and nothing more. With `plain`, whatever steers a gradient away from
    the true one, such as clipping, is ignored.

    The gradient of `log(softmax(x))` as written is NaN once a probability underflows. So wherever a
    stability rule applies, the gradient takes the way through the rule's result instead.
    """
    found = _terms([(x, Term(g)) for x, g in seeds], targets, constants, settled, plain)
    return {x: term and term.value for x, term in found.items()}


def _terms(
    seeds: Sequence[tuple[Variable, Term]],
    targets: Collection[Variable],
    constants: Collection[Variable] = (),
    settled: Collection[Variable] = (),
    plain: bool = False,
) -> dict[Variable, Term | None]:
    """With their masks, which so pass through a loop's body or a recomputed region."""
    roots = [variable for variable, _ in seeds]
    opaque = {*targets, *constants, *settled}
    stable = equivalents(roots, DIFFERENTIATE, opaque)

    @cache
    def border(node: Apply) -> list[Variable] | None:
        """Of a region that is recomputed. A gradient that is wanted or steered inside it prevents that."""
        region = region_of(node) if isinstance(node.op, Recomputed) else None
        return region.border if region and region.inside.isdisjoint(opaque) else None

    def sources(item: Variable | Apply) -> Sequence[Variable | Apply]:
        if isinstance(item, Apply):
            return border(item) or item.op.differentiable(item)
        if item in constants or not item.owner:
            return ()
        return [stable.get(item, item.owner)]

    leads_to_target = _leading_to(targets, roots, sources)
    while unfused := [
        x for x, better in stable.items() if _has_wanted_operand(better.owner, leads_to_target)
    ]:
        for x in unfused:
            del stable[x]
        leads_to_target = _leading_to(targets, roots, sources)

    always = Guard()
    terms: dict[Variable, list[_Guarded]] = defaultdict(list)
    for variable, (g, mask) in seeds:
        terms[variable].append((always, Term(rebroadcast(g, variable.broadcastable), mask)))
    totals: dict[Variable, _Guarded] = {}
    found: dict[Variable, Term | None] = {}
    for item in reversed(leads_to_target):
        if isinstance(item, Apply):
            with origin.inherit(item.origin, gradient=True):
                grads = [totals.pop(y, None) for y in item.outputs]
                for x, guard, (g, mask) in _through(item, border(item), grads, leads_to_target, plain):
                    if x not in settled:
                        terms[x].append((guard, Term(rebroadcast(g, x.broadcastable), mask)))
            continue
        if item in targets:
            found[item] = None
        if not (own := terms.pop(item, None)):
            continue
        with origin.inherit(item.owner.origin, gradient=True) if item.owner else nullcontext():
            total = joined(item, own, None if item.owner else always)
            if item in targets:
                found[item] = joined(item, [total], always)[1]
        if item in constants:
            continue
        if item in stable:
            terms[stable[item]].append(total)
        elif item.dtype in FLOATS:  # an integer is a step function of its inputs, so its slope is zero
            totals[item] = total
    return found


def _leading_to(
    targets: Collection[Variable],
    roots: Sequence[Variable],
    sources: Callable[[Variable | Apply], Sequence[Variable | Apply]],
) -> dict[Variable | Apply, None]:
    start: list[Variable | Apply] = [*roots]
    found: dict[Variable | Apply, None] = {}
    for item in postorder(start, sources):
        if item in targets or any(source in found for source in sources(item)):
            found[item] = None
    return found


def _has_wanted_operand(node: Apply | None, wanted: Collection[Variable | Apply]) -> bool:
    """Attention has no gradient for a learnt bias, which needs that of every score anyway."""
    if node and isinstance(node.op, Cast):
        node = node.inputs[0].owner
    if not node or not isinstance(node.op, Attention):
        return False
    return any(x in wanted and x.dtype in FLOATS for x in node.inputs[3:])


def _through(
    node: Apply,
    border: Sequence[Variable] | None,
    grads: Sequence[_Guarded | None],
    wanted: Collection[Variable | Apply],
    plain: bool,
) -> Iterator[tuple[Variable, Guard, Term]]:
    """Each term that a node's outputs' gradients add to an input's."""
    within = partial(_terms, plain=plain)
    for guard, first in dict(filter(None, grads)).items():
        if isinstance(node.op, IfElse):
            for value, x in zip((True, False), node.inputs[1:], strict=True):
                if x in wanted and (inner := guard.side(node.inputs[0], value)):
                    yield x, inner, first
            continue
        given = [
            Term(cast(own[1].value, y.dtype), own[1].mask) if own and own[0] is guard else None
            for own, y in zip(grads, node.outputs, strict=True)
        ]
        if border:
            found = recomputed_gradients(node, border, given, wanted, within)
            yield from ((x, guard, term) for x, term in found.items())
            continue
        if isinstance(node.op, Scan):
            terms = scan_gradient(node, given, wanted, within, not plain)
        else:
            terms = terms_through(node, given, node.op.plain_grad if plain else node.op.grad)
        for x, term in zip(node.inputs, terms, strict=False):
            if term and x in wanted:
                if (owner := term.value.owner) and isinstance(owner.op, Undefined):
                    raise UndefinedGradientError(table(f"{owner.op.reason}.", origin_rows(node.origin)))
                yield x, guard, term
