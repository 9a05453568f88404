"""The dynamic loss scale of "mixed_float16". It is part of the graph, so a step stays one call."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from graphc.compile.definition import Definition
from graphc.graph.shared import shared
from graphc.graph.traversal import toposort
from graphc.graph.trial import suspended
from graphc.graph.types import FLOATS
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.ops.reduce import Sum
from graphc.ops.scalar import add, clip, isinf, isnan, switch
from graphc.rewrite.scaling import with_scaled_gradients

# The start is low enough that the first steps are seldom lost.
_START, _LEAST, _MOST = 2.0**10, 2.0**-24, 2.0**24
_PATIENCE = 200  # steps with no overflow, after which it doubles


@suspended()
def with_loss_scale(definition: Definition) -> Definition:
    """If a gradient is not finite, the scale halves, and weights, optimiser states and counters stay."""
    scale, streak = (
        shared(np.float32(_START), "loss_scale", allow_downcast=True),
        shared(np.int32(0), "streak"),
    )
    results, gradients = with_scaled_gradients(definition.results, scale)
    if not gradients:
        return definition
    following = set(gradients)
    for node in toposort(results):
        if not following.isdisjoint(node.op.reads(node)):
            following.update(node.outputs)
            if node.op.on_host:  # an exchange between ranks, which must all decide alike
                gradients += [x for x in node.outputs if x.dtype in FLOATS]
    total = reduce(add, (Sum(tuple(range(g.ndim)), "float64")(g) for g in gradients))
    overflows = isnan(total) | isinf(total)

    def kept(old: Variable, new: Variable) -> Variable:
        has_default = getattr(old, "default_update", None) is not None
        if new in following or (not has_default and (not old.ndim or old.dtype not in FLOATS)):
            return switch(overflows, old, new)
        # An activation that overflowed would stay in a running statistic for good.
        return switch(isnan(new) | isinf(new), old, new) if old.dtype in FLOATS else new

    count = definition.output_count
    states = [*(spec.variable for spec in definition.inputs if spec.update is not None), *definition.updated]
    # A function that only returns its gradients cannot skip a step, so it takes no further risk.
    grows = (streak >= _PATIENCE - 1) & like(int(not following.isdisjoint(results[count:])), overflows)
    factor = switch(overflows, like(0.5, scale), switch(grows, like(2, scale), like(1, scale)))
    return replace(
        definition,
        results=[
            *results[:count],
            *map(kept, states, results[count:]),
            clip(scale * factor, like(_LEAST, scale), like(_MOST, scale)),
            switch(overflows | grows, like(0, streak), streak + like(1, streak)),
        ],
        updated=[*definition.updated, scale, streak],
        loss_scale=scale,
    )
