"""Fusion across elements. Groups that the first passes kept apart become the parts of one *joint* group.

- *Rows:* reductions over the same rows, with the pointwise work between and after them, as in layer norm.
- *Pooling* whose windows do not overlap, with the convolution before it.
- *Sums* down the same columns, with the step that makes their terms, as in batch norm or a bias's gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from graphc.graph.traversal import postorder
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.ops.conv import Conv
from graphc.ops.pool import PoolOp, Windows
from graphc.plan.groups import Group, Joint, Place
from graphc.plan.lowering import Access, PointwiseLowering, fold_of, is_pointwise, lowering_of
from graphc.plan.tracing import kept_axes, looped, own_axes, traced

# What lies between two folds of a row is computed again for each later one.
_MOST_FOLDS, _MOST_NODES = 4, 96


class Steps:
    """The groups in running order, as they are being joined."""

    def __init__(self, groups: Sequence[Group], outputs: Collection[Variable]) -> None:
        self.outputs, self._groups = outputs, dict.fromkeys(groups)
        self.span = max((group.rank for group in groups), default=0) + 1  # of the ranks
        self.maker = {x: group for group in groups for x in group.writes}
        self.readers = defaultdict[Variable, dict[Group, None]](dict)
        for group in groups:
            for x in group.reads:
                self.readers[x][group] = None

    def __iter__(self) -> Iterator[Group]:
        """Those that there are now, but for any that has meanwhile become a part."""
        return filter(self._groups.__contains__, sorted(self._groups, key=lambda group: group.rank))

    def producers(self, group: Group) -> list[Group]:
        return sorted({self.maker[x] for x in group.reads if x.owner}, key=lambda each: each.rank)

    def consumers(self, group: Group) -> set[Group]:
        return {reader for x in group.writes for reader in self.readers[x]}

    def is_needed(self, x: Variable, outside: Collection[Group]) -> bool:
        return x in self.outputs or any(reader not in outside for reader in self.readers[x])

    def join(self, kind: Joint, old: Sequence[Group], rank: float, parts: Sequence[Group] = ()) -> Group:
        """A joint group in the place of `old`, which are also its parts unless others are given."""
        joint = united(kind, parts or old, rank)
        joint.writes = {x: None for group in old for x in group.writes if self.is_needed(x, old)}
        for group in old:
            del self._groups[group]
            for x in group.reads:
                del self.readers[x][group]
        self._groups[joint] = None
        self.maker |= dict.fromkeys(joint.writes, joint)
        for x in joint.reads:
            self.readers[x][joint] = None
        return joint


def united(kind: Joint, parts: Sequence[Group], rank: float) -> Group:
    joint = Group(parts[0].head, rank, joint=kind, parts=parts)
    for part in parts:
        joint.nodes += part.nodes
        joint.members |= part.members
        for x, place in part.reads.items():
            if not any(x in other.writes for other in parts):
                joint.reads[x] = place if joint.reads.get(x, place) == place else None
        joint.writes |= part.writes
        joint.apart |= {x: why for x, why in part.apart.items() if x in joint.reads}
    joint.nodes = list(dict.fromkeys(joint.nodes))
    return joint


def join_across_elements(steps: Steps) -> None:
    for group in steps:
        _join_rows(steps, group)
    for group in steps:
        _join_pooling(steps, group)
    summing: dict[Variable, Group] = {}
    for group in steps:
        _join_sums(steps, group, summing)


def _own_rows(group: Group) -> tuple[int, ...] | None:
    """If the group reduces each row of a batch by itself, the axes that count the rows."""
    if group.joint or not fold_of(group.head.op) or 0 not in kept_axes(group.head):
        return None
    rows = tuple(axis for axis in own_axes(group.head.out, kept_axes(group.head)) if axis is not None)
    return rows if rows and group.head.out.ndim < looped(group).ndim else None


def _join_rows(steps: Steps, group: Group) -> None:
    """Take in the earlier reductions of the rows that the group goes through."""
    rows = _own_rows(group)
    earlier = [each for each in steps.producers(group) if each.joint is Joint.ROWS or _own_rows(each)]
    if not earlier or not (rows or is_pointwise(group.head.op)):
        return
    own, old, parts = traced(group), [group], [group]
    for producer in reversed(earlier):
        theirs = producer.parts or [replace(producer, rows=_own_rows(producer) or ())]
        seen = {_rows_as_read(part, x, way) for part in theirs for x in part.writes for way in own.get(x, ())}
        if (
            len(seen) == 1
            and (found := seen.pop())
            and found == (rows or found)
            and all(reader is group or reader.rank > group.rank for reader in steps.consumers(producer))
            and sum(bool(fold_of(part.head.op)) for part in (*theirs, *parts)) <= _MOST_FOLDS
            and sum(len(part.nodes) for part in (*theirs, *parts)) <= _MOST_NODES
        ):
            rows, old, parts = found, [producer, *old], [*theirs, *parts]
    if rows and len(old) > 1:
        joint = steps.join(Joint.ROWS, old, group.rank, [*parts[:-1], replace(group, rows=rows)])
        joint.reads = dict.fromkeys(joint.reads)  # each may be read several times


def _rows_as_read(part: Group, x: Variable, way: Sequence[int | None] | None) -> tuple[int, ...] | None:
    """The axes of a reader's loop that go through the part's rows, if it reads `x` in this way."""
    if way is None or len(made := traced(part)[x]) != 1 or (along := made.pop()) is None:
        return None
    found = [way[along.index(axis)] if axis in along else None for axis in part.rows]
    rows = tuple(axis for axis in found if axis is not None)
    return rows if found == sorted(set(rows)) else None


def _join_pooling(steps: Steps, conv: Group) -> None:
    if type(conv.head.op) is not Conv or conv.joint or len(readers := steps.consumers(conv)) != 1:
        return
    (pool,) = readers
    if pool.joint or not isinstance(lowering_of(pool.head.op), PointwiseLowering):
        return
    is_aligned = all(x not in steps.outputs and not _place(conv, x).views for x in conv.writes)
    if is_aligned and pooling_windows(conv, pool):
        steps.join(Joint.POOLING, [conv, pool], pool.rank)


def pooling_windows(conv: Group, pool: Group) -> Windows | None:
    """Those through which alone `pool` reads the convolution's results, if they tile the maps."""
    readers = [node for node in pool.nodes if not conv.writes.keys().isdisjoint(node.op.reads(node))]
    ways, found = traced(pool), set()
    for node in readers:
        is_pooling = isinstance(node.op, PoolOp) and node.op.tiles
        if not is_pooling or any(x in conv.writes for x in node.inputs[1:]):
            return None
        if node.out.broadcastable != pool.head.out.broadcastable or ways[node.out] != {own_axes(node.out)}:
            return None
        found.add(node.op.windows)  # type: ignore[attr-defined]
    return windows if len(found) == 1 and (windows := found.pop()).rank <= conv.head.out.ndim - 2 else None


def _place(group: Group, x: Variable) -> Place:
    assert x.owner
    return group.members.get(x.owner, Place(x))


def terms_sources(group: Group) -> set[tuple[Variable, tuple[Apply, ...] | None]]:
    """What a reduction reads for its terms; with the views on the way, if that is one element for each."""

    def parents(
        item: tuple[Variable, tuple[Apply, ...] | None],
    ) -> Iterator[tuple[Variable, tuple[Apply, ...] | None]]:
        variable, views = item
        if (node := variable.owner) and variable not in group.reads and node in group.nodes:
            for position, x in enumerate(node.inputs):
                access = lowering_of(node.op).access(node, position)
                if x not in node.op.reads(node):
                    continue
                if views is None or access not in (Access.SAME, Access.REARRANGED):
                    yield x, None
                else:
                    yield x, views if access is Access.SAME else (node, *views)

    whole = looped(group).broadcastable
    start = [(x, () if x.broadcastable == whole else None) for x in group.head.inputs]
    return {item for item in postorder(start, parents) if item[0] in group.reads}  # type: ignore[arg-type]


def summed_place(producer: Group, fold: Group) -> Place | None:
    """Where a reduction's terms lie in the loop of the group that makes them, if there is one such place."""
    places = {
        None if views is None else Place(_place(producer, x).root, _place(producer, x).views + views)
        for x, views in terms_sources(fold)
        if x in producer.writes
    }
    return places.pop() if len(places) == 1 else None


def _is_column_sum(group: Group) -> bool:
    rule, head = fold_of(group.head.op), group.head
    if group.joint or not rule or rule.combine(head.op) != "add" or head.inputs[0].dtype not in FLOATS:
        return False
    return (
        head.out.dtype in FLOATS
        and len(kept := kept_axes(head)) == 1
        and kept != [0]
        and not head.out.broadcastable[0]
    )


def _join_sums(steps: Steps, group: Group, summing: dict[Variable, Group]) -> None:
    """`summing` holds the latest group that sums a variable, element for element."""
    if not _is_column_sum(group):
        return
    producers, aligned = steps.producers(group), [x for x, views in terms_sources(group) if views == ()]
    siblings = sorted({summing[x] for x in aligned if x in summing}, key=lambda each: each.rank)
    host = max([*producers[-1:], *siblings[-1:]], key=lambda each: each.rank, default=None)
    if host and (parts := _with_sum(host, group)):
        new = steps.join(Joint.SUMS, [host, group], host.rank, parts)
        summing |= {x: new for x, old in summing.items() if old is host}
        group = new
    summing |= dict.fromkeys(aligned, group)


def _with_sum(host: Group, fold: Group) -> list[Group] | None:
    """The host's parts with one more sum: perhaps the producer of the terms, and then the sums as one."""
    *before, last = host.parts if host.joint is Joint.SUMS else [host]
    if last.joint is Joint.TOTALS or _is_column_sum(last):
        producer, folds = next(iter(before), None), list(last.parts or [last])
    elif lowering_of(last.head.op).hosts_sums and not last.joint:
        producer, folds = last, []
    else:
        return None
    ways, sources = traced(fold), {x for x, _ in terms_sources(fold)}
    for other in folds:
        if (other.head.op.axes, looped(other).ndim) != (fold.head.op.axes, looped(fold).ndim):  # type: ignore[attr-defined]
            return None
        if any(
            x in sources or ways.get(x, set()) - traced(other)[x] or None in ways.get(x, ())
            for x in other.writes
        ):
            return None
    if len(folds) == _MOST_FOLDS:
        return None
    if not producer:  # a common source shows that the shapes are the same
        aligned = {source for source in terms_sources(fold) if source[1] == ()}
        if all(aligned.isdisjoint(terms_sources(other)) for other in folds):
            return None
    else:
        place = summed_place(producer, fold)
        if (
            not place
            or place.root is not producer.head.out
            or (folds and place != summed_place(producer, folds[0]))
        ):
            return None
    return [*filter(None, [producer]), united(Joint.TOTALS, [*folds, fold], host.rank)]
