"""What programs see of how Theano built a `scan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import graphc
import graphc.tensor as T
from graphc.compat.quirks.patching import arguments, quirk
from graphc.graph.op import Gradients, Known
from graphc.graph.patterns import uniform_value
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.notes import Note
from graphc.tensor.scan import Updates, first_step


class AfterInitial(Note):
    """(an output's initial values and its steps, its steps alone) -> the latter.

    In Theano the output was a slice of the former, and Blocks takes that from its node.
    """

    def infer(self, whole: TensorType, *others: TensorType) -> TensorType:
        return others[0]

    def shape(self, whole: Known, steps: Known) -> Shape:
        return steps.shape

    def reference(self, whole: Array, *others: Array) -> Array:
        return others[0]

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [None, g]


def _after_initial(stack: Variable, spec: Any) -> Variable:
    spec = spec if isinstance(spec, Mapping) else {"initial": spec}
    if spec.get("initial") is None:
        return stack
    initial = T.as_tensor_variable(spec["initial"])
    rows = T.shape_padleft(initial) if initial.ndim < stack.ndim else initial[: -min(spec["taps"])]
    return AfterInitial()(T.concatenate([rows, stack]), stack)


@quirk(graphc, "scan")
def _scan(original: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, Updates]:
    """A loop of one step is no loop, so an output need not fit its initial value."""
    given = arguments(original, *args, **options).arguments
    as_list, steps, specs = given.pop("return_list", False), given.get("n_steps"), given.get("outputs_info")
    if steps is not None and uniform_value(T.as_tensor_variable(steps)) == 1:
        parts = ("sequences", "outputs_info", "non_sequences", "go_backwards")
        stacks, updates = first_step(given["fn"], *map(given.get, parts))
    else:
        stacks, updates = original(**given, return_list=True)
        specs = specs if isinstance(specs, list | tuple) else [specs]
        stacks = [*map(_after_initial, stacks, specs), *stacks[len(specs) :]]
    return stacks if as_list or len(stacks) > 1 else next(iter(stacks), None), updates
