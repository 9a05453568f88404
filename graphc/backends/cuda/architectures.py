"""What a GPU's architecture tells. "cuda" stands for any recent one."""

from __future__ import annotations

from graphc.plan.target import Flags, Target, activations_in

# For a plan that is made without a card: the processors and KiB of shared memory of a T4, A100, RTX 3090,
# RTX 4090, H100, B200 and RTX 5090. Any other is taken to be like the last.
_CARDS = {
    75: (40, 64),
    80: (108, 163),
    86: (82, 99),
    89: (128, 99),
    90: (132, 227),
    100: (148, 227),
    120: (170, 99),
}


def _number(architecture: str) -> int:
    return 90 if architecture == "cuda" else int(architecture.removeprefix("sm_").rstrip("af"))


def has_tensor_cores(architecture: str) -> bool:
    """Of the kind that takes TF32 and bfloat16."""
    return _number(architecture) >= 80


def has_warpgroups(architecture: str) -> bool:
    """Only Hopper has wgmma."""
    return _number(architecture) == 90


def cuda_target(architecture: str, flags: Flags, processors: int = 0, shared_bytes: int = 0) -> Target:
    is_used = has_tensor_cores(architecture) or activations_in(flags.precision) != "float32"
    used = Flags(
        flags.precision if is_used else "float32", atomics=flags.atomics, tune_seconds=flags.tune_seconds
    )
    usual, kibibytes = _CARDS.get(_number(architecture), _CARDS[120])
    return Target(
        "cuda",
        architecture,
        used,
        processors=processors or usual,
        shared_bytes=shared_bytes or 1024 * kibibytes,
        block_threads=1024,
    )
