"""Reverse-mode differentiation. Gradients are graphs like any other."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphc.graph.errors import DisconnectedInputError, GraphTypeError
from graphc.graph.trial import tried
from graphc.graph.types import FLOATS, HALVES
from graphc.graph.variable import Variable
from graphc.ops.constants import Seed, constant
from graphc.ops.elemwise import cast
from graphc.ops.markers import DisconnectedGrad, GradClip, GradScale, ZeroGrad
from graphc.ops.notes import Mentions
from graphc.ops.python import NoGradient
from graphc.ops.shape import filled_like
from graphc.tensor.backprop import backpropagate
from graphc.tensor.variables import as_tensor_variable


def grad(
    cost: Variable | None,
    wrt: Variable | Iterable[Variable],
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
    add_names: bool = True,
    known_grads: Mapping[Variable, Variable] | None = None,
    return_disconnected: str = "zero",
) -> Any:
    """The gradient of a scalar `cost` for each variable in `wrt`, in the form that `wrt` has.

    No gradient passes back through a variable in `consider_constant`. `known_grads` gives some variables'
    gradients, in place of the derived ones. `disconnected_inputs` ("raise", "warn" or "ignore") and
    `return_disconnected` ("zero", "None" or "Disconnected") say what happens when `cost` does not depend
    on a variable.
    """
    targets, constants = listed(wrt), set(listed(consider_constant or ()))
    seeds = [(x, as_tensor_variable((known_grads or {})[x])) for x in listed(known_grads or ())]
    for x, g in seeds:
        if g.ndim != x.ndim:
            raise GraphTypeError(f"`{x}` has {x.ndim} dimensions, but its known gradient {g.ndim}")
    if disconnected_inputs not in ("raise", "warn", "ignore"):
        raise ValueError(f"disconnected_inputs must be raise, warn or ignore, got {disconnected_inputs!r}")
    if return_disconnected not in ("zero", "None", "Disconnected"):
        raise ValueError(f"return_disconnected must be zero, None or Disconnected: {return_disconnected!r}")
    if cost is not None:
        if listed([cost])[0].ndim:
            raise GraphTypeError(f"the cost must be a scalar, but `{cost}` has {cost.ndim} dimensions")
        if cost not in dict(seeds):
            seeds.append((cost, Seed(constant(1, dtype=gradient_dtype(cost)).data)))
    elif not seeds:
        raise ValueError("grad needs a cost or known_grads")

    seeds = [(x, Mentions()(g, x)) for x, g in seeds]
    # A rule cannot reach across an intermediate whose gradient is wanted. That need not cost the leaves.
    found: dict[Variable, Variable | None] = {}
    for group in ({x for x in targets if x.owner}, {x for x in targets if not x.owner}):
        found |= backpropagate(seeds, group, constants, settled=known_grads or ()) if group else {}
    results: list[Any] = []
    for target in targets:
        if target not in found:
            message = (
                f"the cost does not depend on `{target}`; pass disconnected_inputs='ignore' to get zeros"
            )
            if disconnected_inputs == "raise":
                raise DisconnectedInputError(message)
            if disconnected_inputs == "warn":
                warnings.warn(message, stacklevel=2)
            if return_disconnected != "zero":
                results.append(None if return_disconnected == "None" else NoGradient())
                continue
        result = found.get(target) or filled_like(target, 0, gradient_dtype(target))
        result = cast(result, target.dtype) if target.dtype in HALVES else result
        if add_names and cost is not None and cost.name and target.name and not result.name:
            result.name = f"(d{cost.name}/d{target.name})"
        results.append(tried(result))
    return in_form_of(wrt, results)


def listed(variables: Any) -> list[Variable]:
    several = isinstance(variables, Iterable) and not isinstance(variables, Variable)
    items = list(variables) if several else [variables]
    for item in items:
        if not isinstance(item, Variable):
            raise GraphTypeError(f"grad needs symbolic variables, got {item!r}")
    return items


def in_form_of(model: Any, results: Sequence[Variable | None]) -> Any:
    if isinstance(model, Variable):
        return results[0]
    return tuple(results) if isinstance(model, tuple) else list(results)


def gradient_dtype(x: Variable) -> str:
    return x.dtype if x.dtype in FLOATS else "floatX"


def zero_grad(x: Any) -> Variable:
    """`x`, with a gradient of zero."""
    return ZeroGrad()(as_tensor_variable(x))


def disconnected_grad(x: Any) -> Variable:
    """`x`, which `grad` treats as not depending on anything."""
    return DisconnectedGrad()(as_tensor_variable(x))


def grad_clip(x: Any, lower_bound: float, upper_bound: float) -> Variable:
    """`x`, with its gradient clipped."""
    return GradClip(lower_bound, upper_bound)(as_tensor_variable(x))


def grad_scale(x: Any, multiplier: float) -> Variable:
    """`x`, with its gradient multiplied."""
    return GradScale(multiplier)(as_tensor_variable(x))
