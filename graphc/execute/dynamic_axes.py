"""From the axes that a user says will vary, to all the free sizes that must vary with them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence

from graphc.graph.shapes import ShapeAnalysis
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import Atom, Family, Free, Shape, Size, Varying, hint
from graphc.graph.traversal import postorder
from graphc.graph.variable import Variable
from graphc.ops.indexing import Range, Slice

DynamicAxes = Mapping[Variable, Collection[int]]


def declared_sizes(analysis: ShapeAnalysis, sizes: Sequence[int], dynamic: DynamicAxes) -> dict[int, int]:
    """Their positions, each with the first that the shape rules require it to equal.

    So the labels' batch varies if the images' does, and a width that only happens to equal it stays apart.
    """
    axes = list(analysis.free_axes()) if dynamic else []
    declared = {n for n, (x, axis) in enumerate(axes) if axis in dynamic.get(x, ())}
    if not declared:
        return {}
    is_open = [n in declared or not isinstance(x, SharedVariable) for n, (x, _) in enumerate(axes)]
    family = Family(
        tuple(Free(n) if is_open[n] and size > 1 else size for n, size in enumerate(sizes)), sizes
    )
    shapes = analysis.infer(family.sizes()).of
    ties = [*_ties_by_rules(family), *_ties_by_data(family, axes, shapes)]
    # A tie decides a size if it is the only one in it that is not known to vary.
    while found := {n for tie in ties if len(tie) > 1 and len(tie - declared) == 1 for n in tie - declared}:
        declared |= found
    first = _first_equal(family)
    return {position: first[position] for position in declared}


def _ties_by_rules(family: Family) -> list[set[int]]:
    """The free sizes in each equation that the shape rules require."""
    return [_follows_from(family, gap) for test, gap in family.guards if test is operator.eq]


def _ties_by_data(
    family: Family, axes: Sequence[tuple[Variable, int | None]], shapes: Mapping[Variable, Shape]
) -> Iterator[set[int]]:
    """A node that is sized by data mostly hands its inputs' other axes on, so equal lengths count as tied.

    So does a slice with the axis that it is cut from, since a dataset's last batch may be short.
    """
    for position, (x, axis) in enumerate(axes):
        if x.owner and isinstance(op := x.owner.op, Slice) and axis is not None:
            source_axis = [n for n, part in enumerate(op.key) if isinstance(part, Range)][axis]
            yield {position, *_follows_from(family, shapes[x.owner.inputs[0]][source_axis])}
        for source in x.owner.inputs if x.owner else ():
            for size in shapes[source]:
                if hint(size) == family.values[position]:
                    yield {position, *_follows_from(family, size)}


def _first_equal(family: Family) -> list[int]:
    first = list(range(len(family.pattern)))
    for test, gap in list(family.guards):
        if test is operator.eq and len(pair := _follows_from(family, gap)) == 2:
            a, b = map(family.size, pair)
            if gap in (a - b, b - a):
                low, high = sorted(first[n] for n in pair)
                first = [low if n == high else n for n in first]
    return first


def _follows_from(family: Family, size: Size) -> set[int]:
    atoms = postorder(size.atoms if isinstance(size, Varying) else (), Atom.parts)
    return {family.positions[atom] for atom in atoms if atom in family.positions}
