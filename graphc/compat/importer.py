"""The import hook that answers for `theano` and everything under it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from graphc.compat import hooks, quirks
from graphc.graph import comparison

THEANO_VERSION = "1.0.5"


class _TheanoModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if compute := vars(self).get("__computed__", {}).get(name):
            return compute()
        raise AttributeError(f"{self.__name__}.{name} is not supported by graphc")


class _Importer(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith("theano."):  # those that exist are in sys.modules by now
            # With no `name`, `from theano import x` passes this message on instead of writing its own.
            raise ModuleNotFoundError(f"{fullname} is not supported by graphc")
        return ModuleSpec(fullname, self, is_package=True) if fullname == "theano" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _TheanoModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        from graphc.compat.config import read_flags
        from graphc.compat.modules import contents

        comparison.as_in_theano = True
        read_flags()  # only now, since programs set THEANO_FLAGS just before they import theano
        for path, names in sorted(contents().items()):  # a parent sorts before its children
            parent, _, name = path.rpartition(".")
            if parent:
                child = sys.modules[path] = _TheanoModule(path)
                vars(child).update(__path__=[], __spec__=ModuleSpec(path, None, is_package=True))
                # As in Theano, `tensor.sort` and the like stay functions, though a module has their name.
                vars(sys.modules[parent]).setdefault(name, child)
            vars(sys.modules[path]).update(names)


def install() -> None:
    """From now on, in this process, `theano` and its submodules are graphc, and Theano's quirks hold."""
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        if "theano" in sys.modules:
            raise RuntimeError("Theano itself is already imported; call graphc.compat.install() before that")
        sys.meta_path.insert(0, _Importer())
        hooks.stand_in({"ctc": "graphc.compat.warp_ctc"})
    quirks.apply()
