"""Which sizes are compiled in, and which are arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphc.graph.sizes import Free, Pattern


@dataclass(frozen=True)
class SizeHistory:
    """What the calls that were planned have shown of the free sizes.

    A size is fixed until it is seen to change, unless it is declared to. Sizes that have been equal on
    every call count as one, so that index arithmetic can cancel them. An empty axis is always compiled in,
    and teaches nothing. An axis of length 1 is compiled in too: it has no loop, and that decides the order
    of a sum.
    """

    first: tuple[int, ...] = ()
    varies: tuple[bool, ...] = ()
    group: tuple[int, ...] = ()  # the first position whose size has always been the same

    def after(self, sizes: Sequence[int], declared: Mapping[int, int] | None = None) -> SizeHistory:
        """`declared` holds the positions that will vary, each with a number that equal ones share."""
        blank, declared = (0,) * len(sizes), declared or {}
        first = tuple(old or size for old, size in zip(self.first or blank, sizes, strict=True))
        changed = enumerate(zip(self.varies or blank, first, sizes, strict=True))
        varies = tuple(bool(did) or size not in (0, old) or n in declared for n, (did, old, size) in changed)
        so_far = (-1 - declared[n] if n in declared else old for n, old in enumerate(self.group or blank))
        groups: dict[tuple[int, int, bool], int] = {}
        keys = zip(so_far, sizes, varies, strict=True)
        return SizeHistory(first, varies, tuple(groups.setdefault(key, n) for n, key in enumerate(keys)))

    def pattern(self, sizes: Sequence[int]) -> Pattern:
        """For a call with `sizes`, which this history has seen."""
        axes = zip(sizes, self.varies, self.group, strict=True)
        return tuple(Free(group) if varies and size > 1 else size for size, varies, group in axes)
