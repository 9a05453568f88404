"""Which nodes share a kernel. It needs no shapes, so it is decided once per function.

A *pointwise op* has an expression for one element, and a *template op* has kernels of its own. There are
two passes:

1. From the outputs back, a pointwise op is *inlined* in its reader unless that would repeat work. This is
   how producers reach prologues. Every other node is *kept*.
2. From the inputs on, a kept pointwise op joins the group that computes its input, if it reads exactly the
   element being computed there. This is how consumers reach epilogues. One that is made from scalars
   alone, such as a dropout mask, has no such input, so it waits and goes where its first reader goes.

Both go element by element. joints.py then joins some of the groups.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from graphc.graph.origin import Origin
from graphc.graph.traversal import postorder, toposort
from graphc.graph.types import HALVES, itemsize
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Cast, Identity
from graphc.ops.pool import PoolOp
from graphc.ops.shape import Reshape
from graphc.plan.groups import Apart, Group, Place
from graphc.plan.lowering import Access, PointwiseLowering, TemplateLowering, lowering_of

# These bound the depth of recursion in lowering, and keep a kernel within CUDA's 4 KB of arguments.
_DEEPEST = 32
_MOST_INLINED = 64
_LARGEST_GROUP = 192
_LARGEST_FREE = 8


class _Use(NamedTuple):
    host: Apply  # the kept node that would compute the value
    route: tuple[Apply, ...]  # the nodes on the way there that change the position
    repeated: bool
    again: bool = False


_Source = tuple[Variable, tuple[Apply, ...] | None]  # with the views on the way, if it is read one to one
_Part = tuple[Apply, list[Apply], list[_Source]]  # a kept node, what is inlined in it, and what they read


def fuse(outputs: Sequence[Variable], sizes: Collection[Variable], fusion: bool = True) -> list[Group]:
    """The groups, in running order. `sizes` are arithmetic on shapes, which kernels get as numbers.

    Without `fusion`, only views are inlined.
    """
    nodes = toposort(outputs, sizes, lambda node: node.op.reads(node))
    graph = _Graph(nodes, set(outputs), sizes, fusion)
    grouping = _Grouping(graph, graph.kept())
    for node in sorted(grouping.kept, key=lambda n: (graph.level[n], graph.is_formula(n), graph.position[n])):
        grouping.add(node)
    grouping.release(list(grouping.waiting))
    groups = sorted(dict.fromkeys(grouping.group_of.values()), key=lambda group: group.rank)
    for variable in outputs:
        assert variable.owner
        grouping.group_of[variable.owner].writes[variable] = None
    for group in groups:
        group.nodes = sorted(set(group.nodes), key=graph.position.__getitem__)
    return groups


def with_own_buffers(outputs: Sequence[Variable], sizes: Collection[Variable]) -> list[Variable]:
    """Copy each output that no kernel would write, or that another output is, so that none alias."""
    taken, results = set(sizes), []
    for variable in outputs:
        if not variable.owner or variable in taken:
            source = variable.owner.origin if variable.owner else Origin(())
            variable = Apply(Identity(), [variable], [variable.type], source).out
        taken.add(variable)
        results.append(variable)
    return results


def widens_half(node: Apply) -> bool:
    """Each reader does that for itself, so that what is stored is the half."""
    return isinstance(node.op, Cast) and node.inputs[0].dtype in HALVES and node.out.dtype == "float32"


class _Graph:
    """The facts that both passes use, and the first pass."""

    def __init__(
        self, nodes: Sequence[Apply], outputs: set[Variable], sizes: Collection[Variable], fusion: bool
    ) -> None:
        self.nodes, self.outputs, self.sizes, self.fusion = nodes, outputs, sizes, fusion
        self.position = {node: position for position, node in enumerate(nodes)}
        self.level: dict[Apply, int] = {}  # the most template ops on a path to here
        self._in_epilogue: set[Apply] = set()  # could be computed in the epilogue of a costly template op
        self._repeatable: set[Apply] = set()  # cheap all the way from the function's inputs
        self._free: dict[Apply, int] = {}  # made from sizes and scalar inputs by this many cheap nodes
        self._by_rows: set[Apply] = set()  # made, element for element, from statistics of rows
        self._readers = Counter(x for node in nodes for x in node.op.reads(node))
        for node in nodes:
            self._classify(node)

    def is_formula(self, node: Apply) -> bool:
        return isinstance(lowering_of(node.op), PointwiseLowering)

    def edges(self, node: Apply) -> Iterator[tuple[Variable, Access]]:
        access, read = lowering_of(node.op).access, set(node.op.reads(node))
        for position, x in enumerate(node.inputs):
            if x in read and x not in self.sizes:
                yield x, access(node, position)

    def _classify(self, node: Apply) -> None:
        lowering, edges = lowering_of(node.op), list(self.edges(node))
        level = max((self.level[x.owner] for x, _ in edges if x.owner), default=0)
        if isinstance(lowering, TemplateLowering):
            self.level[node] = level + 1
            if lowering.costly:
                self._in_epilogue.add(node)
            if lowering.fold and 0 not in node.op.axes:  # type: ignore[attr-defined]
                self._by_rows.add(node)
            return
        if not isinstance(node.op, Reshape) and any(x.owner in self._by_rows for x, _ in edges):
            self._by_rows.add(node)
        self.level[node] = level
        aligned = [x.owner for x, access in edges if x.owner and access in (Access.SAME, Access.REARRANGED)]
        pooled = [node.inputs[0].owner] if isinstance(node.op, PoolOp) and node.op.tiles else []
        if any(
            source in self._in_epilogue and self.level[source] == level
            for source in (*aligned, *filter(None, pooled))
        ):
            self._in_epilogue.add(node)
        if level == 0 and lowering.cheap(node) and self._repeatable.issuperset(aligned):
            self._repeatable.add(node)
        from_free = all(x.owner in self._free if x.owner else all(x.broadcastable) for x, _ in edges)
        if lowering.cheap(node) and from_free:
            work = (not node.op.is_view) + sum(self._free[x.owner] for x, _ in edges if x.owner)
            if work <= _LARGEST_FREE:
                self._free[node] = work

    def kept(self) -> dict[Apply, Apart]:
        kept: dict[Apply, Apart] = {}
        uses: dict[Variable, dict[_Use, None]] = defaultdict(dict)
        depth: dict[Variable, int] = defaultdict(int)
        inlined: dict[Apply, int] = defaultdict(int)
        for node in reversed(self.nodes):
            own = sorted(uses.pop(node.out, ()), key=attrgetter("again"))[
                :2
            ]  # "more than one" is all that matters
            too_big = depth[node.out] > _DEEPEST or any(inlined[use.host] > _MOST_INLINED for use in own)
            if reason := self._why_kept(node, own, too_big):
                kept[node] = reason
                own, depth[node.out] = [_Use(node, (), False)], 0
            inlined[own[0].host] += 1
            for x, access in self.edges(node):
                depth[x] = max(depth[x], depth[node.out] + 1)
                for host, route, repeated, again in own:
                    moved = route if access is Access.SAME else (*route, node)
                    repeated |= access in (Access.REPEATED, Access.AGAIN)
                    uses[x][_Use(host, moved, repeated, again or access is Access.AGAIN)] = None
        return kept

    def _shifted(self, node: Apply) -> Variable | None:
        """The x of a node like `x - mean`, unless that is free in an epilogue."""
        whole = [x for x, access in self.edges(node) if access is Access.SAME]
        is_sum = node.op.name in ("add", "sub") and node not in self._in_epilogue
        return whole[0] if is_sum and len(whole) == 1 else None

    def _is_shift(self, node: Apply) -> bool:
        """Like `x - mean`, where x is stored anyway: it is as quick to compute again as to read back."""
        if (x := self._shifted(node)) is None:
            return False
        return not x.owner or (self._readers[x] > 1 and self._shifted(x.owner) is None)

    def _why_kept(self, node: Apply, uses: Sequence[_Use], too_big: bool) -> Apart | None:
        if not (self.fusion or node.op.is_view):
            return Apart.OFF
        if not self.is_formula(node):
            return Apart.BOTH_ANCHORS
        if node.out in self.outputs:
            return Apart.STORED
        if too_big:
            return Apart.TOO_LARGE
        repeated = any(use.repeated for use in uses)
        if isinstance(node.op, Reshape) and node in self._in_epilogue and repeated:
            # A matrix that becomes feature maps is stored as they are, channels last.
            return Apart.FREE_THERE if node.out.ndim >= 4 and node.inputs[0].ndim <= 2 else None
        if node.op.is_view or node in self._free or widens_half(node):
            return None
        if uses and all(use.again for use in uses) and node.out.broadcastable[-2:] == (False, False):
            return None
        if len(uses) > 1:
            return None if self._is_shift(node) and not repeated else Apart.SHARED
        (use,) = uses
        if (
            node in self._by_rows
            and use.route
            and isinstance(use.route[-1].op, Reshape)
            and self.is_formula(use.host)
        ):
            return (
                Apart.ELSEWHERE
            )  # so that the loop is over the rows, and what follows the reshape is its epilogue
        if node in self._in_epilogue:
            # A value leaves an epilogue as late and as narrow as it can: after the bias and the activation.
            narrows = itemsize(node.out.dtype) < max(itemsize(x.dtype) for x in node.inputs)
            same_hook = (
                use.host in self._in_epilogue and self.level[use.host] == self.level[node] and not use.route
            )
            if narrows or not same_hook:
                return Apart.FREE_THERE
        return Apart.REPEATED if repeated and node not in self._repeatable else None


class _Grouping:
    """The second pass."""

    def __init__(self, graph: _Graph, kept: dict[Apply, Apart]) -> None:
        self.graph, self.kept = graph, kept
        self.group_of: dict[Apply, Group] = {}
        self.waiting: dict[Variable, _Part] = {}
        self._place: dict[Variable, Place] = {}
        self._last_reader: dict[Variable, tuple[Group, Place]] = {}  # that reads it element for element
        self._read_by_others: set[Group] = set()
        self._ranks = count()

    def add(self, node: Apply) -> None:
        inlined, sources = self._sources(node)
        is_formula = self.graph.is_formula(node)
        from_scalars = not all(node.out.broadcastable) and all(all(x.broadcastable) for x, _ in sources)
        if is_formula and from_scalars and self.graph.fusion:
            self.waiting[node.out] = node, inlined, sources
            return
        self.release([x for x, views in sources if views != () or not is_formula])
        parts = [self.waiting.pop(x) for x, _ in sources if x in self.waiting]
        self._settle([*parts, (node, inlined, sources)])

    def release(self, variables: Sequence[Variable]) -> None:
        """Give those that are still waiting a group of their own."""
        for variable in variables:
            if variable in self.waiting:
                self._settle([self.waiting.pop(variable)])

    def _settle(self, parts: Sequence[_Part]) -> None:
        """Put nodes that have one shape in one group. The last reads the others."""
        last, own = parts[-1][0], {node.out for node, _, _ in parts}
        outside = [source for _, _, sources in parts for source in sources if source[0] not in own]
        size = sum(len(inlined) for _, inlined, _ in parts)
        refusals: dict[Group, Apart] = {}
        may_join = self.graph.is_formula(last) and self.graph.fusion
        found = self._find_group(outside, size, refusals) if may_join else None
        group, place = found or (Group(last, next(self._ranks)), Place(last.out))
        for part in parts:
            self._join(group, place, *part)
        for x, _ in outside:
            if x.owner and (producer := self.group_of[x.owner]) is not group:
                reason = refusals.get(producer, Apart.TAKEN) if may_join else self.kept[x.owner]
                group.apart.setdefault(x, reason)

    def _join(
        self, group: Group, place: Place, node: Apply, inlined: list[Apply], sources: list[_Source]
    ) -> None:
        self.group_of[node] = group
        self._place.update({output: Place(output) for output in node.outputs})
        self._place[node.out] = place
        if self.graph.is_formula(node):
            group.members[node] = place
        group.nodes += inlined
        for source, views in sources:
            producer = self.group_of.get(source.owner) if source.owner else None
            if producer is group:
                continue
            aligned = place if views == () and self.graph.is_formula(node) else None
            group.reads[source] = aligned if group.reads.get(source, aligned) == aligned else None
            if producer:
                producer.writes[source] = None
                self._read_by_others.add(producer)
                if producer.rank > group.rank:
                    group.rank = next(self._ranks)
            if aligned and not all(source.broadcastable):
                self._last_reader[source] = group, place

    def _sources(self, node: Apply) -> tuple[list[Apply], list[_Source]]:
        """The nodes inlined in `node`, and what they read."""

        def parents(item: _Source) -> Iterator[_Source]:
            variable, views = item
            owner = variable.owner
            if owner and (owner is node or owner not in self.kept):
                for x, access in self.graph.edges(owner):
                    if views is None or access not in (Access.SAME, Access.REARRANGED):
                        yield x, None
                    else:
                        yield x, views if access is Access.SAME else (owner, *views)

        start: list[_Source] = [(node.out, ())]
        items = postorder(start, parents)
        inlined = {
            v.owner: None for v, _ in items if v.owner and (v.owner is node or v.owner not in self.kept)
        }
        return list(inlined), [item for item in items if item[0].owner not in inlined]

    def _find_group(
        self, sources: Sequence[_Source], size: int, refusals: dict[Group, Apart]
    ) -> tuple[Group, Place] | None:
        places: dict[Group, set[Place | None]] = defaultdict(set)
        for source, views in sources:
            if source.owner:
                root, before = self._place[source]
                place = None if views is None else Place(root, before + views)
                places[self.group_of[source.owner]].add(place)
        latest = max((group.rank for group in places), default=-1)
        producers = sorted(places, key=lambda group: -group.rank)
        candidates = [(group, next(iter(places[group]))) for group in producers]
        candidates += [self._last_reader[s] for s, views in sources if views == () and s in self._last_reader]
        for group, place in candidates:
            lowering = lowering_of(group.head.op)
            if isinstance(lowering, TemplateLowering) and not lowering.has_epilogue:
                refusals[group] = Apart.NO_HOOK
            elif place is None or places.get(group, {place}) != {place}:
                refusals[group] = Apart.ELSEWHERE
            elif len(place.views) > _DEEPEST or len(group.nodes) + size > _LARGEST_GROUP:
                refusals[group] = Apart.TOO_LARGE
            # A group that nothing reads yet can move behind all the others, so this never makes a cycle.
            elif group.rank >= latest or (group in places and group not in self._read_by_others):
                return group, place
            else:
                refusals[group] = Apart.TOO_EARLY
        return None
