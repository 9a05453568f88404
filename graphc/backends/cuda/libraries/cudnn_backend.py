"""The descriptors of cuDNN's graph API: typed attributes that are set, finalised, and then only read."""

from __future__ import annotations

from collections.abc import Mapping
from ctypes import c_int64, c_void_p
from typing import Any

from graphc.backends.cuda.libraries import cudnn_api as api
from graphc.backends.cuda.libraries.binding import Descriptor
from graphc.backends.cuda.libraries.cudnn_api import CUDNN, Attribute
from graphc.graph.errors import DeviceError

_UNSUPPORTED = range(api.CUDNN_STATUS_NOT_SUPPORTED, api.CUDNN_STATUS_NOT_SUPPORTED + 1000)
_ROOM = 64  # more numbers than any attribute holds


class Unsupported(DeviceError):
    pass


def _created(kind: int) -> Descriptor:
    descriptor = Descriptor()
    CUDNN.call("cudnnBackendCreateDescriptor", kind, descriptor)
    return CUDNN.owned(descriptor, "cudnnBackendDestroyDescriptor")


def finalised(kind: int, attributes: Mapping[Attribute, Any]) -> Descriptor:
    """A value is one element, or a list or tuple of them."""
    descriptor = _created(kind)
    descriptor.parts = attributes  # cuDNN may refer to these, and not copy them
    for (code, element), value in attributes.items():
        if values := value if isinstance(value, list | tuple) else [value]:
            array = (element.ctype * len(values))(*values)
            CUDNN.call("cudnnBackendSetAttribute", descriptor, code, element.code, len(values), array)
    if not CUDNN.call("cudnnBackendFinalize", descriptor, refusals=_UNSUPPORTED):
        raise Unsupported("cuDNN does not support it")
    return descriptor


def _get(descriptor: Descriptor, attribute: Attribute, room: int, array: object) -> int:
    count = c_int64()
    CUDNN.call(
        "cudnnBackendGetAttribute", descriptor, attribute.code, attribute.type.code, room, count, array
    )
    return count.value


def numbers(descriptor: Descriptor, attribute: Attribute) -> list[int]:
    array = (attribute.type.ctype * _ROOM)()
    return list(array[: _get(descriptor, attribute, _ROOM, array)])


def number(descriptor: Descriptor, attribute: Attribute) -> int:
    array = (attribute.type.ctype * 1)()
    _get(descriptor, attribute, 1, array)
    return int(array[0])


def count(descriptor: Descriptor, attribute: Attribute) -> int:
    return _get(descriptor, attribute, 0, None)


def descriptors(descriptor: Descriptor, attribute: Attribute, kind: int, room: int) -> list[Descriptor]:
    """cuDNN fills in descriptors that its caller has created."""
    blanks = [_created(kind) for _ in range(room)]
    for blank in blanks:
        blank.parts = descriptor
    return blanks[: _get(descriptor, attribute, room, (c_void_p * room)(*blanks))] if room else []
