"""Which module each node of a function belongs to, and which pass: for adding up and folding by layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias, TypeVar

from graphc.graph.origin import Origin
from graphc.graph.patterns import uniform_value
from graphc.graph.scopes import FUNCTION, Path
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import toposort
from graphc.graph.variable import Apply, Variable
from graphc.ops.scan import Scan

_T = TypeVar("_T")
FORWARD, GRADIENT, UPDATE = PHASES = "forward", "gradient", "update"
Name: TypeAlias = tuple[str, ...]  # such as ("layer4", "1", "conv2"); empty at the top level


class Place(NamedTuple):
    module: Name = ()
    phase: str = FORWARD

    @property
    def path(self) -> str:
        return ".".join(self.module)


def common(paths: Iterable[tuple[_T, ...]]) -> tuple[_T, ...]:
    """How they all begin: for modules, the innermost that holds them all."""
    return tuple(same[0] for same in takewhile(lambda each: len(set(each)) == 1, zip(*paths, strict=False)))


class Modules:
    """An optimiser's nodes are built outside any layer. They go with the weight that they update."""

    def __init__(self, outputs: Sequence[Variable], updates: Mapping[Variable, Variable]) -> None:
        nodes = toposort([*outputs, *updates.values()])
        flow = _data_flow(nodes)
        updating = _only_updating(flow, outputs)
        loose = dict.fromkeys(node for node in nodes if node in updating and not _in_module(node.origin.path))
        built = [
            node for node in _with_bodies(nodes) if node not in loose and uniform_value(node.out) is None
        ]
        self._names = _names({node.origin.path for node in built})
        self.kinds = {
            name: path[-1].kind.replace(FUNCTION, "") for path, name in reversed(self._names.items()) if name
        }
        self._moved: dict[int, Name] = {}  # by an origin's serial, which its gradient shares
        self._turns: dict[Name, int] = {}
        for origin in sorted((node.origin for node in built), key=lambda origin: -origin.serial):
            name = self._as_built(origin).module
            self._turns |= {name[: n + 1]: origin.serial for n in range(len(name))}
        using = [node for node in nodes if node not in loose and not node.origin.gradient]
        homes = self._homes(using)
        self._place_penalties(using, homes)
        self._places = {node.origin: self._as_built(node.origin)._replace(phase=UPDATE) for node in updating}
        self._place_updates(flow, list(loose), updates, homes)

    def of(self, origin: Origin) -> Place:
        return self._places.get(origin) or self._as_built(origin)

    def order(self, name: Name) -> list[tuple[int, str]]:
        """A key to sort by: the order of calling. A module is followed by those inside it."""
        return [(self._turns.get(name[: n + 1], 0), own) for n, own in enumerate(name)]

    def _as_built(self, origin: Origin) -> Place:
        path = origin.path
        while path not in self._names:
            path = path[:-1]
        return Place(
            self._moved.get(origin.serial, self._names[path]), GRADIENT if origin.gradient else FORWARD
        )

    def _homes(self, nodes: Iterable[Apply]) -> dict[Variable, Name]:
        """Of each shared variable: the first module that read it."""
        homes: dict[Variable, Name] = {}
        for node in sorted(nodes, key=lambda node: node.origin.serial):
            for x in (x for x in node.op.reads(node) if isinstance(x, SharedVariable)):
                homes[x] = homes.get(x) or self._as_built(node.origin).module
        return homes

    def _place_penalties(self, nodes: Iterable[Apply], homes: Mapping[Variable, Name]) -> None:
        """What is computed from one layer's weights alone, like their squares' sum, goes with that layer."""
        of: dict[Variable, Name | None] = dict(homes)
        for node in nodes:
            tensors = (x for x in node.op.reads(node) if uniform_value(x) is None)
            found = {of.get(x) for x in tensors}
            if len(found) == 1 and (home := found.pop()) and node.origin.serial:
                of.update(dict.fromkeys(node.outputs, home))
                if not _in_module(node.origin.path):
                    self._moved[node.origin.serial] = home

    def _place_updates(
        self,
        flow: Any,
        nodes: Sequence[Apply],
        updates: Mapping[Variable, Variable],
        homes: Mapping[Variable, Name],
    ) -> None:
        found: dict[Apply, Name] = {}
        serves: dict[Apply | None, list[Name]] = defaultdict(list)
        for x in updates.keys() & homes.keys():
            serves[updates[x].owner].append(homes[x])
        for node in reversed(nodes):
            if names := [*serves[node], *(found[reader] for reader in flow[node] if reader in found)]:
                found[node] = common(names)
        for node in nodes:  # a running sum that only the next call reads goes with the gradient that it takes
            sources = (self.of(source.origin).module for source in flow.predecessors(node))
            self._places[node.origin] = Place(found.get(node, max(sources, key=len, default=())), UPDATE)


def _in_module(path: Path) -> bool:
    return bool(path) and path[0].kind != FUNCTION


def _with_bodies(nodes: Iterable[Apply]) -> Iterator[Apply]:
    for node in nodes:
        yield node
        if isinstance(node.op, Scan):
            yield from _with_bodies(toposort(node.op.results))


def _data_flow(nodes: Sequence[Apply]) -> Any:
    import networkx  # it takes a while to load

    flow = networkx.DiGraph()
    flow.add_nodes_from(nodes)
    flow.add_edges_from((x.owner, node) for node in nodes for x in node.inputs if x.owner)
    return flow


def _only_updating(flow: Any, outputs: Sequence[Variable]) -> set[Apply]:
    """In a training step, the nodes that neither an output nor a gradient needs."""
    import networkx

    if not (gradients := [node for node in flow if node.origin.gradient]):
        return set()
    ends = list(dict.fromkeys([*gradients, *(x.owner for x in outputs if x.owner)]))
    return set(flow).difference(*networkx.bfs_layers(flow.reverse(copy=False), ends))


def _names(paths: set[Path]) -> dict[Path, Name]:
    """For these paths and their beginnings, the outermost first. Scopes that tell nothing are left out."""
    import networkx

    tree = networkx.DiGraph((path[:n], path[: n + 1]) for path in paths for n in range(len(path)))
    tree.add_node(())
    around_all = common(path for path in paths if not _in_module(path))
    models = [path for path in tree[()] if _in_module(path) and tree[path]]

    def is_silent(path: Path) -> bool:
        if _in_module(path):
            return [path] == models  # as in the names of its weights
        if path == around_all[: len(path)] or [path[-1].name] == [model[0].name for model in models]:
            return True
        # One that only calls another. But a class says more than the function that it calls.
        inner = [child[-1].name for child in tree[path]]
        is_class = path[-1].name[0].isupper()
        return path not in paths and len(inner) == 1 and (inner[0][0].isupper() or not is_class)

    names: dict[Path, Name] = {(): ()}
    counts: Counter[Name] = Counter()
    for path in networkx.lexicographical_topological_sort(
        tree, lambda path: [(s.serial, s.name) for s in path]
    ):
        if path and is_silent(path):
            names[path] = names[path[:-1]]
        elif path:
            counts[name := (*names[path[:-1]], path[-1].name)] += 1
            names[path] = name if counts[name] == 1 else (*name[:-1], f"{name[-1]}#{counts[name]}")
    return names
