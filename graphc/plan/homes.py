"""Values that lie in another's place from the start: a concatenation's parts, and what an edit changes."""

from __future__ import annotations

from graphc.graph.variable import Apply, Variable
from graphc.ops.scan import Scan
from graphc.ops.shape import Join
from graphc.ops.templated import Templated
from graphc.plan.groups import Group, Joint
from graphc.plan.inplace import edit_of
from graphc.plan.joints import Steps
from graphc.plan.layout import Layout
from graphc.plan.lowering.indexing import MOST_SPECIALISED_PARTS


def find_homes(steps: Steps, layout: Layout, edits: bool) -> dict[Variable, Apply]:
    """For each such value, the node in whose result it lies."""
    homes: dict[Variable, Apply] = {}

    def can_move(x: Variable, group: Group) -> bool:
        if not x.owner or x not in group.reads or x in steps.outputs or x in homes:
            return False
        return not isinstance(x.owner.op, Scan | Templated)  # these write whole buffers

    for group in steps:
        node = group.head
        if edits and (edit := edit_of(group)):
            is_last = _after_other_readers(steps, group, edit.base)
            if is_last and can_move(edit.base, group) and layout.stored(edit.base) == layout.stored(node.out):
                homes[edit.base] = node
        elif isinstance(node.op, Join) and not group.members and len(node.inputs) <= MOST_SPECIALISED_PARTS:
            for x in node.inputs:
                is_alike = layout.stored(x) == layout.stored(node.out) or not steps.is_needed(x, [group])
                if is_alike and can_move(x, group) and node.inputs.count(x) == 1:
                    homes[x] = node
            if all(homes.get(x) is node for x in node.inputs):  # it has no work left
                last = steps.producers(group)[-1]
                steps.join(Joint.SEQUENCE, [last, group], last.rank)
    return homes


def _after_other_readers(steps: Steps, edit: Group, base: Variable) -> bool:
    """Makes the edit the last to read `base`, if it can. An unread update goes behind all checks too."""
    consumers = steps.consumers(edit)
    if not consumers and not base.owner:
        edit.rank += steps.span
    elif (last := max(reader.rank for reader in steps.readers[base])) > edit.rank:
        if any(consumer.rank <= last for consumer in consumers):
            return False
        edit.rank = last + (min((consumer.rank for consumer in consumers), default=last + 1) - last) / 2
    return True
