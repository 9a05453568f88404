"""The small matrices of Winograd's convolution, and their products with a grid of expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, reduce
from itertools import pairwise
from typing import TypeAlias

from graphc.plan.expr import Expr, Literal, call, multiply_add

Matrix: TypeAlias = Sequence[Sequence[Fraction]]
Grid: TypeAlias = Sequence[Sequence[Expr]]

# By the side of an input tile; infinity is the last point. These round better than 1 and 2 would.
POINTS = {4: (0, 1, -1), 6: (0, Fraction(3, 4), Fraction(-3, 4), Fraction(3, 2), Fraction(-3, 2))}


@cache
def matrices(side: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """A, G and Bt, by the construction of Toom and Cook."""
    points = [Fraction(point) for point in POINTS[side]]

    def powers(count: int) -> list[list[Fraction]]:
        return [
            *([p**n for n in range(count)] for p in points),
            [Fraction(n == count - 1) for n in range(count)],
        ]

    def vanishing(roots: Sequence[Fraction]) -> list[Fraction]:
        polynomial = [Fraction(1)]
        for root in roots:
            polynomial = [a - root * b for a, b in pairwise([Fraction(0), *polynomial, Fraction(0)])]
        return polynomial + [Fraction(0)] * (side - len(polynomial))

    others = [[q for q in points if q != p] for p in points]
    scales = [*(math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)), 1]
    g = [[entry / scale for entry in row] for row, scale in zip(powers(taps), scales, strict=True)]
    return powers(side - taps + 1), g, [*map(vanishing, others), vanishing(points)]


def transposed(matrix: Matrix) -> Matrix:
    return list(zip(*matrix, strict=True))


def combined(weights: Sequence[Fraction], values: Sequence[Expr]) -> Expr:
    """The weighted sum, grouped so that the rows for p and -p share their terms."""

    def total(terms: Sequence[tuple[Fraction, Expr]]) -> tuple[int, Expr]:
        """With the sign of its first term taken out."""
        sign = 1 if terms[0][0] > 0 else -1
        by_size: dict[Fraction, list[tuple[Fraction, Expr]]] = {}
        for weight, value in terms:
            by_size.setdefault(abs(weight), []).append((weight * sign, value))
        result: Expr | None = None
        for (weight, value), *rest in by_size.values():
            value = reduce(lambda a, b: a + b[1] if b[0] == weight else a - b[1], rest, value)
            factor = Literal(value.dtype, float(weight))
            if result is None:
                result = value if abs(weight) == 1 else value * factor
            elif abs(weight) == 1:
                result = result + value if weight > 0 else result - value
            else:
                result = multiply_add(value, factor, result)
        assert result
        return sign, result

    terms = [
        (place, weight, value)
        for place, (weight, value) in enumerate(zip(weights, values, strict=True))
        if weight
    ]
    # Weights that come in pairs of one size already share. Otherwise the even and the odd places go apart.
    paired = len({abs(weight) for _, weight, _ in terms}) <= (len(terms) + 1) // 2 + (len(terms) > 4)
    count = 1 if paired else 2
    halves = [[(weight, value) for place, weight, value in terms if place % count == n] for n in range(count)]
    (sign, first), *second = map(total, filter(None, halves))
    for other_sign, other in second:
        if sign < 0 < other_sign:
            return other - first
        first = first + other if sign == other_sign else first - other
    return first if sign > 0 else call("neg", first)


def transform(matrix: Matrix, grid: Grid) -> Grid:
    """matrix @ grid @ matrix.T"""
    for _ in range(2):
        grid = [[combined(weights, line) for line in grid] for weights in matrix]
    return grid
