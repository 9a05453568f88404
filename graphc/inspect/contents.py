"""The page's data. An *item* is anything that can be selected: a fold, a box, or a row in a step's box."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count

from graphc.graph.variable import Apply
from graphc.inspect import drawing
from graphc.inspect.details import Details
from graphc.inspect.diagram import Box, Diagram, as_run, as_written, caption
from graphc.inspect.drawing import Json, cut
from graphc.inspect.folding import Fold, Folding
from graphc.inspect.lineage import Lineage, written_shapes
from graphc.inspect.placing import Point
from graphc.inspect.subjects import Results
from graphc.reports.description import Description
from graphc.reports.memory import Timeline
from graphc.reports.times import Times

_LONGEST_FOLD = 24  # characters of its name and class


class Contents:
    def __init__(self, results: Results, described: Description, times: Times | None) -> None:
        self._described, self._timeline = described, Timeline(described)
        shapes = written_shapes([x for _, x in results], described) if described.shapes.of else None
        self._written, self._run = as_written(results, shapes, described.name), as_run(described)
        self._lineage = Lineage(described, self._written, self._run)
        self._details = Details(described.parts, self._lineage, times)
        self._seconds = {number: sample.seconds for number, sample in times.own.items()} if times else {}
        self._bytes: Counter[str] = Counter()
        for block in (block for block in self._timeline.blocks if block.kind != "scratch"):
            self._bytes[block.step] += block.nbytes
        self._steps = {box.step.number: box for box in self._run.boxes if box.step}
        self._items: list[Json] = []
        self._ids: dict[Fold | Box, int] = {}
        self._rows: dict[tuple[Box, Apply], int] = {}
        self._sizes: dict[Fold | Box, Point] = {}

    def data(self) -> Json:
        modules, timeline = self._described.modules, self._timeline
        written, run = Folding(self._written, modules, "written"), Folding(self._run, modules, "run")
        panes = [
            self._pane("written", self._written, written, self._steps_as_written(written)),
            self._pane(
                "run", self._run, run, {number: run.paths[box] for number, box in self._steps.items()}
            ),
        ]
        self._link(written, run)
        ids = {number: self._ids[box] for number, box in self._steps.items()}
        return {
            "panes": panes,
            "items": self._items,
            "sources": list(self._details.sources),
            "blocks": [block._asdict() | {"step": ids[block.step]} for block in timeline.blocks],
            "moments": [(ids[number], moment) for number, moment in timeline.fullest.items()],
        }

    def _steps_as_written(self, folding: Folding) -> dict[str, Sequence[Fold]]:
        """A step counts where its costliest op was written; failing that, in its module."""
        by_origin = {box.origin: path for box, path in folding.paths.items()}
        by_place = {
            fold.place: path[: n + 1]
            for path in folding.paths.values()
            for n, fold in enumerate(path)
            if fold.kind in ("module", "phase")
        }
        return {
            number: by_origin.get(box.origin)
            or by_place.get(self._described.parts[number].place, [folding.top])
            for number, box in self._steps.items()
        }

    def _pane(self, pane: str, diagram: Diagram, folding: Folding, around: dict[str, Sequence[Fold]]) -> Json:
        steps: dict[Fold, list[str]] = defaultdict(list)
        for number, path in around.items():
            for fold in path:
                steps[fold].append(number)
        folds, keys = list(folding.top.walk()), (f"{pane}-{n}" for n in count(1))
        for fold in folds:
            self._add_fold(pane, fold, steps[fold])
        for box in diagram.boxes:
            self._add_box(pane, f"step-{box.step.number}" if box.step else next(keys), box, diagram, folding)
        unwired = list(folding.unwired)
        for fold in folds:
            widest = max((self._sizes[child] for child in fold.modules), default=(0, 0))
            self._sizes.update(dict.fromkeys(fold.modules, widest))
            layout, too_long = drawing.interior(fold, diagram, self._ids, self._sizes)
            self._item(fold).update(layout=layout, steps=steps[fold])
            unwired += too_long
            for child in fold.children:
                self._item(child)["parent"] = self._ids[fold]
        far = {(self._ids[e.source], self._ids[e.target]): drawing.edge_label([e], diagram) for e in unwired}
        return {"top": self._ids[folding.top], "far": [(*ends, label) for ends, label in far.items()]}

    def _promotes(self, box: Box) -> bool:
        return any(node.origin in self._described.promotions for node in box.nodes)

    def _item(self, x: Fold | Box) -> Json:
        return self._items[self._ids[x]]

    def _add(self, item: Json) -> int:
        self._items.append({key: value for key, value in item.items() if value} | {"links": []})
        return len(self._items) - 1

    def _add_fold(self, pane: str, fold: Fold, steps: Sequence[str]) -> None:
        seconds, nbytes = (sum(of.get(n, 0) for n in steps) for of in (self._seconds, self._bytes))
        cost = drawing.cost_label(seconds, int(nbytes))
        class_name = self._described.modules.kinds.get(fold.place.module, "") if fold.kind == "module" else ""
        label = cut(fold.title, _LONGEST_FOLD)
        room = _LONGEST_FOLD - len(label)
        aside = cut(class_name, room) if room > 5 and class_name != fold.title.partition("#")[0] else ""
        self._sizes[fold] = drawing.size_of([f"+ {label} {aside}  {cost}"])
        own = "" if fold.kind in ("module", "top") else fold.title
        self._ids[fold] = self._add(
            {
                "key": f"{pane}:{fold.key}",
                "pane": pane,
                "kind": fold.kind,
                "fold": fold.key or "/",
                "open": fold.is_open,
                "title": ", ".join(filter(None, [fold.place.path, own])),
                "module": fold.place.path,
                "className": class_name,
                "label": label,
                "aside": aside,
                "cost": cost,
                "seconds": seconds,
                "bytes": nbytes,
                "promotes": any(map(self._promotes, fold.boxes)),
            }
        )

    def _add_box(self, pane: str, key: str, box: Box, diagram: Diagram, folding: Folding) -> None:
        number, place = box.step.number if box.step else "", folding.place(box)
        label = f"step {number}" if number else cut(box.title)
        seconds, nbytes = self._seconds.get(number, 0), self._bytes[number]
        cost = drawing.cost_label(seconds, nbytes)
        promotes, is_hoisted = self._promotes(box), box.is_hoisted(box.origin)
        aside = " ".join(["hoisted"] * is_hoisted + ["to float64"] * promotes)
        shared = {"pane": pane, "module": place.path, "phase": place.phase}
        own = {"key": key, "kind": box.kind, "label": label, "aside": aside, "cost": cost}
        marks = {"hoisted": is_hoisted, "promotes": promotes, "more": "".join(box.more)}
        figures = {"number": number, "seconds": seconds, "bytes": nbytes}
        self._ids[box] = self._add(shared | own | marks | figures | self._details.of(box, None, diagram))
        texts = ["  ".join(filter(None, [label, aside, cost])), *box.more]
        for row, node in enumerate(box.rows, 1):
            label = cut(caption(node, node.out.name))
            aside = "hoisted" * (box.is_hoisted(node.origin) and not is_hoisted)
            own = {"key": f"{key}-op-{row}", "kind": "row", "label": label, "aside": aside}
            self._rows[box, node] = self._add(shared | own | self._details.of(box, node, diagram))
            self._items[-1]["parent"] = self._ids[box]
            texts.append(f"{label} {aside}".strip())
        self._item(box)["rows"] = [self._rows[box, node] for node in box.rows]
        self._sizes[box] = drawing.size_of(texts)

    def _link(self, written: Folding, run: Folding) -> None:
        def link(one: int, other: int) -> None:
            if other not in self._items[one]["links"]:
                self._items[one]["links"].append(other)

        leaves = {box.leaf: box for box in self._run.boxes if box.leaf}
        folds = {fold.key: fold for fold in run.top.walk()}
        pairs: list[tuple[Fold | Box, Fold | Box]] = [
            (f, folds[f.key]) for f in written.top.walk() if f.key in folds
        ]
        pairs += [(box, leaves[box.leaf]) for box in self._written.boxes if box.leaf in leaves]
        for one, other in pairs:
            link(self._ids[one], self._ids[other])
            link(self._ids[other], self._ids[one])
        fused: dict[Box, list[Box]] = defaultdict(list)
        for box, heirs in reversed(self._lineage.heirs.items()):
            for step, node in heirs:  # a node with no row is shown by its step
                link(self._ids[box], row := self._rows.get((step, node), self._ids[step]))
                fused[step].append(box)
                if row != self._ids[step] and not box.nodes[0].op.is_view:
                    link(row, self._ids[box])
        for step, boxes in fused.items():
            ops = [box for box in boxes if not box.nodes[0].op.is_view] or boxes
            for box in sorted(
                ops, key=lambda box: (box.origin is not step.origin, written.place(box) != run.place(step))
            ):
                link(self._ids[step], self._ids[box])
