"""Sizes that a call needs before it has a Program, without running every shape rule for each new shape."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from graphc.graph.history import SizeHistory
from graphc.graph.shapes import Fetch, Measure, ShapeAnalysis, Shapes
from graphc.graph.sizes import Family, Size, hint
from graphc.graph.tape import Instruction, Tape, run
from graphc.graph.variable import Apply, Variable

_MOST_FAMILIES = 32


class _Stage(NamedTuple):
    """The code that leads up to a node, and the registers that then hold what measuring it takes."""

    node: Apply
    instructions: list[Instruction]
    shapes: dict[Variable, list[int]]
    sizes: dict[Variable, int]


class _Staged:
    """For one family of shapes."""

    def __init__(self, analysis: ShapeAnalysis, family: Family) -> None:
        self._family, self._stages = family, list[_Stage]()
        tape, shapes = Tape(family), Shapes()

        def sizes() -> Iterator[Size]:
            remaining = iter(family.sizes())
            yield from islice(remaining, sum(x.ndim for x in analysis.inputs))
            for node in analysis.data_sized:
                start, needed = len(tape), analysis.measured_from(node)
                tape.check_guards()
                of = {x: [*map(tape.register, shapes.of[x])] for x in needed}
                values = {x: tape.register(shapes.sizes[x]) for x in needed if x in shapes.sizes}
                self._stages.append(_Stage(node, tape.instructions[start:], of, values))
                yield from islice(remaining, node.op.makes_size + sum(x.ndim for x in node.outputs))

        analysis.infer(given := sizes(), shapes)
        deque(given, 0)

    def free_sizes(self, input_sizes: tuple[int, ...], measure: Measure) -> tuple[int, ...] | None:
        """None if the call is of another family."""
        found, checked = list(input_sizes), 0
        registers = [0] * len(self._family.pattern)
        for node, instructions, shapes, sizes in self._stages:
            registers[checked : len(found)] = found[checked:]
            if not (self._family.fits(found, checked) and run(instructions, registers)):
                return None
            checked = len(found)
            of = {x: tuple([registers[n] for n in shape]) for x, shape in shapes.items()}
            found += measure(node, Shapes(dict(of), {x: registers[n] for x, n in sizes.items()}))
        return tuple(found)


class Measurer:
    """Finds the free sizes that depend on data, such as the length of `x[:n]`."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self._analysis, self._history = analysis, SizeHistory()
        self._families: list[_Staged] = []

    def __call__(self, input_sizes: tuple[int, ...], leaf: Fetch) -> tuple[int, ...]:
        """As `ShapeAnalysis.free_sizes`, except that it may not notice a shape error further on."""
        if not self._analysis.data_sized:
            return input_sizes
        for family in self._families:
            if (sizes := family.free_sizes(input_sizes, self._analysis.measurer(leaf))) is not None:
                return sizes
        sizes = self._analysis.free_sizes(input_sizes, leaf)
        self._history = history = self._history.after(sizes)
        staged = _Staged(self._analysis, Family(history.pattern(sizes), sizes))
        self._families = [staged, *self._families][:_MOST_FAMILIES]
        return sizes


class SizeFormula:
    """One size that follows from all the shapes, such as that of the largest tensor."""

    def __init__(self, analysis: ShapeAnalysis, of: Callable[[Shapes], Size]) -> None:
        self._analysis, self._of, self._history = analysis, of, SizeHistory()
        self._families: list[tuple[Family, list[Instruction], int]] = []

    def __call__(self, sizes: Sequence[int]) -> int:
        """Raises if they are no valid shapes."""
        for family, instructions, register in self._families:
            if family.fits(sizes) and run(instructions, registers := list(sizes)):
                return registers[register]
        history = self._history.after(sizes)
        size = self._of(self._analysis.infer((family := Family(history.pattern(sizes), sizes)).sizes()))
        (tape := Tape(family)).check_guards()
        register, self._history = tape.register(size), history
        self._families = [(family, tape.instructions, register), *self._families][:_MOST_FAMILIES]
        return hint(size)
