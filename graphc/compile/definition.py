"""Checking what `function` was given, and closing the graph over givens and updates."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from graphc.compile.promotion import warn_of_promotion
from graphc.compile.signature import In
from graphc.graph.errors import GraphError, GraphTypeError, MissingInputError, UnusedInputError
from graphc.graph.report import origin_rows, table
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves, substitute, toposort
from graphc.graph.variable import Constant, Variable
from graphc.ops.freezing import Trainable, assumed_flags
from graphc.ops.notes import noted_updates, without_notes
from graphc.ops.shape import rebroadcast
from graphc.tensor.variables import as_tensor_variable


@dataclass(frozen=True)
class Definition:
    """A closed graph: its only leaves are the inputs, shared variables and constants."""

    inputs: Sequence[In]  # their updates are among the results
    results: Sequence[Variable]  # the outputs, then the inputs' updates, then the shared variables'
    output_count: int
    updated: Sequence[SharedVariable]
    assumed: Trainable = ()  # the `requires_grad` of each parameter when its optimiser built the updates
    dynamic_axes: tuple[tuple[Variable, tuple[int, ...]], ...] = ()
    loss_scale: SharedVariable | None = None


def pairs(given: Any, what: str) -> list[tuple[Any, Any]]:
    items = list(given.items() if isinstance(given, Mapping) else given or ())
    if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        raise ValueError(f"{what} must be a dict or a list of (variable, value) pairs")
    return [(key, value) for key, value in items]


def checked_axes(given: Any, definition: Definition) -> tuple[tuple[Variable, tuple[int, ...]], ...]:
    """`function`'s `dynamic_axes`."""
    if not isinstance(given, Mapping | None):
        raise GraphTypeError(f"dynamic_axes must be a dict from variables to their axes, got {given!r}")
    known = {*(spec.variable for spec in definition.inputs), *leaves(definition.results)} if given else set()
    found = []
    for x, axes in (given or {}).items():
        if not isinstance(x, Variable) or isinstance(x, Constant) or x not in known:
            raise GraphTypeError(
                f"dynamic_axes names `{x}`, which is no input or shared variable of the function"
            )
        listed = list(axes) if isinstance(axes, Iterable) else [axes]
        for axis in listed:
            if not isinstance(axis, Integral) or isinstance(axis, bool) or not -x.ndim <= int(axis) < x.ndim:
                raise GraphTypeError(f"dynamic_axes: `{x}` has {x.ndim} dimensions, and so no axis {axis!r}")
            if x.broadcastable[int(axis)]:
                raise GraphTypeError(
                    f"dynamic_axes: axis {axis} of `{x}` is broadcastable, so its length is always 1"
                )
        found.append((x, tuple(sorted({int(axis) % x.ndim for axis in listed}))))
    return tuple(found)


def standing_for(variable: Variable, value: Any, what: str) -> Variable:
    """`value` with the type of `variable`. It may only be more broadcastable."""
    is_number = type(value) in (bool, int, float) and not variable.ndim
    new = Constant(variable.type.filter(value)) if is_number else as_tensor_variable(value)
    narrower = new.ndim == variable.ndim and all(map(bool.__ge__, new.broadcastable, variable.broadcastable))
    if new.dtype != variable.dtype or not narrower:
        hint = "; cast it, or make the constants in it float32" if new.dtype != variable.dtype else ""
        raise GraphTypeError(f"{what} `{variable}` has type {new.type}, but must have {variable.type}{hint}")
    return rebroadcast(new, variable.broadcastable)


def replacements(given: Any, what: str) -> dict[Variable, Variable]:
    result = {}
    for old, new in pairs(given, what):
        if not isinstance(old, Variable):
            raise GraphTypeError(f"the keys of {what} must be variables, got {old!r}")
        result[old] = standing_for(old, new, "the replacement for")
    return result


def clone(output: Any, replace: Any = None) -> Any:
    """`output`, a variable or a list of them, computed with some variables replaced by others."""
    outputs = substitute(
        [output] if isinstance(output, Variable) else list(output), replacements(replace, "replace")
    )
    return outputs[0] if isinstance(output, Variable) else outputs


def _chained(givens: Mapping[Variable, Variable], inputs: Collection[Variable]) -> dict[Variable, Variable]:
    """A replacement may use an earlier key, if that has no value of its own."""
    result: dict[Variable, Variable] = {}
    earlier: dict[Variable, Variable] = {}
    for old, new in givens.items():
        result[old] = substitute([new], earlier)[0] if earlier else new
        if not (old.owner or old in inputs or isinstance(old, SharedVariable | Constant)):
            earlier[old] = result[old]
    return result


def _checked_inputs(inputs: Any, allow_downcast: bool | None) -> list[In]:
    if not isinstance(inputs, list | tuple):
        raise GraphError(f"the inputs must be a list, even if there is only one; got {inputs!r}")
    specs = [item if isinstance(item, In) else In(item, allow_downcast=allow_downcast) for item in inputs]
    seen = set()
    for position, spec in enumerate(specs):
        if not isinstance(spec.variable, Variable) or isinstance(spec.variable, Constant | SharedVariable):
            kind = type(spec.variable).__name__
            raise GraphTypeError(
                f"input {position} must be a symbolic variable, not the {kind} {spec.variable!r}"
            )
        if spec.variable in seen:
            raise UnusedInputError(f"input {position} (`{spec.variable}`) is in the list twice")
        seen.add(spec.variable)
    return specs


def _checked_updates(updates: Any) -> dict[SharedVariable, Variable]:
    result: dict[SharedVariable, Variable] = {}
    for target, value in pairs(updates, "updates"):
        if not isinstance(target, SharedVariable):
            raise GraphTypeError(f"only a shared variable can be updated, not {target!r}")
        if target in result:
            raise ValueError(f"the shared variable `{target}` is updated twice")
        result[target] = standing_for(target, value, "the update of")
    return result


def define(
    inputs: Any,
    outputs: Sequence[Variable],
    updates: Any,
    givens: Any,
    no_default_updates: bool | Iterable[SharedVariable],
    allow_downcast: bool | None,
    on_unused_input: str,
) -> Definition:
    specs, new_values = _checked_inputs(inputs, allow_downcast), _checked_updates(updates)
    given = _chained(replacements(givens, "givens"), {spec.variable for spec in specs})
    carried = [standing_for(s.variable, s.update, "the update of") for s in specs if s.update is not None]
    results = substitute([*outputs, *carried, *new_values.values()], given)
    updated = list(new_values)
    # An input may be an intermediate variable; what lies behind it is then not computed.
    cuts = {s.variable: s.variable.type(s.variable.name) for s in specs if s.variable.owner}

    exempt = {*updated, *(() if isinstance(no_default_updates, bool) else no_default_updates)}
    if no_default_updates is not True:
        for state, value in noted_updates(toposort(results, cuts)).items():
            if isinstance(state, SharedVariable) and state not in exempt:
                results, updated = [*results, value], [*updated, state]
                exempt.add(state)
    fresh = [] if no_default_updates is True else results
    while fresh:
        found = [v for v in leaves(fresh, cuts) if isinstance(v, SharedVariable) and v not in exempt]
        exempt.update(found)
        due = [v for v in found if v.default_update is not None]
        fresh = substitute([standing_for(v, v.default_update, "the default update of") for v in due], given)
        results, updated = results + fresh, updated + due

    results = substitute(results, cuts)
    specs = [replace(spec, variable=cuts.get(spec.variable, spec.variable)) for spec in specs]
    warn_of_promotion(results)
    assumed = assumed_flags(toposort(results))
    mentioned, results = set(leaves(results)), without_notes(results)
    _check_leaves([spec.variable for spec in specs], results, mentioned, on_unused_input)
    return Definition(specs, results, len(outputs), updated, assumed)


def _check_leaves(
    inputs: Collection[Variable],
    results: Sequence[Variable],
    mentioned: Collection[Variable],
    on_unused_input: str,
) -> None:
    if on_unused_input not in ("raise", "warn", "ignore"):
        raise ValueError(f"on_unused_input must be raise, warn or ignore, got {on_unused_input!r}")
    listed = set(inputs)
    for leaf in leaves(results):
        if leaf not in listed and not isinstance(leaf, Constant | SharedVariable):
            user = next((node for node in toposort(results) if leaf in node.inputs), None)
            rows = [("Needed by", repr(user)), *origin_rows(user.origin)] if user else []
            raise MissingInputError(
                table(f"`{leaf}` is needed, but is not among the inputs or givens.", rows)
            )
    for position, variable in enumerate(inputs):
        # The tag marks one of which the graph may need only a shape that it already knows.
        is_used = variable in mentioned or hasattr(variable.tag, "counts_as_used")
        if not is_used and on_unused_input != "ignore":
            message = (
                f"input {position} (`{variable}`) is not used; pass on_unused_input='ignore' to allow that"
            )
            if on_unused_input == "raise":
                raise UnusedInputError(message)
            warnings.warn(message, stacklevel=4)
