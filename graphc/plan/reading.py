"""The two ends of a step: the prologue that reads elements, and the epilogue that stores them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from graphc.graph.sizes import equal, product
from graphc.graph.variable import Apply, Constant, Variable
from graphc.plan.expr import Expr, Literal, Load, Store, cast, integer
from graphc.plan.groups import Group, Place
from graphc.plan.index import Position
from graphc.plan.lowering import PointwiseLowering, lowering_of
from graphc.plan.mixed import selects
from graphc.plan.operands import Operand

if TYPE_CHECKING:
    from graphc.plan.steps import StepBuilder

Source: TypeAlias = Callable[[Variable, Position], Expr | None]  # of what a joint's kernel has at hand


class Reader:
    """An element of any variable: from memory if the group reads it, and else from the inlined ops."""

    def __init__(self, builder: StepBuilder, group: Group, source: Source | None = None) -> None:
        self.builder, self.group, self._source = builder, group, source
        # Fusion made sure that these are read at the loop's position.
        self.computed: dict[Variable, Expr] = {}
        self._seen: dict[tuple[Variable, Position, Expr | None], Expr] = {}

    def read(self, variable: Variable, position: Position, guard: Expr | None) -> Expr:
        if variable in self.computed:
            return self.computed[variable]
        key = (variable, position, guard)
        if key not in self._seen:
            self._seen[key] = (self._source and self._source(variable, position)) or self._read(*key)
        return self._seen[key]

    def _read(self, variable: Variable, position: Position, guard: Expr | None) -> Expr:
        shapes, dtype = self.builder.shapes, variable.dtype
        if isinstance(variable, Constant) and variable.data.size == 1:
            return Literal(dtype, variable.data.item())
        if variable in shapes.sizes:
            return cast(integer(shapes.sizes[variable]), dtype)
        if equal(product(shapes.of[variable]), 0):
            return Literal(dtype, 0)
        if variable.owner and variable not in self.group.reads:
            return self.pointwise(variable.owner, position, guard)
        buffer, address = self.builder.place(variable, position)
        return cast(Load(buffer.dtype, buffer, address, guard if position else None), dtype)

    def pointwise(self, node: Apply, position: Position, guard: Expr | None) -> Expr:
        element, shape = lowering_of(node.op).element, self.builder.shapes.of[node.out]
        assert element
        return self._as_stored(node.out, element(node.op, position, shape, *self.operands(node, guard)))

    def _as_stored(self, x: Variable, value: Expr) -> Expr:
        """Its own step sees it rounded as later ones will. A choice must still equal what it chose from."""
        value = cast(value, x.dtype)
        if x in self.builder.schedule.halves and x.owner and not selects(x.owner):
            return cast(cast(value, self.builder.schedule.stored_dtype(x)), x.dtype)
        return value

    def operands(self, node: Apply, guard: Expr | None = None) -> list[Operand]:
        shapes, layout = self.builder.shapes, self.builder.layout
        return [
            Operand(x, shapes.of[x], layout.preferred(x), shapes.sizes.get(x), self.read, guard)
            for x in node.inputs
        ]

    def stores(self, part: Group, root: Variable, at: Position, value: Expr | None = None) -> list[Store]:
        """From `root`'s element at a position, all the part's elements there. Use a new reader for each."""
        positions = {root: at}
        if value:
            self.computed[root] = self._as_stored(root, value)
        elif part.head not in part.members:  # a template op that also has an expression
            self.computed[root] = self.pointwise(part.head, at, None)
        for node, place in part.members.items():
            if place.root is root:
                positions[node.out] = position = self.follow(place, at)
                self.computed[node.out] = self.pointwise(node, position, None)
        stores: list[Store] = []
        copies: list[Store] = []  # last, since loops follow the first store's order
        for x in filter(self.group.writes.__contains__, positions):
            buffer, address = self.builder.place(x, positions[x])
            stores.append(Store(buffer, address, cast(self.computed[x], buffer.dtype)))
            for copy in self.builder.carried.get(x, ()):
                copies += copy.write(positions[x], self.computed[x])
        return stores + copies

    def follow(self, place: Place, position: Position) -> Position:
        shapes = self.builder.shapes.of
        for view in place.views:
            lowering = lowering_of(view.op)
            assert isinstance(lowering, PointwiseLowering) and lowering.forward
            position = lowering.forward(view.op, position, shapes[view.inputs[0]], shapes[view.out])
        return position
