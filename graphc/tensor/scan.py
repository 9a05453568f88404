"""`scan` and its relatives."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from itertools import zip_longest
from typing import Any, NamedTuple

from graphc.graph import origin
from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.shared import SharedVariable
from graphc.graph.trial import copy_test_value, suspended, tried
from graphc.graph.types import INTEGERS, upcast
from graphc.graph.variable import Variable
from graphc.ops.elemwise import cast
from graphc.ops.hoisting import idle_without_steps
from graphc.ops.loop import Loop, State, taken
from graphc.ops.notes import Mentions, updating
from graphc.ops.scalar import minimum
from graphc.ops.shape import Join, alloc, rebroadcast, restore_axes, size_of, sizes_of
from graphc.tensor.arguments import fixed_int, of_rank
from graphc.tensor.scan_updates import carry_updates
from graphc.tensor.variables import as_tensor_variable


class Updates(OrderedDict[SharedVariable, Variable]):
    """New values for shared variables. `+` joins them with a dict or a list of pairs."""

    def __add__(self, other: Any) -> Updates:
        joined = Updates(self)
        for variable, value in dict(other).items():
            if joined.setdefault(variable, value) is not value:
                raise KeyError(f"the shared variable `{variable}` would be updated twice")
        return joined

    def __radd__(self, other: Any) -> Updates:
        return Updates(other) + self


@dataclass(frozen=True)
class until:
    """Returned last by a step function: the loop ends after the step at which `condition` holds."""

    condition: Any


def scan(
    fn: Callable[..., Any],
    sequences: Any = None,
    outputs_info: Any = None,
    non_sequences: Any = None,
    n_steps: Any = None,
    truncate_gradient: int | None = -1,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
    profile: Any = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    return_list: bool = False,
) -> tuple[Any, Updates]:
    """Loop over `fn`. Returns each of its outputs stacked over the steps, and the updates that it made.

    `fn` gets an element of each sequence, the earlier values of each output that has an initial value in
    `outputs_info` (None marks one that has not), then `non_sequences`. It returns outputs, updates and an
    `until`, of which any may be missing. `dict(input=x, taps=[-1, 0])` for a sequence, or
    `dict(initial=x, taps=[-2, -1])` for an output, passes the values at those offsets from the step.

    Without `n_steps`, the shortest sequence decides. With `strict`, `fn` may use no shared variable that it
    is not passed. `mode`, `profile` and `allow_gc` hold Theano's positions, and have no effect.
    """
    stacks, _, updates = run_loop(
        fn, sequences, outputs_info, non_sequences, n_steps, truncate_gradient, go_backwards, name, strict
    )
    return stacks if return_list else _unlisted(stacks), updates


class Looped(NamedTuple):
    stacks: list[Variable]
    last: list[Variable]  # each output's last value; after no steps, its initial one
    updates: Updates


def run_loop(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    n_steps: Any = None,
    truncate_gradient: int | None = -1,
    go_backwards: bool = False,
    name: str | None = None,
    strict: bool = False,
    open_ended: bool = False,
) -> Looped:
    tapped = [x[::-1] if go_backwards else x for spec in _listed(sequences) for x in _tapped(spec)]
    fixed = [as_tensor_variable(x) for x in _listed(non_sequences)]
    truncate = -1 if truncate_gradient is None else fixed_int(truncate_gradient, "scan: truncate_gradient")
    loop = Loop(_steps(n_steps, tapped), truncate=None if truncate < 0 else truncate, label=name or "")
    loop.invariants, loop.open_ended = {x: x for x in fixed if x.owner}, open_ended
    for x in tapped:
        copy_test_value(x, loop.element(x), 0)
    recurrences = [_Recurrence.of(spec, number) for number, spec in enumerate(_listed(outputs_info))]
    earlier = [x for recurrence in recurrences if recurrence for x in recurrence.earlier(recurrence.state)]

    with origin.in_step() as in_step:
        outputs, updates, loop.stop = _returned(fn(*loop.sequences, *earlier, *fixed))
    if recurrences and len(recurrences) != len(outputs):
        raise ValueError(
            f"scan: the step returns {len(outputs)} outputs, but outputs_info has {len(recurrences)} "
            "entries; give None for each output that is not fed back"
        )
    for number, recurrence in enumerate(recurrences):
        if recurrence:
            outputs[number] = recurrence.fitted(outputs[number])
            loop.states[recurrence.state] = State(recurrence.initial, recurrence.after(outputs[number]))
    loop.rows = dict.fromkeys(outputs)
    carried = carry_updates(loop, updates, in_step, set(fixed) if strict else None)
    steps, loop.steps = loop.steps, Mentions()(loop.steps, *fixed) if fixed else loop.steps
    results = loop.close(
        dict([*loop.invariants.items(), *((x, own.state) for x, own in carried.items())]),
        differentiable=True,
        hoisted=lambda node: idle_without_steps(node, steps) if node.origin in in_step else node.outputs,
    )

    def noting(x: Variable) -> Variable:
        for own in carried.values():
            x = updating(x, own.initial, results.final[own.state]) if own.is_noted else x
        return x

    stacks = [noting(taken(results.stacks[output], results.steps)) for output in outputs]
    with suspended():  # a test value may have no last row
        last = [
            noting(recurrence.last(results.final[recurrence.state])) if recurrence else stack[-1]
            for recurrence, stack in zip_longest(recurrences, stacks)
        ]
    new_values = {x: noting(results.final[own.state]) for x, own in carried.items() if own.is_returned}
    return Looped(stacks, last, Updates(new_values))


def first_step(
    fn: Callable[..., Any], sequences: Any, outputs_info: Any, non_sequences: Any, go_backwards: bool | None
) -> tuple[list[Variable], Updates]:
    """What a `scan` of one step gives, with no loop."""
    elements = [x[-1 if go_backwards else 0] for spec in _listed(sequences) for x in _tapped(spec)]
    recurrences = filter(None, (_Recurrence.of(spec, n) for n, spec in enumerate(_listed(outputs_info))))
    earlier = [x for recurrence in recurrences for x in recurrence.earlier(recurrence.initial)]
    fixed = [as_tensor_variable(x) for x in _listed(non_sequences)]
    outputs, updates, _ = _returned(fn(*elements, *earlier, *fixed))
    return [rebroadcast(restore_axes(x, [0]), (False, *x.broadcastable)) for x in outputs], Updates(updates)


def _unlisted(outputs: list[Variable]) -> Any:
    return outputs if len(outputs) > 1 else outputs[0] if outputs else None


def _listed(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple) else [items]


def _taps(spec: Mapping[str, Any], default: int) -> list[int]:
    return [fixed_int(tap, "scan: a tap") for tap in _listed(spec.get("taps"))] or [default]


def _tapped(spec: Any) -> list[Variable]:
    """A sequence, shifted for each of its taps."""
    x = as_tensor_variable(spec["input"] if isinstance(spec, Mapping) else spec)
    if not x.ndim:
        raise GraphTypeError(f"scan: the sequence `{x}` is a scalar, so there is nothing to step through")
    taps = _taps(spec, 0) if isinstance(spec, Mapping) else [0]
    first, last = min(*taps, 0), max(*taps, 0)
    return [x if first == last else x[tap - first : tap - last or None] for tap in taps]


def _steps(n_steps: Any, sequences: Sequence[Variable]) -> Variable:
    if n_steps is None:
        if not sequences:
            raise ValueError("scan needs n_steps or a sequence, to know how many steps to take")
        return fold(minimum, (size_of(x, 0) for x in sequences))
    steps = as_tensor_variable(int(n_steps) if isinstance(n_steps, float) else n_steps)
    if steps.ndim or steps.dtype not in INTEGERS:
        raise ValueError(f"scan: n_steps must be an integer scalar, but `{steps}` is {steps.type}")
    return steps


@dataclass
class _Recurrence:
    """An output that is fed back. If it has taps, its state is a window of the latest values."""

    number: int
    initial: Variable
    state: Variable
    taps: list[int] | None

    @classmethod
    def of(cls, spec: Any, number: int) -> _Recurrence | None:
        spec = spec if isinstance(spec, Mapping) else {"initial": spec}
        if spec.get("initial") is None:
            if spec.get("taps") is not None:
                raise ValueError(f"scan: output {number} has taps, so it needs an initial value")
            return None
        initial, taps = as_tensor_variable(spec["initial"]), _taps(spec, -1)
        if max(taps) >= 0 or len(set(taps)) < len(taps):
            raise ValueError(f"scan: the taps of output {number} must be negative and distinct, got {taps}")
        name = f"{initial.name or f'output {number}'}[t-1]"
        if taps != [-1]:
            window = rebroadcast(initial[: -min(taps)], (False, *initial.broadcastable[1:]))
            sizes = [as_tensor_variable(-min(taps)), *sizes_of(window)[1:]]
            initial = alloc(window, sizes)  # which checks its length
        copy_test_value(initial, state := initial.type(name))
        return cls(number, initial, state, None if taps == [-1] else taps)

    def earlier(self, state: Variable) -> list[Variable]:
        return [state[tap] for tap in self.taps] if self.taps else [state]

    def last(self, final: Variable) -> Variable:
        return final[-1] if self.taps else final

    def fitted(self, output: Variable) -> Variable:
        """`output` with the type of the values that it follows."""
        flags, dtype = self.state.broadcastable[bool(self.taps) :], self.state.dtype
        if output.ndim != len(flags) or upcast(output.dtype, dtype) != dtype:
            raise ShapeError(
                f"scan: output {self.number} has type {output.type}, which its initial value, of type "
                f"{self.state.type.clone(broadcastable=flags)}, cannot hold; cast one of them, or reshape it"
            )
        return rebroadcast(cast(output, dtype), flags)

    def after(self, output: Variable) -> Variable:
        if not self.taps:
            return output
        return rebroadcast(Join(0)(self.state[1:], restore_axes(output, [0])), self.state.broadcastable)


def _is_updates(item: Any) -> bool:
    pairs = isinstance(item, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in item
    )
    return isinstance(item, Mapping) or (pairs and all(isinstance(pair[0], SharedVariable) for pair in item))


def _returned(value: Any) -> tuple[list[Variable], dict[Any, Any], tuple[Variable, ...]]:
    """What a step function returned, as outputs, updates and the condition to stop."""
    items = [value] if _is_updates(value) else _listed(value)
    stop: tuple[Variable, ...] = ()
    if items and isinstance(items[-1], until):
        stop = (cast(of_rank(items.pop().condition, 0, "the condition of until"), "bool"),)
    updates = {key: new for item in items if _is_updates(item) for key, new in dict(item).items()}
    outputs = [x for item in items if not _is_updates(item) for x in _listed(item)]
    if any(isinstance(x, until) for x in outputs):
        raise ValueError("scan: `until` must be the last thing that the step function returns")
    return [as_tensor_variable(x) for x in outputs], updates, stop


def map(
    fn: Callable[..., Any],
    sequences: Any,
    non_sequences: Any = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, Updates]:
    """`scan` with no output fed back."""
    return scan(fn, sequences, None, non_sequences, None, truncate_gradient, go_backwards, name=name)


def reduce(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, Updates]:
    """The outputs of the last step of a `scan`. After no steps, they are the initial values."""
    _, last, updates = run_loop(
        fn, sequences, outputs_info, non_sequences, go_backwards=go_backwards, name=name
    )
    return _unlisted([tried(x) for x in last]), updates


def foldl(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, Updates]:
    """`reduce`, from the first element to the last."""
    return reduce(fn, sequences, outputs_info, non_sequences, name=name)


def foldr(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, Updates]:
    """`reduce`, from the last element to the first."""
    return reduce(fn, sequences, outputs_info, non_sequences, go_backwards=True, name=name)
