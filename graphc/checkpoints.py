"""Saving shared variables as safetensors, and filling them again."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.files import replacing
from graphc.graph.errors import CheckpointError
from graphc.graph.report import listing
from graphc.graph.shared import SharedVariable, dense
from graphc.graph.state import is_foreign_count, named, unchanging
from graphc.graph.types import Array, numpy_dtype

_VERSION_KEY, _VERSION = "graphc_format_version", "1"
_READABLE = {
    "BOOL",
    "BF16",
    "F16",
    "F32",
    "F64",
    *(f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64)),
}


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write `state` to a safetensors file. Until the new file is whole, an old one stays as it was.

    `state` is a module, an optimiser, a random stream, or a dict of those and of shared variables.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    variables = named(state)
    if "__metadata__" in variables:
        raise CheckpointError("safetensors reserves the name `__metadata__`")
    with replacing(path) as temporary, unchanging(variables.values()):
        arrays = {name: dense(x.storage.host()) for name, x in variables.items()}
        try:
            save_file(arrays, temporary, {_VERSION_KEY: _VERSION})
        except SafetensorError as error:
            raise OSError(f"{os.fspath(path)} could not be written: {error}") from None


def load(state: Any, path: str | os.PathLike[str]) -> None:
    """Fill `state`, as for `save`, from any safetensors file: all of it or, after an error, none.

    A name in the file that `state` has no place for gives a warning.
    """
    variables, path = named(state, every_name=True), os.fspath(path)
    arrays, others = _read(path, variables)
    found = {variables[name] for name in arrays}
    if missing := [name for name, x in named(state).items() if x not in found]:
        hint = f"; it has {_some(others)}, which the state lacks" if others else ""
        raise CheckpointError(f"{path} lacks {_some(missing)}{hint}")
    values: dict[SharedVariable, Array] = {}
    for name, array in arrays.items():
        value = _fitted(array, x := variables[name], f"`{name}`", path)
        if values.setdefault(x, value) is not value and values[x].tobytes() != value.tobytes():
            first = next(other for other in arrays if variables[other] is x)
            raise CheckpointError(f"`{first}` and `{name}` are one variable, but differ in {path}")
    if others:  # first, since a warning may be an error
        warnings.warn(f"{path} also has {_some(others)}, for which the state has no place", stacklevel=2)
    with unchanging(values):
        for x, value in values.items():
            x.set_value(value)


def _read(path: str, wanted: Mapping[str, object]) -> tuple[dict[str, Array], list[str]]:
    """The arrays that are wanted, and the names of the others."""
    import safetensors

    with open(path, "rb"):  # so that a missing file gives Python's usual error
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if (version := (file.metadata() or {}).get(_VERSION_KEY, _VERSION)) != _VERSION:
                    raise CheckpointError(f"{path} has format version {version}, which needs a later graphc")
                names = file.keys()
                dtypes = {name: file.get_slice(name).get_dtype() for name in names if name in wanted}
                for name in (name for name in dtypes if dtypes[name] not in _READABLE):
                    raise CheckpointError(f"`{name}` in {path} is {dtypes[name]}, which graphc cannot read")
                if "BF16" in dtypes.values():
                    numpy_dtype("bfloat16")  # safetensors asks NumPy for it by name
                arrays = {name: file.get_tensor(name) for name in dtypes}
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} {_damage(path)} ({error})") from None
    return arrays, [name for name in names if name not in wanted and not is_foreign_count(name)]


def _damage(path: str) -> str:
    with open(path, "rb") as file:
        start, size = file.read(9), os.fstat(file.fileno()).st_size
    if size > 8 and not start.endswith(b"{"):
        return "is not a safetensors file"
    return f"is cut off or damaged: it has {size} bytes"


def _fitted(array: Array, x: SharedVariable, name: str, path: str) -> Array:
    if array.shape != x.storage.shape:
        raise CheckpointError(f"{name} has shape {x.storage.shape}, but in {path} it has shape {array.shape}")
    with np.errstate(all="ignore"):
        value = array.astype(x.dtype, copy=False)
        is_exact = value is array or np.array_equal(value.astype(array.dtype), array, equal_nan=True)
    if not is_exact or (value is not array and ((value < 0) != (array < 0)).any()):
        raise CheckpointError(f"{name} is {x.dtype}, which cannot hold the {array.dtype} values in {path}")
    return value


def _some(names: list[str]) -> str:
    shown = [f"`{name}`" for name in names[:8]]
    return listing(shown + [f"{len(names) - 8} more"] * (len(names) > 8))
