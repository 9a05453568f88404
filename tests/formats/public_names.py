"""Lists graphc's interface. To write names-0.1.0.json, it has to be run at commit 47e2257.

Copy this folder into a checkout of that commit, and at its top run `python -m tests.formats.public_names`.

An entry may say what a name `takes`, which are its parameters, and what it `has`: facts that must stay true.
"""

import argparse
import inspect
import json
import re
import runpy
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import graphc
import graphc.cli
import graphc.compat
import graphc.tensor as T
from graphc import nn

FILE = Path(__file__).with_name("names-0.1.0.json")
# Each word is tried on each setting that has no examples of its own.
WORDS = "auto cpu numpy cuda cuda:1 float32 float64 tf32 bfloat16"
WORDS += " on off plain nan_guard debug ignore warn raise"
EXAMPLES = {
    "cache_dir": ["", Path("some/folder")],
    "cache_limit_mb": [1, "999999999"],
    "tune_seconds": [0, 2.5, "60"],
    "without": ["", "fusion", "fusion:stabilise"],
}


def parameters(function, skip=0):
    """As in a `def`: "name" or "name=default" for each, with "/" and "*" in their places."""
    words = []
    for p in list(inspect.signature(function).parameters.values())[skip:]:
        if p.kind == p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else "=..." if "<" in repr(p.default) else f"={p.default!r}"
        words.append(stars + p.name + default)
        if p.kind == p.POSITIONAL_ONLY:
            words = [*(word for word in words if word != "/"), "/"]
    return words


def modules(path="graphc"):
    yield path, (module := import_module(path))
    for name in module.__all__:
        if inspect.ismodule(getattr(module, name)):
            yield from modules(f"{path}.{name}")


def members(item):
    """The entries for a class's or an object's methods and attributes, inherited or not."""
    kind = item if inspect.isclass(item) else type(item)
    found = {name: {} for base in kind.__mro__ for name in inspect.get_annotations(base)}
    for name in dir(item):
        if (member := inspect.getattr_static(item, name)) is vars(object).get(name, object):
            continue
        found[name] = {"takes": parameters(member, 1)} if inspect.isfunction(member) else {}
        if isinstance(member, staticmethod | classmethod) and inspect.isfunction(member.__func__):
            found[name] = {"takes": parameters(getattr(item, name))}
        elif isinstance(member, property) and member.fset:
            found[name] = {"has": ["a setter"]}
        elif name.startswith("__") and name != "__call__":  # an operator's arguments have no names to users
            found[name] = {}
    return found


def entry(item, classes):
    if inspect.isclass(item):
        bases = [b.__name__ for b in item.__mro__[1:-1] if b in classes or not is_ours(b)]
        maker = item.__new__ if issubclass(item, tuple) else item.__init__
        takes = parameters(maker, 1) if inspect.isfunction(maker) else []
        return {"takes": takes} | ({"has": [f"the base {base}" for base in bases]} if bases else {})
    if isinstance(item, T.TensorType):
        return {"takes": parameters(item), "has": [item.dtype, f"the flags {item.broadcastable}"]}
    if isinstance(item, list | tuple):
        return {"has": list(item)}
    return {"takes": parameters(item)} if callable(item) else {}


def is_ours(kind):
    return kind.__module__.startswith("graphc")


def public():
    items = {f"{path}.{name}": getattr(module, name) for path, module in modules() for name in module.__all__}
    return items | {"graphc.compat.install": graphc.compat.install}


def handed_out():
    """Objects whose class has no public name, or whose attributes it does not show; and those in the docs."""
    x = T.vector("x")
    f = graphc.function([x], x + 1, device="numpy", profile=True)
    return {
        "a function": (f, "name precision profile maker"),
        "a function's maker": (f.maker, "fgraph"),
        "an fgraph": (f.maker.fgraph, "inputs outputs toposort"),
        "a profile": (f.profile, "lines steps stages reset summary save_trace"),
        "a step": (
            f.plan((2,)).steps[0],
            "number ops title reads writes built_at kernels source body method reasons walk",
        ),
        "a variable": (x, "name type owner index tag"),
        "a constant": (T.constant(1), "data"),
        "a summary": (nn.summary(nn.Tanh(), (1, 1)), "layers parameters flops"),
        "a hypothesis": (nn.ctc_beam_search([[[0.0, 1.0]]])[0][0], "label log_probability"),
    }


def settings():
    found = {}
    for name in filter(lambda name: name[0] != "_", dir(graphc.config)):
        config = type(graphc.config)()  # whatever GRAPHC_FLAGS says
        facts = [f"the default {getattr(config, name)!r}"]
        for value in EXAMPLES.get(name, WORDS.split()):
            with suppress(ValueError):
                setattr(config, name, value)
                facts.append(f"the value {value}")
        found[f"graphc.config.{name}"] = {"has": facts}
    return found


def commands(parser, path):
    required = [position for position, a in enumerate(_positional(parser)) if a.required]
    required += [a.option_strings for a in parser._actions if a.option_strings and a.required]
    found = {path: {"has": [f"the required arguments {required}"]}}
    named = [(name, action) for action in parser._actions for name in action.option_strings]
    for name, action in [*named, *((f"<{n}>", a) for n, a in enumerate(_positional(parser)))]:
        facts = [f"nargs {action.nargs}", f"the default {action.default!r}"]
        found[f"{path} {name}"] = {"has": facts + [f"the choice {word}" for word in action.choices or ()]}
        for word, inner in action.choices.items() if isinstance(action.choices, dict) else ():
            found |= commands(inner, f"{path} {word}")
    return found


def _positional(parser):
    return [action for action in parser._actions if not action.option_strings]


def command_line():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with suppress(SystemExit):
            graphc.cli.main([])
    return commands(parse.call_args.args[0], "$ graphc")


def interface():
    """All that can be reached, so a method may move to a base. `released` keeps what was promised."""
    items, found = public(), {}
    classes = {item for item in items.values() if inspect.isclass(item)}
    for path, item in items.items():
        found[path] = entry(item, classes)
        if inspect.isclass(item):
            found |= {f"{path}.{name}": member for name, member in members(item).items()}
    for path, (item, _) in handed_out().items():
        found |= {f"{path}: {name}": member for name, member in members(item).items()}
    return found | settings() | command_line()


def released():
    reference, found, items = runpy.run_path("docs/reference.py"), interface(), public()
    internal = reference["INTERNAL"] | {"built_at", "convdim", "gates", "origin", "rank", "ranks", "states"}
    machinery = "annotations dataclass_fields dataclass_params dict doc getstate init match_args module new"
    machinery += " post_init reduce repr str setattr delattr setstate slots weakref getnewargs orig_bases"
    internal |= {f"__{name}__" for name in machinery.split()}
    kept = {*items, *settings(), *command_line()}
    kept |= {f"{path}: {name}" for path, (_, names) in handed_out().items() for name in names.split()}
    classes = {item: path for path, item in reversed(items.items()) if inspect.isclass(item)}
    for kind, path in classes.items():
        for base in kind.__mro__ if kind is not T.Elemwise and not issubclass(kind, Exception) else ():
            if (base is not kind and base in classes) or not is_ours(base):
                break
            names = {*vars(base), *inspect.get_annotations(base)} - internal
            names -= {"op"} if issubclass(kind, nn.Module) else set()
            kept |= {f"{path}.{name}" for name in names if name[0] != "_" or name.endswith("__")}
    for path, item in items.items():
        if path.rpartition(".")[2] in reference["HANDED_OUT"] or path.endswith("Error"):
            del found[path]["takes"]
        for name in dir(item) if item is graphc.Variable else ():
            if (getattr(item, name).__doc__ or "").startswith("See `"):
                found[f"{path}.{name}"] = {}  # it only passes its arguments on to a function
    check_against_the_reference(kept)
    return {path: found[path] for path in sorted(kept)}


def check_against_the_reference(kept):
    for line in Path("docs/reference.md").read_text("utf-8").splitlines():
        if line.startswith("## "):
            module = line[3:]
        elif listed := re.match(r"- `(\w+)", line):
            assert (owner := f"{module}.{listed[1]}") in kept, line
        elif listed := re.match(r"  - `(\w+)", line):
            assert f"{owner}.{listed[1]}" in kept, (owner, line)
        elif line.startswith("**"):
            assert all(f"{module}.{name}" in kept for name in re.findall(r"[*,] `(\w+)`", line)), line


if __name__ == "__main__":
    lines = [f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in released().items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
