"""From the axes that a user says will vary, to all the free sizes that must vary with them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence

from graphc.graph.shapes import ShapeAnalysis
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import Atom, Family, Free, Size, Varying, hint
from graphc.graph.traversal import postorder
from graphc.graph.variable import Variable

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
    first = list(range(len(sizes)))

    def follows_from(size: Size) -> set[int]:
        atoms = postorder(size.atoms if isinstance(size, Varying) else (), _parts)
        return {family.positions[atom] for atom in atoms if atom in family.positions}

    links = []
    for test, gap in family.guards:
        if test is operator.eq and len(positions := follows_from(gap)) > 1:
            links.append(positions)
            if len(positions) == 2 and gap in _differences(family, *positions):
                low, high = sorted(first[n] for n in positions)
                first = [low if n == high else n for n in first]
    for position, (x, _) in enumerate(axes):  # a node that is sized by data mostly hands its other axes on
        for size in (n for source in (x.owner.inputs if x.owner else ()) for n in shapes[source]):
            links += [{position, *follows_from(size)}] if hint(size) == sizes[position] else []
    while found := {n for link in links if len(link - declared) == 1 < len(link) for n in link} - declared:
        declared |= found
    return {position: first[position] for position in declared}


def _parts(atom: Atom) -> list[Atom]:
    return [part for size in atom.operands if isinstance(size, Varying) for part in size.atoms]


def _differences(family: Family, a: int, b: int) -> tuple[Size, Size]:
    return family.size(a) - family.size(b), family.size(b) - family.size(a)
