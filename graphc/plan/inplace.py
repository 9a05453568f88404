"""Which values may be written over the one that they replace."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphc.graph.traversal import postorder
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.indexing import Scatter, SetSlice
from graphc.plan.groups import Group, Joint
from graphc.plan.lowering import TemplateLowering, lowering_of


class Edit(NamedTuple):
    """A group that only changes a part of `base`. In place, it costs no more than that part."""

    base: Variable
    writes: Sequence[Apply]  # in order


def edit_of(group: Group) -> Edit | None:
    head = group.head
    if not isinstance(head.op, Scatter | SetSlice) or group.joint or group.members.keys() - {head}:
        return None
    writes, base = [head], head.inputs[0]
    while (
        isinstance(head.op, SetSlice)
        and base not in group.reads
        and base.owner
        and isinstance(base.owner.op, SetSlice)
    ):
        writes, base = [base.owner, *writes], base.owner.inputs[0]
    places = sources(group, (x for node in writes for x in node.inputs[2:]))
    is_stored = base in group.reads and not isinstance(base, Constant)
    return Edit(base, writes) if is_stored and base not in places else None


def sources(group: Group, variables: Iterable[Variable]) -> set[Variable]:
    """What the group reads from memory for these."""
    reached = postorder(
        variables, lambda x: x.owner.op.reads(x.owner) if x.owner and x not in group.reads else ()
    )
    return group.reads.keys() & reached


class Overwrites(NamedTuple):
    replaced: dict[Variable, Variable]  # from new values to old ones
    early_checks: dict[Group, int]  # the steps whose indices are checked sooner: after this many steps


def in_place(
    groups: Sequence[Group],
    homes: Mapping[Variable, Apply],
    replaced: Mapping[Variable, Variable],
    may_fail: bool,
    only_edits: bool,
) -> Overwrites:
    """Those of `replaced` whose step comes late enough, and reads little enough.

    If a call `may_fail`, the step must follow every check, so that a failed call changes nothing. And it
    must be the old value's last reader, of just the element that it is about to write.
    """
    steps = [(number, part) for number, group in enumerate(groups) for part in _in_turn(group)]
    made = {x: turn for turn, (_, part) in enumerate(steps) for x in part.writes}
    last_read = {x: turn for turn, (_, part) in enumerate(steps) for x in part.reads}
    chains = {new: _edits_between(old, new, steps, made, homes) for new, old in replaced.items()}
    early = {
        part: max(
            (steps[made[x]][0] + 1 for x in sources(part, part.head.inputs[2:]) if x in made), default=0
        )
        for chain in chains.values()
        for _, part in map(steps.__getitem__, chain if may_fail else ())
        if isinstance(part.head.op, Scatter)
    }
    checks = (
        early.get(part, number + 1) for number, part in steps if may_fail and _template(part, "checks_data")
    )
    safe, hosts, chosen = max(checks, default=0), set(homes.values()), {}
    for new, old in replaced.items():
        number, part = steps[turn := chains[new][0] if chains[new] else made[new]]
        if number < safe or last_read.get(old, -1) > turn:
            continue
        place = part.members.get(new.owner) if new.owner else None
        in_step = old not in part.reads or (place and part.reads[old] == place)
        is_plain = in_step and not _template(part, "stores_twice") and new.owner not in hosts
        if chains[new] or (is_plain and not only_edits):
            chosen[new] = old
    return Overwrites(chosen, early)


def _in_turn(group: Group) -> Iterator[Group]:
    if group.joint in (Joint.SEQUENCE, Joint.SUMS):
        for part in group.parts:
            yield from _in_turn(part)
    else:
        yield group


def _template(group: Group, trait: str) -> bool:
    return isinstance(lowering := lowering_of(group.head.op), TemplateLowering) and getattr(lowering, trait)


def _edits_between(
    old: Variable,
    new: Variable,
    steps: Sequence[tuple[int, Group]],
    made: Mapping[Variable, int],
    homes: Mapping[Variable, Apply],
) -> list[int]:
    """The turns of the edits that make `new` from `old` in one place, if that is all that does."""
    turns: list[int] = []
    while edit := edit_of(steps[made[new]][1]):
        turns.insert(0, made[new])
        if edit.base is old:
            return turns
        if homes.get(edit.base) is not new.owner:
            break
        new = edit.base
    return []
