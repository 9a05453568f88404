"""CTC on a GPU: both sweeps of every example at once, and then the posteriors of all frames at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from graphc.backends.codegen import Generator
from graphc.backends.script import Launch
from graphc.graph.sizes import atomic, ceil_div, minimum
from graphc.plan.expr import Buffer
from graphc.plan.kernels import Lattice
from graphc.runtime.cuda.driver import PLAIN_SHARED_BYTES

STATE_BYTES = 20  # of shared memory: a state's symbol, and its values in two frames
_SWEEP_THREADS = 512  # at most
_FRAMES = 8  # whose posteriors one block works out, with a warp for each


def lattice_launches(k: Lattice, generator: Generator) -> Iterator[Launch]:
    states, examples = atomic(2 * k.place.extent + 1), k.example.extent
    sweeps = examples * (2 if k.gradient else 1)
    in_shared = STATE_BYTES * states <= PLAIN_SHARED_BYTES
    for_posteriors: dict[str, Any] = {
        "beta": Buffer("float64", k.alpha.count),
        "costs": Buffer("float64", examples),
        "counts": Buffer("int32", examples),  # of states
    }
    launch = generator.emit(
        "ctc_lattice",
        k,
        sweeps,
        (minimum(_SWEEP_THREADS, 32 * ceil_div(states, 32)), 1),
        THREADS=_SWEEP_THREADS,
        in_shared=in_shared,
        own_states=Buffer("int32", sweeps * states),
        recent=Buffer("float64", sweeps * 2 * states),
        **for_posteriors,
    )
    yield replace(launch, shared_bytes=STATE_BYTES * states if in_shared else 0)
    if k.gradient:
        blocks = ceil_div(examples * k.frame.extent, _FRAMES)
        yield generator.emit("ctc_posteriors", k, blocks, (32, _FRAMES), FRAMES=_FRAMES, **for_posteriors)
