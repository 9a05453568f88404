"""Arithmetic on the lengths of axes.

One shape rule serves three kinds of size: a plain int; a `Varying`, which kernels take as an argument;
and a SymPy expression, for display before any call.
"""

from __future__ import annotations

import math
import operator
import struct
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

Formula: TypeAlias = Callable[..., int]
Guard: TypeAlias = tuple[Callable[[int, int], bool], "Varying"]  # a comparison of a size with zero


class Atom:
    """A size that algebra does not look into: `formula` of other sizes, or a free size if there is none."""

    __slots__ = ("__weakref__", "family", "formula", "is_natural", "operands", "value")

    def __init__(self, formula: Formula | None, operands: Shape, value: int, family: Family | None) -> None:
        self.formula, self.operands, self.value, self.family = formula, operands, value, family
        self.is_natural = value >= 0 and formula not in (wrapped, signed)  # a guard holds it to that

    def parts(self) -> list[Atom]:
        """The atoms in its operands."""
        return [part for size in self.operands if isinstance(size, Varying) for part in size.atoms]


_atoms: WeakValueDictionary[Hashable, Atom] = WeakValueDictionary()
Monomial: TypeAlias = frozenset[tuple[Atom, int]]  # atoms with their powers
_ONE: Monomial = frozenset()


class Varying:
    """A size that is not compiled in: a polynomial over atoms, with its value on the call being planned.

    `==` is true only of sizes that are equal on every call. `<`, `equal` and `int()` go by the value, and
    record a guard, so the plan serves only calls on which they would give the same answer.
    """

    __slots__ = ("_hash", "terms", "value")

    def __init__(self, terms: dict[Monomial, int], value: int) -> None:
        self.terms = terms
        self.value = value
        self._hash = hash(frozenset(terms.items()))

    @property
    def atoms(self) -> list[Atom]:
        return [atom for monomial in self.terms for atom, _ in monomial]

    @property
    def family(self) -> Family | None:
        """None for an `argument`, whose value is the same on every call."""
        return next((atom.family for monomial in self.terms for atom, _ in monomial if atom.family), None)

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Varying):
            return NotImplemented
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms, self.value + hint(other))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Varying):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = _multiply(left, right)
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms, self.value * hint(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        exact = divide_exactly(self, other)
        return derived(operator.floordiv, self, other) if exact is None else exact

    def __rfloordiv__(self, other: Size) -> Size:
        return derived(operator.floordiv, other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __lt__(self, other: Size) -> bool:
        return _is_negative(self - other)

    def __gt__(self, other: Size) -> bool:
        return _is_negative(other - self)

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Varying) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __int__(self) -> int:
        """The narrowest guard of all: each other value needs a plan of its own."""
        equal(self, self.value)
        return self.value

    def __repr__(self) -> str:
        return family.spell(self) if (family := self.family) else str(self.value)


Size: TypeAlias = int | Varying
Shape: TypeAlias = tuple[Size, ...]


class Free(NamedTuple):
    """In a pattern: a size that varies, and equals the one at `position`, which may be its own."""

    position: int


Pattern: TypeAlias = tuple[int | Free, ...]


class Family:
    """The calls that one plan serves: those whose free sizes fit `pattern`, and pass every guard."""

    def __init__(
        self, pattern: Pattern, values: Sequence[int], samples: Sequence[Sequence[int]] = ()
    ) -> None:
        """`values` are those of the call that is being planned.

        `samples` are other calls, from all over a range that the plan is to serve with few guards.
        """
        self.pattern, self.values, self.samples = pattern, tuple(values), samples
        self.guards: dict[Guard, None] = {}
        self.positions: dict[Atom, int] = {}
        self._free: dict[int, Varying] = {}

    def size(self, position: int) -> Size:
        """Guards come in the order that sizes are asked for, so a prefix of them needs no later size."""
        if not isinstance(entry := self.pattern[position], Free):
            return entry
        if entry.position not in self._free:
            atom = Atom(None, (), self.values[position], self)
            self.positions[atom], self._free[entry.position] = entry.position, _of(atom)
            _guard(operator.ge, _of(atom) - 2)
        return self._free[entry.position]

    def sizes(self) -> Iterable[Size]:
        return map(self.size, range(len(self.pattern)))

    def spell(self, size: Varying) -> str:
        """How a message shows one of its sizes."""
        return str(size.value)

    def fits(self, sizes: Sequence[int], start: int = 0) -> bool:
        """Whether `sizes`, which may be only the first few, fit the pattern from `start` on."""
        wanted = [sizes[n.position] if isinstance(n, Free) else n for n in self.pattern[start : len(sizes)]]
        return wanted == list(sizes[start:])


def _guard(test: Callable[[int, int], bool], size: Size) -> None:
    if isinstance(size, Varying) and (family := size.family):
        family.guards[test, size] = None


def _is_negative(size: Size) -> bool:
    _guard(operator.lt if hint(size) < 0 else operator.ge, size)
    return hint(size) < 0


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes are equal on this call, and so on all that its plan serves."""
    if a == b:
        return True
    _guard(operator.eq if hint(a) == hint(b) else operator.ne, a - b)
    return hint(a) == hint(b)


def hint(size: Size) -> int:
    """The value on the call being planned, with no guard. Only speed may depend on it, never a result."""
    return size.value if isinstance(size, Varying) else size


def _of(atom: Atom) -> Varying:
    return Varying({frozenset([(atom, 1)]): 1}, atom.value)


def _terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Varying) else {_ONE: size}


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    return frozenset((Counter(dict(left)) + Counter(dict(right))).items())


def _polynomial(terms: dict[Monomial, int], value: int) -> Size:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Varying(terms, value) if any(terms) else value


def derived(formula: Formula, *sizes: Size) -> Size:
    """`formula` of the sizes' values. It varies if any of them does.

    The runtime knows the formulas that `tape.py` lists. Any other keeps Python in the binding of sizes.
    """
    varying = [size for size in sizes if isinstance(size, Varying)]
    if not varying:
        return formula(*sizes)
    if not (atom := _atoms.get((formula, sizes))):
        family = next(filter(None, (size.family for size in varying)), None)
        atom = _atoms[formula, sizes] = Atom(formula, sizes, formula(*map(hint, sizes)), family)
        if atom.is_natural:
            _guard(operator.ge, _of(atom))
    return _of(atom)


def argument(key: Hashable, size: Size) -> Varying:
    """`size` as a kernel's argument even if it is fixed, so that launches which differ in it share code."""
    family = size.family if isinstance(size, Varying) else None
    return _of(_atoms.setdefault((key, size), Atom(int, (size,), hint(size), family)))


def settled(size: Size) -> Size:
    """A size that is 0 or 1 is compiled in, so that `==` always finds such an axis."""
    return hint(size) if isinstance(size, Varying) and (equal(size, 0) or equal(size, 1)) else size


def atomic(size: Size) -> Size:
    """`size` as a single product, so that strides built from it can be divided by it again."""
    return derived(int, size) if isinstance(size, Varying) and len(size.terms) > 1 else size


def signed(number: int) -> int:
    """The formula of an atom that may have either sign, and so has no guard."""
    return number


def bounded(size: Size) -> Size:
    """The value of an int64, in a form that a long chain of arithmetic does not make ever larger."""
    if not is_concrete(size):
        return size
    terms = _terms(size)
    is_small = len(terms) <= 8 and all(sum(power for _, power in monomial) <= 8 for monomial in terms)
    fits = all(abs(number) < 2**63 for number in (hint(size), *terms.values()))
    may_wrap = any(atom.formula is wrapped for monomial in terms for atom, _ in monomial)
    return size if is_small and fits and not may_wrap else derived(wrapped, size)


def wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def divide_exactly(size: Size, divisor: Size) -> Size | None:
    """The quotient, if the division leaves no remainder on any call."""
    if len(_terms(divisor)) != 1 or equal(divisor, 0):
        return None
    ((below, scale),) = _terms(divisor).items()
    terms = {}
    for monomial, factor in _terms(size).items():
        powers = Counter(dict(monomial))
        powers.subtract(dict(below))
        if factor % scale or (factor and min(powers.values(), default=0) < 0):
            return None
        terms[frozenset((+powers).items())] = factor // scale
    return _polynomial(terms, hint(size) // hint(divisor))


def is_multiple(size: Size, divisor: int) -> bool:
    return divide_exactly(size, divisor) is not None


def typical(size: Size) -> int:
    """A guess that is the same on every call, for a choice that is compiled in. What varies counts as 64."""
    terms = _terms(size).items()
    return max(1, sum(factor * 64 ** sum(power for _, power in monomial) for monomial, factor in terms))


def never_negative(size: Size) -> bool:
    """Whether `size >= 0` follows from its form."""
    if isinstance(size, int):
        return size >= 0
    return all(f >= 0 and all(atom.is_natural for atom, _ in m) for m, f in size.terms.items())


def symbol(name: str) -> Size:
    """A size that is not known at all. SymPy takes a while to import, so no call comes here."""
    import sympy

    return sympy.Symbol(name, integer=True, positive=True)  # type: ignore[no-any-return]


def is_concrete(size: Any) -> bool:
    return isinstance(size, int | Varying)


def less(a: Size, b: Size) -> bool:
    """Whether `a < b` is known to hold."""
    gap: Any = a - b
    return _is_negative(gap) if is_concrete(gap) else bool(gap.is_negative)


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are known to be unequal."""
    if is_concrete(a) and is_concrete(b):
        return not equal(a, b)
    return a is not b and (less(a, b) or less(b, a))


def simplest(a: Size, b: Size) -> Size:
    """Of two equal sizes, the one that is fixed, if either is."""
    return b if isinstance(b, int) else a


def minimum(a: Size, b: Size) -> Size:
    if not (is_concrete(a) and is_concrete(b)):
        import sympy

        return sympy.Min(a, b)  # type: ignore[no-any-return]
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else derived(min, a, b)


def maximum(a: Size, b: Size) -> Size:
    if not (is_concrete(a) and is_concrete(b)):
        import sympy

        return sympy.Max(a, b)  # type: ignore[no-any-return]
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else derived(max, a, b)


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def concrete(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(int, shape))


# Rules that are worked out on each call, and so need no guard. A condition is 1 or 0.


def below(a: int, b: int) -> int:
    return int(a < b)


def is_below(a: Size, b: Size) -> Size:
    return derived(below, a, b)


def is_zero(natural: Size) -> Size:
    return is_below(natural, 1)


def select(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    return atomic(b + atomic(condition) * (atomic(a) if b == 0 else derived(signed, a - b)))


def divisor_up_to(count: int, most: int) -> int:
    return next(n for n in range(max(1, min(count, most)), 0, -1) if count % n == 0)


def largest_divisor(count: Size, most: Size) -> Size:
    return derived(divisor_up_to, count, most)


def gcd(a: Size, b: Size) -> Size:
    return a if a == b else derived(math.gcd, a, b)


def times_float(size: int, bits: int) -> int:
    factor: float = struct.unpack("d", struct.pack("q", bits))[0]
    return math.floor(size * factor)


def scaled(size: Size, factor: float) -> Size:
    """`size * factor` in float64, rounded down."""
    return derived(times_float, size, struct.unpack("q", struct.pack("d", factor))[0])
