"""All that steers planning, other than the graph and its sizes. It is part of every Program's key."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Flags:
    """The settings, as they were at a function's first call or plan."""

    precision: str = "float32"
    threads: int = 1
    winograd: bool = True
    atomics: bool = False
    tune_seconds: float | None = None  # None turns the autotuner off


def factors_in(precision: str) -> str:
    """What the factors of float32 products may be rounded to."""
    return precision.removeprefix("mixed_")


def activations_in(precision: str) -> str:
    return factors_in(precision) if precision.startswith("mixed_") else "float32"


@dataclass(frozen=True)
class Target:
    dialect: str  # "c", "cuda" or "opencl"
    architecture: str  # such as "sm_90", or a processor with its features
    flags: Flags
    vector_bytes: int = 16
    vector_registers: int = 16
    has_bfloat16: bool = False  # a processor multiplies pairs of them
    processors: int = 1  # a GPU's multiprocessors
    shared_bytes: int = 0  # the most that a block of its threads may ask for
    block_threads: int = 0  # the most in a block; a power of two
    parameter_bytes: int = 0  # that an OpenCL kernel may take
    has_float64: bool = True


@dataclass(frozen=True)
class Options:
    """What a function's mode changes about its plan."""

    fusion: bool = True
    faults: frozenset[str] = frozenset()  # that the NaN guard looks for
    keeps_values: bool = False  # no intermediate is written over, so that debug mode can read it
    activations: str = "float32"  # the dtype that they are stored in
