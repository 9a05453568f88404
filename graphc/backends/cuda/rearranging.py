"""A copy between any two layouts, with coalesced loads and stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice

from graphc.backends.cuda.kernels import TransposeKernel
from graphc.graph.sizes import Shape, Size, divide_exactly
from graphc.plan.expr import Named, Read, Store, Write, flat_axis, walk
from graphc.plan.index import Axis, Division, Index, Position, flatten
from graphc.plan.kernels import Kernel
from graphc.plan.loops import Probe, map_kernel


def rearranging(shape: Shape, read: Read, write: Write) -> Kernel:
    fine, whole = _refined(shape, lambda at: write(at, read(at)))
    return _between(fine, lambda at: read(whole(at)), lambda at, value: write(whole(at), value))


def _refined(
    shape: Shape, stores: Callable[[Position], Sequence[Store]]
) -> tuple[Shape, Callable[[Position], Position]]:
    """Axes that a reshape merged are taken apart again: the finer shape, and the way back from it."""
    pieces: list[list[Size]] = [[size] for size in shape]

    def whole(at: Position) -> Position:
        rest = iter(at)
        return tuple(flatten(list(islice(rest, len(sizes))), tuple(sizes)) for sizes in pieces)

    while True:
        places = {Axis("piece", size): (sizes, i) for sizes in pieces for i, size in enumerate(sizes)}
        items = walk(stores(whole(tuple(axis.index for axis in places))))
        terms = (
            term
            for item in items
            for index in item.indices()
            for part in index.nested()
            for term in part.terms
        )
        splits = (
            (places[axis], outer, term.by)
            for term in terms
            if isinstance(term, Division) and term.by != 1
            for axis in places
            if term.of == axis.index and (outer := divide_exactly(axis.extent, term.by)) not in (None, 1)
        )
        if not (split := next(splits, None)):
            return tuple(axis.extent for axis in places), whole
        (sizes, i), outer, inner = split
        sizes[i : i + 1] = [outer or 0, inner]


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
