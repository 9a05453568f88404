"""h5py 2, PyYAML 5 and Pillow 9, as far as old programs can tell."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from graphc.compat.hooks import Mender, supply


class _EmptyArray(np.ndarray[Any, Any]):
    """Keras asks whether a stored list has items. NumPy now refuses to answer that for an empty array."""

    def __bool__(self) -> bool:
        return False


def _h5py(h5py: Any) -> None:
    read, open_file = h5py.AttributeManager.__getitem__, h5py.File.__init__

    def read_attribute(attributes: Any, name: str) -> Any:
        """What was stored as bytes comes back as bytes. h5py 3 decodes it."""
        value = read(attributes, name)
        if isinstance(value, np.ndarray) and not value.size:
            return value.view(_EmptyArray)
        text = h5py.check_string_dtype(attributes.get_id(name).dtype)
        if not text or text.length is not None or text.encoding != "ascii" or isinstance(value, h5py.Empty):
            return value
        encoded = [item.encode("utf-8", "surrogateescape") for item in np.array(value, object).flat]
        return encoded[0] if isinstance(value, str) else np.array(encoded, bytes).reshape(value.shape)

    @functools.wraps(open_file)
    def open_in_any_mode(file: Any, name: Any, mode: str | None = None, *args: Any, **options: Any) -> None:
        """With no mode, a file was opened for writing if that was allowed, and made if it was missing."""
        is_path = isinstance(name, str | bytes | os.PathLike)
        if mode is None and is_path and (os.access(name, os.W_OK) or not os.path.exists(name)):
            mode = "a"
        open_file(file, name, mode or "r", *args, **options)

    h5py.AttributeManager.__getitem__, h5py.File.__init__ = read_attribute, open_in_any_mode
    h5py.Dataset.value = property(lambda dataset: dataset[()])


def _yaml(yaml: Any) -> None:
    """The default loader reads the tuples and NumPy scalars that Keras writes. The old one ran any code."""
    default: Any = type("DefaultLoader", (yaml.FullLoader,), {})

    def dtype(loader: Any, node: Any) -> Any:
        fields = loader.construct_mapping(node, deep=True)
        return np.dtype(fields["args"][0]).newbyteorder(fields["state"][1])

    def scalar(loader: Any, node: Any) -> Any:
        kind, data = loader.construct_sequence(node, deep=True)
        return np.frombuffer(data.encode() if isinstance(data, str) else data, kind)[0]

    for name, make in [
        ("dtype", dtype),
        ("core.multiarray.scalar", scalar),
        ("_core.multiarray.scalar", scalar),
    ]:
        default.add_constructor(f"tag:yaml.org,2002:python/object/apply:numpy.{name}", make)

    def with_default_loader(load: Any) -> Any:
        return functools.wraps(load)(lambda stream, Loader=default: load(stream, Loader))

    yaml.load, yaml.load_all = with_default_loader(yaml.load), with_default_loader(yaml.load_all)


MENDERS: dict[str, Mender] = {
    "PIL.Image": lambda image: supply(image, ANTIALIAS=image.LANCZOS),
    "h5py": _h5py,
    "yaml": _yaml,
}
