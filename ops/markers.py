"""Ops that pass their input through and change only its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.graph.op import Gradients
from graphc.graph.variable import Apply, Variable
from graphc.ops.constants import like
from graphc.ops.elemwise import Identity
from graphc.ops.scalar import clip


class ZeroGrad(Identity):
    def grad(self, node: Apply, g: Variable) -> Gradients:
        return []


class DisconnectedGrad(Identity):
    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return ()


class _Steering(Identity):
    def plain_grad(self, node: Apply, *output_grads: Variable | None) -> Gradients:
        return output_grads


class GradClip(_Steering):
    low: float
    high: float

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [clip(g, like(self.low, g), like(self.high, g))]


class GradScale(_Steering):
    factor: float

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g * like(self.factor, g)]
