"""What a GPU's architecture tells. "cuda" stands for any recent one."""

from __future__ import annotations

from graphc.plan.target import Flags, Target, activations_in

# For a plan that is made without a card: those of a T4, A100, RTX 3090, RTX 4090, B200 and RTX 5090.
_PROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 100: 148, 120: 170}
_H100_PROCESSORS = 132


def _number(architecture: str) -> int:
    return 90 if architecture == "cuda" else int(architecture.removeprefix("sm_").rstrip("af"))


def has_tensor_cores(architecture: str) -> bool:
    """Of the kind that takes TF32 and bfloat16."""
    return _number(architecture) >= 80


def has_warpgroups(architecture: str) -> bool:
    """Only Hopper has wgmma."""
    return _number(architecture) == 90


def cuda_target(architecture: str, flags: Flags, processors: int | None = None) -> Target:
    is_used = has_tensor_cores(architecture) or activations_in(flags.precision) != "float32"
    used = Flags(
        flags.precision if is_used else "float32", atomics=flags.atomics, tune_seconds=flags.tune_seconds
    )
    processors = processors or _PROCESSORS.get(_number(architecture), _H100_PROCESSORS)
    return Target("cuda", architecture, used, processors=processors)
