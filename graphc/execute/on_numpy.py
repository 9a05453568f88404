"""Running a segment on NumPy: as a device of its own, or for lack of a compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.execute import timing
from graphc.execute.out_of_memory import check_tensors
from graphc.execute.planner import Planner
from graphc.execute.values import on_host
from graphc.graph.evaluate import Run, run_node
from graphc.graph.shared import Storage
from graphc.graph.types import Array
from graphc.graph.variable import Apply
from graphc.plan.cost import work
from graphc.runtime import host_memory
from graphc.runtime.executable import Commit, Runner, Value, no_commit


def numpy_runner(planner: Planner, sizes: Sequence[int], returned: int, is_fallback: bool = False) -> Runner:
    setup, shapes = planner.setup, planner.analysis.infer(sizes)
    made = [x for node in planner.evaluator.nodes if not node.op.is_view for x in node.outputs]
    check_tensors(shapes, {*made, *planner.outputs}, "numpy", host_memory.total())

    def timed(node: Apply, inputs: Sequence[Array]) -> list[Array]:
        with timing.current.get().timing(node, work([node], (*node.op.reads(node), *node.outputs), shapes)):
            return run_node(node, inputs)

    evaluate = planner.guarded if setup.mode.nan_guard else planner.evaluator
    each: Run = timed if setup.timed else run_node

    def run(values: list[Value], commit: Commit = no_commit, into: Sequence[Any] = ()) -> list[Any]:
        if is_fallback:
            setup.fallback.taken = True
        found = evaluate(on_host(dict(zip(planner.leaves, values, strict=True))), shapes.of, each)
        if into:
            for result, target in zip(found, into, strict=True):
                target[...] = result
            return list(into)
        arrays = [np.array(x, order="C") for x in found]
        results = [*arrays[:returned], *map(Storage, arrays[returned:])]
        any(commit(results))
        return results

    return run
