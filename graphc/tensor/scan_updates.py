"""The shared variables that a loop's steps update. Each becomes a state of the loop."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from graphc.graph.errors import GraphTypeError, MissingInputError
from graphc.graph.origin import Origin
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves, toposort
from graphc.graph.variable import Variable
from graphc.ops.loop import Loop, State
from graphc.ops.notes import noted_updates, previous
from graphc.ops.shape import rebroadcast
from graphc.tensor.variables import as_tensor_variable


class Carried(NamedTuple):
    state: Variable
    initial: Variable
    is_returned: bool  # among the loop's updates
    is_noted: bool  # made by a function without being asked, like those of draws and running statistics


def carry_updates(
    loop: Loop, asked: dict[Any, Any], in_step: Container[Origin], passed: set[Variable] | None
) -> dict[SharedVariable, Carried]:
    """`asked` are those that the step returned. Others are noted in it, or are default updates.

    With `passed`, the step may use no other shared variable.
    """
    carried: dict[SharedVariable, Carried] = {}
    fresh = [*loop.results, *(as_tensor_variable(x) for x in asked.values())]
    noted = noted_updates(node for node in toposort(fresh, loop.invariants) if node.origin in in_step)
    fresh += noted.values()
    while fresh:
        shared = [x for x in leaves(fresh, loop.invariants) if isinstance(x, SharedVariable)]
        automatic = {x: x.default_update for x in shared if x.default_update is not None}
        missing = (
            [] if passed is None else [x for x in shared if x not in {*passed, *automatic, *noted, *asked}]
        )
        if missing:
            raise MissingInputError(f"scan: with strict=True, `{missing[0]}` must be among the non_sequences")
        automatic = {x: new for x, new in automatic.items() if not _is_drawn_outside(x, in_step)}
        fresh = []
        for variable, value in (automatic | noted | asked).items():
            if not isinstance(variable, SharedVariable):
                raise GraphTypeError(f"scan: only a shared variable can be updated, not {variable!r}")
            if variable in carried:
                continue
            new = as_tensor_variable(value)
            if (new.dtype, new.ndim) != (variable.dtype, variable.ndim):
                raise GraphTypeError(
                    f"scan: the update of `{variable}` has type {new.type}, not {variable.type}"
                )
            is_draw = getattr(variable.tag, "is_rng", False)
            is_noted = variable not in asked and (is_draw or variable in noted)
            own = carried[variable] = Carried(
                variable.type(variable.name),
                previous(variable) if is_noted else variable,
                variable in asked or variable in automatic,
                is_noted,
            )
            loop.states[own.state] = State(own.initial, rebroadcast(new, variable.broadcastable))
            fresh.append(new)
    return carried


def _is_drawn_outside(state: SharedVariable, in_step: Container[Origin]) -> bool:
    update = state.default_update
    is_layers = getattr(state.tag, "drawn_once", False)
    return (
        is_layers and update is not None and update.owner is not None and update.owner.origin not in in_step
    )
