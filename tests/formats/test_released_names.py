"""The names, parameters, settings and commands of commit 47e2257 stay. More may be added."""

import argparse
import json
from typing import NamedTuple

import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from tests.formats.public_names import FILE, interface, parameters

RELEASED = json.loads(FILE.read_text("utf-8"))


class Parameter(NamedTuple):
    name: str
    default: str
    position: int | None
    by_name: bool


def parsed(words):
    """The named parameters, and which of "*" and "**" take any others."""
    found, rest, keyword_only = [], set(), False
    for number, word in enumerate(words):
        name, _, default = word.partition("=")
        if name.startswith("*"):
            keyword_only = True
            rest |= {"*" * name.count("*")} if name != "*" else set()
        elif name != "/":
            found.append(
                Parameter(name, default, None if keyword_only else len(found), "/" not in words[number:])
            )
    return found, rest


def accepts(new_words, old_words):
    """Whether every call that suited the old parameters means the same to the new."""
    (new, new_rest), (old, old_rest) = parsed(new_words), parsed(old_words)
    added = list(new)
    for p in old:
        same = [
            q
            for q in new
            if p.position in (None, q.position) and (not p.by_name or (q.by_name and q.name == p.name))
        ]
        if not same or p.default not in ("", same[0].default):
            return False
        added.remove(same[0])
    takes_from_the_rest = "*" in old_rest and any(q.position is not None for q in added)
    return old_rest <= new_rest and all(q.default for q in added) and not takes_from_the_rest


def breaches():
    today, found = interface(), []
    for path, old in RELEASED.items():
        if (new := today.get(path)) is None:
            found.append(f"{path} is gone")
            continue
        found += [f"{path} lacks {fact}" for fact in old.get("has", ()) if fact not in new.get("has", ())]
        if "takes" in old and "takes" not in new:
            found.append(f"{path} cannot be called")
        elif "takes" in old and not accepts(new["takes"], old["takes"]):
            found.append(f"{path} took ({', '.join(old['takes'])}), but takes ({', '.join(new['takes'])})")
    return found


def test_all_that_was_released_is_still_there():
    assert not (found := breaches()), "\n".join(found)


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2: 0, True),
        (lambda a, b=1: 0, lambda a=0, b=1, *more, c=2, **others: 0, True),
        (lambda a, /, *, b=1, c=2: 0, lambda x, c=2, *, d=3, b=1: 0, True),
        (lambda *a, **b: 0, lambda *x, c=1, **y: 0, True),
        (lambda a, b=1: 0, lambda a, c=1: 0, False),
        (lambda a, b=1: 0, lambda a: 0, False),
        (lambda a, b=1: 0, lambda a, **others: 0, False),
        (lambda a, b: 0, lambda b, a: 0, False),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, False),
        (lambda a, b=1: 0, lambda a, b=2: 0, False),
        (lambda a, b=1: 0, lambda a, b: 0, False),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, False),
        (lambda a, b=1: 0, lambda a, /, b=1: 0, False),
        (lambda a, b, /: 0, lambda a, /: 0, False),
        (lambda a: 0, lambda a, b: 0, False),
        (lambda a: 0, lambda a, *, b: 0, False),
        (lambda *, a=1: 0, lambda *, a=2: 0, False),
        (lambda *a: 0, lambda b=1, *a: 0, False),
        (lambda *a: 0, lambda **a: 0, False),
        (lambda **a: 0, lambda: 0, False),
    ],
)
def test_parameters_may_only_grow(old, new, is_compatible):
    assert accepts(parameters(new), parameters(old)) == is_compatible


def test_a_breach_of_each_kind_is_reported_and_growth_is_not(monkeypatch):
    def main(argv):
        parser = argparse.ArgumentParser()
        parser.add_subparsers(required=True).add_parser("cache").add_argument("task", choices=["info", "new"])
        parser.parse_args(argv)

    before = set(breaches())
    monkeypatch.setattr(graphc, "__all__", [*(name for name in graphc.__all__ if name != "foldl"), "new"])
    monkeypatch.setattr(graphc, "new", main, raising=False)
    monkeypatch.setattr(graphc, "clone", lambda output, replace=None, strict=True: 0)
    monkeypatch.setattr(graphc, "save", lambda path, state: 0)
    monkeypatch.setattr(graphc, "NanError", type("NanError", (graphc.GraphError, FloatingPointError), {}))
    monkeypatch.setattr(T, "fvector", T.dvector)
    monkeypatch.setattr(nn.Module, "train", lambda self, mode=False: 0)
    monkeypatch.delattr(graphc.Function, "latest_plan")
    monkeypatch.setattr(type(graphc.config), "floatX", "float32")
    monkeypatch.setattr(graphc.cli, "main", main)
    found = set(breaches()) - before
    assert {"$ graphc doctor is gone", "$ graphc cache <0> lacks the choice clear"} <= found
    assert {text for text in found if text[0] != "$"} == {
        "graphc.foldl is gone",
        "graphc.save took (state, path), but takes (path, state)",
        "graphc.NanError lacks the base AssertionError",
        "graphc.tensor.fvector lacks float32",
        "graphc.nn.Module.train took (mode=True), but takes (mode=False)",
        "graphc.Function.latest_plan is gone",
        "graphc.config.floatX lacks the default 'float64'",
    }
