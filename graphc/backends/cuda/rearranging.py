"""A copy between any two layouts, with coalesced loads and stores."""

from __future__ import annotations

from graphc.backends.cuda.kernels import TransposeKernel
from graphc.graph.sizes import Shape
from graphc.plan.expr import Named, Read, Store, Write, flat_axis
from graphc.plan.index import Index
from graphc.plan.kernels import Kernel
from graphc.plan.loops import Probe, map_kernel, refined


def rearranging(shape: Shape, read: Read, write: Write) -> Kernel:
    fine, whole = refined(shape, lambda at: write(at, read(at)))
    return _between(fine, lambda at: read(whole(at)), lambda at, value: write(whole(at), value))


def _between(shape: Shape, read: Read, write: Write) -> Kernel:
    probe, axes = Probe(shape, lambda at: write(at, read(at))), range(len(shape))
    target = probe.order(axes, Store)
    source = Probe(shape, lambda at: [read(at)]).order(target)
    if source[-1:] == target[-1:]:
        return map_kernel(shape, target, lambda at: write(at, read(at)))
    along_stores = target[target.index(source[-1]) + 1 :]
    along_loads = source[max(map(source.index, along_stores)) + 1 :]
    rest = [axis for axis in target if axis not in along_stores + along_loads]
    loops = []
    where: dict[int, Index] = {}
    for name, group in (("batch", rest), ("read", along_loads), ("written", along_stores)):
        loop, position = flat_axis(name, [shape[axis] for axis in group])
        loops.append(loop)
        where.update(zip(group, position, strict=True))
    value = read(at := probe.position(where))
    held = Named(value.dtype)
    return TransposeKernel(loops[0], loops[1], loops[2], value, held, write(at, held))
