"""Names that the standard library has lost.

`unicode` is left out on purpose: libraries look for it to decide that they are running on Python 2.
"""

from __future__ import annotations

import collections.abc
import functools
import io
import math
from typing import Any, NamedTuple

from graphc.compat.hooks import Mender, supply
from graphc.compat.pickles import Unpickler


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def _builtins(module: Any) -> None:
    supply(module, xrange=range, raw_input=input, reduce=functools.reduce, long=int, basestring=str)


def _collections(module: Any) -> None:
    supply(module, **{name: getattr(collections.abc, name) for name in collections.abc.__all__})


def _inspect(module: Any) -> None:
    def getargspec(function: Any) -> ArgSpec:
        return ArgSpec(*module.getfullargspec(function)[:4])

    supply(module, getargspec=getargspec, ArgSpec=ArgSpec)


def _pickle(module: Any) -> None:
    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    module.load, module.loads = load, lambda data, /, **options: load(io.BytesIO(data), **options)


MENDERS: dict[str, Mender] = {
    "base64": lambda m: supply(m, encodestring=m.encodebytes, decodestring=m.decodebytes),
    "builtins": _builtins,
    "collections": _collections,
    "fractions": lambda m: supply(m, gcd=math.gcd),
    "inspect": _inspect,
    "itertools": lambda m: supply(m, izip=zip, imap=map, ifilter=filter, izip_longest=m.zip_longest),
    "pickle": _pickle,
    "sys": lambda m: supply(m, maxint=m.maxsize),
    "time": lambda m: supply(m, clock=m.perf_counter),
}

STAND_INS = {"ConfigParser": "configparser", "Queue": "queue", "cPickle": "graphc.compat.spellings.cpickle"}
