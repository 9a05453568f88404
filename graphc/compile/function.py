"""Compiled functions."""

from __future__ import annotations

import atexit
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from threading import RLock
from typing import Any

from graphc.compile.definition import Definition, checked_axes, define, replacements
from graphc.compile.loss_scale import with_loss_scale
from graphc.compile.maker import Maker
from graphc.compile.mode import chosen
from graphc.compile.signature import Out, Signature
from graphc.execute.garbage import note_held
from graphc.execute.mode import Setup
from graphc.execute.values import host_array
from graphc.graph import origin
from graphc.graph.dlpack import exportable
from graphc.graph.errors import GraphTypeError
from graphc.graph.locks import new_lock
from graphc.graph.report import place
from graphc.graph.shared import SharedVariable, Storage, for_user, reading
from graphc.graph.traversal import substitute
from graphc.graph.types import Array, itemsize
from graphc.graph.variable import Variable
from graphc.ops.freezing import requires_grad
from graphc.reports.plan import Plan
from graphc.reports.profile import Profile
from graphc.settings import checked, config

_acquire = type(RLock()).acquire
_STORAGE = repeat("storage")
_Form = type[list[Any]] | type[Variable] | list[Any]  # how outputs are returned; a list holds a dict's keys


class Function:
    """What `graphc.function` returns. A call that fails changes no shared variable."""

    trust_input = False  # Theano's switch to skip the checks of arguments, which graphc always makes

    def __init__(
        self,
        definition: Definition,
        form: _Form,
        name: str | None,
        device: str | None = None,
        precision: str | None = None,
        keep_on_device: bool = False,
        mode: Any = None,
        profile: Any = None,
    ) -> None:
        self.name = name
        self.precision = checked("precision", config.precision if precision is None else precision)
        if self.precision == "mixed_float16" and not definition.loss_scale:
            definition = with_loss_scale(definition)
        self._definition, self._form, self._keeps = definition, form, keep_on_device
        frames = origin.current().frames
        unnamed = f"the function at {place(frames[0])}" if frames else "the function"
        label = f"function `{name}`" if name else unnamed
        self._signature = Signature(definition.inputs, label)
        self._carried = [i for i, spec in enumerate(definition.inputs) if spec.update is not None]
        by_setting = profile is None and config.profile == "on"
        self.profile = Profile(label, lambda: self.maker.latest()) if profile or by_setting else None
        setup = Setup(chosen(mode), self.precision, bool(self.profile), frozenset(definition.updated))
        setup.dynamic.update(definition.dynamic_axes)
        returned = 0 if keep_on_device else definition.output_count + len(self._carried)
        with self.profile.compiling() if self.profile else nullcontext():
            device = checked("device", config.device if device is None else device)
            self.maker: Maker = Maker(definition, self._signature, returned, device, setup)
        if self.profile and by_setting:
            atexit.register(self.profile.at_exit)
        leaves = self.maker.region.leaves  # the inputs that it uses, and then the shared variables
        self._shared = [leaf for leaf in leaves if isinstance(leaf, SharedVariable)]
        used = set(leaves)
        self._unused = [n for n, spec in enumerate(definition.inputs) if spec.variable not in used][::-1]
        self._count = definition.output_count
        self._returns_bfloat16 = any(x.dtype == "bfloat16" for x in definition.results[: self._count])
        self._first_shared = self._count + len(self._carried)  # among the results
        note_held(sum(math.prod(x.storage.shape) * itemsize(x.dtype) for x in self._shared))
        # A call takes all these in one order, so it sees one moment's state. It keeps those that it writes.
        written = {x.lock for x in definition.updated} | ({new_lock()} if self._carried else set())
        self._locks = sorted(written.union(x.lock for x in self._shared), key=id)
        self._only_read = [n for n, lock in enumerate(self._locks) if lock not in written][::-1]

    @property
    def device(self) -> str:
        """Where calls run: "cuda:N", "opencl:N", "cpu" or "numpy". Asking opens the device."""
        return self.maker.latest_choice.name

    @property
    def loss_scale(self) -> SharedVariable | None:
        """Under "mixed_float16", the factor that its gradients carry. Save it with a checkpoint."""
        return self._definition.loss_scale

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for parameter, trains in self._definition.assumed:
            if getattr(parameter, "requires_grad", True) is not trains and requires_grad(parameter) != trains:
                warnings.warn(_out_of_date(parameter, trains), stacklevel=2)
                break
        held: list[RLock] = []
        storages: list[Storage] = []
        try:
            held.extend(filter(_acquire, self._locks))  # an interrupt finds each lock listed, or not taken
            values: list[Any] = self._signature.arrays(args, kwargs)
            for position in self._unused:
                del values[position]
            reading[id(storages)] = storages
            for variable in self._shared:
                storages.append(storage := variable.storage)
                if storage.lent:
                    storage.refresh()
            for position in self._only_read:
                held.pop(position).release()
            maker = self.maker
            maker.setup.fallback.taken = False
            if self.profile:
                with self.profile.calling():
                    results = maker.region.call(values + storages, maker.choice.device, self._commit)
            else:
                results = maker.region.call(values + storages, maker.choice.device, self._commit)
        finally:
            reading.pop(id(storages), None)
            for lock in held:
                lock.release()
        del results[self._count :]
        if self._keeps:
            results = [for_user(next(iter(storage.copies.values()))) for storage in results]
        if self._returns_bfloat16:
            results = list(map(exportable, results))
        if self._form is Variable:
            return results[0]
        return dict(zip(self._form, results, strict=True)) if isinstance(self._form, list) else results

    def _commit(self, results: Sequence[Any]) -> Iterator[None]:
        """The one way in which a call changes state. The run uses it up, when nothing can fail any more."""
        first = self._first_shared
        changes: Iterator[None] = map(setattr, self._definition.updated, _STORAGE, results[first:])
        if not self._carried:
            return changes
        carried = [*map(host_array, results[self._count : first])]
        return chain(changes, map(self._signature.defaults.__setitem__, self._carried, carried))

    def plan(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
        """What a call would run, without compiling or running it.

        Each argument is a value, or a tuple for its shape. `target` is "cpu", "numpy", "opencl" or a GPU
        architecture such as "sm_90", none of which needs to be present; the default is the function's device.
        """
        return self.maker.describe(args, kwargs, target).plan

    def latest_plan(self) -> Plan | None:
        """The plan for the shapes of the last call, if there was one."""
        return self.maker.latest().plan if self.maker.was_called else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the graph and the state, but no device, mode or compiled code."""
        inputs = zip(self._definition.inputs, self._signature.defaults, strict=True)
        definition = replace(self._definition, inputs=[replace(spec, value=value) for spec, value in inputs])
        return _Unpickled, (), (definition, self._form, self.name, self.precision, self._keeps)

    def __getitem__(self, name: str) -> Any:
        """The default of the input with this name, or the state that its update keeps."""
        return self._signature.defaults[self._signature.position(name)]

    def __setitem__(self, name: str, value: Any) -> None:
        position = self._signature.position(name)
        self._signature.defaults[position] = self._signature.convert(position, value).copy()

    def copy(
        self,
        share_memory: bool = False,
        swap: Mapping[SharedVariable, SharedVariable] | None = None,
        delete_updates: bool = False,
        name: str | None = None,
        profile: Any = None,
        mode: Any = None,
    ) -> Function:
        """The same function on the same shared variables, but for those that `swap` exchanges for others.

        `mode` and `profile` replace its own.
        """
        swap, definition = swap or {}, self._definition
        for old, new in swap.items():
            if old not in self._shared and old not in definition.updated:
                raise ValueError(f"the function does not use `{old}`")
            if not isinstance(new, SharedVariable) or new.type != old.type:
                raise GraphTypeError(f"`{old}` must be swapped for a shared variable of type {old.type}")
        results = substitute(definition.results, replacements(swap, "swap"))
        definition = replace(
            definition,
            results=results,
            loss_scale=definition.loss_scale and swap.get(definition.loss_scale, definition.loss_scale),
            updated=[swap.get(v, v) for v in definition.updated],
            assumed=tuple((swap.get(v, v), trains) for v, trains in definition.assumed),
            dynamic_axes=tuple((swap.get(v, v), axes) for v, axes in definition.dynamic_axes),  # type: ignore[call-overload]
        )
        if delete_updates:
            definition = replace(
                definition, results=results[: len(results) - len(definition.updated)], updated=[], assumed=()
            )
        maker = self.maker
        options = maker.device_name, self.precision, self._keeps, mode or maker.setup.mode
        return Function(
            definition,
            self._form,
            name or self.name,
            *options,
            bool(self.profile) if profile is None else profile,
        )


def _out_of_date(parameter: Variable, trains: bool) -> str:
    change, effect = ("frozen", "still trains") if trains else ("unfrozen", "does not train")
    return (
        f"`{parameter}` was {change} after this function's updates were built, so the function {effect} it; "
        "call the optimiser's `updates` again, and compile a new function"
    )


class _Unpickled(Function):
    """A function that is compiled when it is first used.

    If a cycle runs through a function, its variables are still empty when pickle hands them over.
    """

    def __init__(self) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        definition, form, name, precision, keeps = state
        # The settings are those of the time of loading.
        options = config.device, precision, keeps, chosen(None), None if config.profile == "on" else False
        self._pending = new_lock(), partial(Function, definition, form, name, *options)

    def __getattr__(self, name: str) -> Any:
        if pending := vars(self).get("_pending"):
            lock, make = pending
            with lock:
                if "_pending" in vars(self):
                    vars(self).update(vars(make()) | vars(self))
                    self.__class__ = Function  # type: ignore[assignment]
                    del self._pending
        return object.__getattribute__(self, name)


def function(
    inputs: Sequence[Any],
    outputs: Any = None,
    mode: Any = None,
    updates: Any = None,
    givens: Any = None,
    no_default_updates: bool | Iterable[SharedVariable] = False,
    accept_inplace: bool = False,
    name: str | None = None,
    rebuild_strict: bool = True,
    allow_input_downcast: bool | None = None,
    profile: Any = None,
    on_unused_input: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    keep_on_device: bool = False,
    dynamic_axes: Mapping[Variable, int | Iterable[int]] | None = None,
) -> Function:
    """A callable that computes `outputs` from `inputs`. Code is generated at its first call.

    `outputs` is a variable, a list or a dict, and results come back in the same form. `updates` pairs shared
    variables with their next values; all are computed from the old ones. `givens` pairs variables with what
    stands in for them. `device` is "auto", "cuda", "cuda:N", "opencl", "opencl:N", "cpu" or "numpy",
    by default `config.device`.
    `precision` is "float32", "tf32" or "bfloat16": what a GPU rounds the factors of float32 products and
    convolutions to; "mixed_bfloat16" and "mixed_float16" also store activations and their gradients so.
    With `keep_on_device`, a GPU's results stay there, and may be passed as arguments.
    `mode` is a `Mode`, "nan_guard" or "debug". With `profile`, the function's `profile` times its steps.
    `dynamic_axes` maps inputs or shared variables to axes that will vary, so that code is compiled once for
    all their lengths. `accept_inplace` and `rebuild_strict` hold Theano's positions, and have no effect.
    """
    form: _Form
    if isinstance(outputs, Mapping):
        form, listed = list(outputs), list(outputs.values())
    elif outputs is None or isinstance(outputs, list | tuple):
        form, listed = list, list(outputs or ())
    else:
        form, listed = Variable, [outputs]
    variables = [item.variable if isinstance(item, Out) else item for item in listed]
    for position, variable in enumerate(variables):
        if not isinstance(variable, Variable):
            raise GraphTypeError(f"output {position} must be a symbolic variable, got {variable!r}")
    unused = on_unused_input or "raise"
    definition = define(inputs, variables, updates, givens, no_default_updates, allow_input_downcast, unused)
    definition = replace(definition, dynamic_axes=checked_axes(dynamic_axes, definition))
    return Function(definition, form, name, device, precision, keep_on_device, mode, profile)


def evaluate_variable(variable: Variable, values: Mapping[Variable, Any]) -> Array:
    """`Variable.eval`."""
    inputs = tuple(sorted(values, key=id))
    compiled: dict[Any, Function] = vars(variable).setdefault("_compiled", _Forgetful())
    if (key := (inputs, config.device, config.mode, config.without)) not in compiled:
        compiled[key] = function(inputs, variable)
    result: Array = compiled[key](*(values[x] for x in inputs))
    return result


class _Forgetful(dict[Any, Function]):
    """A cache that a pickled or copied variable leaves behind."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
