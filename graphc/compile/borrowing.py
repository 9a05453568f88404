"""Arguments that are already on a GPU. A row-major one of the right dtype is used where it lies."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from graphc.backends.devices import choose
from graphc.compile.direct import dense_order
from graphc.execute.region import Region
from graphc.execute.values import Values
from graphc.graph.sizes import concrete
from graphc.graph.trial import suspended
from graphc.graph.types import TensorType, itemsize
from graphc.graph.variable import Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import cast
from graphc.ops.indexing import Gather
from graphc.ops.shape import Arange, restore_axes
from graphc.plan.index import strides
from graphc.runtime.executable import Value
from graphc.runtime.foreign import Foreign, ForeignBuffer, span_of


def borrowed(array: Foreign, dtype: str) -> Value:
    """Any other is copied, on its GPU."""
    if 0 in array.shape:
        if not isinstance(array, ForeignBuffer):
            return np.empty(array.shape, dtype)
        array = replace(array, dtype=dtype)  # it still says which context the call is in
    device, width = choose(array.device_name()).device, itemsize(array.dtype)
    assert device
    if dense_order(array.shape, array.strides, width) == tuple(range(len(array.shape))):
        own = device.view(array, array.shape)
        if array.dtype == dtype:
            return own
        region = _converting(array.dtype, dtype, len(array.shape), device.name)
        return region.run({region.leaves[0]: own}, device)[0]

    steps = [step // width for step in array.strides] if array.strides else concrete(strides(array.shape))
    before, span = span_of(array.shape, steps)
    memory = device.view(array, (span,), before * width)
    region, leaves = _gathering(array.dtype, dtype, len(array.shape), device.name)
    numbers = (np.array(n, "int64") for n in (before, *array.shape, *steps))
    values: Values = dict(zip(leaves, [memory, *numbers], strict=True))
    return region.run(values, device)[0]


@cache
@suspended()
def _converting(source: str, target: str, ndim: int, gpu: str) -> Region:
    """Each GPU has plans of its own."""
    return Region([cast(TensorType(source, [False] * ndim)("argument"), target)])


@cache
@suspended()
def _gathering(source: str, target: str, ndim: int, gpu: str) -> tuple[Region, list[Variable]]:
    """From the memory, the first element's place, the sizes and the steps. Each GPU has plans of its own."""
    memory, scalar = TensorType(source, [False])("memory"), TensorType("int64", ())
    first, sizes, steps = scalar(), [scalar() for _ in range(ndim)], [scalar() for _ in range(ndim)]
    place = first
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        along = Arange("int64")(constant(0), size, constant(1)) * step
        place = place + restore_axes(along, [other for other in range(ndim) if other != axis])
    return Region([cast(Gather()(memory, place), target)]), [memory, first, *sizes, *steps]
