"""Shared variables: state that lives between calls, on whichever device used it last."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, count
from typing import Any, Protocol, TypeAlias

import numpy as np

from graphc.graph.dlpack import exportable
from graphc.graph.errors import GraphTypeError
from graphc.graph.locks import new_lock
from graphc.graph.types import Array, TensorType, viewed
from graphc.graph.variable import Variable


class DeviceArray(Protocol):
    """A C-ordered tensor in a device's memory. Nothing writes to one that a user or another call may read."""

    shape: tuple[int, ...]

    def to_host(self) -> Array: ...

    def for_user(self) -> Any:
        """The same memory, as an array that other libraries take."""


Stored: TypeAlias = Array | DeviceArray

new_version = count(1).__next__
reading: dict[int, list[Storage]] = {}  # what each call that is under way reads; a dict's methods are atomic
_ALONE: dict[Storage, int] = {}


def concurrent_reads() -> Mapping[Storage, int]:
    """How many calls read each value. It is empty if only one call is under way."""
    return Counter(chain.from_iterable(reading.copy().values())) if len(reading) > 1 else _ALONE


def for_user(x: Stored) -> Any:
    return x if isinstance(x, np.ndarray) else x.for_user()


def dense(x: Array) -> Array:
    flags = x.flags
    return x if flags.c_contiguous and flags.aligned else np.array(x, order="C")


class Storage:
    """One value of a shared variable, and the copies of it that devices have made.

    It is overwritten only by a call that is its sole reader, and never if it is `lent`: if the user may have
    the array too. The user may then change it, so the bytes that devices were given are kept to compare.
    Its `version` moves with every write, so what was worked out from it can be kept until then.
    """

    __slots__ = ("_may_change", "_uploaded", "copies", "lent", "shape", "version")

    def __init__(self, value: Stored, place: str = "host", lent: bool = False) -> None:
        self.shape: tuple[int, ...] = value.shape
        self.copies: dict[str, Any] = {place: value}
        self.lent = self._may_change = lent
        self._uploaded: bytearray | None = None
        self.version = new_version()

    def dense(self) -> Array:
        return dense(self.host())

    def host(self) -> Array:
        if "host" not in self.copies:
            self.copies["host"] = next(iter(self.copies.values())).to_host()
        array: Array = self.copies["host"]
        return array

    def on(self, place: str, upload: Callable[[Array], DeviceArray]) -> Any:
        """A device's copy, which is made once."""
        if (copy := self.copies.get(place)) is None:
            self._watch()
            copy = self.copies[place] = upload(self.host())
        return copy

    def lending(self) -> Storage:
        """The same value, for when the user is handed its array."""
        lent = Storage(self.host(), lent=True)
        lent.copies, lent._uploaded = dict(self.copies), self._uploaded
        if len(lent.copies) > 1:
            lent._watch()
        return lent

    def refresh(self) -> None:
        """Before a call reads a lent value. Forget the devices' copies if the user has changed the array."""
        if not self._may_change:
            return
        self._may_change = is_held = self._is_held()
        self.version = new_version()
        if (uploaded := self._uploaded) is None:
            return
        if uploaded != _bytes_of(self.host()):
            self.copies, self._uploaded = {"host": self.host()}, None
        elif not is_held:
            self._uploaded = None

    def _watch(self) -> None:
        if self.lent and self._uploaded is None and self._is_held():
            self._uploaded = bytearray(_bytes_of(self.host()))

    def _is_held(self) -> bool:
        """Whether anything else refers to the array's memory. Most that are borrowed are then dropped."""
        if sys.getrefcount(self.copies["host"]) > 2:  # ours, and the argument
            return True
        array = self.copies["host"]
        if isinstance(array.base, np.ndarray) and array.base.base is None:
            return sys.getrefcount(array.base) > 2
        return array.base is not None


def _bytes_of(x: Array) -> memoryview:
    return dense(x).reshape(-1).view("uint8").data


class SharedVariable(Variable):
    """A variable with a value. Functions read it without being passed it, and may update it."""

    default_update: Variable | None = None  # applied by any function that uses the variable

    def __init__(self, type: TensorType, name: str | None, strict: bool, allow_downcast: bool | None) -> None:
        super().__init__(type, name)
        self.strict = strict
        self.allow_downcast = allow_downcast
        self.lock = new_lock()  # held by a call that updates this variable
        self.storage: Storage

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Array:
        """The value as a NumPy array: a copy, or with `borrow` the variable's own until its next update."""
        if not borrow:
            with self.lock:
                return exportable(self.storage.host().copy())  # type: ignore[no-any-return]
        with self.lock:
            self.storage = self.storage.lending()
            return self.storage.host()

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        """Replace the value. The shape may change; the dtype and the rank may not."""
        try:
            array = self.type.filter(new_value, self.strict, self.allow_downcast)
        except GraphTypeError as error:
            raise GraphTypeError(f"shared variable `{self}`: {error}") from None
        with self.lock:
            self.storage = Storage(array if borrow else np.array(array, order="C"), lent=borrow)

    def claim(
        self, storage: Storage, reads: Mapping[Storage, int], place: str, copy: Callable[[Storage], Stored]
    ) -> Storage:
        """The value in `place` that the caller, who holds the lock and reads `storage`, may overwrite."""
        copies = storage.copies
        if storage.lent or len(copies) > 1 or place not in copies or (reads and reads[storage] > 1):
            storage = self.storage = Storage(copy(storage), place)
        storage.version = new_version()
        return storage

    def zero(self, borrow: bool = False) -> None:
        adopt(self, np.zeros(self.storage.shape, self.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lock": None, "storage": self.get_value(borrow=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=new_lock(), storage=Storage(state["storage"], lent=True))


def adopt(variable: SharedVariable, array: Array) -> None:
    """`set_value` with no copy, of an array that no one else has."""
    with variable.lock:
        variable.storage = Storage(dense(variable.type.filter(array)))


def shared(
    value: Any,
    name: str | None = None,
    strict: bool = False,
    allow_downcast: bool | None = None,
    borrow: bool = False,
    broadcastable: Iterable[bool] | None = None,
) -> SharedVariable:
    """A shared variable with the dtype and rank of `value`. No axis broadcasts unless declared."""
    if isinstance(value, Variable):
        raise GraphTypeError(f"shared() needs numbers, got the symbolic variable {value}")
    array = np.asanyarray(viewed(value))
    flags = (False,) * array.ndim if broadcastable is None else broadcastable
    variable = SharedVariable(TensorType(array.dtype, flags), name, strict, allow_downcast)
    variable.set_value(array, borrow)
    return variable
