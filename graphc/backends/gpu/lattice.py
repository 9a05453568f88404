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

STATE_BYTES = 20  # of shared memory: a state's symbol, and its values in two frames
_SWEEP_THREADS = 512  # at most
_FRAMES = 8  # whose posteriors one block works out, with 32 threads for each


def lattice_launches(k: Lattice, generator: Generator, dynamic_bytes: int) -> Iterator[Launch]:
    """`dynamic_bytes` is the shared memory that a launch may ask for."""
    most = generator.target.block_threads
    threads, frames = min(_SWEEP_THREADS, most), min(_FRAMES, most // 32)
    states, examples = atomic(2 * k.place.extent + 1), k.example.extent
    sweeps = examples * (2 if k.gradient else 1)
    in_shared = dynamic_bytes and STATE_BYTES * states <= dynamic_bytes
    for_posteriors: dict[str, Any] = {
        "beta": Buffer("float64", k.alpha.count),
        "costs": Buffer("float64", examples),
        "counts": Buffer("int32", examples),  # of states
    }
    launch = generator.emit(
        "ctc_lattice",
        k,
        sweeps,
        (minimum(threads, 32 * ceil_div(states, 32)), 1),
        THREADS=threads,
        in_shared=in_shared,
        own_states=Buffer("int32", sweeps * states),
        recent=Buffer("float64", sweeps * 2 * states),
        **for_posteriors,
    )
    yield replace(launch, shared_bytes=STATE_BYTES * states if in_shared else 0)
    if k.gradient:
        blocks = ceil_div(examples * k.frame.extent, frames)
        yield generator.emit("ctc_posteriors", k, blocks, (32, frames), FRAMES=frames, **for_posteriors)
