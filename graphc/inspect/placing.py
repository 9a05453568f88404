"""Where boxes and edges go on the page. Graphviz's `dot` decides, and is told nothing but sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

Point = tuple[float, float]
Pair = tuple[int, int]
_POINTS_PER_INCH = 72
_THOROUGH = 500  # boxes, beyond which `dot` is told to try less hard
_ROOM = '<table border="0" cellpadding="0" cellspacing="0"><tr><td width="{}" height="10"></td></tr></table>'
# Longer edges would make a training step wide, and slow to lay out.
_MOST_ROWS_CROSSED = 14


class EdgeRoute(NamedTuple):
    curve: Sequence[Point]  # a start, then three for each Bézier piece
    label: Point


class Placement(NamedTuple):
    size: Point
    centres: Sequence[Point]
    routes: Mapping[Pair, EdgeRoute]  # of the edges that are not too long


def graphviz(source: str) -> Any:
    import pygraphviz  # it takes a while to load

    return pygraphviz.AGraph(string=source)


class Link(NamedTuple):
    label: float  # its width
    is_main: bool = False  # it is kept straight, where that can be done
    goes_back: bool = False  # it has no say in which box is above the other


def place(
    sizes: Sequence[Point],
    edges: Mapping[Pair, Link],
    first: Sequence[int],
    below: Sequence[int],
    last: Sequence[int],
) -> Placement:
    """`first` and `last` get rows of their own. Those in `below` stand in a column under the others."""
    if not sizes:
        return Placement((0, 0), [], {})
    rows = _rows(len(sizes), [pair for pair, link in edges.items() if not link.goes_back])
    near = {(a, b): link for (a, b), link in edges.items() if abs(rows[b] - rows[a]) <= _MOST_ROWS_CROSSED}
    lowest = sorted(set(range(len(sizes))).difference(first, below, last), key=lambda n: (rows[n], n))[-1:]
    near = dict.fromkeys(pairwise([*lowest, *below]), Link(1, True)) | near
    effort = min(100, max(0.4, (_THOROUGH / len(sizes)) ** 2))
    lines = [
        f"graph [ranksep=0.08, nodesep=0.2, nslimit={effort:.2f}, mclimit={min(1, effort):.2f}]",
        'node [shape=box, fixedsize=true, label=""]; edge [arrowhead=none]',
        *(
            f"{n} [width={w / _POINTS_PER_INCH:.3f}, height={h / _POINTS_PER_INCH:.3f}]"
            for n, (w, h) in enumerate(sizes)
        ),
        *(
            f"{a} -> {b} [label=<{_ROOM.format(round(label))}>, weight={8 if is_main else 1}, "
            f"constraint={not goes_back}]"
            for (a, b), (label, is_main, goes_back) in near.items()
        ),
        *(f"{{rank={rank}; {' '.join(map(str, own))}}}" for rank, own in (("source", first), ("sink", last))),
    ]
    return _laid_out("digraph {" + ";".join(lines) + "}", len(sizes), tuple(near))


@lru_cache(256)  # a model repeats its layers
def _laid_out(source: str, count: int, near: Sequence[Pair]) -> Placement:
    graph = graphviz(source)
    graph.layout("dot")
    *_, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = map(float, text.split(","))
        return round(x, 1), round(height - y, 1)

    def route(edge: Any) -> EdgeRoute:
        curve = list(map(point, edge.attr["pos"].split()))
        return EdgeRoute(curve, point(edge.attr["lp"]) if edge.attr["lp"] else curve[0])

    centres = [point(graph.get_node(n).attr["pos"]) for n in range(count)]
    return Placement((width, height), centres, {pair: route(graph.get_edge(*pair)) for pair in near})


def _rows(count: int, edges: Sequence[Pair]) -> list[int]:
    """About where `dot` will put each box: a result as early as it can, any other just above its reader."""
    import networkx

    graph = networkx.DiGraph(edges)
    graph.add_nodes_from(range(count))
    acyclic = networkx.condensation(graph)  # a module that is called twice can make a cycle
    generations = list(networkx.topological_generations(acyclic))
    rows = {n: row for row, generation in enumerate(generations) for n in generation}
    for n in (n for generation in reversed(generations) for n in generation if acyclic[n]):
        rows[n] = min(rows[reader] for reader in acyclic[n]) - 1
    return [rows[acyclic.graph["mapping"][n]] for n in range(count)]
