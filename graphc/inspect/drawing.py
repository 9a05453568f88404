"""What the page draws: each box's text and size, and the layout inside each fold."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from graphc.inspect.diagram import Box, Diagram, Edge
from graphc.inspect.folding import Fold, Member, Port
from graphc.inspect.placing import Link, Point, place

Json = dict[str, Any]
_CHARACTER, _SMALL_CHARACTER, _ROW, _PADDING = 7.3, 6.1, 18, 8  # pixels, as in page.css and pane.js
_LONGEST_TITLE, _LONGEST_LABEL = 38, 30
_PORT = (2, 2)
_SHORT = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "bool": "bool"}


def cut(text: str, most: int = _LONGEST_TITLE) -> str:
    """In the middle, since names such as `encoder.layers.11.linear2.weight` differ at their ends."""
    text, start = " ".join(text.split()), most // 3
    return text if len(text) <= most else f"{text[:start]}\N{HORIZONTAL ELLIPSIS}{text[start + 1 - most :]}"


def size_of(rows: Sequence[str]) -> Point:
    widths = (sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text) for text in rows)
    return round(_CHARACTER * max(widths) + 2 * _PADDING), _ROW * len(rows) + 4


def cost_label(seconds: float, nbytes: int) -> str:
    power = min(3, max(nbytes.bit_length() - 1, 0) // 10)
    time, memory = (
        f"{float(f'{x:.3g}'):.10g}" for x in (max(round(1e3 * seconds, 4), 1e-4), nbytes / 1024**power)
    )
    texts = [f"{time} ms"] * bool(seconds) + [f"{memory} {('B', 'KiB', 'MiB', 'GiB')[power]}"] * bool(nbytes)
    return ", ".join(texts)


def edge_label(edges: Sequence[Edge], diagram: Diagram) -> str:
    """Such as "f32 8x64". Of many tensors between two folds, the first stands for the rest."""

    def text(edge: Edge) -> str:
        if (x := edge.variable) is None:
            return ""
        dtype = x.dtype.replace(family := x.dtype.rstrip("0123456789"), _SHORT[family])
        return f"{edge.role}: " * bool(edge.role) + (f"{dtype} {diagram.label(x)}" if x.ndim else dtype)

    first, *others = [*dict.fromkeys(filter(None, map(text, edges)))] or [""]
    return cut(first, _LONGEST_LABEL) + f" +{len(others)}" * bool(others)


def is_wide(edges: Sequence[Edge]) -> bool:
    return any(x is not None and x.dtype == "float64" and not all(x.broadcastable) for _, _, x, _ in edges)


def interior(
    fold: Fold, diagram: Diagram, ids: Mapping[Fold | Box, int], sizes: Mapping[Fold | Box, Point]
) -> tuple[Json, list[Edge]]:
    """The layout of what a fold holds, all of it folded; and the edges that are too long to draw there."""
    ports = list(dict.fromkeys(end for pair in fold.wires for end in pair if isinstance(end, Port)))
    entries, exits = ([port for port in ports if port.side == side] for side in ("in", "out"))
    others = [child for child in fold.children if child.kind not in ("module", "phase")]
    phases = sorted((child for child in fold.children if child.kind == "phase"), key=lambda x: x.title)
    members: list[Member] = [*entries, *others, *fold.modules, *phases, *exits]
    numbers = {member: number for number, member in enumerate(members)}
    wires = {(numbers[a], numbers[b]): edges for (a, b), edges in fold.wires.items()}
    # What comes through a port has its label outside.
    labels = {
        pair: "" if any(isinstance(members[n], Port) for n in pair) else edge_label(edges, diagram)
        for pair, edges in wires.items()
    }
    # A module whose forward pass was fused away has no wire. Links that are not drawn keep it in its row.
    wired = {end for pair in fold.wires for end in pair}
    links = {(numbers[a], numbers[b]): Link(1) for a, b in pairwise(fold.modules) if not {a, b} <= wired}
    for (a, b), own in wires.items():
        links[a, b] = Link(_SMALL_CHARACTER * len(labels[a, b]) + 8, _is_main(own), a > b and (b, a) in wires)
    extents = [_PORT if isinstance(member, Port) else sizes[member] for member in members]
    placed = place(extents, links, *([numbers[x] for x in own] for own in (entries, phases, exits)))
    layout = {
        "size": placed.size,
        "members": [
            {"centre": centre, "size": extent}
            | ({"port": x.side, "source": ids[x.source]} if isinstance(x, Port) else {"item": ids[x]})
            for x, centre, extent in zip(members, placed.centres, extents, strict=True)
        ],
        "wires": [
            {
                "ends": pair,
                "sources": list(dict.fromkeys(ids[edge.source] for edge in wires[pair])),
                "curve": route.curve,
                "label": labels[pair],
                "labelAt": route.label,
                "wide": is_wide(wires[pair]),
            }
            for pair, route in placed.routes.items()
            if pair in wires
        ],
    }
    return layout, [edge for pair, edges in wires.items() if pair not in placed.routes for edge in edges]


def _is_main(edges: Sequence[Edge]) -> bool:
    return any(
        x is not None and source.kind != "shared" and x.broadcastable.count(False) > 1
        for source, _, x, _ in edges
    )
