"""Modes: how a function is optimised, and what its calls check."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from graphc.graph.engine import Rule
from graphc.graph.variable import Variable
from graphc.plan.guard import FAULTS
from graphc.plan.target import Options, activations_in
from graphc.rewrite import Pipeline, optional_names


def _as_set(names: str | Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


@dataclass(frozen=True, init=False)
class Mode:
    """For `function(mode=...)`.

    `nan_guard` stops a call at the first NaN or infinity; it may also list some of "nan", "inf" and "big".
    `debug` checks each rewrite and each kernel against NumPy. `without` names rules, stages or passes to
    turn off, or "fusion". `rules` are your own, made by `graphc.rule`.
    """

    nan_guard: frozenset[str]
    debug: bool
    without: frozenset[str]
    rules: tuple[Rule, ...]

    def __init__(
        self,
        *,
        nan_guard: bool | Iterable[str] = False,
        debug: bool = False,
        without: Iterable[str] = (),
        rules: Iterable[Rule] = (),
    ) -> None:
        faults = _as_set(
            nan_guard if isinstance(nan_guard, Iterable) else ("nan", "inf") if nan_guard else ()
        )
        rules = (rules,) if isinstance(rules, Rule) else tuple(rules)
        vars(self).update(nan_guard=faults, debug=bool(debug), without=_as_set(without), rules=rules)
        if not faults.issubset(FAULTS):
            raise ValueError(f"nan_guard may list {', '.join(FAULTS)}; got {nan_guard!r}")
        if odd := [rule for rule in rules if not isinstance(rule, Rule)]:
            raise TypeError(f"rules must be made by graphc.rule, got {odd[0]!r}")
        known = ["fusion", *optional_names(), *(rule.name for rule in rules)] if self.without else []
        for name in sorted(self.without.difference(known), key=str):
            close = get_close_matches(str(name), known, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise ValueError(f"there is no rule, stage or pass {name!r} to turn off; {advice}")


@dataclass
class Fallback:
    """Whether a part of the latest call ran on NumPy, for lack of a compiler and of cached code."""

    taken: bool = False


@dataclass(frozen=True)
class Setup:
    """What each part of a function is told."""

    mode: Mode = Mode()
    precision: str = "float32"
    timed: bool = False
    updated: frozenset[Variable] = frozenset()
    # The axes that will vary. Each stage adds those of what it hands on.
    dynamic: dict[Variable, Sequence[int]] = field(default_factory=dict, compare=False)
    fallback: Fallback = field(default_factory=Fallback, compare=False)

    def pipeline(self) -> Pipeline:
        # Debug mode runs each rewrite by itself, at sizes for which a guess would have been given up.
        guess = ["assume_no_stretch"] * self.mode.debug
        return Pipeline(self.mode.without.union(guess), self.mode.rules)

    def options(self) -> Options:
        activations = "float32" if self.mode.debug else activations_in(self.precision)
        return Options("fusion" not in self.mode.without, self.mode.nan_guard, self.mode.debug, activations)

    def without(self, *names: str) -> Setup:
        return replace(self, mode=replace(self.mode, without=self.mode.without.union(names)))

    def allowing_infinities(self) -> Setup:
        return replace(self, mode=replace(self.mode, nan_guard=self.mode.nan_guard & {"nan"}))


PLAIN = Setup()
