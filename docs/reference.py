"""Writes reference.md from the signatures and docstrings of the public names."""

import functools
import inspect
from pathlib import Path
from types import ModuleType

import graphc
from graphc.graph.types import TensorType
from graphc.ops.elemwise import Elemwise

PAGE = Path(__file__).with_suffix(".md")
HEAD = """# Reference

All that is public, but for `graphc.compat.install` and the command line, which
[Moving from Theano](theano.md) and [Finding what is wrong](debugging.md) describe. A function with no
description does what its namesake in NumPy, Theano or PyTorch does. `help()` says more, and
`python docs/reference.py` writes this page.
"""
# Users are handed these, and do not construct them.
HANDED_OUT = {
    "Detections",
    "Elemwise",
    "Function",
    "Network",
    "Plan",
    "SharedVariable",
    "TensorVariable",
    "Variable",
    "World",
}
INTERNAL = {"claim", "with_inputs", "check_shape", "members", "of", "places", "sums_of_squares", "windows"}
INTERNAL |= {"has_own_gradient", "detects", "out", "op_name", "op_label", "set_rstate"}


def summary(item) -> str:
    item = item.func if isinstance(item, functools.partial) else item
    text = (vars(item).get("__doc__") if isinstance(item, type) else item.__doc__) or ""
    is_made_up = text.startswith(f"{getattr(item, '__name__', '')}(")  # a dataclass gets its signature
    return "" if is_made_up else " ".join(inspect.cleandoc(text).split("\n\n")[0].split())


def call(name: str, item, is_method: bool = False) -> str:
    signature = inspect.signature(item.__init__ if isinstance(item, type) else item)
    given = list(signature.parameters.values())[is_method or isinstance(item, type) :]
    bare = [
        p.replace(
            annotation=p.empty,
            default=_Elided() if "<" in repr(p.default) and p.default is not p.empty else p.default,
        )
        for p in given
    ]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


class _Elided:
    def __repr__(self) -> str:
        return "..."


def line(title: str, item, indent: str = "") -> str:
    return f"{indent}- `{title}`" + (f": {text}" if (text := summary(item)) else "")


def members(cls: type, public: set) -> list[str]:
    """Its methods and properties, less those that a public base has."""
    found = {}
    for base in cls.__mro__:
        if (base is not cls and base in public) or not base.__module__.startswith("graphc"):
            break
        found = vars(base) | found
    return [
        line(name if isinstance(item, property) else call(name, item, True), item, "  ")
        for name, item in sorted(found.items())
        if name[0] != "_"
        and (inspect.isfunction(item) or isinstance(item, property))
        and name not in INTERNAL
        and not summary(item).startswith("See ")
        and not any(hasattr(base, name) for base in cls.__mro__[1:] if base in public)
    ]


def modules(module: ModuleType, path: str):
    yield path, module
    for name in module.__all__:
        if isinstance(inner := getattr(module, name), ModuleType):
            yield from modules(inner, f"{path}.{name}")


def section(path: str, module: ModuleType, public: set, seen: dict) -> list[str]:
    lines, lists = [], {}
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
        item = getattr(module, name)
        if isinstance(item, ModuleType):
            continue
        if isinstance(item, TensorType) or (
            getattr(item, "__module__", "").endswith("tensor.variables") and item.__name__ == "make"
        ):
            lists.setdefault("Symbolic inputs", []).append(f"`{name}`")
        elif isinstance(item, Elemwise):
            lists.setdefault("Elementwise", []).append(f"`{name}`")
        elif not callable(item):
            lists.setdefault("Values", []).append(f"`{name}`")
        elif id(item) in seen:
            first = seen[id(item)].removeprefix(f"{path}.")
            lists.setdefault("Other names", []).append(f"`{name}` for `{first}`")
        else:
            seen[id(item)] = f"{path}.{name}"
            is_error = isinstance(item, type) and issubclass(item, Exception)
            lines.append(line(name if is_error or name in HANDED_OUT else call(name, item), item))
            lines += (
                members(item, public)
                if isinstance(item, type) and not is_error and item is not Elemwise
                else []
            )
    paragraphs = [f"**{title}:** {', '.join(names)}." for title, names in lists.items()]
    return [f"## {path}", summary(module), "\n".join(lines), *paragraphs]


def text() -> str:
    found, seen = dict([*modules(graphc, "graphc"), *modules(graphc.onnx, "graphc.onnx")]), {}
    items = (getattr(module, name) for module in found.values() for name in module.__all__)
    public = {item for item in items if isinstance(item, type)}
    parts = [part for path, module in found.items() for part in section(path, module, public, seen)]
    return HEAD + "".join(f"\n{part}\n" for part in parts if part)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
