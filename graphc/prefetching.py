"""Getting the next batches ready while a step runs."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np

from graphc.backends.devices import choose
from graphc.graph.errors import GraphTypeError
from graphc.graph.types import Array, dtype_name, viewed
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.uploads import MOST_AHEAD, Uploader
from graphc.runtime.foreign import foreign
from graphc.settings import checked, config

_STOP_SECONDS = 2.0  # the longest wait for the batch that is being drawn; a source may block for ever

_Move: TypeAlias = Callable[
    [Sequence[Array]], Sequence[Any]
]  # puts a batch's arrays where the step reads them


def prefetch(batches: Iterable[Any], device: str | None = None, depth: int = 2) -> Generator[Any, None, None]:
    """The same batches, drawn by a thread that keeps `depth` ahead, and uploaded while the step before runs.

    A batch is an array, or tuples, lists and dicts of arrays and other things. Each array is copied to
    `device`, by default `config.device`, where a function reads it with no further copy. So `batches` may
    reuse its buffers, and you may keep what you are given. An exception from `batches` is raised in its turn.
    """
    if isinstance(depth, bool) or not isinstance(depth, Integral) or depth < 1:
        raise ValueError(f"depth must be a whole number of batches, and at least 1; got {depth!r}")
    chosen = choose(checked("device", config.device if device is None else device)).device
    source, gpu = iter(batches), chosen.gpu if chosen else None
    if gpu and depth > MOST_AHEAD:  # the others wait on the host
        source, depth = _read_ahead(source, depth - MOST_AHEAD, None), MOST_AHEAD
    return _read_ahead(source, depth, gpu)


def _read_ahead(source: Iterator[Any], depth: int, gpu: Gpu | None) -> Generator[Any, None, None]:
    reader, process = _Reader(source, Uploader.take(gpu) if gpu else None), os.getpid()
    try:
        atexit.register(reader.stop)  # or Python would end the thread in the middle of a library's code
        reader.start()
        for _ in range(depth):
            reader.order()
        while True:
            batch, error = reader.ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            reader.order()
            yield batch
            if os.getpid() != process:
                raise RuntimeError("prefetch cannot go on in a forked child, which lacks its thread")
    finally:
        batch = error = None  # a traceback keeps this frame
        atexit.unregister(reader.stop)
        reader.stop()


class _Reader(threading.Thread):
    """Draws a batch for each order."""

    def __init__(self, source: Iterator[Any], uploader: Uploader | None) -> None:
        super().__init__(name="graphc-prefetch", daemon=True)
        self._source, self._uploader, self._is_wanted = source, uploader, True
        self._orders: SimpleQueue[_Move | None] = SimpleQueue()
        self.ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def order(self) -> None:
        uploader = self._uploader
        self._orders.put(partial(uploader.upload, uploader.next_slot()) if uploader else _copies)

    def stop(self) -> None:
        self._is_wanted = False
        self._orders.put(None)
        # The garbage collector may call this on any thread.
        if not sys.is_finalizing() and self.is_alive() and self is not threading.current_thread():
            self.join(_STOP_SECONDS)

    def run(self) -> None:
        while move := self._orders.get():
            try:
                if self._is_wanted:
                    self.ready.put((_moved(next(self._source), move), None))
            except BaseException as error:
                self._is_wanted = False
                self.ready.put((None, error))
        self.ready.put((None, SystemExit()))  # only at exit can a loop still be waiting, on a daemon thread
        self._source = iter(())
        if self._uploader:
            self._uploader.give_back()


def _copies(arrays: Sequence[Array]) -> list[Array]:
    return [np.array(x, order="C") for x in arrays]


def _moved(batch: Any, move: _Move) -> Any:
    members: list[Any] = []
    outline = _mapped(batch, lambda member: members.append(_on_host(member)))
    tensors = {n: x for n, x in enumerate(members) if _is_tensor(x)}
    moved = dict(zip(tensors, move(list(tensors.values())), strict=True))
    results = (
        moved[n] if n in moved else x.copy() if isinstance(x, np.ndarray) else x
        for n, x in enumerate(members)
    )
    return _mapped(outline, lambda _: next(results))


def _mapped(batch: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(batch, Mapping):
        return {key: _mapped(member, function) for key, member in batch.items()}
    if not isinstance(batch, tuple | list):
        return function(batch)
    members = [_mapped(member, function) for member in batch]
    return members if isinstance(batch, list) else getattr(batch, "_make", tuple)(members)


def _on_host(member: Any) -> Any:
    """Any array in host memory as a plain one. A masked one stays so, for a function to refuse."""
    if not hasattr(member, "__dlpack__") or foreign(member) or isinstance(member, np.ma.MaskedArray):
        return member
    x = np.asarray(viewed(member))
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def _is_tensor(member: Any) -> bool:
    try:
        return type(member) is np.ndarray and bool(dtype_name(member.dtype))
    except GraphTypeError:
        return False
