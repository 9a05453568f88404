"""What a library's caller sees: its inputs, its outputs, and the sizes that vary."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from graphc.compile.definition import checked_axes
from graphc.compile.function import Function
from graphc.compile.signature import Signature
from graphc.execute.dynamic_axes import declared_sizes
from graphc.execute.planner import Planner
from graphc.exporting.gaps import Varies
from graphc.exporting.routes import Route
from graphc.graph.errors import GraphError, GraphTypeError
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import symbol
from graphc.graph.types import Array
from graphc.graph.variable import Variable

Ranges = Mapping[Variable, Mapping[int, tuple[int, int]]]
Place = tuple[Variable, int]  # an axis of an input

_USUAL_MOST = (0, 65536, 4096, 256)  # by how many sizes vary, since showing that all are served takes longer
_LARGEST = 2**40


class VaryingSize(NamedTuple):
    name: str
    least: int
    most: int
    example: int


class Port(NamedTuple):
    """An input or an output."""

    name: str
    dtype: str
    shape: Sequence[str]  # for reading


def distinct(names: Iterable[str]) -> list[str]:
    taken: dict[str, str] = {}
    for stem in names:
        name, count = stem, 1
        while name.upper() in taken:
            name = f"{stem}_{(count := count + 1)}"
        taken[name.upper()] = name
    return list(taken.values())


def _identifiers(names: Iterable[str | None], stem: str) -> list[str]:
    return distinct(re.sub(r"\W", "_", name or f"{stem}{n}", flags=re.ASCII) for n, name in enumerate(names))


class Interface:
    def __init__(
        self, f: Function, routes: Sequence[Route], arguments: Sequence[Any], ranges: Ranges
    ) -> None:
        definition = f.maker.definition
        given = [spec for spec in definition.inputs if spec.update is None]
        self.variables = [spec.variable for spec in given]
        # The values that a context holds. Those that a call replaces come first, in the order of the results.
        self.stored: dict[Variable, Array] = {}
        examples = list(f._signature.defaults)
        for spec, value in zip(definition.inputs, examples, strict=True):
            if spec.update is not None:
                if value is None:
                    raise GraphError(f"the input `{spec.variable}` has an update, but no value to start from")
                self.stored[spec.variable] = value
        read = (x for route in routes for x in route.segment.leaves if isinstance(x, SharedVariable))
        self.stored |= {x: x.get_value() for x in dict.fromkeys([*definition.updated, *read])}
        self.states = list(self.stored)[: len(definition.results) - definition.output_count]

        needed = sum(spec.value is None for spec in given)
        if not (isinstance(arguments, list | tuple) and needed <= len(arguments) <= len(given)):
            raise GraphTypeError(
                "`arguments` must be a list, with an array or a shape for each input, as in "
                f"`arguments=[(2, 3)]`; the inputs are {self.variables}"
            )
        signature = Signature(given, "the function to export")
        self.shapes: dict[Variable, list[int | Varies]] = {x: [*v.shape] for x, v in self.stored.items()}
        self._examples = {x: [*value.shape] for x, value in self.stored.items()}
        for n, (x, value) in enumerate(zip(self.variables, signature.match(arguments, {}), strict=True)):
            shape = (
                signature.shape(n, value) if isinstance(value, tuple) else signature.convert(n, value).shape
            )
            self.shapes[x], self._examples[x] = [*shape], [*shape]

        names = _identifiers((spec.name or spec.variable.name for spec in given), "input")
        limits = self._limits(f, ranges)
        declared = [(x, axis) for x, axes in definition.dynamic_axes for axis in axes if x in self.variables]
        groups = self._groups(routes, {*declared, *limits})
        self.sizes: list[VaryingSize] = []
        labels = distinct(f"{names[self.variables.index(x)]}_{axis}" for (x, axis), *_ in groups)
        for number, (label, group) in enumerate(zip(labels, groups, strict=True)):
            example = self._examples[group[0][0]][group[0][1]]
            usual = 0, max(example, _USUAL_MOST[min(len(groups), len(_USUAL_MOST) - 1)])
            lows, highs = zip(*[limits[place] for place in group if place in limits] or [usual], strict=True)
            if not max(lows) <= example <= min(highs):
                raise ValueError(f"{label} is {example} in `arguments`, which is outside its range")
            self.sizes.append(VaryingSize(label, max(lows), min(highs), example))
            for x, axis in group:
                self.shapes[x][axis] = Varies(number)

        self.inputs = [
            Port(name, x.dtype, [*map(str, self._symbolic(self.shapes[x]))])
            for name, x in zip(names, self.variables, strict=True)
        ]
        results = definition.results[: definition.output_count]
        keys = [*map(str, f._form)] if isinstance(f._form, list) else [x.name for x in results]
        finals = [route.segment.planner for route in routes if not route.following]
        shapes = [*filter(None, map(self._output_shapes, finals))]
        self.outputs = [
            Port(name, x.dtype, [_either(own[n][axis] for own in shapes) for axis in range(x.ndim)])
            for n, (name, x) in enumerate(zip(_identifiers(keys, "output"), results, strict=True))
        ]

    def free_sizes(self, planner: Planner) -> list[int | Varies]:
        return [size for x in planner.leaves for size in self.shapes[x]]

    def _limits(self, f: Function, ranges: Ranges) -> dict[Place, tuple[int, int]]:
        if not (isinstance(ranges, Mapping) and all(isinstance(own, Mapping) for own in ranges.values())):
            raise GraphTypeError(
                f"`ranges` must have the form {{x: {{axis: (least, most)}}}}, got {ranges!r}"
            )
        named = {x.name: x for x in self.variables}
        ranges = {named.get(x, x) if isinstance(x, str) else x: own for x, own in ranges.items()}
        for x in ranges:
            if not any(x is own for own in self.variables):
                raise GraphTypeError(f"`ranges` names `{x}`, which is no input of the library")
        checked_axes(ranges, f.maker.definition)
        limits = {}
        for x, own in ranges.items():
            for axis, pair in own.items():
                is_pair = isinstance(pair, list | tuple) and [isinstance(n, Integral) for n in pair] == [1, 1]
                if not (is_pair and 0 <= pair[0] <= pair[1] <= _LARGEST):
                    raise ValueError(
                        f"the range of axis {axis} of `{x}` must be (least, most), from 0 to 2**40; "
                        f"got {pair!r}"
                    )
                limits[x, axis % x.ndim] = int(pair[0]), int(pair[1])
        return limits

    def _groups(self, routes: Sequence[Route], declared: set[Place]) -> list[list[Place]]:
        """The axes that vary. Those that have to be equal whatever the conditions are, are one size."""
        ties = [self._ties(route.segment.planner, declared) for route in routes]
        finals = [own for own, route in zip(ties, routes, strict=True) if not route.following]
        groups: dict[tuple[object, ...], list[Place]] = defaultdict(list)
        for place in ((x, axis) for x in self.variables for axis in range(x.ndim)):
            if place in declared or any(place in own for own in ties):
                firsts = [own.get(place, place) for own in finals]
                groups[self._examples[place[0]][place[1]], *firsts].append(place)
        return list(groups.values())

    def _ties(self, planner: Planner, declared: set[Place]) -> dict[Place, Place]:
        """The axes that vary in one segment, each with the first that it has to equal."""
        places = [(x, axis) for x in planner.leaves for axis in range(x.ndim)]
        sizes = [self._examples[x][axis] for x, axis in places]
        try:
            planner.analysis.infer(sizes)
        except GraphError:
            return {}  # a side that these arguments cannot take
        # A size of 0 or 1 is compiled in, and so shows no tie.
        sizes = [max(2, n) if place in declared else n for place, n in zip(places, sizes, strict=True)]
        dynamic = {x: [axis for own, axis in declared if own is x] for x in self.variables}
        try:
            found = declared_sizes(planner.analysis, sizes, dynamic)
        except GraphError:
            raise ValueError("in `arguments`, give each axis that varies a length of 2 or more") from None
        # A rule such as reshape's relates an input's axes, but does not need the others to follow.
        equals = Counter(found.values())
        return {
            places[n]: places[first]
            for n, first in found.items()
            if places[n] in declared or equals[first] > 1 or not dynamic.get(places[n][0])
        }

    def _symbolic(self, sizes: Iterable[int | Varies]) -> list[Any]:
        return [symbol(self.sizes[n.number].name) if isinstance(n, Varies) else n for n in sizes]

    def _output_shapes(self, planner: Planner) -> list[tuple[Any, ...]] | None:
        with suppress(GraphError):
            shapes = planner.analysis.infer(self._symbolic(self.free_sizes(planner))).of
            return [shapes[x] for x in planner.written]
        return None


def _either(sizes: Iterable[Any]) -> str:
    return " or ".join(dict.fromkeys(map(str, sizes))) or "?"
