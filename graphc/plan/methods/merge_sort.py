"""Sorting by bisection, for any device. NaN counts as larger than any number."""

from __future__ import annotations

from functools import partial

from graphc.graph.sizes import Size, argument, product
from graphc.plan.expr import Buffer, Expr, Load, Store, as_index, bisect, call, integer, where
from graphc.plan.index import Index, Position, flatten
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.problems import SortProblem


def below(a: Expr, b: Expr) -> Expr:
    return call("or", call("lt", a, b), call("and", call("isnan", b), call("eq", a, a)))


def not_above(a: Expr, b: Expr) -> Expr:
    return call("invert", below(b, a))


def by_merging(problem: SortProblem) -> list[Kernel]:
    """A merge sort in which every element finds its own place, so each round is a plain parallel map.

    The length of the sorted runs is an argument: all rounds are one compiled kernel.
    """
    x, axis, length = problem.operand, problem.axis, problem.operand.shape[problem.axis]
    order = [*(own for own in x.order if own != axis), axis]

    def pair() -> tuple[Buffer, Buffer]:
        return Buffer(x.variable.dtype, product(x.shape)), Buffer("int64", product(x.shape))

    def address(at: Position, place: Index) -> Index:
        return flatten((*at[:axis], place, *at[axis + 1 :]), x.shape, order)

    def load(buffer: Buffer, at: Position, place: Index) -> Expr:
        return Load(buffer.dtype, buffer, address(at, place))

    def begin(target: tuple[Buffer, Buffer], at: Position) -> list[Store]:
        here = address(at, at[axis])
        return [Store(target[0], here, x.at(at)), Store(target[1], here, integer(at[axis]))]

    def merge(
        source: tuple[Buffer, Buffer], target: tuple[Buffer, Buffer], run: Size, at: Position
    ) -> list[Store]:
        own, width, end = integer(at[axis]), integer(run), integer(length)
        number = integer(divmod(at[axis], run)[0])
        second = call("eq", call("and", number, integer(1)), integer(1))
        partner = call("xor", number, integer(1)) * width
        start, stop = call("minimum", partner, end), call("minimum", partner + width, end)
        key = load(source[0], at, at[axis])

        def goes_first(place: Index) -> Expr:
            other = load(source[0], at, place)
            return where(second, not_above(other, key), below(other, key))

        passed = bisect(length, as_index(start), as_index(stop), goes_first) - start
        place = as_index(own - where(second, width) + passed, length)
        return [
            Store(new, address(at, place), load(old, at, at[axis]))
            for old, new in zip(source, target, strict=True)
        ]

    runs = pair()
    kernels: list[Kernel] = [map_kernel(x.shape, order, partial(begin, runs))]
    run = 1
    while run == 1 or run < length:
        source, runs = runs, pair()
        kernels.append(map_kernel(x.shape, order, partial(merge, source, runs, argument("run", run))))
        run *= 2
    return [
        *kernels,
        map_kernel(problem.shape, order, lambda at: problem.epilogue.stores(at, load(runs[1], at, at[axis]))),
    ]
