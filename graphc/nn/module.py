"""The base of every layer: a callable on symbolic variables that owns named state."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from graphc.graph import origin
from graphc.graph.habits import OF_MODULES, ByName, explain_missing
from graphc.graph.scopes import Path, Scope, serials
from graphc.graph.shared import SharedVariable, adopt
from graphc.graph.state import assign, is_foreign_count, named
from graphc.graph.types import Array, TensorType, numpy_dtype
from graphc.nn.init import next_seed
from graphc.tensor.random import MRG_RandomStreams
from graphc.tensor.random.base import Streams

Observer = Callable[["Module", tuple[Any, ...], Any], None]  # of a module, its arguments and its result

_calling: ContextVar[Module | None] = ContextVar("calling", default=None)  # the innermost
_held_at: ContextVar[Mapping[int, Path]] = ContextVar(
    "paths"
)  # of the modules in the outermost, by their ids
_serials: WeakKeyDictionary[SharedVariable, dict[int, int]] = WeakKeyDictionary()
_class_names: set[str] = set()
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


class Parameter(SharedVariable):
    """A shared variable that is trained. Any other shared variable of a module is just state.

    While `requires_grad` is false it is frozen: an optimiser's `updates` leave it out.
    """

    requires_grad = True

    def __init__(
        self, value: Any, dtype: Any = None, name: str | None = None, requires_grad: bool = True
    ) -> None:
        array = np.array(value, None if dtype is None else numpy_dtype(dtype))
        super().__init__(TensorType(array.dtype, (False,) * array.ndim), name, False, True)
        adopt(self, array)
        self.requires_grad = requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the parameter."""
        self.requires_grad = requires_grad
        return self


class Module:
    """Subclasses define `forward`. Shared variables and modules among their attributes are found by name.

    That includes those in lists, tuples and dicts. A call only builds a graph, so `train()` and `eval()`
    act on the calls that follow, and not on functions that are already compiled.
    """

    training = True
    built_at: tuple[origin.Frame, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _class_names.add(cls.__name__)

    def __new__(cls, *args: Any, **options: Any) -> Self:
        module = super().__new__(cls)
        if cls.forward.__module__.startswith("graphc."):  # a user's own `forward` has lines to point at
            module.built_at = origin.current().frames[:1]
        return module

    def __init__(self) -> None:
        """Only refuses arguments, so a subclass need not call it."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Build the graph for one call. Call the module itself, and not this."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        paths = _held_at.get(None) or _entered(_outermost(self))
        # One that the outermost module does not hold, such as a loss made in `forward`, goes by its class.
        path = paths.get(id(self)) or (*origin.module_path(), _own_scope(self))
        calling, known = _calling.set(self), _held_at.set(paths)
        try:
            with origin.within(self.built_at, path):
                result = self.forward(*inputs, **options)
        finally:
            _calling.reset(calling)
            _held_at.reset(known)
        if observer := _observer.get():
            observer(self, inputs, result)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy draws random numbers of its own. A pickle goes on with the same ones."""
        twin = memo[id(self)] = object.__new__(type(self))
        state: Any = copy.deepcopy(self.__getstate__() or {}, memo)
        getattr(twin, "__setstate__", vars(twin).update)(state)
        for name, streams in vars(self).items():
            if isinstance(streams, Streams) and (own := vars(twin).get(name)) not in (None, streams):
                own._part_from(streams)
        return twin

    def members(self) -> Iterator[tuple[str, Module | SharedVariable]]:
        """What the module holds directly."""
        for name, value in vars(self).items():
            yield from _held(name, value)

    def _walk(self, path: str, seen: set[int]) -> Iterator[tuple[str, Module | SharedVariable]]:
        for name, member in self.members():
            if id(member) not in seen:
                seen.add(id(member))
                yield path + name, member
                if isinstance(member, Module):
                    yield from member._walk(f"{path}{name}.", seen)

    def named_modules(self) -> dict[str, Module]:
        """This module, as "", and all inside it. Whatever is held twice has its first name."""
        return ByName(
            {"": self} | {name: m for name, m in self._walk("", {id(self)}) if isinstance(m, Module)}
        )

    def state(self) -> dict[str, SharedVariable]:
        """Parameters and other state, such as running statistics, under names like `features.0.weight`."""
        return {name: x for name, x in self._walk("", {id(self)}) if isinstance(x, SharedVariable)}

    def named_parameters(self) -> dict[str, Parameter]:
        """The part of `state` that is for training, whether or not it is frozen."""
        return ByName({name: x for name, x in self.state().items() if isinstance(x, Parameter)})

    def parameters(self) -> list[Parameter]:
        return list(self.named_parameters().values())

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter. Running statistics move regardless, until `eval()`."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def state_dict(self) -> dict[str, Array]:
        """Copies of the values in `state`."""
        return {name: x.get_value() for name, x in self.state().items()}

    def load_state_dict(self, values: Mapping[str, Any], strict: bool = True) -> None:
        """Set all the values or, after an error, none. Without `strict`, unpaired names are skipped."""
        assign(self._every_name(), {k: v for k, v in values.items() if not is_foreign_count(k)}, strict)

    def random_state(self) -> Draws:
        """For a checkpoint: the state of the draws that calls of the module make, such as dropout's masks."""
        return Draws(self)

    def _every_name(self) -> dict[str, SharedVariable]:
        return {
            f"{path}.{name}".removeprefix("."): x
            for path, module in self._paths("", (self,))
            for name, x in module.members()
            if isinstance(x, SharedVariable)
        }

    def _paths(self, path: str, above: tuple[Module, ...]) -> Iterator[tuple[str, Module]]:
        """Each module under every name that it has."""
        yield path, self
        for name, member in self.members():
            if isinstance(member, Module) and member not in above:
                yield from member._paths(f"{path}.{name}", (*above, member))

    def train(self, mode: bool = True) -> Self:
        """Set the mode here and in every module inside. Functions that are already compiled keep theirs."""
        for module in self.named_modules().values():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def settings(self) -> str:
        """What the printed form shows between the brackets."""
        simple = (bool, int, float, str, tuple)
        hidden = ("training", "built_at", *(name.partition(".")[0] for name, _ in self.members()))
        shown = {
            k: v for k, v in vars(self).items() if isinstance(v, simple) and k not in hidden and k[0] != "_"
        }
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())

    def __repr__(self) -> str:
        lines = [f"{name}: {member!r}" for name, member in self.members() if isinstance(member, Module)]
        inside = "".join(f"\n{line}" for line in lines).replace("\n", "\n  ") + "\n" * bool(lines)
        return f"{type(self).__name__}({self.settings()}{inside})"


explain_missing(Module, "a module", OF_MODULES)


def _outermost(module: Module) -> Module:
    """A method other than `forward`, such as `encode`, may be calling a module that its own holds."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        code = frame.f_code
        if (
            code.co_argcount
            and ["", *code.co_qualname.split(".")][-2] in _class_names
            and code.co_name != "__init__"
        ):
            owner = frame.f_locals.get(code.co_varnames[0])
            if isinstance(owner, Module) and any(own is module for own in owner.named_modules().values()):
                module = owner
        frame = frame.f_back
    return module


def _entered(root: Module) -> dict[int, Path]:
    """The outermost module names all that it holds, so that reports say which layer they mean."""
    for name, variable in root.state().items():
        variable.name = name
    by_name: dict[str, Path] = {"": (_own_scope(root),)}
    for name, module in (modules := root.named_modules()).items():
        outer, between = name, list[Scope]()  # a plain list or dict may stand between two modules
        while outer not in by_name:
            outer, _, own = outer.rpartition(".")
            between.insert(0, Scope(own, "" if between else type(module).__name__))
        by_name[name] = (*by_name[outer], *between)
    return {id(module): by_name[name] for name, module in modules.items()}


def _own_scope(module: Module) -> Scope:
    """Its state stands for it, since a graph keeps that alive and not the module."""
    state, serial, name = list(module.state().values()), next(serials), type(module).__name__
    return Scope(
        name, name, _serials.setdefault(state[0], {}).setdefault(len(state), serial) if state else serial
    )


def current_streams() -> MRG_RandomStreams:
    """For a function that draws. They belong to the module being called, for its `random_state`."""
    attributes = {} if (module := _calling.get()) is None else vars(module)
    if "_functional_streams" not in attributes:
        attributes["_functional_streams"] = MRG_RandomStreams(next_seed())
    streams: MRG_RandomStreams = attributes["_functional_streams"]
    return streams


class Draws:
    """They are looked up when asked for, so it does not matter whether the graph has been built yet."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def state(self) -> dict[str, SharedVariable]:
        return {
            f"{path}.{name}".removeprefix("."): x
            for path, module in self._module.named_modules().items()
            for attribute, streams in vars(module).items()
            if isinstance(streams, Streams)
            for name, x in named({attribute.lstrip("_"): streams}).items()
        }


def _held(name: str, value: Any) -> Iterator[tuple[str, Module | SharedVariable]]:
    if isinstance(value, Module | SharedVariable):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _held(f"{name}.{key}", item)


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Tell `observer` of each call of a module, as it returns."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)
