"""The page: a function as written beside the function as run, in one file that needs nothing else."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from graphc.compile.function import Function, function
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves
from graphc.graph.variable import Apply, Constant
from graphc.inspect.details import Details, Json
from graphc.inspect.diagram import Box, Diagram, as_run, as_written, caption
from graphc.inspect.lineage import Lineage, written_shapes
from graphc.inspect.placing import place
from graphc.inspect.subjects import described, results_of
from graphc.reports.description import Description

_TEMPLATES = Path(__file__).with_name("templates")
_CHARACTER, _ROW, _PADDING = 7.3, 18, 8  # pixels, in the page's font
_LONGEST_TITLE, _LONGEST_LABEL = 38, 26


@dataclass(frozen=True)
class Page:
    """A notebook shows it inline."""

    text: str = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        style = "width:100%;height:760px;border:1px solid #ccc"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.text)}"></iframe>'


def html(
    f: Any,
    path: str | os.PathLike[str] | None = None,
    arguments: Sequence[Any] | None = None,
    target: str | None = None,
) -> Page:
    """The page for a function, or for variables; it is also written to `path`.

    Shapes, kernels and the arena are those of the latest call, or of `arguments` and `target` as in `f.plan`.
    """
    import jinja2

    if not isinstance(f, Function):
        outputs = [x for _, x in results_of(f, "html")]
        inputs = [x for x in leaves(outputs) if not isinstance(x, Constant | SharedVariable)]
        f = function(inputs, outputs, no_default_updates=True, profile=False)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True)
    contents = _Contents(f, described(f, arguments, target, "html"), timed=arguments is None and not target)
    text = environment.get_template("page.html").render(data=contents.data())
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", errors="xmlcharrefreplace")
    return Page(text, None if path is None else Path(path))


def _cut(text: str, most: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _width(text: str) -> float:
    return _CHARACTER * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


class _Contents:
    """The page's data. An *item* is anything that can be selected: a box, or a row in a step's box."""

    def __init__(self, f: Function, description: Description, timed: bool) -> None:
        self._function, self._described = f, description
        results = list(zip(f.maker.roles, f.maker.definition.results, strict=True))
        outputs = [x for _, x in results]
        planned = bool(description.shapes.of)
        self._run = as_run(description)
        self._written = as_written(
            results, written_shapes(outputs, description) if planned else None, description.name
        )
        self._lineage = Lineage(description, self._written, self._run)
        times = f.profile.steps_of(description) if f.profile and timed else []
        self._times = {time.number: time for time in times if time.seconds}
        self._items: list[Json] = []
        self._ids: dict[tuple[Box, Apply | None], int] = {}
        self._details = Details(description.parts, self._lineage, self._times)

    def data(self) -> Json:
        plan = self._described.plan
        panes = [self._pane(self._written), self._pane(self._run)]
        self._link()
        steps = {box.step.number: self._ids[box, None] for box in self._run.boxes if box.step}
        order = {number: position for position, number in enumerate(step.number for step in plan.walk())}
        return {
            "title": self._function.name or "graphc",
            "summary": " ".join([str(plan).partition("\n")[0], f"({plan.note})" * bool(plan.note)]),
            "panes": panes,
            "items": self._items,
            "sources": list(self._details.sources),
            "steps": [steps.get(number) for number in order],
            "blocks": [
                {**block._asdict(), "first": order[block.first], "last": order[block.last]}
                for block in self._described.blocks
            ],
        }

    def _pane(self, diagram: Diagram) -> Json:
        boxes = [self._box(box, diagram) for box in diagram.boxes]
        numbers = {box: number for number, box in enumerate(diagram.boxes)}
        shapes: dict[tuple[int, int], dict[str, None]] = {}
        for source, target, x in diagram.edges:
            shapes.setdefault((numbers[source], numbers[target]), {})[diagram.label(x)] = None
        labels = {pair: _cut(", ".join(texts), _LONGEST_LABEL) for pair, texts in shapes.items()}
        main = {
            (numbers[a], numbers[b])
            for a, b, x in diagram.edges
            if x is not None and not a.leaf and x.broadcastable.count(False) > 1
        }
        placed = place(
            [box["size"] for box in boxes], {pair: 6 * len(text) + 8 for pair, text in labels.items()}, main
        )
        return {
            "size": placed.size,
            "boxes": [box | {"centre": centre} for box, centre in zip(boxes, placed.centres, strict=True)],
            "edges": [
                {"ends": pair, "label": text, "route": placed.routes.get(pair)}
                for pair, text in labels.items()
            ],
        }

    def _box(self, box: Box, diagram: Diagram) -> Json:
        rows: list[tuple[Apply | None, str]] = [(None, box.title)]
        if step := box.step:
            time = self._times.get(step.number)
            rows = [(None, f"step {step.number}" + (f", {1e3 * time.seconds:.3g} ms" if time else ""))]
            rows += [(node, caption(node, node.out.name)) for node in box.rows]
        texts = [_cut(text, _LONGEST_TITLE) for _, text in rows]
        for node, _ in rows:
            self._ids[box, node] = len(self._items)
            ties: Json = {"links": [], "step": self._ids[box, None] if node else None}
            self._items.append(self._details.of(box, node, diagram) | ties)
        return {
            "kind": box.kind + " in-body" * box.in_body,
            "size": (round(max(map(_width, texts)) + 2 * _PADDING), _ROW * len(rows) + 4),
            "rows": [[self._ids[box, node], text] for (node, _), text in zip(rows, texts, strict=True)],
        }

    def _link(self) -> None:
        ids, run_leaves = self._ids, {box.leaf: box for box in self._run.boxes if box.leaf}
        for box in self._written.boxes:
            if box.leaf:
                others = [ids[run_leaves[box.leaf], None]] if box.leaf in run_leaves else []
            else:  # a node with no row is shown by its step
                others = [ids.get(heir, ids[heir[0], None]) for heir in self._lineage.heirs[box]]
            for other in dict.fromkeys(others):
                self._items[ids[box, None]]["links"].append(other)
                self._items[other]["links"].append(ids[box, None])
