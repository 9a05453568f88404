"""Data-parallel training on MPI: every rank runs the same program on its share of each batch."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np

import graphc.tensor as T
from graphc.backends import devices
from graphc.graph.errors import DeviceError, GraphTypeError, ShapeError
from graphc.graph.op import Gradients, Op
from graphc.graph.state import named
from graphc.graph.types import FLOATS, Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.constants import constant, like
from graphc.ops.shape import filled_like, rebroadcast, reshape, sizes_of
from graphc.toolchain.host import processors

__all__ = ["World", "init"]

_Rows = TypeVar("_Rows", bound=Sequence[Any] | Array)
_PIECE = 2**23  # elements in one message; MPI's own scratch is as large
_ENDING, _BROADCASTING, _AVERAGING = range(3)
_DOING = ["has ended", "is in a broadcast", "is averaging"]


@cache
def init() -> World:
    """Join the job. Call it before any function, since it decides this rank's GPU and its share of the cores.

    Without `mpiexec`, the job has one rank.
    """
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second, if it finds no MPI library
        advice = "install graphc's `mpi` extra, and an MPI such as the wheel `mpich`"
        raise DeviceError(f"MPI is not available ({error}); {advice}") from None
    return World(MPI)


class World:
    """What `init` returns. `rank` counts from 0 to below `size`. All ranks must make the same calls."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._all = mpi, mpi.COMM_WORLD.Dup()  # so that the user's own messages stay apart
        self.rank: int = self._all.rank
        self.size: int = self._all.size
        machine = self._all.Split_type(mpi.COMM_TYPE_SHARED)
        devices.take_gpu_in_turn(machine.rank)
        own = processors()
        sharing = sum(not own.isdisjoint(theirs) for theirs in machine.allgather(own))
        machine.Free()
        if self.size > 1:
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(own) // sharing)))
            self._process, self._hook = os.getpid(), sys.excepthook
            sys.excepthook, sys.exit = self._failed, _exit
            atexit.register(self._ended)

    def broadcast(self, state: Any) -> None:
        """Give rank 0's values to `state`: what `graphc.save` takes, or a list of shared variables."""
        variables = sorted(
            named(dict(enumerate(state)) if isinstance(state, list | tuple) else state).items()
        )
        self._meet(_BROADCASTING, [(name, x.dtype, x.storage.shape) for name, x in variables])
        for _, x in variables:
            value = x.get_value()
            for piece in _pieces(value):
                self._all.Bcast(piece.view("uint8"))
            x.set_value(value)

    def share(self, batch: _Rows) -> _Rows:
        """This rank's rows of a batch that all have."""
        rows, left_over = divmod(len(batch), self.size)
        if left_over:
            raise ShapeError(f"a batch of {len(batch)} cannot be shared equally among {self.size} ranks")
        return batch[self.rank * rows :][:rows]  # type: ignore[return-value]

    def average(self, tensors: Any) -> Any:
        """The mean over all ranks of a variable, or of each in a list, where None stays None.

        A list travels as one flat bucket for each dtype, so give all of a step's gradients in one call.
        """
        if isinstance(tensors, Variable):
            return self.average([tensors])[0]
        tensors, buckets = list(tensors), dict[str, list[Variable]]()
        for x in dict.fromkeys(x for x in tensors if x is not None):
            if not isinstance(x, Variable) or x.dtype not in FLOATS:
                raise GraphTypeError(f"only symbolic floats can be averaged, got {x!r}")
            buckets.setdefault(x.dtype, []).append(x)
        if self.size == 1 or not buckets:
            return tensors
        digest: Variable = constant(0, dtype="int64")
        for size in (size for own in buckets.values() for x in own for size in sizes_of(x)):
            digest = digest * 1_000_003 + size
        totals = AllReduce().apply(
            digest, *(T.concatenate([x.flatten() for x in own]) for own in buckets.values())
        )
        means: dict[Variable | None, Variable] = {}
        for own, total in zip(buckets.values(), totals.outputs, strict=True):
            start: Any = 0
            for x in own:
                stop = start + math.prod(sizes_of(x))
                part = rebroadcast(reshape(total[start:stop], sizes_of(x)), x.broadcastable)
                means[x], start = part / like(self.size, x), stop
        return list(map(means.get, tensors))

    def _sum(self, digest: int, buckets: Sequence[Array]) -> list[Array]:
        self._meet(_AVERAGING, [digest, *((bucket.dtype.name, bucket.shape) for bucket in buckets)])
        totals = [np.empty(bucket.shape, bucket.dtype) for bucket in buckets]
        for bucket, total in zip(buckets, totals, strict=True):
            for given, summed in zip(_pieces(bucket), _pieces(total), strict=True):
                self._all.Allreduce(given, summed)
        return totals

    def _meet(self, doing: int, tensors: object) -> None:
        """Every exchange starts alike, so ranks that are out of step get an error and do not hang."""
        own = np.array([doing, zlib.crc32(repr(tensors).encode())], "int64")
        self._all.Allgather(own, everyones := np.empty((self.size, 2), "int64"))
        for rank in np.flatnonzero((everyones != own).any(1)):
            if (theirs := everyones[rank, 0]) != doing:
                raise DeviceError(f"rank {self.rank} {_DOING[doing]}, but rank {rank} {_DOING[theirs]}")
            raise ShapeError(
                f"rank {self.rank} {_DOING[doing]} with other names, shapes or dtypes than rank {rank}"
            )

    def _failed(self, *error: Any) -> None:
        try:
            self._hook(*error)
        finally:
            self._abort(f"rank {self.rank} has failed")

    def _ended(self) -> None:
        if _Exit.final_status:  # the others may be waiting anywhere
            self._abort(f"rank {self.rank} has exited with an error")
        try:
            if self._is_live():
                self._meet(_ENDING, ())
        except DeviceError as error:
            self._abort(str(error))

    def _is_live(self) -> bool:
        return os.getpid() == self._process and not self._mpi.Is_finalized()

    def _abort(self, why: str) -> None:
        if self._is_live():
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                print(f"graphc: {why}, so the job ends", file=sys.stderr, flush=True)
            time.sleep(0.5)  # mpiexec drops what it has not yet passed on
            self._mpi.COMM_WORLD.Abort(1)


class _Exit(SystemExit):
    """No hook is told an exit's status. But Python reads `code`, from no frame, if nothing caught it."""

    final_status: ClassVar[object] = None

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and not sys._getframe().f_back:
            _Exit.final_status = value
        return value


def _exit(status: Any = None, /) -> NoReturn:
    raise _Exit(status)


def _pieces(x: Array) -> list[Array]:
    return [x.reshape(-1)[start : start + _PIECE] for start in range(0, x.size, _PIECE)]


class AllReduce(Op):
    """(a digest of the shapes that were packed, *buckets) -> each bucket's sum over all ranks."""

    on_host = True

    def infer(self, digest: TensorType, *buckets: TensorType) -> list[TensorType]:
        return list(buckets)

    def reference(self, digest: Array, *buckets: Array) -> list[Array]:
        return init()._sum(int(digest), buckets)

    def grad(self, node: Apply, *grads: Variable | None) -> Gradients:
        digest, *buckets = node.inputs
        given = [filled_like(x, 0) if g is None else g for x, g in zip(buckets, grads, strict=True)]
        return [None, *self.apply(digest, *given).outputs]
