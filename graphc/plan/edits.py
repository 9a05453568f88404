"""Lowering an edit that works in place: its kernels touch only what changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graphc.graph.sizes import product
from graphc.graph.variable import Apply
from graphc.ops.indexing import Scatter, SetSlice
from graphc.plan.expr import Buffer, Expr, Literal, Load, Store, both, call, cast
from graphc.plan.index import Index, Position, flatten
from graphc.plan.inplace import Edit, sources
from graphc.plan.kernels import Kernel, LoopKernel, ScatterKernel
from graphc.plan.loops import map_kernel, once
from graphc.plan.lowering import Site
from graphc.plan.lowering.dense import dense_copy
from graphc.plan.lowering.indexing import scattering, sliced
from graphc.plan.operands import Operand
from graphc.plan.reading import Reader

_MOST_POINTERS = 256  # that one kernel takes


def edit_kernels(edit: Edit, site: Site, reader: Reader) -> list[Kernel]:
    """`site` is that of the last write. Values that come from the base are set aside before it changes."""
    copies: list[Kernel] = []
    kernels: list[Kernel] = []
    for node in edit.writes:
        x, y, *where = reader.operands(node)
        if edit.base in sources(reader.group, [y.variable]):
            y = _set_aside(y, copies)
        if isinstance(node.op, Scatter):
            kernels += scattering(node.op, replace(site, inputs=[x, y, *where]), in_place=True)
        else:
            kernels.append(map_kernel(y.shape, y.order, partial(_into_slice, node, site, y, where)))
    return copies + kernels


def _set_aside(y: Operand, copies: list[Kernel]) -> Operand:
    buffer = Buffer(y.variable.dtype, product(y.shape))
    copies.append(dense_copy(y, buffer, y.order))
    return replace(y, reader=lambda _, at, when: Load(buffer.dtype, buffer, flatten(at, y.shape), when))


def _into_slice(node: Apply, site: Site, y: Operand, bounds: Sequence[Operand], at: Position) -> list[Store]:
    assert isinstance(node.op, SetSlice)
    place = site.builder.place(site.node.out, sliced(node.op.key, at, y.shape, site.shape, bounds))
    return [Store(*place, Load(site.dtype, *place) + y.at(at) if node.op.add else y.at(at))]


def only_if(allowed: Expr, edited: Buffer, k: Any) -> Any:
    """One of an edit's kernels, for a device that goes on after a check has failed.

    Scratch is written regardless, since later kernels take addresses from it.
    """
    if isinstance(k, LoopKernel):
        return replace(k, body=[only_if(allowed, edited, inner) for inner in k.body])
    if isinstance(k, ScatterKernel):
        return replace(k, when=allowed)
    stores = [
        replace(store, when=both(store.when, allowed)) if store.buffer is edited else store
        for store in getattr(k, "stores", ())
    ]
    return replace(k, stores=stores) if stores else k


def all_clear(status: Sequence[Buffer], allowed: Buffer) -> list[Kernel]:
    """Sets `allowed` if no status word is set."""
    kernels: list[Kernel] = []
    clear: Expr = Literal("bool", True)
    for start in range(0, max(1, len(status)), _MOST_POINTERS):
        for word in status[start : start + _MOST_POINTERS]:
            clear = call("and", clear, call("eq", Load("int32", word, Index()), Literal("int32", 0)))
        kernels.append(once(Store(allowed, Index(), cast(clear, "int32"))))
        clear = cast(Load("int32", allowed, Index()), "bool")
    return kernels
