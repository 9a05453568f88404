"""CTC's kernels: each frame's normaliser, the sweeps over the lattice, and the gradient."""

from __future__ import annotations

from dataclasses import replace

from graphc.graph.sizes import atomic
from graphc.ops.ctc import CTC
from graphc.plan.expr import (
    Buffer,
    Expr,
    Load,
    Named,
    Store,
    as_index,
    call,
    exp_negative,
    integer,
    where,
)
from graphc.plan.index import Axis, Index, Position, flatten
from graphc.plan.kernels import Kernel, Lattice, LatticeGradient
from graphc.plan.loops import map_kernel
from graphc.plan.lowering.indexing import as_int64
from graphc.plan.lowering.registry import Access, Site, template_op
from graphc.plan.methods.rows import SoftmaxRow

_FEW_SYMBOLS = 256  # up to here, a posterior for each one costs less than a second pass


def _load(buffer: Buffer, address: Index, guard: Expr | None = None) -> Expr:
    return Load(buffer.dtype, buffer, address, guard)


@template_op(CTC, Access.REPEATED, costly=True, checks_data=True, stores_twice=True)
def ctc(op: CTC, site: Site) -> list[Kernel]:
    x, labels, lengths = site.inputs
    frames, batch, symbols = x.shape
    states = atomic(2 * labels.shape[1] + 1)

    # The maximum and the log of the sum are kept apart: added up, huge logits would swallow the second.
    top, log_sum = Buffer(site.dtype, frames * batch), Buffer(site.dtype, frames * batch)
    row = SoftmaxRow(x, 2, site.device)
    slot = flatten(row.row_at, (frames, batch))
    normalise = row.kernels([Store(top, slot, row.top), Store(log_sum, slot, call("log", row.sum))], [])

    def log_probability(at: Position) -> Expr:
        slot = flatten(at[:2], (frames, batch))
        return x.at(at) - _load(top, slot) - _load(log_sum, slot)

    example, frame = Axis("example", batch), Axis("frame", frames)
    place, symbol = Axis("place", labels.shape[1]), Axis("symbol", symbols)
    cost = Named("float64")
    backward = LatticeGradient(
        first_state=Buffer("int32", batch * symbols),
        next_state=Buffer("int32", batch * states),
        live_frames=Buffer("int32", batch),
        by_symbol=Buffer(site.dtype, batch * frames * symbols) if symbols <= _FEW_SYMBOLS else None,
    )
    assert site.failed
    lattice = Lattice(
        example,
        frame,
        place,
        symbol,
        op.blank,
        length=as_int64(lengths.at([example.index]), frames + 1),
        label=as_int64(labels.at([example.index, place.index]), symbols + 1),
        log_probability=log_probability((frame.index, example.index, symbol.index)),
        cost=cost,
        stores=site.store((example.index,), cost),
        failed=site.failed,
        states=Buffer("int32", batch * states),
        emitted=Buffer(site.dtype, batch * frames * states),
        alpha=Buffer("float64", batch * frames * states),
        recent=Buffer("float64", batch * 2 * states),
        gradient=backward if op.gradient else None,
    )

    def gradient(at: Position, posterior: Expr | None = None) -> list[Store]:
        probability = exp_negative(log_probability(at))
        slope = probability - posterior if posterior else probability
        return site.store(at, where(is_live(*at[:2]), slope), 1)

    def is_live(t: Index, b: Index) -> Expr:
        return call("lt", integer(t), _load(backward.live_frames, b))

    def in_label(at: Position) -> list[Store]:
        """The few symbols of each label are written again, which keeps the sweep over all of them plain."""
        t, b, state = at
        a = as_index(_load(lattice.states, flatten((b, state), (batch, states))), symbols)
        first = call("eq", _load(backward.first_state, flatten((b, a), (batch, symbols))), integer(state))
        wanted = call("and", first, is_live(t, b))
        posterior = _load(lattice.emitted, flatten((b, t, state), (batch, frames, states)), wanted)
        return [replace(store, when=wanted) for store in gradient((t, b, a), posterior)]

    def everywhere(at: Position) -> list[Store]:
        assert backward.by_symbol
        return gradient(at, _load(backward.by_symbol, flatten(at, x.shape, (1, 0, 2))))

    if not op.gradient:
        return [*normalise, lattice]
    if backward.by_symbol:
        return [*normalise, lattice, map_kernel(x.shape, (0, 1, 2), everywhere)]
    return [
        *normalise,
        lattice,
        map_kernel(x.shape, (0, 1, 2), gradient),
        map_kernel((frames, batch, states), (0, 1, 2), in_label),
    ]
