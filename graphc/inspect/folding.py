"""A diagram as a tree of folds: modules, their gradients and updates, loops and branches.

Each fold is laid out alone, with the folds in it as single boxes. So an edge is cut into a wire for each fold
that it passes through, and enters and leaves them by ports.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphc.inspect.diagram import Body, Box, Diagram, Edge
from graphc.reports.modules import FORWARD, GRADIENT, PHASES, UPDATE, Modules, Place, common

_MOST_PORTS = 8  # on one side of a fold
_FEW_BOXES = 12


class Port(NamedTuple):
    side: str  # in or out
    source: Box


Member: TypeAlias = "Fold | Box | Port"


@dataclass(eq=False)
class Fold:
    kind: str  # top, module, phase, or that of a `Body`
    title: str
    place: Place
    key: str  # the same in both diagrams, unless it is in a body
    children: dict[Fold | Box, None] = field(default_factory=dict)
    boxes: list[Box] = field(default_factory=list)  # at any depth
    wires: dict[tuple[Member, Member], list[Edge]] = field(default_factory=lambda: defaultdict(list))
    modules: list[Fold] = field(default_factory=list)  # among its children, in the order of the forward pass
    is_open: bool = False  # at first

    def walk(self) -> Iterator[Fold]:
        yield self
        for child in self.children:
            if isinstance(child, Fold):
                yield from child.walk()


class Folding:
    def __init__(self, diagram: Diagram, modules: Modules, name: str) -> None:
        """`name` tells the keys of this diagram's bodies from those of the other."""
        self._modules, self._name = modules, name
        self._readers: dict[Box, list[Place]] = defaultdict(list)
        for edge in diagram.edges:
            if edge.source.kind == "shared" and edge.target.origin:
                self._readers[edge.source].append(self.place(edge.target))
        self.top = Fold("top", "", Place(), "", is_open=True)
        self._folds: dict[tuple[Fold, str, object], Fold] = {}
        self.paths = {box: self._put(box) for box in diagram.boxes}  # the folds around each, the top first
        self.unwired: list[Edge] = []  # those that are drawn only for a selected box
        self._wire(diagram.edges)
        self._open_some()
        for fold in self.top.walk():
            inner = (child for child in fold.children if isinstance(child, Fold) and child.kind == "module")
            fold.modules = sorted(inner, key=lambda child: modules.order(child.place.module))

    def place(self, box: Box) -> Place:
        """A weight goes with what first reads it, which after fusion may be another layer's step."""
        if box.origin:
            return box.place or self._modules.of(box.origin)
        readers = self._readers.get(box, [Place()])
        if box.leaf and not box.leaf.ndim:  # a learning rate, say, which is no layer's
            phase = FORWARD if any(place.phase == FORWARD for place in readers) else UPDATE
            return Place(common(place.module for place in readers), phase)
        return min(readers, key=lambda place: (PHASES.index(place.phase), not place.module))

    def _put(self, box: Box) -> list[Fold]:
        path = [self.top]
        for body in box.within:
            if body.origin:
                self._descend(path, self._modules.of(body.origin))
            self._enter(path, body.kind, body, body.title, path[-1].place)
        self._descend(path, self.place(box))
        path[-1].children[box] = None
        for fold in path:
            fold.boxes.append(box)
        return path

    def _descend(self, path: list[Fold], place: Place) -> None:
        around = path[-1].place
        for depth in range(len(common([around.module, place.module])), len(place.module)):
            name = place.module[depth]
            self._enter(path, "module", name, name, around._replace(module=place.module[: depth + 1]))
        if around.phase == FORWARD != place.phase:  # a gradient's loop also holds what it computes again
            self._enter(path, "phase", place.phase, place.phase, path[-1].place._replace(phase=place.phase))

    def _enter(self, path: list[Fold], kind: str, which: object, title: str, place: Place) -> None:
        outer = path[-1]
        if (outer, kind, which) not in self._folds:
            own = f"{self._name}-{kind}-{len(self._folds)}" if isinstance(which, Body) else title
            key = (outer.key + ("." if kind == "module" else "/") + own).removeprefix(".")
            self._folds[outer, kind, which] = fold = Fold(kind, title, place, key)
            outer.children[fold] = None
        path.append(self._folds[outer, kind, which])

    def _wire(self, edges: list[Edge]) -> None:
        into_bodies = {
            (edge.source, body) for edge in edges if not edge.target.closes for body in edge.target.within
        }
        routes = {}
        for edge in edges:
            if (
                edge.variable is not None
                and edge.target.closes
                and (edge.source, edge.target.within[-1]) in into_bodies
            ):
                continue  # it is drawn to where the body reads it
            if route := self._route(edge):
                routes[edge] = route
            else:
                self.unwired.append(edge)
        ports: dict[tuple[Fold, str], set[Port]] = defaultdict(set)
        for fold, *ends in (wire for route in routes.values() for wire in route):
            for port in (end for end in ends if isinstance(end, Port)):
                ports[fold, port.side].add(port)
        for edge, route in routes.items():
            is_whole = True
            for fold, start, end in route:
                if any(isinstance(x, Port) and len(ports[fold, x.side]) > _MOST_PORTS for x in (start, end)):
                    is_whole = False
                else:
                    fold.wires[start, end].append(edge)
            self.unwired += [] if is_whole else [edge]

    def _route(self, edge: Edge) -> list[tuple[Fold, Member, Member]]:
        """Empty for a gradient between modules: it would double each edge, backwards."""
        up: list[Fold | Box] = [*self.paths[edge.source], edge.source]
        down: list[Fold | Box] = [*self.paths[edge.target], edge.target]
        depth = len(common([tuple(up), tuple(down)]))
        shared, start, end = self.paths[edge.source][depth - 1], up[depth], down[depth]
        is_along = self.paths[edge.target][-1].place.phase == shared.place.phase
        if not (is_along or (end.kind == "phase" and start.kind != "module")):
            return []
        leaving = zip(self.paths[edge.source][depth:], up[depth + 1 :], strict=True)
        entering = zip(self.paths[edge.target][depth:], down[depth + 1 :], strict=True)
        return [
            *((fold, inner, Port("out", edge.source)) for fold, inner in leaving),
            (shared, start, end),
            *((fold, Port("in", edge.source), inner) for fold, inner in entering),
        ]

    def _open_some(self) -> None:
        """A module that is most of the graph would say nothing as one box."""
        for fold in self.top.walk():
            if fold.kind == "module":
                fold.is_open = 3 * len(fold.boxes) > 2 * len(self.top.boxes)
            elif fold.kind == "phase":
                is_small = len(fold.boxes) <= _FEW_BOXES and fold.place.module
                fold.is_open = bool(is_small) or (
                    fold.title == GRADIENT and len(self.top.boxes) <= 3 * _FEW_BOXES
                )
            else:
                fold.is_open = True
