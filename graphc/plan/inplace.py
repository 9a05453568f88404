"""Which updates may be written over the value that they replace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.graph.variable import Variable
from graphc.plan.fusion import Group
from graphc.plan.lowering import TemplateLowering, lowering_of


def in_place(groups: Sequence[Group], replaced: Mapping[Variable, Variable]) -> dict[Variable, Variable]:
    """Those of `replaced`, from new values to old ones, whose step comes late enough and reads little enough.

    It must follow every step that can fail, so that a failed call changes nothing. And it must be the old
    value's last reader, of just the element that it is about to write.
    """
    last_read = {x: number for number, group in enumerate(groups) for x in group.reads}
    templates = [
        a if isinstance(a := lowering_of(group.head.op), TemplateLowering) else None for group in groups
    ]
    last_check = max((number for number, a in enumerate(templates) if a and a.checks_data), default=-1)
    chosen = {}
    for number, (group, template) in enumerate(zip(groups, templates, strict=True)):
        if number <= last_check or (template and template.stores_twice):
            continue
        for new in filter(replaced.__contains__, group.writes):
            old, place = replaced[new], group.members.get(new.owner) if new.owner else None
            in_step = old not in group.reads or (place and group.reads[old] == place)
            if last_read.get(old, -1) <= number and in_step:
                chosen[new] = old
    return chosen
