"""Arithmetic on the lengths of axes.

One shape rule serves three kinds of size: a plain int; a `Varying`, which kernels take as an argument;
and a SymPy expression, for display before any call.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias
from weakref import WeakValueDictionary


class _Atom:
    """A size that algebra does not look into. There is one object per definition and value."""

    def __init__(self, value: int) -> None:
        self.value = value


_atoms: WeakValueDictionary[Hashable, _Atom] = WeakValueDictionary()
_Monomial: TypeAlias = frozenset[tuple[_Atom, int]]  # atoms with their powers
_ONE: _Monomial = frozenset()


class Varying:
    """A size whose value is known for this call but is not compiled in: a polynomial over atoms.

    `==` is true only of sizes that are equal on every call. `<` and `int()` use this call's value,
    which is sound because each new shape is planned afresh; only the compiled code is reused.
    """

    __slots__ = ("_hash", "terms", "value")

    def __init__(self, terms: dict[_Monomial, int], value: int) -> None:
        self.terms = terms
        self.value = value
        self._hash = hash(frozenset(terms.items()))

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Varying):
            return NotImplemented
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms, self.value + int(other))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Varying):
            return NotImplemented
        terms: dict[_Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = _multiply(left, right)
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms, self.value * int(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        exact = divide_exactly(self, other)
        return derived(operator.floordiv, self, other) if exact is None else exact

    def __rfloordiv__(self, other: Size) -> Size:
        return derived(operator.floordiv, other, self)

    def __lt__(self, other: Size) -> bool:
        return self.value < int(other)

    def __gt__(self, other: Size) -> bool:
        return self.value > int(other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Varying) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __int__(self) -> int:
        return self.value

    def __repr__(self) -> str:
        return str(self.value)


Size: TypeAlias = int | Varying
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> dict[_Monomial, int]:
    return size.terms if isinstance(size, Varying) else {_ONE: size}


def _multiply(left: _Monomial, right: _Monomial) -> _Monomial:
    if not left or not right:
        return left or right
    return frozenset((Counter(dict(left)) + Counter(dict(right))).items())


def _polynomial(terms: dict[_Monomial, int], value: int) -> Size:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Varying(terms, value) if any(terms) else value


def varying(key: Hashable, value: int) -> Varying:
    """The size called `key`, which has `value` on this call."""
    return Varying({frozenset([(_atoms.setdefault((key, value), _Atom(value)), 1)]): 1}, value)


def derived(formula: Callable[..., int], *sizes: Size) -> Size:
    """`formula` of the sizes' values. It varies if any of them does."""
    value = formula(*map(int, sizes))
    return value if all(isinstance(size, int) for size in sizes) else varying((formula, sizes), value)


def settled(size: Size) -> Size:
    """A size that is 0 or 1 on this call is compiled in, so that `==` always finds such an axis."""
    return size.value if isinstance(size, Varying) and size.value in (0, 1) else size


def atomic(size: Size) -> Size:
    """`size` as a single product, so that strides built from it can be divided by it again."""
    return derived(int, size) if isinstance(size, Varying) and len(size.terms) > 1 else size


def bounded(size: Size) -> Size:
    """The value of an int64, in a form that a long chain of arithmetic does not make ever larger."""
    if not is_concrete(size):
        return size
    terms = _terms(size)
    is_small = len(terms) <= 8 and all(sum(power for _, power in monomial) <= 8 for monomial in terms)
    fits = all(abs(number) < 2**63 for number in (int(size), *terms.values()))
    return size if is_small and fits else derived(wrapped, size)


def wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def divide_exactly(size: Size, divisor: Size) -> Size | None:
    """The quotient, if the division leaves no remainder on any call."""
    if len(_terms(divisor)) != 1 or int(divisor) == 0:
        return None
    ((below, scale),) = _terms(divisor).items()
    terms = {}
    for monomial, factor in _terms(size).items():
        powers = Counter(dict(monomial))
        powers.subtract(dict(below))
        if factor % scale or (factor and min(powers.values(), default=0) < 0):
            return None
        terms[frozenset((+powers).items())] = factor // scale
    return _polynomial(terms, int(size) // int(divisor))


def is_multiple(size: Size, divisor: int) -> bool:
    return divide_exactly(size, divisor) is not None


def typical(size: Size) -> int:
    """A guess that is the same on every call, for a choice that is compiled in. What varies counts as 64."""
    terms = _terms(size).items()
    return max(1, sum(factor * 64 ** sum(power for _, power in monomial) for monomial, factor in terms))


def never_negative(size: Size) -> bool:
    """Whether `size >= 0` follows from its form, so that code which relies on it suits other calls too."""
    if isinstance(size, int):
        return size >= 0
    return all(f >= 0 and all(atom.value >= 0 for atom, _ in m) for m, f in size.terms.items())


def symbol(name: str) -> Size:
    """A size that is not known at all. SymPy takes a while to import, so no call comes here."""
    import sympy

    return sympy.Symbol(name, integer=True, positive=True)  # type: ignore[no-any-return]


def is_concrete(size: Any) -> bool:
    return isinstance(size, int | Varying)


def less(a: Size, b: Size) -> bool:
    """Whether `a < b` is known to hold."""
    gap: Any = a - b
    return int(gap) < 0 if is_concrete(gap) else bool(gap.is_negative)


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are known to be unequal."""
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
