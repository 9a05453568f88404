"""What this machine's processor offers."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Host:
    identity: str  # code built with -march=native suits only machines with the same identity
    vector_bytes: int
    vector_registers: int
    model: str = ""
    has_bfloat16: bool = False  # a multiply-add of pairs of them


def _cpuinfo() -> dict[str, str]:
    facts: dict[str, str] = {}
    try:
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if not line.strip():
                    break
                name, _, value = line.partition(":")
                facts[name.strip()] = value.strip()
    except OSError:
        facts["model name"] = f"{platform.processor()} {platform.node()}"
    return facts


@cache
def host() -> Host:
    facts = _cpuinfo()
    names = ("model name", "flags", "CPU implementer", "CPU part", "Features")
    identity = " ".join([platform.machine(), *platform.libc_ver(), *(facts.get(name, "") for name in names)])
    flags = facts.get("flags", "").split()
    vector_bytes = 64 if "avx512f" in flags else 32 if "avx" in flags else 16
    registers = 32 if vector_bytes == 64 or platform.machine() in ("aarch64", "arm64") else 16
    return Host(
        identity, vector_bytes, registers, facts.get("model name", platform.machine()), "avx512_bf16" in flags
    )


def processors() -> set[int]:
    """Those that this process may use."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def thread_count() -> int:
    """One for each processor, or fewer if OMP_NUM_THREADS says so."""
    available = len(processors())
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(available, int(limit)) if limit.isdecimal() and int(limit) else available
