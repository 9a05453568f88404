"""The order in which each tensor's axes lie in memory.

Convolution kernels run their vectors along channels, so feature maps are kept channels-last. That
spreads through every op that leaves the axes as they are. Inputs and outputs stay row-major: the kernel
at the edge converts as it loads or stores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from graphc.graph.traversal import postorder
from graphc.graph.variable import Apply, Variable
from graphc.ops.conv import Conv, ConvGradInput, ConvGradWeights
from graphc.ops.elemwise import Pointwise
from graphc.ops.indexing import SetSlice, Slice
from graphc.ops.pool import PoolOp
from graphc.ops.recomputation import Again
from graphc.ops.scan import Scan
from graphc.ops.shape import Join, Rebroadcast
from graphc.ops.templated import Templated

_KEEP_AXES = (Pointwise, PoolOp, Join, Slice, SetSlice, Rebroadcast, Again)


def channels_last(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


class Layout:
    def __init__(self, nodes: Sequence[Apply], outputs: Collection[Variable]) -> None:
        # A cursor steps through whole rows, and a user's kernel knows one order.
        rigid = (node for node in nodes if isinstance(node.op, Scan | Templated))
        self._row_major = {*outputs, *(variable for node in rigid for variable in node.outputs)}
        maps: list[Variable] = []
        neighbours: dict[Variable, list[Variable]] = defaultdict(list)
        for node in nodes:
            if isinstance(node.op, Conv | ConvGradInput):
                maps.append(node.out)
            if isinstance(node.op, ConvGradInput | ConvGradWeights):
                maps.append(node.inputs[1])
            for x in node.inputs if isinstance(node.op, _KEEP_AXES) else ():
                if x.owner and x.ndim == node.out.ndim and not all(x.broadcastable[2:]):
                    neighbours[x].append(node.out)
                    neighbours[node.out].append(x)
        self._feature_maps = set(postorder(maps, lambda variable: neighbours[variable]))

    def preferred(self, variable: Variable) -> tuple[int, ...]:
        """The order, outermost axis first, in which loops should visit `variable`."""
        return channels_last(variable.ndim) if variable in self._feature_maps else tuple(range(variable.ndim))

    def stored(self, variable: Variable) -> tuple[int, ...]:
        at_edge = not variable.owner or variable in self._row_major
        return tuple(range(variable.ndim)) if at_edge else self.preferred(variable)
