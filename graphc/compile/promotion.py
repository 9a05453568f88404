"""Warning of float32 weights that are made to run in float64, at half the speed, by something else."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakSet

from graphc.graph.origin import Origin
from graphc.graph.report import built_at
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.conv import ConvOp
from graphc.ops.elemwise import Cast, Pointwise
from graphc.ops.matmul import MatMul
from graphc.ops.reduce import Reduce
from graphc.ops.scan import Scan
from graphc.ops.shape import Join

_Cause = Apply | Variable  # the first float64 node, or a float64 leaf
_reported: WeakSet[Origin | Variable] = WeakSet()


def warn_of_promotion(outputs: Sequence[Variable]) -> None:
    """Of the first that has not been reported. A cast to float64 is taken to be meant."""
    for weights, cause, node in _promotions(outputs, {}, {}):
        if (key := cause.origin if isinstance(cause, Apply) else cause) in _reported:
            return
        _reported.add(key)
        if isinstance(cause, Apply):
            node, why = cause, f"{cause.op_name} gives float64 at {built_at(cause.origin)}"
            remedy = "write a number as np.float32(...), cast a size, or set graphc.config.literals = 'weak'"
        else:
            why, remedy = f"`{cause}` is float64 at {built_at(node.origin)}", "make it float32"
        message = f"the float32 weights `{weights}` are used in float64, at half the speed, because {why}; "
        file, line, _ = (*node.origin.frames, ("<graph>", 0, ""))[0]
        warnings.warn_explicit(message + remedy, UserWarning, file, line)
        return


def _promotions(
    outputs: Sequence[Variable],
    weights: Mapping[Variable, Variable],
    causes: Mapping[Variable, _Cause | None],
) -> Iterator[tuple[Variable, _Cause, Apply]]:
    """`weights` and `causes` are those of a loop's parameters."""
    stands_for, made_from, because = dict(weights), dict(weights), dict(causes)
    numbers: set[Variable] = set()  # views of constants
    for node in toposort(outputs):
        for x in (x for x in node.inputs if not x.owner):
            if isinstance(x, Constant):
                numbers.add(x)
            elif x.dtype == "float64":
                because.setdefault(x, x)
            elif isinstance(x, SharedVariable) and x.dtype == "float32" and x.ndim:
                stands_for[x] = made_from[x] = x
        if isinstance(op := node.op, Scan):
            given = list(zip(op.parameters, node.inputs[1:], strict=True))
            inner = {p: stands_for[x] for p, x in given if x in stands_for}
            yield from _promotions(op.results, inner, {p: because.get(x, node) for p, x in given})
        reads = op.reads(node)
        if op.is_view or op.selects or isinstance(op, Pointwise | Join):
            made_from.update((node.out, made_from[x]) for x in reads if x in made_from)
        if op.is_view or isinstance(op, Cast):
            if reads[0] in stands_for:
                stands_for[node.out] = stands_for[reads[0]]
            if op.is_view and reads[0] in numbers:
                numbers.add(node.out)
            else:
                because[node.out] = because.get(reads[0]) if op.is_view else None
            continue
        if node.out.dtype != "float64" or (isinstance(op, Reduce) and reads[0].dtype == "float32"):
            continue
        # A product casts its weights itself. They count there even after a mask, a join or the like.
        used = made_from if isinstance(op, MatMul | ConvOp) else stands_for
        wide = [x for x in reads if x.dtype == "float64" and x not in numbers]
        if used is made_from and not numbers.isdisjoint(reads):
            wide = [x for x in wide if x not in used]
        cause = next(filter(None, map(because.get, wide)), None) if wide else node
        because.update(dict.fromkeys(node.outputs, None if node.origin.gradient else cause))
        if cause is not None and not node.origin.gradient:
            yield from ((used[x], cause, node) for x in reads if x in used)
