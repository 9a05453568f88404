"""Where boxes and edges go on the page. Graphviz's `dot` decides, and is told nothing but sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

Point = tuple[float, float]
Pair = tuple[int, int]
_POINTS_PER_INCH = 72
_THOROUGH = 500  # boxes, beyond which `dot` is told to try less hard
_ROOM = '<table border="0" cellpadding="0" cellspacing="0"><tr><td width="{}" height="12"></td></tr></table>'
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


def place(sizes: Sequence[Point], edges: Mapping[Pair, int], main: Container[Pair]) -> Placement:
    """Boxes are numbered so that edges run forwards. Each edge has a label of the given width.

    The `main` ones are kept straight, where that can be done.
    """
    if not sizes:
        return Placement((0, 0), [], {})
    rows = _rows(len(sizes), list(edges))
    near = [(a, b) for a, b in edges if rows[b] - rows[a] <= _MOST_ROWS_CROSSED]
    effort = max(0.4, (_THOROUGH / len(sizes)) ** 2)
    lines = [
        f"graph [ranksep=0.12, nodesep=0.22, nslimit={effort:.2f}, mclimit={min(1, effort):.2f}]",
        'node [shape=box, fixedsize=true, label=""]; edge [arrowhead=none]',
        *(
            f"{n} [width={w / _POINTS_PER_INCH:.3f}, height={h / _POINTS_PER_INCH:.3f}]"
            for n, (w, h) in enumerate(sizes)
        ),
        *(
            f"{a} -> {b} [label=<{_ROOM.format(edges[a, b])}>, weight={8 if (a, b) in main else 1}]"
            for a, b in near
        ),
    ]
    graph = graphviz("digraph {" + ";".join(lines) + "}")
    graph.layout("dot")
    *_, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = map(float, text.split(","))
        return round(x, 1), round(height - y, 1)

    def route(edge: Any) -> EdgeRoute:
        curve = list(map(point, edge.attr["pos"].split()))
        return EdgeRoute(curve, point(edge.attr["lp"]) if edge.attr["lp"] else curve[0])

    centres = [point(graph.get_node(n).attr["pos"]) for n in range(len(sizes))]
    return Placement((width, height), centres, {pair: route(graph.get_edge(*pair)) for pair in near})


def _rows(count: int, edges: Sequence[Pair]) -> list[int]:
    """About where `dot` will put each box: a result as early as it can, any other just above its reader."""
    rows, readers = [0] * count, defaultdict(list)
    for a, b in sorted(edges):
        rows[b] = max(rows[b], rows[a] + 1)
        readers[a].append(b)
    for a in sorted(readers, reverse=True):
        rows[a] = min(rows[b] for b in readers[a]) - 1
    return rows
