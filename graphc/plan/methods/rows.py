"""Building a kernel that folds along each row several times, as a softmax does."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.plan.expr import Expr, Span, Store, call, cast, exp_negative, flat_axis, fold
from graphc.plan.index import Axis, Position
from graphc.plan.kernels import Kernel, Rows, Sweep
from graphc.plan.loops import Parallelism, Probe
from graphc.plan.methods.folds import row_kernels
from graphc.plan.operands import Operand


class RowLoop:
    """The loops of a `Rows` kernel that runs along some axes of `x`, for ops that need several folds."""

    def __init__(self, x: Operand, axes: Sequence[int], device: Parallelism) -> None:
        order = Probe(x.shape, lambda at: [x.at(at)], fixed=True).order(x.order)
        rows = {axis: Axis("row", x.shape[axis]) for axis in x.order if axis not in axes}
        self.column, column_at = flat_axis("column", [x.shape[axis] for axis in axes])
        along = {axis: row.index for axis, row in rows.items()} | dict(zip(axes, column_at, strict=True))
        self.span, self.axes = Span((), self.column), list(rows.values())
        self.at: Position = tuple(along[axis] for axis in range(len(x.shape)))
        self.row_at: Position = tuple(along[axis] for axis in sorted(rows))
        self._across, self._device = rows.get(order[-1]) if order else None, device

    def kernels(self, stores: Sequence[Store], element_stores: Sequence[Store] = ()) -> list[Kernel]:
        sweeps = [Sweep(self.span, element_stores)] if element_stores else []
        return row_kernels(Rows(self.axes, self.column.extent, stores, sweeps), self._across, self._device)

    def fold(self, combine: str, body: Expr) -> Expr:
        return fold(combine, body, self.span, self.axes)

    def total(self, body: Expr) -> Expr:
        return cast(self.fold("add", cast(body, "float64")), body.dtype)


class SoftmaxRow(RowLoop):
    def __init__(self, x: Operand, axis: int, device: Parallelism) -> None:
        super().__init__(x, [axis], device)
        self.logit = x.at(self.at)
        self.top = self.fold("maximum", self.logit)
        scaled = exp_negative(self.logit - self.top)
        self.sum = self.total(scaled)
        self.probability = scaled / self.sum

    def log_probability(self, logit: Expr) -> Expr:
        return logit - self.top - call("log", self.sum)
