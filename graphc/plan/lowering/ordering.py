"""Sorting and searching, both by bisection."""

from __future__ import annotations

from functools import partial

from graphc.graph.sizes import Size, argument, product
from graphc.ops.ordering import Argsort, SearchSorted
from graphc.plan.expr import Buffer, Expr, Load, Store, as_index, bisect, call, integer, where
from graphc.plan.index import Index, Position, flatten
from graphc.plan.kernels import Kernel
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.registry import Access, Site, pointwise_op, template_op
from graphc.plan.operands import Operand


def _below(a: Expr, b: Expr) -> Expr:
    return call("or", call("lt", a, b), call("and", call("isnan", b), call("eq", a, a)))


def _not_above(a: Expr, b: Expr) -> Expr:
    return call("invert", _below(b, a))


@pointwise_op(
    SearchSorted, lambda node, position: Access.SAME if position else Access.REPEATED, lambda node: False
)
def search_sorted(op: SearchSorted, at: Position, shape: object, x: Operand, values: Operand) -> Expr:
    (length,), value = x.shape, values.at(at)
    before = _below if op.side == "left" else _not_above
    return bisect(length, Index(), Index(offset=length), lambda i: before(x.at([i]), value))


@template_op(Argsort, Access.ONCE)
def argsort(op: Argsort, site: Site) -> list[Kernel]:
    """A merge sort in which every element finds its own place, so each round is a plain parallel map.

    The length of the sorted runs is an argument: all rounds are one compiled kernel.
    """
    (x,), length = site.inputs, site.shape[op.axis]
    order = [*(axis for axis in site.order if axis != op.axis), op.axis]

    def pair() -> tuple[Buffer, Buffer]:
        return Buffer(x.variable.dtype, product(site.shape)), Buffer("int64", product(site.shape))

    def address(at: Position, place: Index) -> Index:
        return flatten((*at[: op.axis], place, *at[op.axis + 1 :]), site.shape, order)

    def load(buffer: Buffer, at: Position, place: Index) -> Expr:
        return Load(buffer.dtype, buffer, address(at, place))

    def begin(target: tuple[Buffer, Buffer], at: Position) -> list[Store]:
        here = address(at, at[op.axis])
        return [Store(target[0], here, x.at(at)), Store(target[1], here, integer(at[op.axis]))]

    def merge(
        source: tuple[Buffer, Buffer], target: tuple[Buffer, Buffer], run: Size, at: Position
    ) -> list[Store]:
        own, width, end = integer(at[op.axis]), integer(run), integer(length)
        number = integer(divmod(at[op.axis], run)[0])
        second = call("eq", call("and", number, integer(1)), integer(1))
        partner = call("xor", number, integer(1)) * width
        start, stop = call("minimum", partner, end), call("minimum", partner + width, end)
        key = load(source[0], at, at[op.axis])

        def goes_first(place: Index) -> Expr:
            other = load(source[0], at, place)
            return where(second, _not_above(other, key), _below(other, key))

        passed = bisect(length, as_index(start), as_index(stop), goes_first) - start
        place = as_index(own - where(second, width) + passed, length)
        return [
            Store(new, address(at, place), load(old, at, at[op.axis]))
            for old, new in zip(source, target, strict=True)
        ]

    runs = pair()
    kernels: list[Kernel] = [map_kernel(site.shape, order, partial(begin, runs))]
    run = 1
    while run == 1 or run < length:
        source, runs = runs, pair()
        kernels.append(map_kernel(site.shape, order, partial(merge, source, runs, argument("run", run))))
        run *= 2
    return [
        *kernels,
        map_kernel(site.shape, order, lambda at: site.store(at, load(runs[1], at, at[op.axis]))),
    ]
