"""Which sizes are compiled in, and which are arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphc.graph.sizes import Size, varying


@dataclass(frozen=True)
class SizeHistory:
    """What a function's calls have shown of its free sizes.

    A size is fixed until it is seen to change. Sizes that have been equal on every call count as one, so
    that index arithmetic can cancel them. An empty axis is always compiled in, and teaches nothing. An axis
    of length 1 is compiled in too: it has no loop, and that decides the order of a sum.
    """

    first: tuple[int, ...] = ()
    varies: tuple[bool, ...] = ()
    family: tuple[int, ...] = ()

    def after(self, sizes: Sequence[int]) -> SizeHistory:
        blank = (0,) * len(sizes)
        first = tuple(old or size for old, size in zip(self.first or blank, sizes, strict=True))
        changed = zip(self.varies or blank, first, sizes, strict=True)
        families: dict[tuple[int, int], int] = {}
        return SizeHistory(
            first,
            tuple(bool(varies) or size not in (0, old) for varies, old, size in changed),
            tuple(
                families.setdefault(key, len(families))
                for key in zip(self.family or blank, sizes, strict=True)
            ),
        )

    def mark(self, sizes: Sequence[int]) -> list[Size]:
        """`sizes`, which this history has seen, with those that vary made symbolic."""
        axes = zip(sizes, self.varies, self.family, strict=True)
        return [varying(family, size) if varies and size > 1 else size for size, varies, family in axes]
