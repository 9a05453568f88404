"""The memory plan: an offset in one arena for each intermediate buffer."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from graphc.graph.sizes import Size, atomic, ceil_div, hint, maximum
from graphc.plan.expr import Buffer


class _Arena:
    """Hands out the smallest gap that is large enough, or else what lies past the last block in use."""

    def __init__(self) -> None:
        self._top = 0
        self._gaps: list[tuple[int, int]] = []  # (length, start), ascending
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, length: int) -> int:
        if (found := bisect_left(self._gaps, (length, 0))) == len(self._gaps):
            self._top += length
            return self._top - length
        start, end = self._close(self._gaps[found][1])
        self._open(start + length, end)
        return start

    def release(self, start: int, end: int) -> None:
        if start in self._start_of:
            start, _ = self._close(self._start_of[start])
        if end in self._end_of:
            _, end = self._close(end)
        if end == self._top:
            self._top = start
        else:
            self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        if start < end:
            self._end_of[start], self._start_of[end] = end, start
            insort(self._gaps, (end - start, start))

    def _close(self, start: int) -> tuple[int, int]:
        del self._start_of[end := self._end_of.pop(start)]
        del self._gaps[bisect_left(self._gaps, (end - start, start))]
        return start, end


def arena_offsets(
    launches: Sequence[Collection[Buffer]], needed: Mapping[Buffer, Size], alignment: int
) -> tuple[dict[Buffer, Size], Size]:
    """Offsets, and the arena's size. A buffer lives from the first launch that touches it to the last.

    The buffers are packed at the sizes of the call being planned. Each then lies on top of those that it was
    placed above, which is valid at any size. One takes no room where its condition in `needed` is 0.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(launches):
        lives.update({buffer: (lives.get(buffer, (time,))[0], time + 1) for buffer in buffers})
    length = {buffer: ceil_div(buffer.nbytes, alignment) * alignment for buffer in lives}
    placed = _packed(
        launches, lives, {b: max(alignment, hint(n)) if n != 0 else 0 for b, n in length.items()}
    )
    offsets: dict[Buffer, Size] = dict.fromkeys(lives, 0)
    # The skyline: from each of `times` to the next, the end of the highest buffer so far.
    times, tops = [0, len(launches)], list[Size]([0, 0])
    for buffer in sorted(placed, key=placed.__getitem__):
        start, stop = lives[buffer]
        first, last = bisect_right(times, start) - 1, bisect_left(times, stop)
        offsets[buffer] = reduce(maximum, dict.fromkeys(tops[first:last]))
        end = atomic(offsets[buffer] + length[buffer] * needed.get(buffer, 1))
        before, after = first + (times[first] < start), last + (times[last] == stop)
        times[before:after], tops[before:after] = [start, stop], [end, tops[after - 1]]
    return offsets, reduce(maximum, dict.fromkeys(tops))


def _packed(
    launches: Sequence[Collection[Buffer]],
    lives: Mapping[Buffer, tuple[int, int]],
    length: Mapping[Buffer, int],
) -> dict[Buffer, int]:
    offsets, arena = dict[Buffer, int](), _Arena()
    for time, buffers in enumerate(launches):
        for buffer in sorted(
            (b for b in buffers if length[b] and b not in offsets), key=lambda b: -length[b]
        ):
            offsets[buffer] = arena.take(length[buffer])
        for buffer in buffers:
            if lives[buffer][1] == time + 1 and length[buffer]:
                arena.release(offsets[buffer], offsets[buffer] + length[buffer])
    return offsets
