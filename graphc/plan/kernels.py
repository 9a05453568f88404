"""The kinds of kernel. Each back end has one template for each, and knows nothing of ops.

A kernel holds its inputs as expressions and its outputs as stores. Those are its prologue and epilogue:
whatever was fused in front of it or behind it is simply part of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from graphc.graph.sizes import Shape, Size, equal, product
from graphc.graph.types import itemsize
from graphc.ops.templated import LANGUAGES, Templated, Tensor
from graphc.plan.expr import (
    Buffer,
    Expr,
    Named,
    Span,
    Store,
    Tally,
    as_index,
    both,
    call,
    in_range,
    integer,
    where,
)
from graphc.plan.index import Axis, Index, Position


@dataclass(frozen=True)
class Map:
    """Independent stores at each point of a span."""

    span: Span
    stores: Sequence[Store]
    blocked: bool = False  # its loads do not run along the inner axis
    method: str = ""

    @property
    def axes(self) -> Sequence[Axis]:
        return self.span.axes


class Sweep(NamedTuple):
    """Stores at each point of a span along a row."""

    span: Span
    stores: Sequence[Store]


@dataclass(frozen=True)
class Rows:
    """For each row: folds along it, then `stores`, then the sweeps."""

    axes: Sequence[Axis]
    length: Size  # of the longest fold
    stores: Sequence[Store]
    sweeps: Sequence[Sweep] = ()


@dataclass(frozen=True)
class SplitK:
    """A long loop cut into pieces of `length`, which run in parallel and are combined in a fixed order."""

    axis: Axis
    length: Size

    def bounds(self, whole: Size) -> tuple[Index, Index]:
        """Where the current part starts and stops, in a loop of length `whole`."""
        start, stop = self.axis.index * self.length, Index(offset=whole)
        if self.axis.extent != 1:
            stop = as_index(call("minimum", integer(start + self.length), integer(stop)))
        return start, stop


class Total(NamedTuple):
    term: Expr
    named: Named


@dataclass(frozen=True)
class Columns:
    """Folds whose neighbouring results come from neighbouring addresses, like a sum over a batch."""

    kept: Span
    reduced: Span
    split_k: SplitK
    combine: str
    totals: Sequence[Total]
    stores: Sequence[Store]
    alongside: Sequence[Store] = ()  # at the point of each term

    @property
    def axes(self) -> Sequence[Axis]:
        return self.kept.axes

    def named(self, form: str) -> list[tuple[Named, str]]:
        """Each total, with a template's variable for it."""
        return [(total.named, form.format(number)) for number, total in enumerate(self.totals)]


@dataclass(frozen=True)
class Running:
    """Along each line, from `initial`: `total` becomes `update` at each step, and `stores` follow."""

    lines: Span
    along: Axis
    split_k: SplitK
    initial: Expr  # of line and part
    update: Expr  # of the total so far
    total: Named
    stores: Sequence[Store]

    @property
    def axes(self) -> Sequence[Axis]:
        return (*self.lines.axes, self.along)


@dataclass(frozen=True)
class Factor:
    """A tensor read at `position`, which may stray into `margins` of zeros around it."""

    read: Callable[[Position, Expr | None], Expr]
    shape: Shape
    order: Sequence[int]  # of the axes in memory, should a back end want a padded copy
    position: Position
    margins: Sequence[tuple[Size, Size]]

    @classmethod
    def of(cls, load: Expr) -> Factor:
        """One that is already a load, of the contraction's own axes."""
        return cls(lambda at, when: load, (), (), (), ())

    def inside(self, position: Position) -> list[Expr | None]:
        """Per axis, whether `position` is clear of the margins."""
        sides = zip(position, self.shape, self.margins, strict=True)
        return [in_range(index, size, low != 0, high != 0) for index, size, (low, high) in sides]

    def at(self, position: Position) -> Expr:
        inside = both(*self.inside(position))
        return where(inside, self.read(position, inside))


class Window(NamedTuple):
    """A run of neighbouring rows whose totals the stores see together, and the axis that counts such runs."""

    axis: Axis
    totals: Sequence[Named]

    def named(self, form: str) -> list[tuple[Named, str]]:
        """Each total, with a template's variable for it, from its place in the run."""
        return [(total, form.format(number)) for number, total in enumerate(self.totals)]


@dataclass(frozen=True)
class Contraction:
    """`total = sum over depth of left * right`: a matrix product, or a convolution as an implicit one."""

    batch: Axis
    row: Axis
    column: Axis
    depth: Axis
    split_k: SplitK
    left: Factor  # of batch, row and depth
    right: Expr  # of batch, depth and column
    total: Named
    stores: Sequence[Store]
    method: str = ""  # the algorithm that it is a part of, if not the plain one
    side_by_side: bool = False  # the products are thin, so vectors should run along the batch
    window: Window | None = None
    tallies: Sequence[Tally] = ()  # each into a sum for its column and its band of rows, which starts at zero
    paired: bool = False  # each element of an operand holds two bfloat16, whose products are both added

    @property
    def seen(self) -> Window:
        """What the stores are made from."""
        return self.window or Window(self.row, [self.total])

    @property
    def axes(self) -> Sequence[Axis]:
        return self.batch, self.row, self.column

    @property
    def jobs(self) -> Size:
        """How many independent products it is: one for each part of each in the batch."""
        return self.batch.extent * self.split_k.axis.extent


@dataclass(frozen=True)
class ScatterKernel:
    """For each `entry` in order, and each `column`: `buffer[address]` takes or adds `value`.

    Entries with one `target` go to one worker, so the result is repeatable and needs no atomics.
    """

    entry: Axis
    column: Axis
    target: Index
    buffer: Buffer
    address: Index
    value: Expr
    add: bool
    when: Expr | None = None  # the same for all

    @property
    def axes(self) -> Sequence[Axis]:
        return self.entry, self.column


@dataclass(frozen=True)
class Lattice:
    """CTC's forward and backward sweeps over each example's states: its labels, with blanks around them."""

    example: Axis
    frame: Axis
    place: Axis  # in the padded labels
    symbol: Axis
    blank: int
    length: Expr  # of example
    label: Expr  # of example and place
    log_probability: Expr  # of example, frame and symbol
    cost: Named
    stores: Sequence[Store]
    failed: Buffer
    # Scratch, with one block per example. S is 2 * places + 1.
    states: Buffer  # [S] each state's symbol
    emitted: Buffer  # [frames, S] on return, each symbol's posterior at its first state
    alpha: Buffer  # [frames, S]
    recent: Buffer  # [2, S] the last two frames, if the sweeps take turns
    gradient: LatticeGradient | None

    @property
    def axes(self) -> Sequence[Axis]:
        return [self.example]


@dataclass(frozen=True)
class LatticeGradient:
    first_state: Buffer  # [symbols] the first state with that symbol, or -1
    next_state: Buffer  # [S] the next state with the same symbol, or -1
    live_frames: Buffer  # [1] how many frames have a gradient
    by_symbol: Buffer | None  # [frames, symbols] if given, the posteriors go here


@dataclass(frozen=True)
class Cursor:
    """`view` is the part of `buffer` that a loop is at. Kernels see an ordinary buffer."""

    view: Buffer
    buffer: Buffer
    start: Size = 0  # in elements, as is the stride
    stride: Size = 0
    shift: Size = 0
    period: int = 0

    def in_bytes(self) -> tuple[Size, Size, Size, Size]:
        """(start, stride, shift, period): at step t, the view is `max(0, t + shift) % period` strides in."""
        width = itemsize(self.buffer.dtype)
        return self.start * width, self.stride * width, self.shift, self.period or 2**62


@dataclass(frozen=True)
class LoopKernel:
    """Runs `body` once for each step, but not once the bool in `stop` is set."""

    step: Axis
    cursors: Sequence[Cursor]
    body: Sequence[Kernel]
    stop: Buffer | None
    is_rare: bool = False  # it is mostly stopped before its first step

    @property
    def axes(self) -> Sequence[Axis]:
        return [self.step]

    @property
    def unchanging(self) -> set[Buffer]:
        """The views that hold the same at every step."""
        return {cursor.view for cursor in self.cursors if cursor.stride == 0}


@dataclass(frozen=True)
class Custom:
    """A user's template, run once for each item, on dense row-major tensors."""

    op: Templated
    item: Axis
    inputs: Sequence[tuple[Buffer, Shape]]
    outputs: Sequence[tuple[Buffer, Shape]]

    @property
    def axes(self) -> Sequence[Axis]:
        return [self.item]

    def method(self, dialect: str) -> str:
        return f"the {LANGUAGES[self.op.language_for(dialect)]} template of {self.op}"

    def body(
        self,
        dialect: str,
        pointer: Callable[[Buffer, bool], str],
        ctype: Callable[[str], str],
        size: Callable[[Size], str],
    ) -> str:
        """The template filled in, with the printer's names for buffers, dtypes and sizes."""

        def tensors(given: Sequence[tuple[Buffer, Shape]], write: bool) -> list[Tensor]:
            return [
                Tensor(pointer(b, write), ctype(b.dtype), [*map(size, shape)], size(product(shape)))
                for b, shape in given
            ]

        return self.op.render(
            self.op.language_for(dialect), tensors(self.inputs, False), tensors(self.outputs, True)
        )


@dataclass(frozen=True)
class Prepared:
    """A kernel that writes buffers of its own, and need not run again while what it reads stays the same."""

    kernel: Kernel

    @property
    def axes(self) -> Sequence[Axis]:
        return self.kernel.axes


class Native:
    """The base of the kinds that only one back end has."""

    @property
    def axes(self) -> Sequence[Axis]:
        return ()


Kernel: TypeAlias = (
    Map
    | Rows
    | Columns
    | Running
    | Contraction
    | ScatterKernel
    | Lattice
    | LoopKernel
    | Custom
    | Prepared
    | Native
)


def is_empty(kernel: Kernel) -> bool:
    if isinstance(kernel, LoopKernel):
        return kernel.step.extent == 0  # the runtime skips one that has no steps on this call only
    return any(equal(axis.extent, 0) for axis in kernel.axes)
