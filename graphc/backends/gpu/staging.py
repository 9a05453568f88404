"""Operands as a method needs them: in one order of axes, padded, perhaps as halves.

Most feature maps already are. The rest, and all filters, get a copy, which the three passes of a layer share.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from graphc.backends.gpu.rearranging import rearranging
from graphc.backends.gpu.vectors import bare_load, is_wide, operand_dtype, vector_width
from graphc.graph.sizes import Shape, Size, ceil_div, is_multiple, product
from graphc.plan.expr import Buffer, Call, Expr, Load, Store, both, cast, in_range, walk, where
from graphc.plan.index import Index, Position, flatten, probed
from graphc.plan.kernels import Kernel, Prepared
from graphc.plan.methods.direct import mirrored
from graphc.plan.operands import Operand, is_dense
from graphc.plan.problems import Copies, Copy


def _through(x: Operand, shape: Shape, read: Callable[[Position, Expr | None], Expr]) -> Operand:
    return replace(x, shape=shape, reader=lambda variable, at, when: read(at, when), guard=None)


def whole_vectors(size: Size, width: int) -> Size:
    return size if is_multiple(size, width) else ceil_div(size, width) * width


def padded(x: Operand, axis: int, each: Size, groups: int = 1) -> Operand:
    """`x` with each group along `axis` extended with zeros to the length `each`."""
    return _resized(x, axis, each, groups, longer=True)


def trimmed(x: Operand, axis: int, each: Size, groups: int = 1) -> Operand:
    return _resized(x, axis, each, groups, longer=False)


def _resized(x: Operand, axis: int, each: Size, groups: int, longer: bool) -> Operand:
    if (own := x.shape[axis] // groups) == each:
        return x

    def read(at: Position, when: Expr | None) -> Expr:
        group, within = divmod(at[axis], each) if groups > 1 else (Index(), at[axis])
        inside = in_range(within, own, low=False) if longer else None
        return where(inside, x.at((*at[:axis], group * own + within, *at[axis + 1 :]), both(when, inside)))

    return _through(x, (*x.shape[:axis], each * groups, *x.shape[axis + 1 :]), read)


def _mirrored(x: Operand) -> Operand:
    return _through(x, x.shape, lambda at, when: x.at(mirror(at, x.shape), when))


def mirror(at: Position, shape: Shape) -> Position:
    return (*at[:2], *mirrored(shape[2:], at[2:]))


def matrix_order(x: Operand) -> list[int]:
    """That of its lines in memory, or else row-major before any transposition."""
    *lead, rows, columns = range(len(x.shape))
    inner = x.memory_order(x.untransposed()[1])[-1:]
    return [*lead, columns, rows] if inner == [rows] else [*lead, rows, columns]


@dataclass(frozen=True)
class _Form:
    """Of a copy: the last `line` axes in `order` are dense, and such lines lie `pitch` elements apart."""

    shape: Shape
    order: tuple[int, ...]
    dtype: str
    line: int
    pitch: Size
    rounded: bool = False  # to TF32

    @property
    def count(self) -> Size:
        return product(self.shape[axis] for axis in self.order[: -self.line]) * self.pitch

    def address(self, at: Position) -> Index:
        def among(axes: Sequence[int]) -> Index:
            return flatten([at[axis] for axis in axes], tuple(self.shape[axis] for axis in axes))

        if self.count == product(self.shape):
            return among(self.order)
        return among(self.order[: -self.line]) * self.pitch + among(self.order[-self.line :])


class Stager:
    """Stages one product's operands. `made` holds the copies that earlier products left."""

    def __init__(self, made: Copies) -> None:
        self._made = made
        self._new: Copies = {}
        self._kernels: list[Kernel] = []

    def commit(self) -> list[Kernel]:
        """The kernels that make the new copies, which later products may then count on."""
        self._made.update(self._new)
        return self._kernels

    def in_vectors(
        self,
        x: Operand,
        order: Sequence[int],
        precision: str,
        groups: int = 1,
        line: int = 1,
        rounded: bool = False,
    ) -> Operand:
        """`x`, with each group of its innermost axis padded to whole vectors.

        The last `line` axes are read together, so in a copy they start on a sector of 32 bytes.
        With `rounded`, it is always a copy, of values in TF32.
        """
        inner, width, dtype, own = order[-1], vector_width(precision), operand_dtype(precision), x.shape
        x = padded(x, inner, each := whole_vectors(x.shape[inner] // groups, width), groups)
        axes, at = probed(x.shape)
        load = bare_load(x.at(at))
        if load and load.dtype == dtype and is_wide(load, axes[inner], width) and not rounded:
            return x
        pitch = whole_vectors(product(x.shape[axis] for axis in order[-line:]), 2 * width)
        form = _Form(x.shape, tuple(order), dtype, line, pitch, rounded)

        def place(at: Position) -> Position:
            group, within = divmod(at[inner], own[inner] // groups) if groups > 1 else (Index(), at[inner])
            return (*at[:inner], group * each + within, *at[inner + 1 :])

        buffer = self._copy(x, form, place, groups)
        return _through(
            x, x.shape, lambda at, when: cast(Load(dtype, buffer, form.address(at), when), "float32")
        )

    def dense(self, x: Operand, order: Sequence[int], dtype: str = "float32", flip: bool = False) -> Buffer:
        x = _mirrored(x) if flip else x
        _, at = probed(x.shape)
        if (load := bare_load(x.at(at))) and load.dtype == dtype and is_dense(load, at, x.shape, order):
            return load.buffer
        form = _Form(x.shape, tuple(order), dtype, 1, x.shape[order[-1]])
        return self._copy(x, form, lambda at: mirror(at, x.shape) if flip else at, flip=flip)

    def _copy(
        self,
        x: Operand,
        form: _Form,
        place: Callable[[Position], Position],
        groups: int = 1,
        flip: bool = False,
    ) -> Buffer:
        """`place` says where in `x`, which may be padded or flipped, an element of its variable lies."""
        sources = frozenset(
            item.buffer for item in walk([x.at(probed(x.shape)[1])]) if isinstance(item, Load)
        )
        root, axes = x.untransposed()
        layout = tuple((axes.index(axis), form.shape[axis]) for axis in form.order)
        key = (root, sources, layout, form.dtype, form.line, form.pitch, form.rounded, groups, flip)
        if copy := self._made.get(key) or self._new.get(key):
            return copy.buffer
        buffer = Buffer(form.dtype, form.count)

        def write(at: Position, value: Expr) -> list[Store]:
            value = cast(value, form.dtype)
            return [
                Store(
                    buffer,
                    form.address(at),
                    Call(form.dtype, "round_tf32", [value]) if form.rounded else value,
                )
            ]

        def write_element(at: Position, value: Expr) -> list[Store]:
            return write(place(tuple(at[axes.index(axis)] for axis in range(len(axes)))), value)

        is_leaf = not root.owner and isinstance(form.count, int)
        self._new[key] = Copy(buffer, root if is_leaf else None, write_element)
        self._kernels.append(Prepared(rearranging(x.shape, x.at, write)))
        return buffer
