"""A step of a recurrence as one launch. Its kernels are brief, so their launches would take most of the time.

A small product is cut by rows and by 32 columns, which gives many more blocks than tiles would. The maps
around it join it, if each row of theirs needs only the same row of what the others store.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd
from typing import NamedTuple

from graphc.backends.codegen import Generator
from graphc.backends.gpu.rearranging import TransposeKernel
from graphc.backends.gpu.staging import Stager
from graphc.backends.script import Launch
from graphc.graph.sizes import Size, ceil_div, divide_exactly, equal
from graphc.graph.types import FLOATS
from graphc.plan.expr import Buffer, Expr, Load, Named, Store, parts, walk
from graphc.plan.index import Axis, flatten, unflatten
from graphc.plan.kernels import Kernel, Map, Native, Prepared
from graphc.plan.problems import GemmProblem, ProductProblem
from graphc.plan.substitution import substituted
from graphc.plan.target import Target

_DEPTH = 16  # threads down each column of the product, at most
_MOST_GROUPS = 8  # of columns, whose sums then fit 32 KB of shared memory in float64 too
# In multiply-adds. Each row reads all the weights from the cache, so more work is better done in tiles.
_MOST_WORK = 2**23
_MOST_BLOCKS = 2**11  # which fill a card several times over, as tiles then do
_LONGEST = 2**12  # a longer depth is better split between blocks
_MOST_REPEATED = 2**12  # elements of a row that each of its blocks may compute again
_MOST_BUFFERS = 256


class Phase(NamedTuple):
    column: Axis
    stores: Sequence[Store]


class RowProduct(NamedTuple):
    column: Axis
    depth: Axis
    left: Expr
    right: Expr
    total: Named
    stores: Sequence[Store]


@dataclass(frozen=True)
class Phases(Native):
    """See phases.cu.j2."""

    row: Axis
    product: RowProduct
    width: Size
    depth: int  # threads down each column
    before: Sequence[Phase] = ()
    after: Sequence[Phase] = ()

    @property
    def groups(self) -> int:
        return int(self.product.column.extent) // self.width if isinstance(self.width, int) else 1

    @property
    def axes(self) -> Sequence[Axis]:
        return [self.row]

    def accesses(self) -> list[Load | Store]:
        phases = (store for phase in (*self.before, *self.after) for store in phase.stores)
        return _accesses([self.product.left, self.product.right, *self.product.stores, *phases])

    def launches(self, generator: Generator) -> Iterator[Launch]:
        blocks = self.row.extent * ceil_div(self.width, 32)
        launch = generator.emit("phases", self, blocks, (32, self.depth), rereads=True, DEPTH=self.depth)
        yield replace(launch, method="a block for each row and 32 columns")


def by_rows(problem: ProductProblem, target: Target) -> list[Kernel] | None:
    if (
        not (isinstance(problem, GemmProblem) and problem.in_loop and len(problem.shape) == 2)
        or problem.sequel
    ):
        return None
    rows, (length, width) = problem.shape[0], problem.right.shape
    if problem.dtype not in FLOATS or equal(length, 0) or equal(width, 0):
        return None
    if rows * length * width > _MOST_WORK or rows * ceil_div(width, 32) > _MOST_BLOCKS or length > _LONGEST:
        return None
    stager, row, column, depth = (
        Stager(problem.copies),
        Axis("row", rows),
        Axis("column", width),
        Axis("depth", length),
    )
    right = Load(
        problem.dtype,
        stager.dense(problem.right, (0, 1), problem.dtype),
        flatten((depth.index, column.index), (length, width)),
    )
    left, total = problem.left.at((row.index, depth.index)), Named(problem.dtype)
    stores = problem.epilogue.stores((row.index, column.index), total)
    threads = min(_DEPTH, target.block_threads // 32, target.shared_bytes // (_MOST_GROUPS * 32 * 8))
    product = RowProduct(column, depth, left, right, total, stores)
    return [*stager.commit(), Phases(row, product, width, threads)]


def joined(kernels: Sequence[Kernel], may_repeat: bool) -> list[Kernel]:
    """With `may_repeat`, several blocks may store the same value in one place, and read it back."""
    done: list[Kernel] = []
    for k in kernels:
        if isinstance(k, Phases):
            is_alone = isinstance(k.width, int) and k.width <= 32
            k = _with_earlier_maps(k, done) if may_repeat or is_alone else k
        elif (
            isinstance(k, Map)
            and done
            and isinstance(done[-1], Phases)
            and (both := _with_after(done[-1], k))
        ):
            done.pop()
            k = both
        done.append(k)
    return done


def _with_earlier_maps(k: Phases, done: list[Kernel]) -> Phases:
    """Takes them out of `done`. The copy of the weights may stand between, and stays in front."""
    copy = done[-1].kernel if done and isinstance(done[-1], Prepared) else None
    if not isinstance(copy, Map | TransposeKernel | None):
        return k
    place, items = len(done) - bool(copy), [*copy.stores] if copy else list[Expr | Store]()
    passed = {
        x.buffer for x in _accesses([*items, copy.value] if isinstance(copy, TransposeKernel) else items)
    }
    while place and isinstance(earlier := done[place - 1], Map) and (more := _with_before(k, earlier)):
        if not passed.isdisjoint(store.buffer for store in earlier.stores):
            break
        k, place = more, place - 1
        del done[place]
    return k


def _accesses(items: Sequence[Expr | Store]) -> list[Load | Store]:
    return [x for x in walk(items) if isinstance(x, Load | Store)]


def _as_phase(k: Map, row: Axis) -> Phase | None:
    width = None if equal(row.extent, 0) else divide_exactly(k.span.size, row.extent)
    if not isinstance(width, int) or width < 2 or any(store.when or store.adds for store in k.stores):
        return None
    column = Axis("column", width)
    position = unflatten(row.index * width + column.index, [axis.extent for axis in k.span.axes])
    return Phase(column, substituted(k.stores, dict(zip(k.span.axes, position, strict=True)), {}))


def _in_own_row(access: Load | Store, row: Axis) -> bool:
    """No access leaves its buffer. So one that is alike in all rows, a row apart, keeps to its own."""
    rest = access.address - row.index * (pitch := access.address.terms.get(row, 0))
    is_alike = row not in rest.axes and not (
        isinstance(access, Load) and any(row in x.axes for x in parts(access))
    )
    return is_alike and (row.extent == 1 or pitch * row.extent == access.buffer.count)


def _handed_on(earlier: Sequence[Load | Store], later: Sequence[Load | Store]) -> set[Buffer] | None:
    """What the earlier store and the later load. None if either overwrites something."""
    stored, stored_later = ({x.buffer for x in own if isinstance(x, Store)} for own in (earlier, later))
    read = {x.buffer for x in earlier if isinstance(x, Load)}
    is_crowded = len({x.buffer for x in (*earlier, *later)}) > _MOST_BUFFERS
    if is_crowded or not stored_later.isdisjoint(stored | read):
        return None
    return stored & {x.buffer for x in later}


def _with_before(k: Phases, earlier: Map) -> Phases | None:
    phase = _as_phase(earlier, k.row)
    if not phase or int(phase.column.extent) > _MOST_REPEATED:
        return None
    own, later = _accesses(phase.stores), k.accesses()
    if any(isinstance(x, Load) and x.buffer is store.buffer for x in own for store in phase.stores):
        return None  # another block may have made that change already
    handed = _handed_on(own, later)
    if handed is None or not all(_in_own_row(x, k.row) for x in (*own, *later) if x.buffer in handed):
        return None
    return replace(k, before=[phase, *k.before])


def _with_after(k: Phases, later: Map) -> Phases | None:
    if not isinstance(k.width, int) or not (phase := _as_phase(later, k.row)):
        return None
    earlier, own = k.accesses(), _accesses(phase.stores)
    handed = _handed_on(earlier, own)
    if handed is None or not all(_in_own_row(x, k.row) for x in (*earlier, *own) if x.buffer in handed):
        return None
    sliced = [Phase(k.product.column, k.product.stores), *k.after, phase]
    columns: list[Size] = [each.column.extent for each in sliced]
    by_slice = handed & {store.buffer for each in sliced for store in each.stores}
    for each in sliced:
        for x in (x for x in _accesses(each.stores) if x.buffer in by_slice):
            start = x.address - k.row.index * x.address.terms.get(k.row, 0) - each.column.index
            if start.terms or not isinstance(start.offset, int):
                return None
            columns.append(start.offset)
    width = reduce(gcd, map(int, columns), k.width)
    fits = all(int(each.column.extent) <= min(_MOST_GROUPS, k.depth) * width for each in sliced)
    return replace(k, width=width, after=[*k.after, phase]) if fits else None
