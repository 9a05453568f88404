"""A copy between any two layouts, with coalesced loads and stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphc.backends.codegen import Generator
from graphc.backends.script import Launch
from graphc.graph.sizes import Shape, Size, ceil_div
from graphc.graph.types import itemsize
from graphc.plan.expr import Expr, Named, Read, Store, Write, flat_axis
from graphc.plan.index import Axis, Index
from graphc.plan.kernels import Kernel, Native
from graphc.plan.loops import Probe, map_kernel, refined


@dataclass(frozen=True)
class TransposeKernel(Native):
    """`stores` of `held`, which is `value`. The loads run along `read`, and the stores along `written`."""

    batch: Axis
    read: Axis
    written: Axis
    value: Expr
    held: Named
    stores: Sequence[Store]

    @property
    def axes(self) -> Sequence[Axis]:
        return self.batch, self.read, self.written

    def launches(self, generator: Generator, threads: int) -> Iterator[Launch]:
        reads, writes = self.read.extent, self.written.extent
        sides = _side(reads, writes), _side(writes, reads)
        if (sides[0] | 1) * sides[1] * itemsize(self.held.dtype) > generator.target.shared_bytes:
            sides = min(sides[0], 32), min(sides[1], 32)
        blocks = ceil_div(reads, sides[0]) * ceil_div(writes, sides[1]) * self.batch.extent
        yield generator.emit("transpose", self, blocks, (threads, 1), sides=sides, THREADS=threads)


def _side(own: Size, other: Size) -> int:
    """A short axis is taken whole, so that the tile's lines follow each other in memory."""
    if isinstance(own, int) and own <= (128 if isinstance(other, int) and other <= 32 else 63):
        return own
    return 32 * max(1, 32 // other) if isinstance(other, int) else 32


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
