"""Sizes and guards as straight-line integer code, which a call runs in place of planning.

The registers begin with the free sizes. Each instruction appends one more. `runtime/c/bind.c` runs the same
code natively. It is a table and not generated C, so that a new family of shapes needs no compiler.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from graphc.graph import sizes
from graphc.graph.errors import GraphError
from graphc.graph.sizes import Atom, Family, Free, Size, Varying, wrapped
from graphc.graph.traversal import postorder


def wrapping_add(a: int, b: int) -> int:
    return wrapped(a + b)


def wrapping_mul(a: int, b: int) -> int:
    return wrapped(a * b)


# An opcode is a position here, after 0 for a constant. A test that is false ends the run.
_TESTS = (operator.eq, operator.ne, operator.lt, operator.ge)
_NATIVE = (*_TESTS, operator.add, operator.mul, wrapping_add, wrapping_mul, operator.floordiv, min, max)
_NATIVE += (sizes.below, math.gcd, sizes.divisor_up_to, sizes.times_float)  # type: ignore[assignment]
_OPCODES: dict[Any, int] = {formula: code for code, formula in enumerate(_NATIVE, 1)}


class Instruction(NamedTuple):
    formula: Callable[..., int] | None  # None for a constant, which is then the only operand
    operands: tuple[int, ...]


def run(instructions: Iterable[Instruction], registers: list[int]) -> bool:
    """Extends `registers`. Says whether every guard held, and every size is an int64."""
    try:
        for formula, operands in instructions:
            value = formula(*[registers[n] for n in operands]) if formula else operands[0]
            if value is False or not -(2**63) <= value < 2**63:
                return False
            registers.append(value)
    except (ArithmeticError, GraphError):  # a user's shape rule may refuse
        return False
    return True


def encoded(instructions: Sequence[Instruction]) -> list[int] | None:
    """Three words for each, as the runtime takes them. None if only Python can run one."""
    words = []
    for formula, operands in instructions:
        if (formula and formula not in _OPCODES) or wrapped(operands[0]) != operands[0]:
            return None
        words += [_OPCODES[formula], *operands] if formula else [0, operands[0], 0]
    return words


def decoded(words: Sequence[int]) -> list[Instruction]:
    triples = zip(words[::3], words[1::3], words[2::3], strict=True)
    return [Instruction(_NATIVE[n - 1], (a, b)) if n else Instruction(None, (a,)) for n, a, b in triples]


class Tape:
    """Collects the code for one family. Equal instructions are written once."""

    def __init__(self, family: Family) -> None:
        self._family, self._guards = family, 0
        self._registers: dict[Instruction, int] = {}
        self._of: dict[Atom | Varying, int] = {}

    @property
    def instructions(self) -> list[Instruction]:
        return list(self._registers)

    def __len__(self) -> int:
        return len(self._registers)

    def check_pattern(self) -> None:
        for position, entry in enumerate(self._family.pattern):
            wanted = entry.position if isinstance(entry, Free) else self.register(entry)
            if wanted != position:
                self._emit(operator.eq, position, wanted)

    def check_guards(self) -> None:
        """Those that have been recorded since the last time."""
        for test, size in list(islice(self._family.guards, self._guards, None)):
            self._emit(test, self.register(size), self.register(0))
        self._guards = len(self._family.guards)

    def register(self, size: Size) -> int:
        """The one that holds `size`."""
        if not isinstance(size, Varying):
            return self._emit(None, size)
        if size not in self._of:
            for atom in postorder(size.atoms, self._missing):
                if atom not in self._of:
                    self._of[atom] = self._atom(atom)
            self._of[size] = self._polynomial(size)
        return self._of[size]

    def _missing(self, atom: Atom) -> list[Atom]:
        return [] if atom in self._of else atom.parts()

    def _atom(self, atom: Atom) -> int:
        if not atom.formula:
            return self._family.positions[atom]
        if atom.formula is wrapped and isinstance(size := atom.operands[0], Varying):
            return self._polynomial(size, wraps=True)
        operands = [self.register(size) for size in atom.operands]
        return operands[0] if atom.formula in (int, sizes.signed) else self._emit(atom.formula, *operands)

    def _polynomial(self, size: Varying, wraps: bool = False) -> int:
        add, multiply = (wrapping_add, wrapping_mul) if wraps else (operator.add, operator.mul)
        terms = []
        for monomial, factor in size.terms.items():
            factors = sorted(self._of[atom] for atom, power in monomial for _ in range(power))
            if factor != 1 or not factors:
                factors.append(self.register(wrapped(factor) if wraps else factor))
            terms.append(self._folded(multiply, factors))
        return self._folded(add, sorted(terms))

    def _folded(self, formula: Callable[..., int], registers: Sequence[int]) -> int:
        total = registers[0]
        for register in registers[1:]:
            total = self._emit(formula, total, register)
        return total

    def _emit(self, formula: Callable[..., int] | None, *operands: int) -> int:
        following = len(self._family.pattern) + len(self._registers)
        return self._registers.setdefault(Instruction(formula, operands), following)


def nearby_values(size: Size) -> set[int]:
    """Some that `size` takes if the free sizes are from a 64th to four times as large, or are the samples'.

    No guard counts.
    """
    if not isinstance(size, Varying) or not (family := size.family):
        return {sizes.hint(size)}
    register = (tape := Tape(family)).register(size)
    found, instructions = {size.value}, tape.instructions
    near = [[max(2, round(n * 2 ** (step / 4)) + step % 4) for n in family.values] for step in range(-24, 9)]
    for registers in map(list, family.samples or near):
        if run(instructions, registers):
            found.add(registers[register])
    return found
