"""Copying a large array into pinned memory. One thread is slower than the bus, so several share the work."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

import numpy as np

from graphc.graph.types import Array
from graphc.toolchain.host import thread_count

MOST_PINNED = 2**28  # bytes at once, since pinned memory is scarce
PIECE = 2**21  # bytes that start on their way while the next are being pinned
_MOST_THREADS = 8

# Not a `ThreadPoolExecutor`, which refuses work once the main thread has ended.
_helpers: list[threading.Thread] = []
_shares: SimpleQueue[_Share] = SimpleQueue()


def pieces(x: Array, most: int) -> Iterator[Array]:
    """Views of up to `most` bytes, which follow each other in row-major order."""
    if x.nbytes <= most:
        yield x
    elif x.ndim > 1 and x.flags.c_contiguous:
        yield from pieces(x.reshape(-1), most)
    elif rows := most // (x.nbytes // len(x)):
        yield from (x[start : start + rows] for start in range(0, len(x), rows))
    else:
        for row in x:
            yield from pieces(row, most)


def pin(x: Array, pinned: Array, offset: int, send: Callable[[int, int], object]) -> None:
    """Writes `x` in row-major order. This thread calls `send` with the ends of each range that is ready."""
    waiting, ready = deque[tuple[Array, Array, int]](), deque[tuple[int, int]]()
    for piece in pieces(x.view(f"u{x.itemsize}"), PIECE):  # NumPy may hold the GIL for another's dtype
        waiting.append((piece, np.ndarray(piece.shape, piece.dtype, pinned, offset), offset))
        offset += piece.nbytes
    own, *others = (_Share(waiting, ready) for _ in range(1 + _helpers_for(len(waiting))))
    try:
        for share in others:
            _shares.put(share)
        while own.copy_one():
            while ready:
                send(*ready.popleft())
    finally:  # after Ctrl-C too, no helper may go on writing to memory that the next call uses
        waiting.clear()
        for share in others:
            share.wait()
    for share in others:
        if share.error:
            raise share.error
    while ready:
        send(*ready.popleft())


class _Share:
    """One thread's part in a copy: as many of the pieces as it gets to first."""

    def __init__(self, waiting: deque[tuple[Array, Array, int]], ready: deque[tuple[int, int]]) -> None:
        self._waiting, self._ready, self._busy = waiting, ready, threading.Lock()
        self.error: Exception | None = None

    def copy_one(self) -> bool:
        try:
            piece, place, offset = self._waiting.popleft()
        except IndexError:
            return False
        np.copyto(place, piece)
        self._ready.append((offset, offset + piece.nbytes))
        return True

    def copy_all(self) -> None:
        with self._busy:
            try:
                while self.copy_one():
                    pass
            except Exception as error:
                self.error = error

    def wait(self) -> None:
        with self._busy:
            pass


def _helpers_for(count: int) -> int:
    """Starts those that are missing."""
    wanted = min(count, thread_count(), _MOST_THREADS) - 1 if count > 1 else 0
    with suppress(RuntimeError):  # the system has no more threads, or Python is exiting
        while len(_helpers) < wanted:
            (helper := threading.Thread(target=_help, name="graphc-pinning", daemon=True)).start()
            _helpers.append(helper)
    return min(wanted, len(_helpers))


def _help() -> None:
    while True:
        _shares.get().copy_all()
